"""Branches, loops and effects, as Python's own statements."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.emit.python import rules as shared
from jaxtrans.emit.python.expressions import Expr, Precedence, call, named
from jaxtrans.emit.python.loops import assign_all, enter_carries, start_carries
from jaxtrans.emit.python.printer import Printer, Rule, indented
from jaxtrans.ir import Constant, Op, Region
from jaxtrans.ir import attrs as a

# Python allows 20 loops inside each other in one function.
_DEEPEST_LOOP = 16


def _branch(p: Printer, region: Region, names: Sequence[str]) -> list[str]:
    with p.inside(region) as block:
        p.print_ops()
        assign_all(p, names, p.results(region))
    return p.finish(block)


def _cond(p: Printer, op: Op[None]) -> None:
    (index,), regions = op.inputs, op.regions
    if index.dtype.kind == "bool":
        tests, regions = [p.expr(index).within(Precedence.COMPARISON)], regions[::-1]
    else:
        name = p.variable(index).within(Precedence.SUM)
        tests = [f"{name} {'==' if number else '<='} {number}" for number in range(len(regions) - 1)]
    p.flush()
    names = [p.name(output, "chosen") if p.uses[output] else "_" for output in op.outputs]
    headers = [f"{'elif' if number else 'if'} {test}:" for number, test in enumerate(tests)]
    bodies = [_branch(p, region, names) for region in regions]
    clauses = [indented(header, body) for header, body in zip(headers, bodies)]
    if bodies[-1]:
        clauses.append(indented("else:" if headers else "if True:", bodies[-1]))
    p.write("\n".join(clauses))


def _loop_body(p: Printer, region: Region, names: Sequence[str]) -> None:
    enter_carries(p, region, region.params[len(region.params) - len(names) :], names)
    p.print_ops()
    assign_all(p, names, p.results(region))


def _write_loop(p: Printer, op: Op[Any], names: Sequence[str], build: Callable[[], str]) -> None:
    outer = p.loop_depth
    p.loop_depth = 1 if outer == _DEEPEST_LOOP else outer + 1
    loop, p.loop_depth = build(), outer
    if outer < _DEEPEST_LOOP:
        # The carries' first values are dead once the loop starts.
        p.write(loop, p.reads(op.inputs[: len(op.inputs) - len(names)] + op.uses[len(op.inputs) :] + op.outputs))
        return
    function, carries = p.block.namer.fresh("inner_loop"), ", ".join(names)
    p.write(indented(f"def {function}({carries}):", [loop, f"return {carries}"]))
    p.write(f"{carries} = {function}({carries})" if names else f"{function}({carries})")


def _for(p: Printer, op: Op[a.For]) -> None:
    (start, stop), (body,) = op.inputs[:2], op.regions
    bounds = [p.weak(start), p.weak(stop)]
    names = start_carries(p, op, 2, body.params[1:])
    steps = call("range", *(bounds[1:] if bounds[0].limits == (0, 0) else bounds))
    is_fixed = isinstance(start, Constant) and isinstance(stop, Constant)
    limits = (bounds[0].limits[0], bounds[1].limits[0]) if is_fixed and bounds[0].limits and bounds[1].limits else None

    def build() -> str:
        with p.inside(body) as block:
            counter = p.name(body.params[0], "i") if p.uses[body.params[0]] else "_"
            p.exprs[body.params[0]] = named(counter, is_weak=True, limits=limits)
            _loop_body(p, body, names)
        return indented(f"for {counter} in {call('reversed', steps) if op.attrs.reverse else steps}:", p.finish(block))

    _write_loop(p, op, names, build)


def _while(p: Printer, op: Op[None]) -> None:
    test, body = op.regions
    names = start_carries(p, op, 0, body.params)

    def build() -> str:
        with p.inside(test) as before:
            p.exprs.update(zip(test.params, map(named, names)))
            # The body reads the same variables afterwards.
            p.uses.update(test.params)
            p.print_ops()
            goes_on = p.expr(test.results[0]).within(Precedence.COMPARISON)
        with p.inside(body) as block:
            _loop_body(p, body, names)
        if not before.statements:
            return indented(f"while {goes_on}:", p.finish(block))
        return indented(
            "while True:", [*before.statements, indented(f"if not {goes_on}:", ["break"]), *p.finish(block)]
        )

    _write_loop(p, op, names, build)


def _scan(p: Printer, op: Op[a.Scan]) -> None:
    """New rows are collected in lists, since an array that is changed in place may have no derivative."""
    (body,), scan, count = op.regions, op.attrs, op.attrs.carries
    stacks = [p.variable(x).atom for x in op.inputs[count:]]
    names = start_carries(p, op, 0, body.params[:count])
    lists = [p.name(output, "rows") for output in op.outputs[count:]]
    for name in lists:
        p.write(f"{name} = []")

    def build() -> str:
        with p.inside(body) as block:
            rows = [p.name(row, "row") for row in body.params[count:]]
            enter_carries(p, body, body.params[:count], names)
            p.print_ops()
            for name, row in zip(lists, p.results(body, range(count, len(body.results)))):
                p.write(f"{name}.append({row})")
            assign_all(p, names, p.results(body, range(count)))
        sources = [call("reversed", stack).text if scan.reverse else stack for stack in stacks]
        steps = call("zip", *sources) if len(rows) > 1 else sources[0] if rows else call("range", p.dim(scan.length))
        return indented(f"for {', '.join(rows) or '_'} in {steps}:", p.finish(block))

    _write_loop(p, op, names, build)
    for name in lists:
        p.write(f"{name} = {p.library('stack', name + '[::-1]' if scan.reverse else name)}")


def _check(p: Printer, op: Op[a.Messages]) -> None:
    failed = p.expr(op.inputs[0]).within(Precedence.COMPARISON)
    p.write(indented(f"if {failed}:", [f"raise RuntimeError({shared.message(p, op)})"]))


def _print(p: Printer, op: Op[a.Print]) -> Expr:
    if not op.inputs:
        return call("print", repr(op.attrs.texts[0]))
    return call("print", call(f"{shared.format_string(op.attrs)}.format", *p.exprs_of(op.inputs)))


STATEMENTS: dict[str, Rule] = {"cond": _cond, "while": _while, "for": _for, "check": _check, "print": _print}
SCAN: dict[str, Rule] = {"scan": _scan}
"""For arrays that are never changed in place. It needs at least one step."""

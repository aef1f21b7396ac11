"""Branches, loops and effects, as lax's functions of nested functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from jaxtrans.dialect import Expr, Printer, Rule, call, indented, sequence
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Constant, Op, Region, Value
from jaxtrans.ir import attrs as a


def packed(p: Printer, values: Sequence[Value], empty: str = "()") -> str:
    """One value as itself, several as a tuple."""
    exprs = p.exprs_of(values)
    return exprs[0].text if len(exprs) == 1 else sequence(exprs) if exprs else empty


def function_of(
    p: Printer,
    region: Region,
    name: str,
    groups: Sequence[Sequence[Value]] = (),
    hints: Sequence[str] = ("a", "b"),
    result: Callable[[], str] | None = None,
    counter: tuple[Value, tuple[int, int] | None] | None = None,
) -> str:
    """A lambda, or the name of a function written here, with one parameter for each group of the region's."""
    with p.inside(region) as block:
        parameters = [_parameter(p, group, hint) for group, hint in zip(groups, hints)]
        if counter and p.uses[counter[0]]:
            p.exprs[counter[0]] = replace(p.exprs[counter[0]], is_weak=True, limits=counter[1])
        p.print_ops()
        returned = result() if result else packed(p, region.results)
    if not block.statements:
        return f"lambda {', '.join(parameters)}: {returned}"
    name = p.block.namer.fresh(name)
    p.write(indented(f"def {name}({', '.join(parameters)}):", [*block.statements, f"return {returned}"]))
    return name


def _parameter(p: Printer, group: Sequence[Value], hint: str) -> str:
    if hint == "i" and not p.uses[group[0]]:
        return "_"
    if len(group) == 1:
        return p.name(group[0], hint)
    if not group:
        return p.block.namer.fresh("unused")
    name = p.block.namer.fresh(hint)
    if any(p.uses[value] for value in group):
        p.write(f"{p.targets(group, 'state' if hint == 'carry' else hint)} = {name}")
    return name


def _cond(p: Printer, op: Op[None]) -> Expr:
    (index,) = op.inputs
    if index.dtype.kind == "bool":
        if_false, if_true = op.regions
        branches = function_of(p, if_true, "if_true"), function_of(p, if_false, "if_false")
        return call("lax.cond", p.expr(index), *branches)
    cases = [function_of(p, region, f"case_{number}") for number, region in enumerate(op.regions)]
    return call("lax.switch", p.expr(index), f"[{', '.join(cases)}]")


def _while(p: Printer, op: Op[None]) -> Expr:
    names = zip(op.regions, ("keeps_going", "step"))
    functions = [function_of(p, region, name, [region.params], ["carry"]) for region, name in names]
    return call("lax.while_loop", *functions, packed(p, op.inputs))


def _for(p: Printer, op: Op[a.For]) -> Expr:
    (start, stop, *initial), (body,) = op.inputs, op.regions
    groups = [body.params[:1], body.params[1:]]
    # With Python numbers for bounds the loop can be differentiated, and its counter is weakly typed.
    if isinstance(start, Constant) and isinstance(stop, Constant):
        counter = body.params[0], (int(start.array), int(stop.array))
        step = function_of(p, body, "step", groups, ["i", "carry"], counter=counter)
        return call("lax.fori_loop", int(start.array), int(stop.array), step, packed(p, initial))
    step = function_of(p, body, "step", groups, ["i", "carry"])
    return call("lax.fori_loop", p.expr(start), p.expr(stop), step, packed(p, initial))


def _scan(p: Printer, op: Op[a.Scan]) -> None:
    (body,), scan, count = op.regions, op.attrs, op.attrs.carries

    def result() -> str:
        pair = f"{packed(p, body.results[:count], 'None')}, {packed(p, body.results[count:], 'None')}"
        return pair if p.block.statements else f"({pair})"

    step = function_of(p, body, "step", [body.params[:count], body.params[count:]], ["carry", "row"], result)
    rows = [packed(p, op.inputs[count:])] if op.inputs[count:] else []
    loop = call(
        "lax.scan",
        step,
        packed(p, op.inputs[:count], "None"),
        *rows,
        length=None if rows else p.dim(scan.length),
        reverse="True" if scan.reverse else None,
        unroll=scan.unroll if scan.unroll != 1 else None,
    )
    targets = [_pattern(p, op.outputs[:count], "carry"), _pattern(p, op.outputs[count:], "rows")]
    p.write(f"{', '.join(targets)} = {loop}")


def _pattern(p: Printer, values: Sequence[Value], hint: str) -> str:
    if not any(p.uses[value] for value in values):
        return "_"
    return p.targets(values, hint) if len(values) == 1 else f"({p.targets(values, hint)})"


def _check(p: Printer, op: Op[a.Messages]) -> Expr:
    failed, index = op.inputs
    if isinstance(index, Constant):
        return call("_check", p.expr(failed), f"[{shared.message(p, op)}]")
    return call("_check", p.expr(failed), repr(list(op.attrs.messages)), p.expr(index))


def _print(p: Printer, op: Op[a.Print]) -> Expr:
    # JAX looks for fields only up to the first brace.
    first, *rest = op.attrs.texts
    arguments = [shared.format_string(op.attrs)]
    if "{" in first or "}" in first:
        arguments = [shared.format_string(a.Print(("", "", *rest), ("", *op.attrs.formats))), repr(first)]
    return call("jax.debug.print", *arguments, *p.exprs_of(op.inputs), ordered="True" if op.attrs.ordered else None)


RULES: dict[str, Rule] = {"cond": _cond, "while": _while, "for": _for, "scan": _scan, "check": _check, "print": _print}

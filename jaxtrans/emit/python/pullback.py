"""Prints a function as its forward and its backward pass, wired by `jax.custom_vjp`."""

from typing import Any

from jaxtrans.emit.python.entry import receive_arguments
from jaxtrans.emit.python.expressions import named, sequence
from jaxtrans.emit.python.holders import leaves
from jaxtrans.emit.python.printer import Printer, indented
from jaxtrans.ir import OPS, Global, Op, Value, sizes


def with_backward_pass(p: Printer) -> str:
    """For a module's `pullback`. The residuals are the variables that both passes read, and they keep their names."""
    body, trees, name = p.function.body, p.file.trees, p.function.name
    (result, cotangents), seeds = trees.result, trees.parameters[-1]
    forward, backward = _passes(p, [value for _, value in leaves(result)])
    names = [p.block.namer.fresh(holder.name) for holder in trees.parameters]
    first, second = (p.file.global_name(f"{name}_{side}") for side in ("forward", "backward"))
    measured = [body.params[rule.leaf] for rule in sizes.definitions([param.type for param in body.params])]
    inner = (each for op in backward for region in op.regions for each in region.walk())
    needed = [*measured, *(x for op in (*backward, *inner) for x in op.uses), *(x for _, x in leaves(cotangents))]
    p.uses.update(measured)
    documentation = receive_arguments(p, names[:-1], result)
    p.print_ops(forward)
    p.flush()
    for constant in [x for x, expr in p.exprs.items() if isinstance(x, Global) and not expr.reads]:
        del p.exprs[constant]
    kept = sorted(p.reads(needed).difference(p.size_names.values()))
    p.write(f"return {p.packed(result)}, {sequence(kept)}")
    forward_pass, residuals = p.finish(p.block), p.block.namer.fresh("residuals")
    p.block.statements = [f"{sequence(kept)[1:-1]} = {residuals}"] if kept else []
    p.block.is_backward = True
    if isinstance(seeds.tree, Value):
        p.exprs[seeds.tree] = named(names[-1])
    else:
        p.unpack(seeds, names[-1])
    _bind_sizes(p)
    p.print_ops(backward)
    p.write(f"return {p.packed(cotangents)}")
    parameters, above = ", ".join(names[:-1]), p.main_decorators()
    definitions = [
        [*above, indented(f"def {first}({parameters}):", forward_pass)],
        [*above, indented(f"def {second}({residuals}, {names[-1]}):", p.finish(p.block))],
        [
            "@jax.custom_vjp",
            indented(f"def {name}({parameters}):", [documentation, f"return {first}({parameters})[0]"]),
        ],
        [f"{name}.defvjp({first}, {second})"],
    ]
    return "\n\n\n".join(map("\n".join, definitions))


def _bind_sizes(p: Printer) -> None:
    """Gives each symbolic size a variable again, with the name that it has in the forward pass."""
    for rule in sizes.definitions([param.type for param in p.function.body.params]):
        p.write(f"{p.size_names[rule.name]} = {p.measured(rule)}")


def _passes(p: Printer, results: list[Value]) -> tuple[list[Op[Any]], list[Op[Any]]]:
    """Whatever the results can do without, such as a derivative's factor, belongs to the backward pass."""
    needed, forward = set(results), set[Op[Any]]()
    for op in reversed(p.function.body.ops):
        may_have_effects = OPS[op.name].has_effect or (p.file.has_effects and (op.regions or op.name == "call"))
        if not needed.isdisjoint(op.outputs) or (may_have_effects and not (op.span and op.span.backward)):
            needed.update(op.uses)
            forward.add(op)
    ops = p.function.body.ops
    return [op for op in ops if op in forward], [op for op in ops if op not in forward]

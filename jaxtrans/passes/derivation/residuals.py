"""Lets a backward loop compute a cheap residual again from those that it has anyway, in place of a stack of them.

roots, halves = scan(lambda x: (root, 0.5 / root))              roots = scan(lambda x: root)
scan(lambda root, half: ..., roots, halves)             ->      scan(lambda root: ... 0.5 / root ..., roots)
"""

from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Global, Module, Op, Region, Value
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.meaning.costs import DIVISION_COST
from jaxtrans.ir.ops import VIEWS
from jaxtrans.ir.roles import role_name
from jaxtrans.simplify.dead_code import remove_dead_code


def with_cheap_residuals_recomputed(module: Module) -> Module:
    return remove_dead_code(module.with_bodies(_recomputed))


def _recomputed(region: Region) -> Region:
    ops: list[Op[Any]] = []
    stacked_by: dict[Value, Op[Any]] = {}
    for op in region.ops:
        op = replace(op, regions=tuple(map(_recomputed, op.regions))) if is_control_flow(op) else op
        if op.name == "scan" and op.span and op.span.backward:
            for forward in dict.fromkeys(stacked_by[x] for x in op.inputs[op.attrs.carries :] if x in stacked_by):
                op = _reading_less(forward, op)
        elif op.name == "scan":
            stacked_by.update(dict.fromkeys(op.outputs[op.attrs.carries :], op))
        ops.append(op)
    return replace(region, ops=tuple(ops))


def _reading_less(forward: Op[Any], backward: Op[Any]) -> Op[Any]:
    """The rows that it no longer needs stay as parameters that nothing reads."""
    (step,), (body,), count = forward.regions, backward.regions, forward.attrs.carries
    row_of = dict(zip(backward.inputs[backward.attrs.carries :], body.params[backward.attrs.carries :]))
    stacks = [*zip(step.params[count:], forward.inputs[count:]), *zip(step.results[count:], forward.outputs[count:])]
    # What stands in the backward step for a value of the forward one.
    known = {value: row_of[stack] for value, stack in stacks if stack in row_of} | {x: x for x in step.captures}
    copies: list[Op[Any]] = []
    for op in filter(_is_cheap, step.ops):
        if op.output in known and all(x in known or isinstance(x, Global) for x in op.inputs):
            row = known[op.output]
            row.name = None
            copies.append(replace(op, inputs=tuple(known.get(x, x) for x in op.inputs), outputs=(row,)))
    computed = {op.output for op in copies}
    params = tuple(Value(x.type) if x in computed else x for x in body.params)
    return replace(backward, regions=(Region(params, (*copies, *body.ops), body.results),))


def _is_cheap(op: Op[Any]) -> bool:
    """And no value of the user's, who would look for it among the residuals."""
    kind = OPS[op.name]
    is_quick = op.name in VIEWS or (kind.elementwise and kind.element_cost <= DIVISION_COST)
    return is_quick and len(op.outputs) == 1 and op.output.name in (None, role_name(op))

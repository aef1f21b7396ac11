"""Makes a function's backward pass give its own contribution to a cotangent, which its caller then adds.

    def f_backward(x, d_y, d_x):                   def f_backward(x, d_y):
        return d_x + a(d_y) + b(d_y)       ->          return a(d_y) + b(d_y)
                                                   d_x = d_x + f_backward(x, d_y)

JAX adds each term to the total as it arises. The first call has no total yet, and would need a function of its own.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Module, Op, Region, Value
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.nodes import Routine
from jaxtrans.passes.structure.invocations import Invocation, invocations


def with_own_contributions(module: Module, routines: Collection[Routine]) -> Module:
    """For the backward passes of these routines."""

    def changed(region: Region) -> Region:
        ops = [replace(op, regions=tuple(map(changed, op.regions))) if is_control_flow(op) else op for op in region.ops]
        uses = Counter([*(value for op in ops for value in op.uses), *region.results])
        slots = [[op] for op in ops]
        for each in invocations(ops, may_reorder=False)[1].walk():
            if each.backward and each.routine in routines and len(each.places) < len(ops):
                _move_totals_out(slots, each, uses)
        return replace(region, ops=tuple(op for slot in slots for op in slot))

    return module.with_bodies(changed)


def _move_totals_out(slots: Sequence[list[Op[Any]]], call: Invocation, uses: Counter[Value]) -> None:
    """Each slot has the ops that stand in the place of one of the region's."""
    own = [(place, op) for place in call.places for op in slots[place]]
    defined = {value for _, op in own for value in op.outputs}
    inner_uses = Counter(value for _, op in own for value in op.uses)
    users = {value: (place, op) for place, op in own for value in op.inputs}
    for total, (place, first) in list(users.items()):
        if total in defined or inner_uses[total] != 1 or not _adds_to(first, total) or first not in slots[place]:
            continue
        chain = [(place, first)]
        while uses[(end := chain[-1][1].output)] == 1 and end in users and _adds_to(users[end][1], end):
            chain.append(users[end])
        term = next(x for x in first.inputs if x is not total)
        if inner_uses[end] or term not in defined or any(op not in slots[place] for place, op in chain):
            continue
        steps = [[] if first.name == "add" else [Op("neg", (term,), (Value(term.type),), None, (), first.span)]]
        running = steps[0][0].output if steps[0] else term
        for (_, before), (_, op) in itertools.pairwise(chain):
            inputs = tuple(running if x is before.output else x for x in op.inputs)
            steps.append([replace(op, inputs=inputs, outputs=(Value(end.type, op.output.name),))])
            running = steps[-1][0].output
        for (place, op), new in zip(chain, steps):
            position = slots[place].index(op)
            slots[place][position : position + 1] = new
        span = first.span and replace(first.span, stack=call.callers)
        slots[call.stop - 1].append(Op("add", (total, running), (end,), None, (), span))


def _adds_to(op: Op[Any], total: Value) -> bool:
    """Whether it adds or subtracts something else of the same type."""
    if op.name not in ("add", "sub") or op.inputs[0] is op.inputs[1] or any(x.type != total.type for x in op.inputs):
        return False
    return total.dtype.is_inexact and (op.name == "add" or op.inputs[0] is total)

"""Reads an element of an array again wherever it is used, so that it prints as `m[2, 0]` and needs no variable."""

from dataclasses import replace
from typing import Any

from jaxtrans.ir import Module, Op, Region, Value
from jaxtrans.ir.ops import OPS


def with_elements_at_their_uses(module: Module) -> Module:
    return module.with_bodies(_repeated)


def _repeated(region: Region) -> Region:
    producers = {value: op for op in region.ops for value in op.outputs}
    # An array that may be updated in place would have to be copied for a later read.
    changed = {x for op in region.ops if op.name in ("put", "update_slice") for x in op.inputs[:1]}
    changed |= {x for op in region.ops if op.regions or op.name == "call" for x in op.inputs}
    reads: dict[Value, tuple[Op[Any], Op[Any]]] = {}
    for op in region.ops:
        window = producers.get(op.inputs[0]) if op.name == "reshape" and not op.output.shape else None
        if window and window.name == "slice" and not op.output.name and window.inputs[0] not in changed:
            reads[op.output] = window, op
    ops: list[Op[Any]] = []

    def read_again(value: Value, user: Op[Any]) -> Value:
        window, element = reads[value]
        part, copy = Value(window.output.type), Value(value.type)
        ops.append(replace(window, outputs=(part,), span=user.span))
        ops.append(replace(element, inputs=(part,), outputs=(copy,), span=user.span))
        return copy

    for op in region.ops:
        if op.regions:
            op = replace(op, regions=tuple(map(_repeated, op.regions)))
        elif OPS[op.name].elementwise or op.name in ("put", "stack"):
            op = replace(op, inputs=tuple(read_again(x, op) if x in reads else x for x in op.inputs))
        ops.append(op)
    return replace(region, ops=_without_unread(ops, region, {op for pair in reads.values() for op in pair}))


def _without_unread(ops: list[Op[Any]], region: Region, originals: set[Op[Any]]) -> tuple[Op[Any], ...]:
    needed, kept = set(region.results), []
    for op in reversed(ops):
        if op not in originals or op.output in needed:
            needed.update(op.uses)
            kept.append(op)
    return tuple(reversed(kept))

"""Moves work that is the same in every iteration out of loops."""

from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Module, Op, Region

_LOOPS = ("while", "for", "scan")

# These are buffers that the loop fills, which could not be updated in place if they were shared; or may have effects.
_STAYS = ("empty", "broadcast", "call")


def hoist_invariants(module: Module) -> Module:
    """`module` with loop-invariant ops computed before their loops. No op can fail, so a loop may run zero times."""
    return module.with_bodies(_hoisted)


def _hoisted(region: Region) -> Region:
    ops: list[Op[Any]] = []
    for op in region.ops:
        regions = [_hoisted(inner) for inner in op.regions]
        if op.name in _LOOPS:
            regions = [_extract(inner, op, ops) for inner in regions]
        ops.append(replace(op, regions=tuple(regions)) if regions else op)
    return replace(region, ops=tuple(ops))


def _extract(body: Region, loop: Op[Any], before: list[Op[Any]]) -> Region:
    varying, kept = set(body.params), []
    for op in body.ops:
        stays = op.regions or op.name in _STAYS or OPS[op.name].has_effect
        if stays or not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
            kept.append(op)
        else:
            # A derivative inside a forward loop does not start the function's backward pass.
            is_forward = op.span and op.span.backward and loop.span and not loop.span.backward
            before.append(replace(op, span=loop.span) if is_forward else op)
    return replace(body, ops=tuple(kept))

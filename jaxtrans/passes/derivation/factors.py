"""Computes a derivative's cheap factors where the backward pass uses them. JAX computes them in the forward pass.

    root = sqrt(s); half = 0.5 / root                root = sqrt(s)
    ...                                     ->       ...
    d_s = d_root * half                              d_s = d_root * (0.5 / root)

An op moves only if the backward pass then keeps no more arrays, and no larger ones, than it did.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Global, Module, Op, Region, Span, Value
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.dims import is_at_most
from jaxtrans.ir.nodes import CallSite
from jaxtrans.ir.ops import VIEWS
from jaxtrans.simplify.dead_code import remove_dead_code


def with_factors_beside_their_uses(module: Module) -> Module:
    return remove_dead_code(module.with_bodies(_sunk))


def _is_backward(op: Op[Any]) -> bool:
    return bool(op.span and op.span.backward)


def _sunk(region: Region) -> Region:
    ops = [replace(op, regions=tuple(map(_sunk, op.regions))) if is_control_flow(op) else op for op in region.ops]
    ops = _with_views_for_each_pass(ops)
    users = defaultdict[Value, list[Op[Any]]](list)
    for op in ops:
        for value in op.uses:
            users[value].append(op)
    # For each op that moves, the op of the backward pass that it goes in front of.
    anchors: dict[Op[Any], Op[Any]] = {}
    places, results = {op: place for place, op in enumerate(ops)}, set(region.results)
    kept = {*region.params, *region.captures, *(value for op in filter(_is_backward, ops) for value in op.uses)}
    for op in reversed(ops):
        if not _is_factor(op) or op.output in results:
            continue
        own = [anchors.get(user, user) for user in users[op.output]]
        further = {x for x in op.inputs if not isinstance(x, Global) and x not in kept}
        is_no_dearer = len(further) <= 1 and all(is_at_most(x.type.size, op.output.type.size) for x in further)
        if own and all(map(_is_backward, own)) and is_no_dearer and (op.output.name or _belong_together(op, own)):
            anchors[op] = min(own, key=places.__getitem__)
            kept |= further
    before = defaultdict[Op[Any], list[Op[Any]]](list)
    for op in filter(anchors.__contains__, ops):
        # A named one is a cotangent that equals a factor, since the loss's own is 1.
        own_span = op.span and replace(op.span, backward=True) if op.output.name else None
        before[anchors[op]].append(replace(op, span=own_span or anchors[op].span))
    return replace(region, ops=tuple(each for op in ops if op not in anchors for each in (*before[op], op)))


def _with_views_for_each_pass(ops: list[Op[Any]]) -> list[Op[Any]]:
    """The backward pass gets copies of the views that both use, which can then move."""
    copies: dict[Value, Value] = {}
    changed = []
    for op in ops:
        if _is_backward(op) and not op.regions:
            op = replace(op, inputs=tuple(copies.get(x, x) for x in op.inputs))
        changed.append(op)
        if op.name in ("reshape", "transpose") and _is_factor(op) and op.inputs[0].name:
            copies[op.output] = Value(op.output.type)
            changed.append(replace(op, outputs=(copies[op.output],)))
    return changed


def _is_factor(op: Op[Any]) -> bool:
    """What the user has named is part of the function, even if only its derivative reads it."""
    is_cheap = len(op.outputs) == 1 and (OPS[op.name].elementwise or op.name in VIEWS)
    return is_cheap and op.span is not None and not op.span.backward and (op.output.name or "d_").startswith("d_")


def _belong_together(op: Op[Any], users: list[Op[Any]]) -> bool:
    """Whether they are all of one call of the function that made `op`. A factor that calls share stays outside them."""
    callers = {tuple(_calls_outside_jax(user.span)[:-1]) for user in users if user.span}
    innermost = {site.routine for each in (op, *users) if each.span for site in _calls_outside_jax(each.span)[-1:]}
    return len(callers) == 1 and len(innermost) <= 1


def _calls_outside_jax(span: Span) -> list[CallSite]:
    return [site for site in span.stack if site.routine.owner != "jax"]

"""Turns the transpose of indexing, which JAX writes as a sum of padded parts, into updates.

d_m = pad(a, at=(2, 0)) + pad(-b, at=(1, 1)) + pad(c, at=(2, 0))      ->      d_m = zeros((3, 3))
                                                                              d_m[2, 0] = a + c
                                                                              d_m[1, 1] = -b
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Constant, Module, Op, Region, Type, Value, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.nodes import Routine
from jaxtrans.ir.types import I32, without_units
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier


class _Placed(NamedTuple):
    """An array of zeros, but for one part."""

    part: Value
    corner: tuple[int, ...]


def with_updates(module: Module, supports: Callable[[Op[Any]], bool], whole: Collection[Routine]) -> Module:
    """What one of the `whole` routines has padded is not taken apart outside it."""
    row, rows, index = Value(Type((1,), I32)), Value(Type((3,), I32)), Constant(0, I32)
    needed: list[Op[Any]] = [
        Op("update_slice", (rows, row, index), (rows,), a.UpdateSlice((0,), "inside", combine="add")),
        Op("put", (rows, index, index), (rows,), a.Put(0, "inside", combine="add")),
    ]
    if not all(map(supports, needed)):
        return module
    module = remove_dead_code(rewrite(module, functools.partial(_as_update, whole), Simplifier))
    return remove_dead_code(rewrite(module.with_bodies(_with_elements_merged), None, Simplifier))


def _as_update(whole: Collection[Routine], b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    assert isinstance(b, Simplifier)
    if op.name not in ("add", "sub") or not (op.span and op.span.backward and op.output.dtype.is_inexact):
        return None
    first, second = op.inputs
    around = {site.routine for site in op.span.stack}

    def is_returned(value: Value) -> bool:
        maker = b.match(value, "pad", "reshape", "put", "update_slice")
        stack = maker.span.stack if maker and maker.span else ()
        return any(site.routine in whole and site.routine not in around for site in stack)

    for total, term in [(first, second), (second, first)] if op.name == "add" else [(first, second)]:
        # A backward pass starts each sum from zero.
        if b.is_all(term, 0) and total.type == op.output.type:
            return [total]
        if (
            term.type == op.output.type
            and not (is_returned(term) or is_returned(total))
            and (updated := _updated(b, total, term, op.name))
        ):
            return [updated]
    return None


def _updated(b: Simplifier, total: Value, term: Value, combine: str) -> Value | None:
    """`total` with `term` added or subtracted where that is not zero, if it is known where."""
    scattered = b.match(term, "put", "update_slice")
    if scattered and scattered.attrs.combine == "add" and b.is_all(scattered.inputs[0], 0):
        inputs = [_as_base(b, total, term.type), *scattered.inputs[1:]]
        return b.op(scattered.name, inputs, term.type, replace(scattered.attrs, combine=combine))
    placed = _placed(b, term)
    return placed and _update(b, _as_base(b, total, term.type), placed, combine)


def _as_base(b: Simplifier, total: Value, type_: Type) -> Value:
    """The first part of a sum is written like the later ones."""
    placed = _placed(b, total) if total.type == type_ else None
    if placed is None:
        return b.broadcast(total, type_.shape)
    base = _update(b, b.full(type_, 0), placed, "add")
    base.name = base.name or total.name
    return base


def _update(b: Simplifier, base: Value, placed: _Placed, combine: Any) -> Value:
    part = placed.part
    if opposite := _without_negation(b, part):
        part, combine = opposite, "sub" if combine == "add" else "add"
    attrs = a.UpdateSlice(tuple(range(len(base.shape))), "inside", combine=combine)
    return b.op("update_slice", [base, part, *(Constant(start, I32) for start in placed.corner)], base.type, attrs)


def _without_negation(b: Simplifier, value: Value) -> Value | None:
    """Its opposite, if it is `-x`, perhaps reshaped or times a constant."""
    op = b.match(value, "neg", "reshape", "broadcast", "mul")
    if op is None or op.name == "neg":
        return op.inputs[0] if op else None
    *factors, operand = op.inputs
    opposite = _without_negation(b, operand) if all(isinstance(x, Constant) for x in factors) else None
    return opposite and b.op(op.name, [*factors, opposite], value.type)


def _placed(b: Simplifier, value: Value) -> _Placed | None:
    """Through further paddings, and through axes of length 1, as for `m[2][0]`."""
    op = b.match(value, "pad", "reshape")
    if op is None or not op.inputs[0].type.is_static or not value.type.is_static:
        return None
    source = op.inputs[0]
    inner = _placed(b, source)
    if op.name == "pad":
        if not b.is_all(op.inputs[1], 0) or any(op.attrs.interior) or min(op.attrs.low + op.attrs.high) < 0:
            return None
        part, corner = inner or _Placed(source, (0,) * len(source.shape))
        return _Placed(part, tuple(start + low for start, low in zip(corner, op.attrs.low)))
    if inner is None or without_units(source.shape) != without_units(value.shape):
        return None
    kept = iter([pair for pair, whole in zip(zip(inner.corner, inner.part.shape), source.shape) if whole != 1])
    axes = [(0, 1) if size == 1 else next(kept) for size in value.shape]
    return _Placed(b.reshape(inner.part, [size for _, size in axes]), tuple(start for start, _ in axes))


def _with_elements_merged(region: Region) -> Region:
    """Within one function, all that is added to one element of an array is added at once."""
    ops = [replace(op, regions=tuple(map(_with_elements_merged, op.regions))) for op in region.ops]
    uses = Counter([*(value for op in ops for value in op.uses), *region.results])
    producers = {value: op for op in ops for value in op.outputs}
    chains: dict[Value, list[Op[Any]]] = {}
    for op in filter(_function_of_element_update, ops):
        before = chains.get(op.inputs[0]) if uses[op.inputs[0]] == 1 else None
        is_continued = before and _function_of_element_update(before[-1]) == _function_of_element_update(op)
        chains[op.output] = chains.pop(op.inputs[0]) if is_continued else []
        chains[op.output].append(op)
    merged = {chain[-1]: _merged(chain, producers.get(chain[0].inputs[0])) for chain in chains.values() if chain[1:]}
    return replace(region, ops=tuple(each for op in ops for each in merged.get(op, [op])))


def _function_of_element_update(op: Op[Any]) -> Hashable:
    """None for any other op, and inside a Python loop, whose steps have to stay alike."""
    is_update = op.name == "put" and op.attrs.combine in ("add", "sub") and op.attrs.bounds == "inside"
    if not (
        is_update
        and op.span
        and op.span.backward
        and all(isinstance(x, Constant) and not x.shape for x in op.inputs[2:])
    ):
        return None
    is_element = len(op.inputs[2:]) == len(op.output.shape)
    return ("in", op.span.stack[:-1]) if is_element and all(site.loop is None for site in op.span.stack) else None


def _merged(chain: Sequence[Op[Any]], origin: Op[Any] | None) -> list[Op[Any]]:
    """The ops in the place of the chain's last one. `origin` makes the array that it starts from."""
    by_element: dict[tuple[int, ...], list[Op[Any]]] = {}
    for op in chain:
        by_element.setdefault(tuple(int(x.array) for x in op.inputs[2:] if isinstance(x, Constant)), []).append(op)
    fill = origin.inputs[0] if origin and origin.name == "broadcast" else None
    starts_from_zeros, b, last = isinstance(fill, Constant) and not fill.array.any(), Builder(), chain[-1]
    b.span = last.span

    def added(total: Value, op: Op[Any]) -> Value:
        return b.elementwise(op.attrs.combine, total, op.inputs[1])

    def build() -> list[Value]:
        array = chain[0].inputs[0]
        for _, updates in sorted(by_element.items()):
            first, *rest = sorted(updates, key=lambda op: op.attrs.combine == "sub")
            start = first.inputs[1] if first.attrs.combine == "add" else b.elementwise("neg", first.inputs[1])
            attrs = replace(first.attrs, combine="set" if starts_from_zeros else "add")
            array = b.op("put", [array, functools.reduce(added, rest, start), *first.inputs[2:]], array.type, attrs)
            array.name = last.output.name
        return []

    *ops, final = b.region((), build).ops
    return [*ops, replace(final, outputs=last.outputs)]

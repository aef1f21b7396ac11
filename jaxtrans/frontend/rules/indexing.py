"""Rules for gather, scatter and dynamic slices. What NumPy's indexing can say becomes `take` or `put`."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.frontend.rules.shapes import iota_along
from jaxtrans.frontend.values import ints_of, shape_of
from jaxtrans.ir import Builder, Constant, Dim, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import product
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.simplify.indexing import is_within

_BOUNDS: dict[GatherScatterMode, a.Bounds] = {
    GatherScatterMode.CLIP: "clip",
    GatherScatterMode.FILL_OR_DROP: "drop",
    GatherScatterMode.PROMISE_IN_BOUNDS: "promise",
}


def _bounds(mode: GatherScatterMode) -> a.Bounds:
    if mode not in _BOUNDS:
        raise CannotTranslateError(f"indexing in the mode {mode}")
    return _BOUNDS[mode]


def _starts(step: Step, axes: a.Ints, batching: a.Ints, index_batching: a.Ints) -> dict[int, Value]:
    """For each addressed axis of the operand, where its windows start, in the shape of the index array's batch."""
    b, indices = step.builder, step.inputs[1]
    batch = indices.shape[:-1]
    starts = {axis: b.reshape(b.slice_axis(indices, len(batch), k, k + 1), batch) for k, axis in enumerate(axes)}
    for axis, along in zip(batching, index_batching):
        starts[axis] = b.broadcast(iota_along(b, batch, along, I32), batch)
    return dict(sorted(starts.items()))


def _gathered_together(rank: int, indexed: Sequence[int]) -> tuple[list[int], int]:
    """An order of all axes in which the indexed ones are adjacent, and the place of the first."""
    if indexed[-1] - indexed[0] == len(indexed) - 1:
        return list(range(rank)), indexed[0]
    return [*indexed, *(axis for axis in range(rank) if axis not in indexed)], 0


def _rearranged(b: Builder, x: Value, labels: Sequence[Hashable], wanted: Sequence[Hashable], shape: Shape) -> Value:
    """`x`, whose axes have `labels`, with those in the `wanted` order. An axis on one side only has size 1."""
    shared = [label for label in labels if label in wanted]
    x = b.reshape(x, [size for label, size in zip(labels, x.shape) if label in wanted])
    return b.reshape(b.transpose(x, [shared.index(label) for label in wanted if label in shared]), shape)


def _outer_labels(rank: int, window_positions: a.Ints, window_axes: Sequence[int]) -> list[Hashable]:
    """Labels for a gather's result or a scatter's updates: an operand's axis, or ("batch", k)."""
    windows, batch = iter(window_axes), iter(range(rank))
    return [next(windows) if position in window_positions else ("batch", next(batch)) for position in range(rank)]


def _taken_labels(order: Sequence[int], first: int, count: int, batch_rank: int) -> list[Hashable]:
    return [*order[:first], *(("batch", k) for k in range(batch_rank)), *order[first + count :]]


def _gather(
    step: Step,
    dimension_numbers: Any,
    slice_sizes: Any,
    unique_indices: bool,
    indices_are_sorted: bool,
    mode: GatherScatterMode,
    fill_value: Any = None,
) -> Results:
    bounds, (x, indices) = _bounds(mode), step.inputs
    if bounds == "drop" and x.dtype.kind == "key":
        raise CannotTranslateError('reading PRNG keys with mode="fill"; use mode="clip"')
    fill = np.asarray(fill_value).astype(x.dtype.numpy).item() if bounds == "drop" else None
    offset, collapsed, start_map, batching, index_batching = map(ints_of, dimension_numbers)
    attrs = a.Gather(offset, collapsed, start_map, batching, index_batching, shape_of(slice_sizes), bounds, fill)
    if (0 in step.type.shape or 0 in x.shape) and x.dtype.kind != "key":
        return step.builder.full(step.type, fill or 0)
    return _simple_gather(step, attrs, indices.shape[:-1]) or step.emit("gather", attrs)


def _simple_gather(step: Step, gather: a.Gather, batch: Shape) -> Value | None:
    b, x = step.builder, step.inputs[0]
    starts = _starts(step, gather.start_index_map, gather.operand_batching_dims, gather.start_indices_batching_dims)
    indexed: dict[int, Value] = {}
    for axis, size in enumerate(gather.slice_sizes):
        start = starts.get(axis, Constant(0, I32))
        known = b.uniform(start)
        if known and (b.is_all(known, 0) or is_within(b, known, x.shape[axis] - size)):
            x = b.slice_axis(x, axis, int(known.array), int(known.array) + size)
        elif size == 1:
            indexed[axis] = start
        elif gather.bounds != "drop" and product(batch) == 1:
            window = a.DynamicSlice((axis,), (size,))
            x = b.op("dynamic_slice", [x, b.reshape(start, ())], Type(replaced(x.shape, axis, size), x.dtype), window)
        elif gather.bounds == "drop" or size != x.shape[axis]:
            return None
    rank, shape = len(x.shape), step.type.shape
    dropped = gather.collapsed_slice_dims + gather.operand_batching_dims
    wanted = _outer_labels(len(shape), gather.offset_dims, [axis for axis in range(rank) if axis not in dropped])
    if not indexed:
        unrepeated = tuple(size if position in gather.offset_dims else 1 for position, size in enumerate(shape))
        return b.broadcast(b.reshape(x, unrepeated), shape)
    order, first = _gathered_together(rank, list(indexed))
    taken = b.take(b.transpose(x, order), list(indexed.values()), a.Take(first, gather.bounds, fill=gather.fill))
    return _rearranged(b, taken, _taken_labels(order, first, len(indexed), len(batch)), wanted, shape)


def _scatter(combine: a.Combine) -> Rule:
    def rule(
        step: Step,
        dimension_numbers: Any,
        indices_are_sorted: bool,
        unique_indices: bool,
        mode: GatherScatterMode,
        update_jaxpr: Any = None,
        update_consts: Sequence[Any] = (),
    ) -> Results:
        if any(0 in x.shape for x in step.inputs[::2]):
            return step.inputs[0]
        bounds: a.Bounds = "clip" if _bounds(mode) == "clip" else "drop"
        window, inserted, axes, batching, index_batching = map(ints_of, dimension_numbers)
        numbers = window, inserted, axes, batching, index_batching
        if combine == "set" and update_jaxpr is not None:
            region = step.translator.region(version.closed(update_jaxpr, update_consts))
            if region.results != region.params[1:]:
                return step.emit("scatter", a.Scatter(*numbers, bounds, "apply", unique_indices), regions=[region])
        attrs = a.Scatter(*numbers, bounds, combine, unique_indices)
        return _simple_scatter(step, attrs, combine, indices_are_sorted) or step.emit("scatter", attrs)

    return rule


def _simple_scatter(step: Step, scatter: a.Scatter, combine: a.Combine, is_sorted: bool) -> Value | None:
    b, (x, indices, updates) = step.builder, step.inputs
    batch, rank = indices.shape[:-1], len(x.shape)
    dropped = scatter.inserted_window_dims + scatter.operand_batching_dims
    labels = _outer_labels(len(updates.shape), scatter.update_window_dims, [k for k in range(rank) if k not in dropped])
    sizes: dict[Hashable, Dim] = dict(zip(labels, updates.shape))
    window = [sizes.get(axis, 1) for axis in range(rank)]
    batching = scatter.operand_batching_dims, scatter.scatter_indices_batching_dims
    given = _starts(step, scatter.scatter_dims_to_operand_dims, *batching)
    starts = {axis: given.get(axis, b.full(Type(batch, I32), 0)) for axis in range(rank)}
    is_inside = {
        axis: b.is_all(start, 0) or is_within(b, start, x.shape[axis] - window[axis]) for axis, start in starts.items()
    }
    cannot_drop = {axis: scatter.bounds == "clip" or is_inside[axis] for axis in starts}
    is_whole = {axis: window[axis] == x.shape[axis] and cannot_drop[axis] for axis in starts}
    indexed = [axis for axis in starts if not is_whole[axis] or (axis in given and window[axis] == 1)]
    if indexed and all(window[axis] == 1 for axis in indexed):
        order, first = _gathered_together(rank, indexed)
        if combine == "set" and order != sorted(order):
            put = a.Put(indexed[0], scatter.bounds, unique=scatter.unique)
            return _put_across(b, x, updates, labels, {axis: starts[axis] for axis in indexed}, put)
        wanted = _taken_labels(order, first, len(indexed), len(batch))
        rows = _rearranged(b, updates, labels, wanted, tuple(sizes.get(label, 1) for label in wanted))
        moved, in_runs = b.transpose(x, order), is_sorted and not scatter.unique and combine != "set"
        put = a.Put(first, scatter.bounds, combine=combine, unique=scatter.unique, in_runs=in_runs)
        result = b.op("put", [moved, rows, *(starts[axis] for axis in indexed)], moved.type, put)
        return b.transpose(result, [order.index(axis) for axis in range(rank)])
    if product(batch) == 1 and all(cannot_drop.values()):
        inputs = [x, b.reshape(updates, window), *(b.reshape(start, ()) for start in starts.values())]
        return b.op("update_slice", inputs, x.type, a.UpdateSlice(tuple(starts), combine=combine))
    return None


def _put_across(
    b: Builder, x: Value, updates: Value, labels: Sequence[Hashable], starts: dict[int, Value], put: a.Put
) -> Value:
    """`x[i, :, j] = updates` as `x[i, arange(n), j] = updates`, which unlike a transposition leaves `x` in place."""
    batch, spanned = starts[put.axis].shape, range(put.axis, max(starts) + 1)
    between = [axis for axis in spanned if axis not in starts]
    lengths = tuple(x.shape[axis] for axis in between)
    places = {axis: b.reshape(start, batch + (1,) * len(between) if batch else ()) for axis, start in starts.items()}
    places |= {axis: iota_along(b, lengths, k, I32) for k, axis in enumerate(between)}
    wanted = [
        *range(put.axis),
        *(("batch", k) for k in range(len(batch))),
        *between,
        *range(spanned.stop, len(x.shape)),
    ]
    rows = _rearranged(b, updates, labels, wanted, x.shape[: put.axis] + batch + lengths + x.shape[spanned.stop :])
    return b.op("put", [x, rows, *(places[axis] for axis in spanned)], x.type, put)


def _dynamic_slice(step: Step, slice_sizes: Any) -> Results:
    return step.emit("dynamic_slice", a.DynamicSlice(tuple(range(len(slice_sizes))), shape_of(slice_sizes)))


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": _scatter("set"),
    "scatter-add": _scatter("add"),
    "scatter-sub": _scatter("sub"),
    "scatter-mul": _scatter("mul"),
    "scatter-min": _scatter("min"),
    "scatter-max": _scatter("max"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda step: step.emit("update_slice", a.UpdateSlice(tuple(range(len(step.type.shape))))),
}

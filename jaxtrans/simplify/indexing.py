"""Simplifications of indexing: they find Python's negative indices again, and prove indices to be in range."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Constant, Dim, Op, Type, Value, broadcast_shapes
from jaxtrans.ir import attrs as a
from jaxtrans.ir.shapes import taken_shape
from jaxtrans.simplify.algebra import Simplification, holds_every_value
from jaxtrans.simplify.facts import FactBuilder


def is_within(b: FactBuilder, index: Value, last: Dim) -> bool:
    """Whether `index` is known to lie between 0 and `last`."""
    known = b.range_of(index)
    return known is not None and known[0] >= 0 and isinstance(last, int) and known[1] <= last


def _is_size(b: FactBuilder, value: Value, size: Dim) -> bool:
    if isinstance(size, int):
        return b.is_all(value, size)
    converted = b.match(value, "convert")
    dimension = b.match(converted.inputs[0] if converted else value, "dimension")
    return dimension is not None and dimension.attrs.size == size


def _before_wrapping(b: FactBuilder, index: Value, size: Dim) -> Value | None:
    """The `i` of which `index` is `where(i < 0, i + size, i)`."""
    if outer := b.match(index, "reshape", "broadcast", "convert"):
        if outer.name == "convert" and not holds_every_value(index.dtype, outer.inputs[0].dtype):
            return None
        inner = _before_wrapping(b, outer.inputs[0], size)
        return inner and b.op(outer.name, [inner], index.type)
    if choice := b.match(index, "where"):
        test, shifted, plain = b.match(choice.inputs[0], "lt"), b.match(choice.inputs[1], "add"), choice.inputs[2]
        if test and shifted and test.inputs[0] is shifted.inputs[0] is plain:
            return plain if b.is_all(test.inputs[1], 0) and _is_size(b, shifted.inputs[1], size) else None
    return None


def _tightened(
    b: FactBuilder, attrs: Any, indices: Sequence[Value], sizes: Sequence[Dim], windows: Sequence[Dim]
) -> tuple[Any, list[Value]]:
    """The attributes and indices with all that is known moved into `bounds` and `wrap`."""
    if all(is_within(b, index, size - window) for index, size, window in zip(indices, sizes, windows)):
        return replace(attrs, bounds="inside", wrap=False), list(indices)
    if attrs.wrap or attrs.bounds == "inside":
        return attrs, list(indices)
    plain = [_before_wrapping(b, index, size) for index, size in zip(indices, sizes)]
    if any(plain) and all(new or (b.range_of(old) or (-1,))[0] >= 0 for new, old in zip(plain, indices)):
        return replace(attrs, wrap=True), [new or old for new, old in zip(plain, indices)]
    return attrs, list(indices)


def _unbroadcast_indices(b: FactBuilder, indices: Sequence[Value]) -> list[Value]:
    """Indices broadcast against each other, so each may shrink for as long as the others give the shape."""
    kept, shape = list(indices), broadcast_shapes(index.shape for index in indices)
    for position, index in enumerate(indices):
        trial = [*kept[:position], b.unbroadcast(index), *kept[position + 1 :]]
        if broadcast_shapes(index.shape for index in trial) == shape:
            kept = trial
    return kept


def _changed(b: FactBuilder, op: Op[Any], inputs: Sequence[Value], attrs: object) -> Value | None:
    if attrs == op.attrs and len(inputs) == len(op.inputs) and all(new is old for new, old in zip(inputs, op.inputs)):
        return None
    return b.op(op.name, inputs, op.output.type, attrs)


def _take(b: FactBuilder, op: Op[a.Take]) -> Value | None:
    x, *indices = op.inputs
    axis = op.attrs.axis
    attrs, indices = _tightened(b, op.attrs, _unbroadcast_indices(b, indices), x.shape[axis:], [1] * len(indices))
    if attrs.bounds == "inside":
        attrs = replace(attrs, fill=None)
    if attrs.bounds != "drop" and (scalar := b.uniform(x)):
        return scalar
    if attrs.bounds == "inside" and all(isinstance(index, Constant) and not index.shape for index in indices):
        for offset, index in enumerate(indices):
            x = _constant_window(b, x, axis + offset, index, 1)
        return b.reshape(x, op.output.shape)
    return _changed(b, op, [x, *indices], attrs)


def _put(b: FactBuilder, op: Op[a.Put]) -> Value | None:
    x, updates, *indices = op.inputs
    if 0 in taken_shape(x, indices, op.attrs.axis):
        return x
    sizes = x.shape[op.attrs.axis :]
    attrs, indices = _tightened(b, op.attrs, _unbroadcast_indices(b, indices), sizes, [1] * len(indices))
    return _changed(b, op, [x, b.unbroadcast(updates), *indices], attrs)


def _constant_window(b: FactBuilder, x: Value, axis: int, start: Value, size: Dim) -> Value:
    assert isinstance(start, Constant)
    return b.slice_axis(x, axis, int(start.array), int(start.array) + size)


def _settled(start: Value, attrs: Any, size: Dim, window: Dim) -> Value:
    """A constant start, wrapped and clamped now."""
    if not (isinstance(start, Constant) and isinstance(size, int) and isinstance(window, int)):
        return start
    given = int(start.array)
    place = min(max(given + size if attrs.wrap and given < 0 else given, 0), size - window)
    return start if place == given else Constant(place, start.dtype)


def _dynamic_slice(b: FactBuilder, op: Op[a.DynamicSlice]) -> Value | None:
    x, *starts = op.inputs
    if scalar := b.uniform(x):
        return scalar
    moving = []
    for axis, window, start in zip(op.attrs.axes, op.attrs.sizes, starts):
        if window == x.shape[axis]:
            continue
        start = _settled(start, op.attrs, x.shape[axis], window)
        if isinstance(start, Constant) and (is_within(b, start, x.shape[axis] - window) or b.is_all(start, 0)):
            x = _constant_window(b, x, axis, start, window)
        else:
            moving.append((axis, window, start))
    if not moving:
        return x
    axes, windows, indices = zip(*moving)
    narrowed = replace(op.attrs, axes=axes, sizes=windows)
    attrs, starts = _tightened(b, narrowed, indices, [x.shape[axis] for axis in axes], windows)
    return _changed(b, op, [x, *starts], attrs)


def _update_slice(b: FactBuilder, op: Op[a.UpdateSlice]) -> Value | None:
    x, update, *starts = op.inputs
    if 0 in update.shape:
        return x
    moving = [(axis, start) for axis, start in zip(op.attrs.axes, starts) if update.shape[axis] != x.shape[axis]]
    if not moving:
        return update if op.attrs.combine == "set" else b.elementwise(op.attrs.combine, x, update)
    axes = tuple(axis for axis, _ in moving)
    sizes, windows = [x.shape[axis] for axis in axes], [update.shape[axis] for axis in axes]
    starts = [_settled(start, op.attrs, size, window) for (_, start), size, window in zip(moving, sizes, windows)]
    attrs, starts = _tightened(b, replace(op.attrs, axes=axes), starts, sizes, windows)
    if all(window == 1 for window in windows) and axes[-1] - axes[0] == len(axes) - 1:
        row = b.reshape(update, taken_shape(x, starts, axes[0]))
        put = a.Put(axes[0], attrs.bounds, attrs.wrap, attrs.combine, unique=True)
        return b.op("put", [x, row, *starts], Type(x.shape, x.dtype), put)
    return _changed(b, op, [x, update, *starts], attrs)


RULES: dict[str, Simplification] = {
    "take": _take,
    "put": _put,
    "dynamic_slice": _dynamic_slice,
    "update_slice": _update_slice,
}

"""Simplifications of ops that only move elements. Broadcasts move outwards, until an op absorbs them."""

from typing import Any

import numpy as np

from jaxtrans.ir import Constant, Op, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import is_at_most
from jaxtrans.ir.moves import static_shape
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import without_units
from jaxtrans.simplify.algebra import Simplification
from jaxtrans.simplify.facts import FactBuilder

# Parts that are this small are joined at translation time if they are all known.
_LARGEST_JOINED_PART = 16


def _spread_source(b: FactBuilder, value: Value) -> Value | None:
    """What `value` is a broadcast of, at its rank."""
    spread = b.match(value, "broadcast")
    if spread is None:
        return None
    (source,) = spread.inputs
    return b.reshape(source, (1,) * (len(value.shape) - len(source.shape)) + source.shape)


def _single_source(b: FactBuilder, value: Value) -> Value | None:
    spread = b.match(value, "broadcast")
    return b.reshape(spread.inputs[0], ()) if spread and spread.inputs[0].type.size == 1 else None


def _reshape(b: FactBuilder, op: Op[None]) -> Value | None:
    (x,), shape = op.inputs, op.output.shape
    if x.shape == shape:
        return x
    if inner := b.match(x, "reshape"):
        return b.reshape(inner.inputs[0], shape)
    if single := _single_source(b, x):
        return single
    if without_units(x.shape) == without_units(shape) and (source := _spread_source(b, x)):
        kept = (small for small, dim in zip(source.shape, x.shape) if dim != 1)
        return b.reshape(source, [1 if dim == 1 else next(kept) for dim in shape])
    return _row_of(b, x, shape)


def _row_of(b: FactBuilder, x: Value, shape: Shape) -> Value | None:
    """A dynamic slice of size 1 whose axes are then dropped is `x[i]`."""
    window = b.match(x, "dynamic_slice")
    if window is None or any(size != 1 for size in window.attrs.sizes):
        return None
    first, count = window.attrs.axes[0], len(window.attrs.axes)
    if window.attrs.axes[-1] != first + count - 1 or len(shape) > len(x.shape) - count:
        return None
    whole, *starts = window.inputs
    return b.reshape(b.take(whole, starts, a.Take(first, window.attrs.bounds, window.attrs.wrap)), shape)


def _broadcast(b: FactBuilder, op: Op[None]) -> Value | None:
    (x,) = op.inputs
    if x.shape == op.output.shape:
        return x
    if isinstance(x, Constant) and x.shape and x.array.size == 1:
        return Constant(x.array.reshape(()))
    source = b.unbroadcast(x)
    if source is not x:
        return source
    return b.reshape(x, op.output.shape) if x.shape and x.type.size == op.output.type.size else None


def _transpose(b: FactBuilder, op: Op[a.Axes]) -> Value | None:
    (x,), axes = op.inputs, op.attrs.axes
    if inner := b.match(x, "transpose"):
        return b.transpose(inner.inputs[0], [inner.attrs.axes[axis] for axis in axes])
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return b.reshape(x, op.output.shape)
    if (product := b.match(x, "dot")) and axes == (1, 0) and all(len(each.shape) == 2 for each in product.inputs):
        dims = product.attrs
        if not (dims.lhs_batch or dims.precision):
            return b.op("dot", product.inputs[::-1], op.output.type, a.Dot(dims.rhs_contracting, dims.lhs_contracting))
    source = _spread_source(b, x)
    return source and b.transpose(source, axes)


def _rev(b: FactBuilder, op: Op[a.Axes]) -> Value | None:
    (x,) = op.inputs
    return x if _single_source(b, x) or all(x.shape[axis] == 1 for axis in op.attrs.axes) else None


def _slice(b: FactBuilder, op: Op[a.Slice]) -> Value | None:
    (x,), shape, bounds = op.inputs, op.output.shape, op.attrs
    if x.shape == shape:
        return x
    if source := _spread_source(b, x):
        axes = zip(source.shape, shape, bounds.starts, bounds.stops, bounds.strides)
        sizes, *fields = zip(*[(1, 0, 1, 1) if dim == 1 else rest for dim, *rest in axes])
        return b.op("slice", [source], Type(sizes, x.dtype), a.Slice(*fields))
    if any(stride != 1 for stride in bounds.strides):
        return None
    if (inner := b.match(x, "slice")) and all(stride == 1 for stride in inner.attrs.strides):
        starts = tuple(outer + start for outer, start in zip(inner.attrs.starts, bounds.starts))
        return _window(b, inner.inputs[0], starts, shape)
    if part := _element_of_row(b, x, bounds.starts, shape):
        return part
    joined = b.match(x, "concatenate", "stack")
    return _slice_of_part(b, joined, bounds.starts, shape) if joined else None


def _element_of_row(b: FactBuilder, row: Value, starts: Shape, shape: Shape) -> Value | None:
    """`m[2][0]` is `m[2, 0]`, unless the user has named the row. Tiles need longer parts to stay the row's."""
    squeezed = None if without_units(shape) else b.match(row, "reshape")
    outer = squeezed and b.match(squeezed.inputs[0], "slice")
    if not outer or row.name or row.shape != without_units(outer.output.shape) or max(outer.attrs.strides) != 1:
        return None
    own = iter(starts)
    corner = tuple(
        first + (0 if size == 1 else next(own)) for first, size in zip(outer.attrs.starts, outer.output.shape)
    )
    return b.reshape(_window(b, outer.inputs[0], corner, (1,) * len(corner)), shape)


def _window(b: FactBuilder, x: Value, starts: Shape, shape: Shape) -> Value:
    stops = tuple(start + size for start, size in zip(starts, shape))
    return b.op("slice", [x], Type(shape, x.dtype), a.Slice(starts, stops, (1,) * len(shape)))


def _slice_of_part(b: FactBuilder, joined: Op[a.Axis], starts: Shape, shape: Shape) -> Value | None:
    axis = joined.attrs.axis
    start, size = starts[axis], shape[axis]
    if not (isinstance(start, int) and isinstance(size, int)):
        return None
    if joined.name == "stack":
        if size != 1:
            return None
        part = b.reshape(joined.inputs[start], replaced(joined.output.shape, axis, 1))
        return _window(b, part, replaced(starts, axis, 0), shape)
    for part in joined.inputs:
        length = part.shape[axis]
        if not isinstance(length, int) or start < 0:
            return None
        if start + size <= length:
            return _window(b, part, replaced(starts, axis, start), shape)
        start -= length
    return None


def _join(b: FactBuilder, op: Op[a.Axis]) -> Value | None:
    parts = [part for part in op.inputs if 0 not in part.shape]
    if len(parts) == 1:
        return b.reshape(parts[0], op.output.shape)
    if len(parts) < len(op.inputs):
        return b.op(op.name, parts, op.output.type, op.attrs)
    known = [_small_constant(b, part) for part in parts]
    if all(known) and any(new is not old for new, old in zip(known, parts)):
        return b.op(op.name, filter(None, known), op.output.type, op.attrs)
    return None


def _small_constant(b: FactBuilder, value: Value) -> Constant | None:
    if (scalar := b.uniform(value)) and value.shape and is_at_most(value.type.size, _LARGEST_JOINED_PART):
        return Constant(np.full(static_shape(value), scalar.array))
    return value if isinstance(value, Constant) else None


def _pad(b: FactBuilder, op: Op[a.Pad]) -> Value | None:
    (x, fill), pad = op.inputs, op.attrs
    if 0 in x.shape:
        return fill
    edges = [edge for edge in pad.low + pad.high if isinstance(edge, int) and edge <= 0]
    if any(pad.interior) or len(edges) < 2 * len(x.shape):
        return None
    return _window(b, x, tuple(-low for low in pad.low), op.output.shape)


def _undoes(name: str) -> Simplification:
    def rule(b: FactBuilder, op: Op[Any]) -> Value | None:
        inner = b.match(op.inputs[0], name)
        return inner.inputs[0] if inner and inner.inputs[0].type == op.output.type else None

    return rule


RULES: dict[str, Simplification] = {
    "reshape": _reshape,
    "broadcast": _broadcast,
    "transpose": _transpose,
    "rev": _rev,
    "slice": _slice,
    "concatenate": _join,
    "stack": _join,
    "pad": _pad,
    "key_data": _undoes("wrap_key"),
    "wrap_key": _undoes("key_data"),
    "bitcast": lambda b, op: op.inputs[0] if op.inputs[0].type == op.output.type else _undoes("bitcast")(b, op),
    "iota": lambda b, op: Constant(0, op.output.dtype) if op.output.shape == (1,) else None,
}

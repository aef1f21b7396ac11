"""Runs in NumPy the ops that only move elements. On the elements' numbers, that tells where each one goes."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir.dims import fixed
from jaxtrans.ir.nodes import Op, Value
from jaxtrans.ir.ops import data_positions, index_inputs

Array: TypeAlias = NDArray[Any]


def moved(op: Op[Any], arrays: Sequence[Array], fill: complex) -> Array:
    """The output of one of `RUN_IN_NUMPY` on static shapes. A read that is out of range gives `fill`."""
    if op.name in _LAYOUTS:
        return np.asarray(_LAYOUTS[op.name](op, *arrays))
    data_count = len(data_positions(op))
    x, positions = arrays[0], places(op, arrays[data_count:])
    is_inside = positions >= 0
    if data_count == 1:
        result = np.full(positions.shape, fill, x.dtype)
        result[is_inside] = x.flat[positions[is_inside]]
        return result
    changed = x.flatten()
    changed[positions[is_inside]] = np.broadcast_to(arrays[1], positions.shape)[is_inside]
    return changed.reshape(x.shape)


def places(op: Op[Any], indices: Sequence[Array]) -> Array:
    """The flat positions in its operand that an op with indices reads or writes; -1 for those that it drops.

    The work follows their number, and not the operand's size.
    """
    return np.asarray(_PLACES[op.name](op, indices))


def _taken_places(op: Op[Any], indices: Sequence[Array]) -> Array:
    shape, attrs = static_shape(op.inputs[0]), op.attrs
    end = attrs.axis + len(indices)
    before, indexed, after = shape[: attrs.axis], shape[attrs.axis : end], shape[end:]
    middle, is_kept = np.zeros((), np.int64), np.ones((), bool)
    for index, size in zip(indices, indexed):
        wanted = _wrapped(index, size, attrs.wrap)
        clipped = np.minimum(np.maximum(wanted, 0), size - 1)
        middle, is_kept = middle * size + clipped, is_kept & ((wanted == clipped) | (attrs.bounds != "drop"))
    outer, inner = np.arange(math.prod(before))[:, None, None], np.arange(math.prod(after))
    positions = (outer * math.prod(indexed) + middle.reshape(-1, 1)) * len(inner) + inner
    return np.where(is_kept.reshape(-1, 1), positions, -1).reshape(before + middle.shape + after)


def _window_places(op: Op[Any], indices: Sequence[Array]) -> Array:
    shape, attrs = static_shape(op.inputs[0]), op.attrs
    window, starts = static_shape(op.output if op.name == "dynamic_slice" else op.inputs[1]), [0] * len(shape)
    for axis, index in zip(attrs.axes, indices):
        wanted = int(_wrapped(index, shape[axis], attrs.wrap))
        starts[axis] = min(max(wanted, 0), shape[axis] - window[axis])
        if starts[axis] != wanted and attrs.bounds == "drop":
            return np.full(window, -1)
    positions = np.zeros((), np.int64)
    for start, length, size in zip(starts, window, shape):
        positions = positions[..., None] * size + np.arange(start, start + length)
    return positions


def writes_each_place_once(op: Op[Any]) -> bool:
    """Whether that is certain of a `put` or an `update_slice`. Distinct indices may clip or wrap to one place."""
    return not any(index.shape for index in index_inputs(op))


def static_shape(value: Value) -> tuple[int, ...]:
    """That of a value without symbolic sizes."""
    return tuple(map(fixed, value.shape))


def _wrapped(index: Array, size: int, wrap: bool) -> Array:
    index = np.minimum(index, size).astype(np.int64) if index.dtype == np.uint64 else index.astype(np.int64)
    return np.where(index < 0, index + size, index) if wrap else index


def _pad(op: Op[Any], x: Array, fill: Array) -> Array:
    result = np.full(static_shape(op.output), fill, x.dtype)
    targets = [low + np.arange(size) * (gap + 1) for low, gap, size in zip(op.attrs.low, op.attrs.interior, x.shape)]
    inside = [(target >= 0) & (target < size) for target, size in zip(targets, result.shape)]
    result[np.ix_(*(target[kept] for target, kept in zip(targets, inside)))] = x[np.ix_(*inside)]
    return result


_LAYOUTS: dict[str, Any] = {
    "reshape": lambda op, x: x.reshape(op.output.shape),
    "broadcast": lambda op, x: np.broadcast_to(x, op.output.shape),
    "transpose": lambda op, x: x.transpose(op.attrs.axes),
    "rev": lambda op, x: np.flip(x, op.attrs.axes),
    "slice": lambda op, x: x[tuple(map(slice, op.attrs.starts, op.attrs.stops, op.attrs.strides))],
    "concatenate": lambda op, *parts: np.concatenate(parts, op.attrs.axis),
    "stack": lambda op, *parts: np.stack(parts, op.attrs.axis),
    "pad": _pad,
}
_PLACES = {"take": _taken_places, "put": _taken_places, "dynamic_slice": _window_places, "update_slice": _window_places}
RUN_IN_NUMPY = frozenset([*_LAYOUTS, *_PLACES])
"""The ops that `moved` takes. Their indices, if any, come after their data."""

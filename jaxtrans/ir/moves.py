"""Runs in NumPy the ops that only move elements. On the elements' numbers, that tells where each one goes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir.nodes import Op

Array: TypeAlias = NDArray[Any]

INDEXED = {"take": 1, "dynamic_slice": 1, "put": 2, "update_slice": 2}
"""How many of the inputs hold elements. The others are indices."""


def moved(op: Op[Any], arrays: Sequence[Array], fill: int) -> Array:
    """The output of one of `MOVES` on static shapes. A read that is out of range gives `fill`."""
    if op.name in ("take", "dynamic_slice"):
        return np.append(arrays[0].ravel(), fill)[places(op, arrays[1:])]
    if op.name in INDEXED:
        result, targets = np.append(arrays[0].ravel(), fill), places(op, arrays[2:])
        result[targets] = arrays[1]
        return result[:-1].reshape(arrays[0].shape)
    return np.asarray(_LAYOUTS[op.name](op, *arrays))


def places(op: Op[Any], indices: Sequence[Array]) -> Array:
    """The flat positions in its operand that one of `INDEXED` reads or writes; -1 for those that it drops."""
    shape, attrs = static_shape(op.inputs[0]), op.attrs
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    if op.name in ("take", "put"):
        sizes = shape[attrs.axis : attrs.axis + len(indices)]
        wrapped = np.broadcast_arrays(*(_wrapped(index, size, attrs.wrap) for index, size in zip(indices, sizes)))
        clipped = [np.clip(index, 0, size - 1) for index, size in zip(wrapped, sizes)]
        is_valid = np.all(np.equal(wrapped, clipped), 0) | (attrs.bounds != "drop")
        after = (None,) * (len(shape) - attrs.axis - len(indices))
        return np.where(is_valid[(..., *after)], numbers[(slice(None),) * attrs.axis + tuple(clipped)], -1)
    part, window = static_shape(op.output if op.name == "dynamic_slice" else op.inputs[1]), [slice(None)] * len(shape)
    for axis, index in zip(attrs.axes, indices):
        start = int(np.clip(wanted := _wrapped(index, shape[axis], attrs.wrap), 0, shape[axis] - part[axis]))
        if start != wanted and attrs.bounds == "drop":
            return np.full(part, -1)
        window[axis] = slice(start, start + part[axis])
    return numbers[tuple(window)]


def writes_each_place_once(op: Op[Any]) -> bool:
    """Whether that is certain of a `put` or an `update_slice`. Distinct indices may clip or wrap to one place."""
    return not any(index.shape for index in op.inputs[2:])


def static_shape(value: Any) -> tuple[int, ...]:
    """That of a value without symbolic sizes."""
    return tuple(map(int, value.shape))


def _wrapped(index: Array, size: int, wrap: bool) -> Array:
    index = np.minimum(index, size).astype(np.int64) if index.dtype == np.uint64 else index.astype(np.int64)
    return np.asarray(index + size * (index < 0) * wrap)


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
MOVES = frozenset([*_LAYOUTS, *INDEXED])

"""Computes ops on constants, where NumPy gives exactly what JAX gives."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir.dims import fixed
from jaxtrans.ir.moves import moved
from jaxtrans.ir.nodes import Constant, Op

_Array: TypeAlias = NDArray[Any]

# Beyond this size, float constants are weights, which stay as the user made them.
_LARGEST_FOLDED = 64

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "nextafter": np.nextafter,
    "is_finite": np.isfinite,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "where": np.where,
    "stop_gradient": np.asarray,
}


def fold_constants(op: Op[Any], limit: int = _LARGEST_FOLDED) -> Constant | None:
    """The constant that `op`, all of whose inputs are constants, gives; None if it is better computed at run time."""
    if len(op.outputs) != 1 or op.output.dtype.kind == "key" or not op.output.type.is_static:
        return None
    arrays = [value.array for value in op.inputs if isinstance(value, Constant)]
    if not any(value.dtype.is_inexact for value in (*op.inputs, op.output)):
        limit = max(limit, sum(array.size for array in arrays))
    if fixed(op.output.type.size) > limit:
        return None
    with np.errstate(all="ignore"):
        if op.name in _ELEMENTWISE:
            result = None if _any_complex(op) else _ELEMENTWISE[op.name](*arrays)
        else:
            result = _RULES[op.name](op, *arrays) if op.name in _RULES else None
    return None if result is None else Constant(result, op.output.dtype)


def _any_complex(op: Op[Any]) -> bool:
    return any(value.dtype.kind == "complex" for value in op.inputs)


def _convert(op: Op[None], x: _Array) -> _Array | None:
    source, target = op.inputs[0].dtype, op.output.dtype
    if _any_complex(op) or (target.is_inexact and target.bits < 16):
        return None
    if source.is_inexact and target.is_integer and not np.all(np.abs(x.astype(float)) < 2.0 ** (target.bits - 1)):
        return None
    return None if source.is_inexact and target.kind == "uint" and np.any(x < 0) else x.astype(target.numpy)


def _divide(op: Op[None], x: _Array, y: _Array) -> Any:
    if op.output.dtype.kind == "float":
        return np.divide(x, y)
    return np.floor_divide(x, y) if _are_natural(op, x, y) else None


def _are_natural(op: Op[Any], x: _Array, y: _Array) -> bool:
    return op.output.dtype.is_integer and bool(np.all(x >= 0) and np.all(y > 0))


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    # NumPy does not order -0.0 before 0.0.
    return lambda op, x, y: None if op.output.dtype.is_inexact and np.any((x == 0) & (y == 0)) else function(x, y)


def _bitcast(op: Op[None], x: _Array) -> _Array | None:
    return x.view(op.output.dtype.numpy) if op.inputs[0].dtype.bits == op.output.dtype.bits >= 8 else None


def _take(op: Op[Any], x: _Array, *indices: _Array) -> Any:
    return x[(slice(None),) * op.attrs.axis + indices] if op.attrs.bounds == "inside" else None


_RULES: dict[str, Callable[..., Any]] = {
    "convert": _convert,
    "bitcast": _bitcast,
    "div": _divide,
    "rem": lambda op, x, y: np.remainder(x, y) if _are_natural(op, x, y) else None,
    "shift_right_logical": lambda op, x, y: np.right_shift(x, y) if _are_natural(op, x, y) else None,
    "sign": lambda op, x: np.sign(x) if op.output.dtype.is_integer else None,
    "max": _extreme(np.maximum),
    "min": _extreme(np.minimum),
    "integer_pow": lambda op, x: x * x if op.attrs.exponent == 2 and not _any_complex(op) else None,
    **dict.fromkeys("reshape transpose rev slice concatenate stack".split(), lambda op, *arrays: moved(op, arrays, 0)),
    "take": _take,
    "reduce_max": lambda op, x: np.max(x, op.attrs.axes) if x.all() and x.size and not _any_complex(op) else None,
    "reduce_min": lambda op, x: np.min(x, op.attrs.axes) if x.all() and x.size and not _any_complex(op) else None,
    "reduce_and": lambda op, x: np.all(x, op.attrs.axes) if x.dtype == bool else None,
    "reduce_or": lambda op, x: np.any(x, op.attrs.axes) if x.dtype == bool else None,
}

"""Simplifications of arithmetic. Each gives the same bits for every input, NaN, inf and -0.0 included."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from jaxtrans.ir import Constant, DType, Op, Type, Value, broadcast_shapes
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.simplify.facts import FactBuilder

Simplification: TypeAlias = Callable[[FactBuilder, Op[Any]], Value | None]
"""A value to use for the op's one output, which it may still have to be broadcast to; or None."""

_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


def sink_broadcasts(b: FactBuilder, op: Op[Any]) -> Value | None:
    """An elementwise op broadcasts by itself."""
    operands = [b.unbroadcast(value) for value in op.inputs]
    if all(new is old for new, old in zip(operands, op.inputs)):
        return None
    return b.op(op.name, operands, Type(broadcast_shapes(x.shape for x in operands), op.output.dtype), op.attrs)


def _adds_nothing(b: FactBuilder, value: Value, negative: bool) -> bool:
    """-0.0 + 0.0 is 0.0, so among floats only one zero is neutral."""
    if not b.is_all(value, 0) or value.dtype.kind == "complex":
        return False
    return value.dtype.kind != "float" or (isinstance(value, Constant) and bool(np.signbit(value.array)) == negative)


def _add(b: FactBuilder, op: Op[None]) -> Value | None:
    if op.inputs[0] is op.inputs[1] and op.output.dtype.kind == "float":
        return b.elementwise("mul", 2, op.inputs[0])
    for x, y in (op.inputs, op.inputs[::-1]):
        if _adds_nothing(b, y, negative=True):
            return x
        if negated := b.match(y, "neg"):
            return b.elementwise("sub", x, negated.inputs[0])
    return None


def _sub(b: FactBuilder, op: Op[None]) -> Value | None:
    x, y = op.inputs
    if negated := b.match(y, "neg"):
        return b.elementwise("add", x, negated.inputs[0])
    return x if _adds_nothing(b, y, negative=False) else None


def _mul(b: FactBuilder, op: Op[None]) -> Value | None:
    if op.output.dtype.kind == "complex":
        return None
    for x, y in (op.inputs, op.inputs[::-1]):
        if b.is_all(y, 1):
            return x
        if op.output.dtype.kind == "float" and b.is_all(y, -1):
            return b.elementwise("neg", x)
        if op.output.dtype.is_integer and b.is_all(y, 0):
            return y
    return None


def _unless_by_one(b: FactBuilder, op: Op[None]) -> Value | None:
    return op.inputs[0] if op.output.dtype.kind != "complex" and b.is_all(op.inputs[1], 1) else None


def _unless_by_infinity(infinity: float) -> Simplification:
    def rule(b: FactBuilder, op: Op[None]) -> Value | None:
        pairs = (op.inputs, op.inputs[::-1]) if op.output.dtype.kind == "float" else ()
        return next((x for x, y in pairs if b.is_all(y, infinity)), None)

    return rule


def _integer_pow(b: FactBuilder, op: Op[a.Exponent]) -> Value | None:
    return {0: Constant(1, op.output.dtype), 1: op.inputs[0]}.get(op.attrs.exponent)


def _twice_is_nothing(b: FactBuilder, op: Op[None]) -> Value | None:
    inner = b.match(op.inputs[0], op.name)
    return inner.inputs[0] if inner else None


def _logical(neutral: bool) -> Simplification:
    def rule(b: FactBuilder, op: Op[None]) -> Value | None:
        for x, y in (op.inputs, op.inputs[::-1]):
            if x is y or (x.dtype.kind == "bool" and b.is_all(y, neutral)):
                return x
            if x.dtype.kind == "bool" and b.is_all(y, not neutral):
                return y
        return None

    return rule


def _where(b: FactBuilder, op: Op[None]) -> Value | None:
    condition, x, y = op.inputs
    if x is y or b.is_all(condition, True):
        return x
    if b.is_all(condition, False):
        return y
    if inverse := b.match(condition, "not"):
        return b.elementwise("where", inverse.inputs[0], y, x)
    if (inner := b.match(x, "where")) and inner.inputs[0] is condition:
        return b.elementwise("where", condition, inner.inputs[1], y)
    if b.match(x, "cholesky") and b.is_all(y, 0) and _is_lower_triangle(b, condition, x.shape[-1]):
        return x
    return condition if x.dtype.kind == "bool" and b.is_all(x, True) and b.is_all(y, False) else None


def _is_lower_triangle(b: FactBuilder, mask: Value, size: object) -> bool:
    """Whether `mask` is `index[:, None] >= index`, for an `index` that counts up to `size`."""
    if not (order := b.match(mask, "ge")) or mask.shape != (size, size):
        return False
    rows, index = order.inputs
    column = b.match(rows, "reshape")
    return bool(column and column.inputs[0] is index and b.match(index, "iota") and index.dtype.name == "int32")


def holds_every_value(wide: DType, narrow: DType) -> bool:
    """Whether converting from `narrow` to `wide` loses nothing."""
    if narrow.kind == "bool":
        return True
    if wide.kind == narrow.kind or (wide.kind, narrow.kind) == ("int", "uint"):
        return wide.bits > narrow.bits and not wide.is_narrow_float
    return False


def _convert(b: FactBuilder, op: Op[None]) -> Value | None:
    (x,), target = op.inputs, op.output.dtype
    if x.dtype is target:
        return x
    if (inner := b.match(x, "convert")) and holds_every_value(x.dtype, inner.inputs[0].dtype):
        return b.convert(inner.inputs[0], target)
    return None


def _order(b: FactBuilder, op: Op[None]) -> Value | None:
    x, y = (b.range_of(value) for value in op.inputs)
    outcomes = {_ORDERS[op.name](left, right) for left in x or () for right in y or ()}
    return Constant(outcomes.pop()) if len(outcomes) == 1 else None


def _not_equal(b: FactBuilder, op: Op[None]) -> Value | None:
    x, y = op.inputs
    inner = b.match(x, "convert")
    truth = inner.inputs[0] if inner else x
    return truth if truth.dtype.kind == "bool" and b.is_all(y, 0) else None


def _clamp(b: FactBuilder, op: Op[None]) -> Value | None:
    low, x, high = (b.range_of(value) for value in op.inputs)
    return op.inputs[1] if low and x and high and low[1] <= x[0] and x[1] <= high[0] else None


def _real_only(b: FactBuilder, op: Op[None]) -> Value | None:
    pair = b.match(op.inputs[0], "complex")
    return pair.inputs[1 if op.name == "imag" else 0] if pair else None


def _dot(b: FactBuilder, op: Op[a.Dot]) -> Value | None:
    (lhs, rhs), dims, result = op.inputs, op.attrs, op.output
    if 0 in lhs.shape or 0 in rhs.shape:
        return Constant(0, result.dtype)
    if len(dims.lhs_contracting) == 1 and not dims.lhs_batch:
        return _without_transposes(b, op)
    if dims.lhs_contracting or dims.precision or not (lhs.dtype is rhs.dtype is result.dtype):
        return None
    # A product that sums over nothing is a broadcast multiplication.
    lhs, rhs = (
        b.transpose(x, (*batch, *(axis for axis in range(len(x.shape)) if axis not in batch)))
        for x, batch in ((lhs, dims.lhs_batch), (rhs, dims.rhs_batch))
    )
    count = len(dims.lhs_batch)
    left = b.reshape(lhs, lhs.shape + (1,) * (len(rhs.shape) - count))
    right = b.reshape(rhs, rhs.shape[:count] + (1,) * (len(lhs.shape) - count) + rhs.shape[count:])
    return b.elementwise("and" if result.dtype.kind == "bool" else "mul", left, right)


def _without_transposes(b: FactBuilder, op: Op[a.Dot]) -> Value | None:
    """A product can run along either axis of a matrix."""
    operands, axes = list(op.inputs), [op.attrs.lhs_contracting, op.attrs.rhs_contracting]
    for side, x in enumerate(op.inputs):
        if len(x.shape) == 2 and (turned := b.match(x, "transpose")):
            operands[side], axes[side] = turned.inputs[0], (1 - axes[side][0],)
    if tuple(operands) == op.inputs:
        return None
    return b.op("dot", operands, op.output.type, replace(op.attrs, lhs_contracting=axes[0], rhs_contracting=axes[1]))


def _reduction(b: FactBuilder, op: Op[a.Axes]) -> Value | None:
    (x,) = op.inputs
    sizes = [x.shape[axis] for axis in op.attrs.axes]
    if 0 in sizes:
        return Constant(x.dtype.identity(REDUCTIONS[op.name.removeprefix("reduce_")]))
    return b.reshape(x, op.output.shape) if all(size == 1 for size in sizes) else None


RULES: dict[str, Simplification] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": _unless_by_one,
    "pow": _unless_by_one,
    "max": _unless_by_infinity(-np.inf),
    "min": _unless_by_infinity(np.inf),
    "integer_pow": _integer_pow,
    "neg": _twice_is_nothing,
    "not": _twice_is_nothing,
    "and": _logical(neutral=True),
    "or": _logical(neutral=False),
    "where": _where,
    "convert": _convert,
    "ne": _not_equal,
    "clamp": _clamp,
    "real": _real_only,
    "imag": _real_only,
    "dot": _dot,
    "stop_gradient": lambda b, op: None if op.output.dtype.is_inexact else op.inputs[0],
    **dict.fromkeys(_ORDERS, _order),
    **{f"reduce_{name}": _reduction for name in REDUCTIONS},
}

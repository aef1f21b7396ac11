"""Simplifies scalar ops whose operands are partly known, as happens once arrays are taken apart into elements."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtrans.ir import Constant, Dim, DType, Op, Type, Value
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.ops import COMPARISONS
from jaxtrans.ir.types import BOOL
from jaxtrans.loops.indices import is_below, limits
from jaxtrans.loops.nodes import Apply, Expression, Literal, Position

_SMALL = 1 << 10


def literal(value: Any, dtype: DType) -> Literal:
    """`value` as a literal of `dtype`."""
    return Literal(np.asarray(value, dtype.numpy).tobytes(), dtype)


def position(index: Dim, dtype: DType) -> Expression:
    """`index` as an integer scalar."""
    return literal(np.asarray(index).astype(dtype.numpy), dtype) if isinstance(index, int) else Position(index, dtype)


def as_index(value: Expression) -> Dim | None:
    """The polynomial that an integer scalar equals, if one is known."""
    if isinstance(value, Position):
        return value.index
    return int(value.value) if isinstance(value, Literal) and value.dtype.is_integer else None


def fits(index: Dim, dtype: DType) -> bool:
    """Whether an integer type holds every value of `index`. As in JAX, symbolic sizes are taken to fit 32 bits."""
    known = limits(index)
    if known is None or not dtype.is_integer:
        return False
    (low, high), (least, most) = known, dtype.limits
    if isinstance(low, int) and isinstance(high, int):
        return least <= low and high <= most
    if dtype.kind != "int" or dtype.bits < 32:
        return False
    return all(_is_modest(end, 1 if dtype.bits == 32 else _SMALL) for end in known)


def _is_modest(end: Dim, most_times: int) -> bool:
    """Whether it is a small number beside at most so many times one size."""
    terms = [((), end)] if isinstance(end, int) else end.terms
    is_linear = all(len(sizes) <= 1 and abs(number) <= _SMALL for sizes, number in terms)
    return is_linear and sum(abs(number) for sizes, number in terms if sizes) <= most_times


def fold(value: Apply, drop_zeros: bool) -> Expression | None:
    """Something simpler that equals `value`."""
    op, operands = value.op, value.operands
    if op == "where":
        condition, if_true, if_false = operands
        if isinstance(condition, Literal):
            return if_true if condition.value else if_false
        return if_true if if_true == if_false else None
    if op in ("convert", "bitcast") and operands[0].dtype is value.dtype:
        return operands[0]
    if op in COMPARISONS and operands[0] == operands[1] and not operands[0].dtype.is_inexact:
        return literal(op in ("eq", "le", "ge"), BOOL)
    if not any(isinstance(operand, Literal | Position) for operand in operands):
        return None
    return _of_literals(value) or _of_indices(value) or _at_limit(value) or _with_neutral(value, drop_zeros)


def _of_literals(value: Apply) -> Expression | None:
    numbers = tuple(Constant(operand.value) for operand in value.operands if isinstance(operand, Literal))
    if len(numbers) < len(value.operands):
        return None
    result = fold_constants(Op(value.op, numbers, (Value(Type((), value.dtype)),), value.attrs))
    return None if result is None else literal(result.array, value.dtype)


def _of_indices(value: Apply) -> Expression | None:
    indices = [index for operand in value.operands if (index := as_index(operand)) is not None]
    if len(indices) < len(value.operands) or value.op not in _ON_INDICES:
        return None
    result = _ON_INDICES[value.op](*indices)
    if isinstance(result, bool):
        return literal(result, BOOL)
    return position(result, value.dtype) if result is not None and fits(result, value.dtype) else None


def _at_limit(value: Apply) -> Expression | None:
    """A comparison that holds, or fails, for every value of an integer or a bool. Compilers warn of those."""
    dtype = value.operands[0].dtype
    if value.op not in ("lt", "le", "gt", "ge") or dtype.is_inexact:
        return None
    ends = dtype.limits
    left, right = ((int(x.value),) if isinstance(x, Literal) else ends for x in value.operands)
    answers = {getattr(operator, value.op)(a, b) for a in left for b in right}
    return literal(answers.pop(), BOOL) if len(answers) == 1 else None


def _equal(left: Dim, right: Dim) -> bool | None:
    if left == right:
        return True
    return False if is_below(left, right) or is_below(right, left) else None


def _least(left: Dim, right: Dim) -> Dim | None:
    return left if is_below(left, right + 1) else right if is_below(right, left + 1) else None


def _most(left: Dim, right: Dim) -> Dim | None:
    return right if is_below(left, right + 1) else left if is_below(right, left + 1) else None


_ON_INDICES: dict[str, Callable[..., Dim | bool | None]] = {
    "convert": lambda x: x,
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda x, y: x * y if isinstance(x, int) or isinstance(y, int) else None,
    "min": _least,
    "max": _most,
    "clamp": lambda low, x, high: None if (raised := _most(x, low)) is None else _least(raised, high),
    "lt": is_below,
    "le": lambda x, y: is_below(x, y + 1),
    "gt": lambda x, y: is_below(y, x),
    "ge": lambda x, y: is_below(y, x + 1),
    "eq": _equal,
    "ne": lambda x, y: None if (same := _equal(x, y)) is None else not same,
}


def _with_neutral(value: Apply, drop_zeros: bool) -> Expression | None:
    if len(value.operands) != 2 or value.dtype.kind == "complex":
        return None
    op, (other, known) = value.op, value.operands
    if not isinstance(known, Literal) and op in ("add", "mul", "and", "or", "xor", "min", "max"):
        other, known = known, other
    if not isinstance(known, Literal):
        return None
    number, is_exact = known.value, drop_zeros or value.dtype.kind != "float"
    if value.dtype is BOOL and op in ("and", "or"):
        return other if bool(number) == (op == "and") else known
    if op in ("min", "max") and value.dtype.kind == "float" and number == (np.inf if op == "min" else -np.inf):
        return other
    if number == 1 and op in ("mul", "div"):
        return other
    if number != 0:
        return None
    if op in ("add", "sub", "or", "xor") and (is_exact or bool(np.signbit(number)) == (op == "add")):
        return other
    return known if op in ("mul", "and") and is_exact else None

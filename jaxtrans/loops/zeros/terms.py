"""The scalar computations that arrays are taken apart into.

An array is held as NumPy integers, each of which names a term and a position in it: see `element`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxtrans.ir import Constant, DType, Op, Span, Type, Value
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.moves import Array
from jaxtrans.loops.machine import current_machine

POSITION_BITS = 32
_LARGEST_FACTOR = 1e30


class TooManyTermsError(Exception):
    """The code would be too long."""


@dataclass(eq=False, slots=True)
class Term:
    """A literal; an op on other terms; an array in memory; or one element of those for each lane, or just one."""

    kind: Literal["literal", "op", "array", "load"]
    dtype: DType
    has_lanes: bool = False
    name: str = ""
    operands: tuple[int, ...] = ()
    detail: Any = None
    """A literal's constant, an op's attributes, an array's value, or the elements that are loaded."""
    source: Op[Any] | None = None
    is_never_minus_zero: bool = False

    @property
    def span(self) -> Span | None:
        return self.source.span if self.source else None


def element(term: Any, position: Any = 0) -> Any:
    """The position is a flat one in an array, or a lane."""
    return (np.int64(term) << POSITION_BITS) + position


def term_of(elements: Any) -> Any:
    return elements >> POSITION_BITS


def position_of(elements: Any) -> Any:
    return elements & ((1 << POSITION_BITS) - 1)


class Terms:
    """Makes each term once, and simplifies it."""

    def __init__(self, drops_products: bool) -> None:
        """With `drops_products`, zero times anything is zero, although that is wrong for NaN and infinity."""
        self.all: list[Term] = []
        self._known: dict[Hashable, int] = {}
        self._numbers: dict[int, Any] = {}
        self.source: Op[Any] | None = None
        """The op that the new terms come from."""
        self._drops_products = drops_products
        self.has_unsigned_zeros = False
        """Whether the new terms may give a zero of either sign."""
        self.number = functools.cache(lambda value, dtype: self.literal(np.asarray(value, dtype.numpy), dtype))

    def add(self, key: Hashable, term: Term) -> int:
        if key not in self._known:
            if len(self.all) >= current_machine().most_terms:
                raise TooManyTermsError
            self._known[key] = len(self.all)
            self.all.append(term)
        return self._known[key]

    def literal(self, value: Array, dtype: DType) -> int:
        is_safe = dtype.kind != "float" or not (value == 0 and np.signbit(value))
        term = Term("literal", dtype, detail=Constant(value, dtype), is_never_minus_zero=is_safe)
        number = self.add((dtype, value.tobytes()), term)
        self._numbers[number] = value.item()
        return number

    def op(self, name: str, dtype: DType, operands: tuple[int, ...], attrs: Any = None) -> int:
        """The number of the term for an elementwise op on other terms."""
        if name in ("add", "mul") and dtype.kind == "float":
            operands = tuple(sorted(operands))
        key = name, dtype, operands, attrs, self.has_unsigned_zeros
        if key in self._known:
            return self._known[key]
        if (simpler := self._simplified(name, dtype, operands, attrs)) is not None:
            self._known[key] = simpler
            return simpler
        parts = [self.all[operand] for operand in operands]
        has_lanes = any(part.has_lanes for part in parts)
        is_never_minus_zero = name == "add" and any(part.is_never_minus_zero for part in parts)
        return self.add(key, Term("op", dtype, has_lanes, name, operands, attrs, self.source, is_never_minus_zero))

    def _simplified(self, name: str, dtype: DType, operands: tuple[int, ...], attrs: Any) -> int | None:
        numbers = [self._numbers.get(operand) for operand in operands]
        if None not in numbers:
            constants = tuple(self.all[operand].detail for operand in operands)
            folded = fold_constants(Op(name, constants, (Value(Type((), dtype)),), attrs))
            return None if folded is None else self.literal(folded.array, dtype)
        if name == "where":
            return self._choice(*operands)
        if name in ("and", "or") and dtype.kind == "bool":
            return _simplified_logic(name, operands, numbers)
        if dtype.kind != "float":
            return None
        if name == "neg":
            return self._negated(operands[0])
        if name in ("add", "sub"):
            return self._sum(name, dtype, *operands)
        return self._product(name, dtype, *operands) if name in ("mul", "div") else None

    def _choice(self, condition: int, if_true: int, if_false: int) -> int | None:
        if condition in self._numbers:
            return if_true if self._numbers[condition] else if_false
        return if_true if if_true == if_false else None

    def _negated(self, x: int) -> int | None:
        """What `x` is the negation of."""
        return self.all[x].operands[0] if self.all[x].name == "neg" else None

    def _sum(self, name: str, dtype: DType, left: int, right: int) -> int | None:
        if name == "add" and left == right:
            return self.op("mul", dtype, (self.number(2, dtype), left))
        for other, added in [(right, left), (left, right)] if name == "add" else [(left, right)]:
            if self._numbers.get(added) == 0 and self._leaves_unchanged(name, added, other):
                return other
            if (positive := self._negated(added)) is not None:
                return self.op("sub" if name == "add" else "add", dtype, (other, positive))
        if name == "sub" and self._numbers.get(left) == 0 and self.has_unsigned_zeros:
            return self.op("neg", dtype, (right,))
        return None

    def _leaves_unchanged(self, name: str, zero: int, other: int) -> bool:
        """Adding 0.0, or subtracting -0.0, turns -0.0 into 0.0."""
        is_plus_zero = self.all[zero].is_never_minus_zero
        is_neutral = not is_plus_zero if name == "add" else is_plus_zero
        return is_neutral or self.has_unsigned_zeros or self.all[other].is_never_minus_zero

    def _product(self, name: str, dtype: DType, left: int, right: int) -> int | None:
        for other, factor in [(right, left), (left, right)] if name == "mul" else [(left, right)]:
            if self._numbers.get(factor) == 1:
                return other
            if self._numbers.get(factor) == -1:
                return self.op("neg", dtype, (other,))
            if (positive := self._negated(factor)) is not None:
                return self.op("neg", dtype, (self.op(name, dtype, (other, positive)),))
        if self.has_unsigned_zeros and (scaled := self._scaled(name, dtype, (left, right))) is not None:
            return scaled
        factors = (left, right) if name == "mul" else (left,)
        if self._drops_products and any(self._numbers.get(factor) == 0 for factor in factors):
            return self.number(0, dtype)
        return None

    def _scaled(self, name: str, dtype: DType, operands: tuple[int, ...]) -> int | None:
        """x / c and (x * b) * c as one product with a constant, which is how XLA computes them too."""
        if dtype.is_narrow_float:
            return None
        other, last = sorted(operands, key=self._numbers.__contains__) if name == "mul" else operands
        if not (factor := self._numbers.get(last)):
            return None
        factor, inner = factor if name == "mul" else 1 / factor, self.all[other]
        if inner.name == "mul" and any(x in self._numbers for x in inner.operands):
            other, first = sorted(inner.operands, key=self._numbers.__contains__)
            factor *= self._numbers[first]
        elif name == "mul":
            return None
        is_moderate = 1 / _LARGEST_FACTOR < abs(factor) < _LARGEST_FACTOR
        return self.op("mul", dtype, (other, self.number(factor, dtype))) if is_moderate else None


def _simplified_logic(name: str, operands: tuple[int, ...], numbers: list[Any]) -> int | None:
    """`and` or `or` of one bool with itself, or with a literal."""
    neutral = name == "and"
    for known, other, number in zip(operands, operands[::-1], numbers):
        if number is not None:
            return other if number == neutral else known
    return operands[0] if operands[0] == operands[1] else None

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
from jaxtrans.loops import machine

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

    def __init__(self) -> None:
        self.all: list[Term] = []
        self._known: dict[Hashable, int] = {}
        self._numbers: dict[int, Any] = {}
        self.source: Op[Any] | None = None
        self.drops_zeros = False
        self.number = functools.cache(lambda value, dtype: self.literal(np.asarray(value, dtype.numpy), dtype))

    def add(self, key: Hashable, term: Term) -> int:
        if key not in self._known:
            if len(self.all) >= machine.MOST_TERMS:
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
        if name in ("add", "mul") and dtype.kind == "float":
            operands = tuple(sorted(operands))
        if (known := self._known.get(key := (name, dtype, operands, attrs, self.drops_zeros))) is not None:
            return known
        parts = [self.all[operand] for operand in operands]
        if (simpler := self._simplified(name, dtype, operands, parts, attrs)) is not None:
            self._known[key] = simpler
            return simpler
        is_safe = name == "add" and any(part.is_never_minus_zero for part in parts)
        return self.add(
            key, Term("op", dtype, any(part.has_lanes for part in parts), name, operands, attrs, self.source, is_safe)
        )

    def _simplified(
        self, name: str, dtype: DType, operands: tuple[int, ...], parts: list[Term], attrs: Any
    ) -> int | None:
        numbers = [self._numbers.get(operand) for operand in operands]
        if None not in numbers:
            folded = fold_constants(Op(name, tuple(part.detail for part in parts), (Value(Type((), dtype)),), attrs))
            return None if folded is None else self.literal(folded.array, dtype)
        if name == "where":
            return (
                operands[2 - bool(numbers[0])]
                if numbers[0] is not None
                else operands[1]
                if operands[1] == operands[2]
                else None
            )
        if name in ("and", "or") and dtype.kind == "bool":
            return _simplified_logic(name, operands, numbers)
        if dtype.kind != "float":
            return None
        if name == "neg":
            return parts[0].operands[0] if parts[0].name == "neg" else None
        if name == "add" and operands[0] == operands[1]:
            return self.op("mul", dtype, (self.number(2, dtype), operands[0]))
        for side in {"add": (0, 1), "mul": (0, 1), "sub": (1,), "div": (1,)}.get(name, ()):
            other, is_sum = operands[1 - side], name in ("add", "sub")
            is_neutral = self.drops_zeros or self.all[other].is_never_minus_zero
            is_neutral |= (name == "add") != parts[side].is_never_minus_zero
            if (numbers[side] == 0 and is_neutral) if is_sum else numbers[side] == 1:
                return other
            if parts[side].name == "neg" and is_sum:
                return self.op("sub" if name == "add" else "add", dtype, (other, *parts[side].operands))
            if not is_sum and (numbers[side] == -1 or parts[side].name == "neg"):
                return self.op(
                    "neg", dtype, (other if numbers[side] else self.op(name, dtype, (other, *parts[side].operands)),)
                )
        if self.drops_zeros and (scaled := self._scaled(name, dtype, operands)) is not None:
            return scaled
        if self.drops_zeros and 0 in numbers[: 1 + (name == "mul")] and name in ("mul", "div", "sub"):
            return self.op("neg", dtype, operands[1:]) if name == "sub" else self.number(0, dtype)
        return None

    def _scaled(self, name: str, dtype: DType, operands: tuple[int, ...]) -> int | None:
        """x / c and (x * b) * c as one product with a constant, which is how XLA computes them too."""
        if name not in ("mul", "div") or dtype.is_narrow_float:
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

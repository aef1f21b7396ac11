"""The scalar computations that arrays are taken apart into.

An array is held as NumPy integers, each of which names a term and a position in it: see `element`.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxtrans.ir import Constant, DType, Op, Span, Type, Value
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.zeros.scalars import ScalarSimplifier
from jaxtrans.simplify.simplifier import identity

POSITION_BITS = 32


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

    @property
    def is_scalar(self) -> bool:
        return self.kind != "array" and not self.has_lanes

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
    """Numbers the terms. Each is made once, in its simplest form."""

    def __init__(self, drops_products: bool) -> None:
        self.all: list[Term] = []
        self.source: Op[Any] | None = None
        """The op that the new terms come from."""
        self.simplifier = ScalarSimplifier(drops_products)
        self._values: list[Value] = []
        """What the simplifier knows each term as."""
        self._numbers: dict[Hashable, int] = {}

    def add(self, key: Hashable, term: Term) -> int:
        """The number of an array or a load, which the simplifier knows nothing of."""
        if key not in self._numbers:
            self._numbers[key] = self._append(term, Value(Type((), term.dtype)))
        return self._numbers[key]

    def literal(self, number: ArrayLike, dtype: DType) -> int:
        return self._number_of(Constant(number, dtype))

    def op(self, name: str, dtype: DType, operands: tuple[int, ...], attrs: Any = None) -> int:
        """The number of the term for an elementwise op on other terms."""
        # Most elements of a sparse array are one and the same op on zeros.
        key = name, dtype, operands, attrs, self.simplifier.has_unsigned_zeros, self.simplifier.sums_cotangents
        if key not in self._numbers:
            inputs = [self._values[operand] for operand in operands]
            self._numbers[key] = self._number_of(self.simplifier.op(name, inputs, Type((), dtype), attrs))
        return self._numbers[key]

    def _number_of(self, value: Value) -> int:
        if (number := self._numbers.get(identity(value))) is not None:
            return number
        op = self.simplifier.producer(value)
        if op is None:
            return self._append(Term("literal", value.dtype, detail=value), value)
        operands = tuple(map(self._number_of, op.inputs))
        has_lanes = any(self.all[operand].has_lanes for operand in operands)
        return self._append(Term("op", value.dtype, has_lanes, op.name, operands, op.attrs, self.source), value)

    def _append(self, term: Term, value: Value) -> int:
        number = len(self.all)
        if number >= current_machine().most_terms:
            raise TooManyTermsError
        self.all.append(term)
        self._values.append(value)
        self._numbers[identity(value)] = number
        return number

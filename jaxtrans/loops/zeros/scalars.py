"""What the shared simplifier may do beyond its own rules, once arrays are scalars and their zeros are known.

x + 0.0  ->  x             where the sign of a zero is free, in a backward pass, or where x is never -0.0
-x * y   ->  -(x * y)      so that a later sum takes the sign
x / c    ->  x * (1 / c)   where the sign of a zero is free; two constant factors become one, as under XLA
x * 0.0  ->  0.0           only with `drop_zeros`
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxtrans.ir import Constant, Op, Value
from jaxtrans.simplify.simplifier import Simplifier

_LARGEST_FACTOR = 1e30


class ScalarSimplifier(Simplifier):
    """Takes scalar ops outside any region. Read what it made of them through `producer`."""

    def __init__(self, drops_products: bool) -> None:
        """With `drops_products`, zero times anything is zero, although that is wrong for NaN and infinity."""
        super().__init__()
        self._open.append([])
        self._drops_products = drops_products
        self._never_minus_zero: set[Value] = set()
        self.has_unsigned_zeros = False
        """Whether the ops that follow may give a zero of either sign."""
        self.sums_cotangents = False
        """Whether they belong to a backward pass, whose sums need not start from zero."""

    def keep(self, op: Op[Any]) -> tuple[Value, ...]:
        """Adds an op that has no simpler form. A sum is -0.0 only if both its terms are."""
        if op.name == "add" and any(map(self._is_never_minus_zero, op.inputs)):
            self._never_minus_zero.add(op.output)
        return super().keep(op)

    def _identity(self, op: Op[Any]) -> Hashable:
        return super()._identity(op), self.has_unsigned_zeros, self.sums_cotangents

    def _simplified(self, op: Op[Any]) -> Value | None:
        simpler = super()._simplified(op)
        if simpler is not None or op.output.dtype.kind != "float":
            return simpler
        if op.name in ("add", "sub"):
            return self._without_zero_term(op)
        if op.name in ("mul", "div"):
            return self._with_sign_outside(op) or self._with_one_factor(op) or self._dropped(op)
        return None

    def _is_never_minus_zero(self, x: Value) -> bool:
        if isinstance(x, Constant):
            return x.dtype.kind != "float" or not (x.array == 0 and np.signbit(x.array))
        return x in self._never_minus_zero

    def _without_zero_term(self, op: Op[None]) -> Value | None:
        is_sign_free = self.has_unsigned_zeros or self.sums_cotangents
        for other, zero in _either_way(op):
            if self.is_all(zero, 0) and (is_sign_free or self._is_never_minus_zero(other)):
                return other
        left, right = op.inputs
        if op.name == "sub" and self.is_all(left, 0) and is_sign_free:
            return self.elementwise("neg", right)
        return None

    def _with_sign_outside(self, op: Op[None]) -> Value | None:
        for other, factor in _either_way(op):
            if negation := self.match(factor, "neg"):
                return self.elementwise("neg", self.elementwise(op.name, other, negation.inputs[0]))
        return None

    def _with_one_factor(self, op: Op[None]) -> Value | None:
        """x / c and (x * b) * c as one product with a constant, which is how XLA computes them too."""
        scaling = _as_scaling(op)
        if scaling is None or not self.has_unsigned_zeros or op.output.dtype.is_narrow_float:
            return None
        x, factor = scaling
        if (product := self.match(x, "mul")) and (inner := _as_scaling(product)):
            x, inner_factor = inner
            factor *= inner_factor
        elif op.name == "mul":
            return None
        is_moderate = 1 / _LARGEST_FACTOR < abs(factor) < _LARGEST_FACTOR
        return self.elementwise("mul", x, factor) if is_moderate else None

    def _dropped(self, op: Op[None]) -> Value | None:
        factors = op.inputs if op.name == "mul" else op.inputs[:1]
        has_zero = any(self.is_all(factor, 0) for factor in factors)
        return Constant(0, op.output.dtype) if self._drops_products and has_zero else None


def _either_way(op: Op[None]) -> list[tuple[Value, ...]]:
    """Its two operands, and the same swapped if it commutes."""
    return [op.inputs, op.inputs[::-1]] if op.name in ("add", "mul") else [op.inputs]


def _as_scaling(op: Op[None]) -> tuple[Value, float] | None:
    """A product or a quotient as a value and the number, not zero, that it is multiplied by."""
    for x, constant in _either_way(op):
        if isinstance(constant, Constant) and (number := float(constant.array)):
            return x, number if op.name == "mul" else 1 / number
    return None

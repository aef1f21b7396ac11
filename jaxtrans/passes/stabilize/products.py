"""Values as products of powers of bases, each of which is held as `mantissa * exp(scale)` and so cannot overflow.

Differentiation scatters an exponential and the sums that hold it over many ops, in an order that depends on the
program. Following them in this form finds every place where they meet again, and there the scales cancel before any
`exp` is taken. A square root is a base too, so that its powers cancel where it is zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from jaxtrans.ir import Constant, Value
from jaxtrans.ir.types import F32
from jaxtrans.passes.stabilize.rebuilding import Change

# A larger or smaller number is a base of its own, so that its powers never overflow here.
LARGEST_NUMBER = 1e20
# Among terms whose mantissas have this spread, one that underflows in float32 is below the last bit of their sum.
MODERATE_SPREAD = 35


@dataclass(frozen=True)
class Traits:
    """What decides where a rewrite is tried. They are guesses, and prove nothing about its value."""

    origins: frozenset[Value] = frozenset()
    """The exponentials that went into a base."""
    signs: frozenset[int] = frozenset()
    """1 if it may grow with them, and -1 if it may shrink."""
    is_sum: bool = False
    has_ceiling: bool = False
    has_floor: bool = False
    depth: int = 0
    """The number of sums inside each other."""


@dataclass(frozen=True)
class Base:
    """None stands for a mantissa of 1 and a scale of 0. Equal bases cancel in a quotient."""

    mantissa: Value | None = None
    scale: Value | None = None
    logit: Value | None = None
    """Set if the base is `1 + exp(logit)`."""
    is_root: bool = False
    is_divisor: bool = False
    """Keeps a weight that the program divides by apart from the same weight as a factor, as 0 / 0 is not 1."""
    spread: float = field(default=math.inf, compare=False)
    """A bound on `abs(log(mantissa))`. A base without one is a weight: it may have any size and sign, or be zero."""
    is_positive: bool = field(default=False, compare=False)
    may_be_nan: bool = field(default=False, compare=False)
    error: Value | None = field(default=None, compare=False)
    """A bound on the mantissa's error. None if it is proved to be a few roundings."""
    terms: tuple[Product, ...] = field(default=(), compare=False)
    """Those of a short sum that may be multiplied out."""
    logarithm: Value | None = field(default=None, compare=False)
    """Set if one op gives it."""
    traits: Traits = field(default=Traits(), compare=False)

    @property
    def arrays(self) -> list[Value]:
        return [array for array in (self.mantissa, self.scale, self.error) if array]

    @property
    def is_weight(self) -> bool:
        return self.spread == math.inf

    def mapped(self, change: Change) -> Base:
        """Its neutral value is 1; or 2, for `1 + exp(0)`."""
        mantissa = self.mantissa and change(self.mantissa, 2 if self.logit else 1)
        scale, logit, error = (array and change(array, 0) for array in (self.scale, self.logit, self.error))
        return replace(self, mantissa=mantissa, scale=scale, logit=logit, error=error, terms=(), logarithm=None)


def exponential_base(scale: Value, traits: Traits, may_be_nan: bool = False) -> Base:
    """`exp(scale)`."""
    return Base(None, scale, spread=0, is_positive=True, may_be_nan=may_be_nan, traits=traits)


@dataclass(frozen=True)
class Product:
    """`number` times each base to its power."""

    number: float = 1.0
    powers: Mapping[Base, int] = field(default_factory=dict)

    @classmethod
    def of(cls, factors: Iterable[tuple[Base, int]], number: float = 1.0) -> Product:
        powers: dict[Base, int] = {}
        for base, power in factors:
            powers[base] = powers.get(base, 0) + power
        return cls(number, {base: power for base, power in powers.items() if power})

    def __mul__(self, other: Product) -> Product:
        return Product.of([*self.powers.items(), *other.powers.items()], self.number * other.number)

    def __pow__(self, exponent: int) -> Product:
        return Product.of([(base, power * exponent) for base, power in self.powers.items()], self.number**exponent)

    def __truediv__(self, other: Product) -> Product:
        return self * other**-1

    def __neg__(self) -> Product:
        return replace(self, number=-self.number)

    def reciprocal(self) -> Product:
        """For a division in the program, where a weight does not cancel."""
        factors = [
            (replace(base, is_divisor=not base.is_divisor) if base.is_weight and not base.is_root else base, -power)
            for base, power in self.powers.items()
        ]
        return Product.of(factors, 1 / self.number)

    def mapped(self, change: Change) -> Product:
        """The neutral value of the whole is 1, as the branches of a `cond` are multiplied together.

        That of each `1 + exp(logit)` is 2, so the number has to make up for those. If `change` does not leave the
        number as it is, it becomes a base.
        """
        factors = [(base.mapped(change), power) for base, power in self.powers.items()]
        neutral = 0.5 ** sum(power for base, power in self.powers.items() if base.logit)
        if self.number == neutral:
            return Product.of(factors, neutral)
        is_wide = any(array.dtype.needs_x64 for base in self.powers for array in base.arrays)
        constant = Constant(self.number, None if is_wide else F32)
        number = change(constant, neutral)
        return Product.of(factors, self.number) if number is constant else Product.of([*factors, (Base(number), 1)])

    @property
    def scaled(self) -> dict[Base, int]:
        return {base: power for base, power in self.powers.items() if base.scale}

    @property
    def weights(self) -> dict[Base, int]:
        return {base: power for base, power in self.powers.items() if base.is_weight}

    @property
    def spread(self) -> float:
        """That of its mantissa without the weights and the sign."""
        spreads = [abs(power) * base.spread for base, power in self.powers.items() if not base.is_weight]
        return abs(math.log(abs(self.number))) + sum(spreads)

    @property
    def is_moderate(self) -> bool:
        """Whether its mantissa is known to be positive, and far from the ends of the range."""
        return self.number > 0 and not self.weights and self.spread <= MODERATE_SPREAD

    @property
    def is_plain(self) -> bool:
        return not any(base.is_root or base.traits.origins for base in self.powers)

    @property
    def is_positive(self) -> bool:
        """Whether its mantissa is known to be."""
        return self.number > 0 and all(base.is_positive for base in self.powers)

    @property
    def traits(self) -> Traits:
        """Those of a sum that has it as its only term."""
        return Traits(
            frozenset[Value]().union(*(base.traits.origins for base in self.powers)),
            frozenset(sign * power // abs(power) for base, power in self.scaled.items() for sign in base.traits.signs),
            is_sum=True,
            has_ceiling=self._is_bounded(),
            has_floor=self.is_positive and (self**-1)._is_bounded(),
            depth=1 + max((base.traits.depth for base in self.powers), default=0),
        )

    def _is_bounded(self) -> bool:
        """Whether each exponential above the line is outweighed by a sum below it that holds it."""
        spare = {base: -power for base, power in self.scaled.items() if power < 0}
        for base, power in self.scaled.items():
            for total in spare if power > 0 else ():
                if total.traits.is_sum and base.traits.origins <= total.traits.origins:
                    taken = min(power, spare[total])
                    power, spare[total] = power - taken, spare[total] - taken
            if power > 0 and not base.traits.has_ceiling:
                return False
        return all(base.traits.has_floor for base, power in spare.items() if power)

    def multiplied_out(self) -> list[Product]:
        """The terms that it has if one of its factors is a short sum; else only itself."""
        total = next((base for base, power in self.powers.items() if base.terms and power == 1), None)
        return [self / Product(1.0, {total: 1}) * term for term in total.terms] if total else [self]


def plain(value: Value) -> Product:
    """A value that holds no exponential."""
    if not isinstance(value, Constant):
        return Product(1.0, {Base(value): 1})
    if not value.shape and 1 / LARGEST_NUMBER < abs(float(value.array)) < LARGEST_NUMBER:
        return Product(float(value.array))
    is_positive = bool((value.array > 0).all())
    spread = float(np.abs(np.log(value.array.astype(float))).max()) if is_positive else math.inf
    base = Base(value, spread=spread if spread <= MODERATE_SPREAD else math.inf, is_positive=is_positive)
    return Product(1.0, {base: 1})


def sum_traits(terms: Iterable[Product]) -> Traits:
    """Those of a sum of these terms, or of an array that is made of them."""
    parts = [term.traits for term in terms]
    return Traits(
        frozenset[Value]().union(*(part.origins for part in parts)),
        frozenset[int]().union(*(part.signs for part in parts)),
        is_sum=True,
        has_ceiling=all(part.has_ceiling for part in parts),
        has_floor=any(part.has_floor for part in parts),
        depth=max(part.depth for part in parts),
    )

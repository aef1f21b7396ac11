"""Builds the ops that compute a `Product` as one mantissa and one scale, with a running bound on their errors.

Three things can spoil such a number: a mantissa that leaves the range, the rounding of a large scale, and cancellation.
Each enters the bound here, or in the sums that are built on this. Where none can happen, no bound is built.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxtrans.ir import Constant, DType, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import F32
from jaxtrans.passes.stabilize.products import MODERATE_SPREAD, Base, Product, Traits, exponential_base
from jaxtrans.simplify.simplifier import MaskKeeper

# exp of it is finite in float32.
_LARGEST_SCALE = 80
# The error of a scale is cut off here, so that a term with the scale -inf is still zero.
_LARGEST_SCALE_ERROR = 40
# What an exponential and the few products around it may lose, in units of the last place.
ROUNDINGS = 4


@dataclass(frozen=True)
class Scaled:
    """`mantissa * exp(scale)`. An error of None is proved to be no more than a few roundings of the whole."""

    mantissa: Value
    scale: Value
    is_moderate: bool
    """Whether the mantissa is known to be positive, and far from the ends of the range."""
    error: Value | None
    """A bound on the error of the mantissa; NaN if it is lost."""
    scale_error: Value | None

    @property
    def is_proved(self) -> bool:
        return self.is_moderate and self.error is None and self.scale_error is None


class Estimate(NamedTuple):
    """A value, and a bound on its error."""

    value: Value
    error: Value


class Scaling:
    """Computes in `dtype`, or in float32 if that is wider."""

    def __init__(self, b: MaskKeeper, dtype: DType) -> None:
        self.b, self.dtype = b, F32 if dtype.is_narrow_float else dtype
        limits = np.finfo(self.dtype.numpy)
        self.epsilon, self.tiny = float(limits.eps), float(limits.tiny)

    def wide(self, x: Value | float) -> Value:
        if not isinstance(x, Value):
            return Constant(x, self.dtype)
        return self.b.convert(x, self.dtype) if x.dtype.is_inexact else x

    def do(self, name: str, *operands: Value | float, attrs: object = None) -> Value:
        """An elementwise op."""
        return self.b.elementwise(name, *map(self.wide, operands), attrs=attrs)

    def chain(self, name: str, operands: Iterable[Value | float]) -> Value:
        """A binary op, from left to right."""
        return self.wide(functools.reduce(functools.partial(self.do, name), operands))

    def power(self, x: Value, exponent: int) -> Value:
        return self.do("integer_pow", x, attrs=a.Exponent(exponent))

    # Bases

    def exponential(self, name: str, x: Value, may_be_nan: bool, is_shifted: bool = False) -> Product:
        """`name` is `exp`, `expm1`, `cosh` or `sinh`."""
        traits = Traits(frozenset([x]), frozenset([1]), name != "exp", is_shifted, name == "cosh")
        if name == "exp":
            return Product(1.0, {exponential_base(x, traits, may_be_nan): 1})
        rises, falling = self.do("gt", x, 0), self.minus_abs(x)
        if name == "expm1":
            small, scale = self.do("expm1", falling), self.ramp(x)
        else:
            small, scale = self.do("div", self.do("expm1", self.do("mul", 2, falling)), 2), self.do("neg", falling)
        if name == "cosh":
            mantissa, spread = self.do("add", 1, small), math.log(2)
        else:
            mantissa, spread = self.do("where", rises, self.do("neg", small), small), math.inf
        base = Base(mantissa, scale, spread=spread, is_positive=name == "cosh", may_be_nan=may_be_nan, traits=traits)
        return Product(1.0, {base: 1})

    def one_plus(self, exponential: Base) -> Product:
        """`1 + exp(x)`."""
        x, known = exponential.scale, exponential.traits
        assert x
        base = Base(
            self.do("add", 1, self.do("exp", self.minus_abs(x))),
            self.ramp(x),
            logit=x,
            spread=math.log(2),
            is_positive=True,
            may_be_nan=exponential.may_be_nan,
            traits=Traits(known.origins, known.signs, True, known.has_ceiling, has_floor=True, depth=known.depth),
        )
        return Product(1.0, {base: 1})

    def minus_abs(self, x: Value) -> Value:
        # With `max` and `abs` in place of `where`, JAX would get the derivatives of the output wrong at 0.
        return self.do("where", self.do("gt", x, 0), self.do("neg", x), x)

    def ramp(self, x: Value) -> Value:
        return self.do("where", self.do("gt", x, 0), x, 0)

    # Products

    def scaled(self, product: Product) -> Scaled:
        """All its bases as one."""
        scale, scale_error = self._scale(product)
        mantissa, error = self._mantissa(product)
        return Scaled(mantissa, scale, product.is_moderate, error, scale_error)

    def _scale(self, product: Product) -> tuple[Value, Value | None]:
        """The sum of the scales, and a bound on its error."""
        rising, falling, rounded = list[Value](), list[Value](), list[Value]()
        # An exponential and the sum that holds it are likely to be near each other, and so to cancel exactly.
        for base, power in sorted(product.scaled.items(), key=lambda entry: entry[0].traits.depth):
            assert base.scale
            multiple = self.do("mul", abs(power), base.scale)
            (rising if power > 0 else falling).append(multiple)
            if abs(power).bit_count() > 1:
                rounded.append(multiple)
        gaps = [self.do("sub", up, down) for up, down in zip(rising, falling)]
        unpaired = [*rising[len(gaps) :], *(self.do("neg", x) for x in falling[len(gaps) :])]
        total, *rest = [*gaps, *unpaired] or [self.wide(0)]
        rounded += gaps
        for part in rest:
            total = self.do("add", total, part)
            rounded.append(total)
        return total, self._rounding(rounded) if rounded else None

    def _rounding(self, results: Iterable[Value]) -> Value:
        """A bound on the sum of their rounding errors."""
        return self.do("mul", self.epsilon / 2, self.chain("add", [self.do("abs", x) for x in results]))

    def _mantissa(self, product: Product) -> tuple[Value, Value | None]:
        """The product of the mantissas, and a bound on its error."""
        factors = sorted(
            ((base, power) for base, power in product.powers.items() if base.mantissa), key=lambda entry: entry[1] < 0
        )
        mantissa, size = self.wide(product.number), self.wide(abs(product.number))
        sizes, numerators = list[Value](), list[Value]()
        for base, power in factors:
            assert base.mantissa
            magnitude = self.do("abs", base.mantissa) if base.is_weight else base.mantissa
            # The bound is the same product, of the factors that make it largest.
            if base.error and power > 0:
                magnitude = self.do("add", magnitude, base.error)
            elif base.error:
                magnitude = self.do("max", self.do("sub", magnitude, base.error), 0)
            if base.is_weight and power > 0:
                numerators.append(magnitude)
            for _ in range(abs(power)):
                step = "mul" if power > 0 else "div"
                mantissa, size = self.do(step, mantissa, base.mantissa), self.do(step, size, magnitude)
                sizes.append(size)
        errors = [base.error for base, _ in factors if base.error]
        is_one_weight = product.spread == 0 and list(product.weights.values()) == [1]
        if is_one_weight and len(errors) <= 1:
            return mantissa, errors[0] if errors else None
        error = self.do("sub", size, self.do("abs", mantissa)) if errors else None
        stays_in_range = not sizes or (not product.weights and product.spread <= MODERATE_SPREAD)
        return mantissa, error if stays_in_range else self._with_underflow(error, sizes, numerators)

    def _with_underflow(self, error: Value | None, sizes: Sequence[Value], numerators: Sequence[Value]) -> Value:
        """The error of a product that may underflow. `sizes` are bounds on it after each of its factors."""
        is_in_range = self.do("ge", self.chain("min", sizes), self.tiny)
        is_intact = self.chain("or", [is_in_range, *(self.do("eq", x, 0) for x in numerators)])
        # What underflows in the last step is off by little. Before that, a later factor may have made up for it.
        was_in_range_before = self.do("ge", self.chain("min", [self.tiny, *sizes[:-1]]), self.tiny)
        lost = self.do("where", was_in_range_before, self.wide(2 * self.tiny), math.nan)
        return self.do("where", is_intact, error or 0, lost)

    def size(self, x: Scaled) -> Value:
        """A bound on the size of the mantissa."""
        size = x.mantissa if x.is_moderate else self.do("abs", x.mantissa)
        return self.do("add", size, x.error) if x.error else size

    def whole_error(self, x: Scaled) -> Value | None:
        """The error of the mantissa, with what the error of the scale amounts to."""
        if x.scale_error is None:
            return x.error
        drift = self.do("mul", self.size(x), self.do("expm1", self.do("min", x.scale_error, _LARGEST_SCALE_ERROR)))
        return self.do("add", x.error, drift) if x.error else drift

    def estimate(self, x: Scaled, shift: Value | None = None) -> Estimate:
        """`x / exp(shift)` as a plain number."""
        size, exponent = self.size(x), self.do("sub", x.scale, shift) if shift else x.scale
        scale_errors = [error for error in (x.scale_error, shift and self._rounding([exponent])) if error]
        if x.is_moderate:
            factors = [self.do("exp", exponent)]
        else:
            # A weight of zero may stand far above the shift. Any other may need more range than one `exp` has.
            exponent = self.do("where", self.do("eq", size, 0), self.do("min", exponent, _LARGEST_SCALE), exponent)
            factors = [self.do("exp", self.do("div", exponent, 2))] * 2
        relative = self.wide(ROUNDINGS * self.epsilon)
        if scale_errors:
            drift = self.do("expm1", self.do("min", self.chain("add", scale_errors), _LARGEST_SCALE_ERROR))
            relative = self.do("add", drift, relative)
        error = self.do("mul", self.chain("mul", [size, *factors]), relative)
        if x.error:
            error = self.do("add", error, self.chain("mul", [x.error, *factors]))
        return Estimate(self.chain("mul", [x.mantissa, *factors]), error)

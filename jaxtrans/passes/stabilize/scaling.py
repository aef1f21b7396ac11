"""Builds the ops that add up `Product`s and turn them into numbers, with the largest exponent taken out of each sum."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from jaxtrans.ir import Constant, DType, Op, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import F32
from jaxtrans.passes.stabilize.products import Base, Product, Traits, plain, sum_traits
from jaxtrans.passes.stabilize.walker import padded
from jaxtrans.simplify.simplifier import MaskKeeper

Pair: TypeAlias = tuple[Value, Value]
"""A mantissa and a scale."""

# exp of it is finite in float32.
_LARGEST_SCALE = 80
# A matrix product shares one shift among its columns, and so leaves this much of the exponent in the mantissa.
_HEADROOM = 40


class Scaling:
    """Computes in `dtype`, or in float32 if that is wider."""

    def __init__(self, b: MaskKeeper, dtype: DType) -> None:
        self._b, self._dtype = b, F32 if dtype.is_narrow_float else dtype

    def _wide(self, x: Value | float) -> Value:
        if not isinstance(x, Value):
            return Constant(x, self._dtype)
        return self._b.convert(x, self._dtype) if x.dtype.is_inexact else x

    def _do(self, name: str, *operands: Value | float, attrs: object = None) -> Value:
        return self._b.elementwise(name, *map(self._wide, operands), attrs=attrs)

    def _chain(self, name: str, operands: Iterable[Value | float]) -> Value:
        return self._wide(functools.reduce(functools.partial(self._do, name), operands))

    # Bases

    def exponential(self, name: str, x: Value, origins: frozenset[Value], is_shifted: bool = False) -> Product:
        """`name` is `exp`, `expm1`, `cosh` or `sinh`."""
        traits = Traits(origins, frozenset([1]), name != "exp", is_shifted, name == "cosh")
        if name == "exp":
            return Product(1.0, {Base(None, x, is_positive=True, traits=traits): 1})
        rises, falling = self._do("gt", x, 0), self._minus_abs(x)
        if name == "expm1":
            small, scale = self._do("expm1", falling), self._do("where", rises, x, 0)
        else:
            small, scale = self._do("div", self._do("expm1", self._do("mul", 2, falling)), 2), self._do("neg", falling)
        mantissa = (
            self._do("add", 1, small) if name == "cosh" else self._do("where", rises, self._do("neg", small), small)
        )
        return Product(1.0, {Base(mantissa, scale, is_positive=name == "cosh", traits=traits): 1})

    def one_plus(self, exponential: Base) -> Product:
        """`1 + exp(x)`."""
        x = exponential.scale
        assert x
        mantissa = self._do("add", 1, self._do("exp", self._minus_abs(x)))
        traits = replace(exponential.traits, is_sum=True, has_floor=True)
        return Product(1.0, {Base(mantissa, self._ramp(x), x, is_positive=True, traits=traits): 1})

    def _minus_abs(self, x: Value) -> Value:
        # With `max` and `abs` in place of `where`, JAX would get the derivatives of the output wrong at 0.
        return self._do("where", self._do("gt", x, 0), self._do("neg", x), x)

    def _ramp(self, x: Value) -> Value:
        return self._do("where", self._do("gt", x, 0), x, 0)

    # Numbers

    def pair(self, product: Product) -> Pair:
        """All its bases as one."""
        above, below = (
            [
                self._power(base.mantissa, sign * k)
                for base, k in product.powers.items()
                if base.mantissa and sign * k > 0
            ]
            for sign in (1, -1)
        )
        mantissa = self._chain("div", [self._chain("mul", [product.number, *above]), *below])
        rising, falling = (
            [self._do("mul", sign * k, base.scale) for base, k in product.powers.items() if base.scale and sign * k > 0]
            for sign in (1, -1)
        )
        # Large scales cancel in pairs before they are added up.
        gaps = [self._do("sub", up, down) for up, down in zip(rising, falling)]
        rest = [*rising[len(gaps) :], *(self._do("neg", down) for down in falling[len(gaps) :])]
        return mantissa, self._chain("add", [*gaps, *rest] or [0])

    def _power(self, x: Value, exponent: int) -> Value:
        return self._do("integer_pow", x, attrs=a.Exponent(exponent))

    def _sigmoids(self, product: Product) -> tuple[list[tuple[Value, int]], Product]:
        """The arguments and powers of the sigmoids in a product, and the rest of it."""
        found = []
        for total, power in product.powers.items():
            if total.logit and power < 0:
                exponential = Base(None, total.logit)
                shares = min(max(product.powers.get(exponential, 0), 0), -power)
                found += [(total.logit, shares), (self._do("neg", total.logit), -power - shares)]
                product /= Product.of([(total, power), (exponential, shares)])
        return [entry for entry in found if entry[1]], product

    def value(self, product: Product) -> Value:
        """The number that it stands for."""
        sigmoids, rest = self._sigmoids(product)
        if rest.scaled and not rest.traits.has_ceiling:
            sigmoids, rest = [], product
        mantissa, scale = self.pair(rest)
        # A term whose weight is zero may lie far above the sum that holds it.
        is_share = rest.traits.has_ceiling and not all(base.is_positive for base in rest.scaled if base.traits.is_sum)
        shares = [self._power(self._do("logistic", x), power) for x, power in sigmoids]
        grown = [self._exp(scale, mantissa if is_share else None)] if rest.scaled else []
        quotient = self._b.match(mantissa, "div")
        if quotient and self._b.is_all(quotient.inputs[0], 1) and grown:
            return self._do("div", self._chain("mul", [*shares, *grown]), quotient.inputs[1])
        return self._chain("mul", [mantissa, *shares, *grown])

    def log(self, product: Product) -> Value:
        """Its logarithm."""
        sigmoids, rest = self._sigmoids(product)
        totals = [(base, power) for base, power in rest.powers.items() if base.logit]
        softpluses = [(self._do("neg", x), -power) for x, power in sigmoids] + [(t.logit, k) for t, k in totals]
        terms = [self._do("mul", power, self._softplus(x)) for x, power in softpluses if x]
        rest /= Product.of(totals)
        mantissa, scale = self.pair(rest)
        terms += [scale] * bool(rest.scaled) + ([] if self._b.is_all(mantissa, 1) else [self._do("log", mantissa)])
        return self._chain("add", terms or [0])

    def _softplus(self, x: Value) -> Value:
        return self._do("add", self._ramp(x), self._do("log1p", self._do("exp", self._minus_abs(x))))

    def _exp(self, scale: Value, mantissa: Value | None) -> Value:
        """It stays finite where the mantissa is zero."""
        if mantissa:
            scale = self._do("where", self._do("eq", mantissa, 0), self._do("min", scale, _LARGEST_SCALE), scale)
        return self._do("exp", scale)

    # Sums

    def _height(self, term: Product) -> Value:
        """The scale, where the term is not zero."""
        mantissa, scale = self.pair(term)
        return scale if term.is_positive else self._do("where", self._do("eq", mantissa, 0), -math.inf, scale)

    def _peak(self, largest: Value) -> Value:
        # Terms that are all masked with -inf must not give inf - inf.
        peak = self._do("where", self._do("is_finite", largest), largest, 0)
        peak.name = "peak"
        return peak

    def _below(self, term: Product, peak: Value) -> Value:
        """The term, divided by `exp(peak)`."""
        mantissa, scale = self.pair(term)
        return self._do(
            "mul", mantissa, self._exp(self._do("sub", scale, peak), None if term.is_positive else mantissa)
        )

    def _total(self, mantissa: Value, scale: Value | None, terms: Sequence[Product]) -> Product:
        is_positive = all(term.is_positive for term in terms)
        traits = sum_traits(terms) if scale else Traits()
        return Product(1.0, {Base(mantissa, scale, is_positive=is_positive, traits=traits): 1})

    def add(self, *terms: Product) -> Product:
        """Their sum, element by element."""
        if not any(term.scaled for term in terms):
            return self._total(self._chain("add", [self.pair(term)[0] for term in terms]), None, terms)
        peak = self._peak(self._chain("max", map(self._height, terms)))
        return self._total(self._chain("add", [self._below(term, peak) for term in terms]), peak, terms)

    def sum(self, term: Product, shape: Shape, axes: Sequence[int]) -> Product:
        """The sum along these axes, which stay with the length 1. What does not vary along them is factored out."""
        reduced = functools.partial(self._reduced, shape=shape, axes=axes)

        def varies(base: Base) -> bool:
            return any(padded(self._b, array, len(shape)).shape[axis] != 1 for array in base.arrays for axis in axes)

        inner = Product.of((base, power) for base, power in term.powers.items() if varies(base))
        peak = self._peak(reduced("reduce_max", self._height(inner))) if inner.scaled else None
        mantissa = reduced("reduce_sum", self._below(inner, peak) if peak else self.pair(inner)[0])
        return term / inner * self._total(mantissa, peak, [inner])

    def _reduced(self, name: str, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
        b, x = self._b, padded(self._b, x, len(shape))
        x = b.broadcast(x, [shape[axis] if axis in axes else size for axis, size in enumerate(x.shape)])
        rest = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if rest]
        return b.reshape(b.op(name, [x], Type(rest, x.dtype), a.Axes(tuple(axes))), kept)

    def shifted(
        self, term: Product, shape: Shape, axes: Sequence[int], weigh: Callable[[Value, Value], Pair]
    ) -> Product:
        """A matrix product over `axes`. `weigh(operand, shift)` makes it, and lays the shift out like its result."""
        largest = self._peak(self._reduced("reduce_max", self._height(term), shape, axes))
        shift = self._do("sub", largest, self._do("clamp", 0, largest, _HEADROOM))
        mantissa, scale = weigh(self._b.broadcast(self._below(term, shift), shape), shift)
        return self._total(mantissa, scale, [term, plain(mantissa)])

    def cumsum(self, op: Op[Any], term: Product) -> Product:
        """The positive and the negative terms are each summed as logarithms."""
        mantissa, scale = self.pair(term)

        def running(sign: int) -> Product:
            size = self._do("mul", sign, mantissa)
            heights = self._do("add", scale, self._do("log", size if term.is_positive else self._do("max", size, 0)))
            spread = self._b.broadcast(heights, op.output.shape)
            total = self._b.op("cumlogsumexp", [spread], spread.type, op.attrs)
            return Product(sign, {Base(None, total, is_positive=True, traits=term.traits): 1})

        return running(1) if term.is_positive else self.add(running(1), running(-1))

    def scattered(
        self, write: Callable[..., Value], read: Callable[[Value], Value], old: Product, new: Product
    ) -> Product:
        """`old` with `new` added at some places. `write(old, new, combine)` and `read` go to those places."""
        peak = self._peak(write(self._height(old), self._height(new), "max"))
        return self._total(write(self._below(old, peak), self._below(new, read(peak)), "add"), peak, [old, new])

    def assembled(self, build: Callable[[Sequence[Value]], Value], parts: Sequence[Product]) -> Product:
        """An array each of whose elements `build` takes from one of the parts."""
        mantissa, scale = map(build, zip(*map(self.pair, parts)))
        (base,) = self._total(mantissa, scale, parts).powers
        traits = replace(base.traits, is_sum=False, has_floor=all(part.traits.has_floor for part in parts))
        return Product(1.0, {replace(base, traits=traits): 1})

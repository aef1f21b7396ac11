"""Builds sums of `Product`s, with the size of the largest term taken out as the scale."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from jaxtrans.ir import Dim, Op, Shape, Type, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.passes.stabilize.products import MODERATE_SPREAD, Base, Product, Traits, sum_traits
from jaxtrans.passes.stabilize.rebuilding import padded
from jaxtrans.passes.stabilize.scaling import ROUNDINGS, Scaled, Scaling

Combine: TypeAlias = Callable[[Sequence[Value]], Value]
"""Gets an array for each term, and adds up or picks their elements."""

# A matrix product shares one shift among its columns, and so leaves this much of the exponent in the mantissa.
_HEADROOM = 40
_SYMBOLIC_LENGTH = 10_000
_MOST_TERMS_MULTIPLIED_OUT = 4
# `cumlogsumexp` rounds the logarithm at each step, which a longer sum would show.
_LONGEST_CUMLOGSUMEXP = 256


class Sums:
    def __init__(self, scaling: Scaling) -> None:
        self._scaling, self._b, self._do = scaling, scaling.b, scaling.do

    def add(self, *terms: Product, may_multiply_out: bool) -> Product:
        """Their sum, element by element."""
        parts, add = list(map(self._scaling.scaled, terms)), functools.partial(self._scaling.chain, "add")
        if any(term.scaled for term in terms):
            peak = self._peak(self._scaling.chain("max", map(self._height, parts)), parts)
            total = self._total(terms, [peak] * len(terms), add, peak, len(terms))
        else:
            total = self._unscaled_total(terms, add)
        flattened = tuple(inner for term in terms for inner in term.multiplied_out())
        if may_multiply_out and len(flattened) <= _MOST_TERMS_MULTIPLIED_OUT:
            total = replace(total, terms=flattened)
        return Product(1.0, {total: 1})

    def along(self, term: Product, shape: Shape, axes: Sequence[int]) -> Product:
        """The sum along these axes, which stay with the length 1. What does not vary along them is factored out."""

        def varies(base: Base) -> bool:
            return any(padded(self._b, array, len(shape)).shape[axis] != 1 for array in base.arrays for axis in axes)

        def add(arrays: Sequence[Value]) -> Value:
            return self._reduced("reduce_sum", arrays[0], shape, axes)

        inner = Product.of((base, power) for base, power in term.powers.items() if varies(base))
        if inner.scaled:
            part = self._scaling.scaled(inner)
            peak = self._peak(self._reduced("reduce_max", self._height(part), shape, axes), [part])
            total = self._total([inner], [peak], add, peak, dims.product(shape[axis] for axis in axes))
        else:
            total = self._unscaled_total([inner], add)
        return term / inner * Product(1.0, {total: 1})

    def running(self, op: Op[a.Cumulative], term: Product) -> Product:
        """A `cumsum`, in which each element has the largest term so far as its scale."""
        b, part, length = self._b, self._scaling.scaled(term), op.output.shape[op.attrs.axis]
        heights = b.broadcast(self._height(part), op.output.shape)
        peak = self._peak(b.op("cummax", [heights], heights.type, op.attrs), [part], is_fixed=True)
        total = self._total([term], [peak], lambda arrays: self._rescaling_scan(op, arrays[0], peak), peak, length)
        if part.is_proved and isinstance(length, int) and length <= _LONGEST_CUMLOGSUMEXP:
            has_mantissa = not b.is_all(part.mantissa, 1)
            logs = self._do("add", part.scale, self._do("log", part.mantissa)) if has_mantissa else part.scale
            total = replace(total, logarithm=b.op("cumlogsumexp", [b.broadcast(logs, peak.shape)], peak.type, op.attrs))
        return Product(1.0, {total: 1})

    def _rescaling_scan(self, op: Op[a.Cumulative], terms: Value, peaks: Value) -> Value:
        """The running sum of `terms * exp(peaks)`, divided by `exp(peaks)`."""
        b, axis, rank = self._b, op.attrs.axis, len(peaks.shape)
        order = [axis, *range(axis), *range(axis + 1, rank)]
        stacks = [b.transpose(b.broadcast(x, peaks.shape), order) for x in (terms, peaks)]
        row = Type(stacks[0].shape[1:], peaks.dtype)

        def step(total: Value, last_peak: Value, term: Value, peak: Value) -> list[Value]:
            # The peak falls only after terms that were all zero.
            decay = self._do("exp", self._do("min", self._do("sub", last_peak, peak), 0))
            total = self._do("add", self._do("mul", total, decay), term)
            return [total, peak, total]

        body = b.region([Value(row) for _ in range(4)], step)
        attrs = a.Scan(peaks.shape[axis], 2, op.attrs.reverse)
        *_, totals = b.emit(
            "scan", [b.full(row, 0), b.full(row, 0), *stacks], [row, row, stacks[0].type], attrs, [body]
        )
        return b.transpose(totals, [order.index(k) for k in range(rank)])

    def scattered(
        self, write: Callable[[str, Sequence[Value]], Value], read: Callable[[Value], Value], old: Product, new: Product
    ) -> Product:
        """`old` with `new` added at some places. `write(combine, [old, new])` and `read` go to those places."""
        parts = [self._scaling.scaled(old), self._scaling.scaled(new)]
        peak = self._peak(write("max", list(map(self._height, parts))), parts)
        total = self._total([old, new], [peak, read(peak)], functools.partial(write, "add"), peak, _SYMBOLIC_LENGTH)
        return Product(1.0, {total: 1})

    def matrix_product(
        self,
        term: Product,
        weights: Scaled,
        shape: Shape,
        axes: Sequence[int],
        multiply: Callable[[Value, Value], Value],
    ) -> Product:
        """The sum along `axes` of `term`, which has this shape, times the mantissa of `weights`.

        `multiply(term, weights)` makes such a sum of plain arrays, and keeps the axes with the length 1.
        """
        scaling, do, part = self._scaling, self._do, self._scaling.scaled(term)
        largest = self._peak(self._reduced("reduce_max", self._height(part), shape, axes), [part], is_fixed=True)
        shift = do("sub", largest, do("clamp", 0, largest, _HEADROOM))
        value, error = scaling.estimate(part, shift)
        # The shift does not know the weights, so the terms that matter may underflow, before or in the product.
        errors = [multiply(do("add", error, scaling.tiny), scaling.size(weights))]
        if weights.error:
            errors.append(multiply(do("abs", value), weights.error))
        underflow = scaling.tiny * _count(dims.product(shape[axis] for axis in axes))
        total = Base(
            multiply(value, weights.mantissa),
            shift,
            error=scaling.chain("add", [*errors, underflow]),
            traits=sum_traits([term, Product(-1.0)]),
        )
        return Product(1.0, {total: 1})

    def assembled(self, pick: Combine, sources: Sequence[Product]) -> Product:
        """An array each of whose elements is taken from one of the sources."""
        parts = list(map(self._scaling.scaled, sources))
        errors = list(map(self._scaling.whole_error, parts))
        base = Base(
            pick([part.mantissa for part in parts]),
            pick([part.scale for part in parts]),
            spread=max(x.spread if x.is_moderate else math.inf for x in sources),
            is_positive=all(x.is_positive for x in sources),
            may_be_nan=_may_be_nan(sources),
            error=pick([error or self._scaling.wide(0) for error in errors]) if any(errors) else None,
            traits=replace(sum_traits(sources), is_sum=False, has_floor=all(x.traits.has_floor for x in sources)),
        )
        return Product(1.0, {base: 1})

    def _height(self, part: Scaled) -> Value:
        """About the logarithm of its size."""
        return (
            part.scale if part.is_moderate else self._do("add", part.scale, self._do("log", self._scaling.size(part)))
        )

    def _peak(self, largest: Value, parts: Sequence[Scaled], is_fixed: bool = False) -> Value:
        """No value depends on it, so it needs no derivative; and that of a zero weight's height would be NaN."""
        if is_fixed or not all(part.is_moderate for part in parts):
            largest = self._do("stop_gradient", largest)
        # Terms that are all masked with -inf must not give inf - inf.
        peak = self._do("where", self._do("is_finite", largest), largest, 0)
        peak.name = "peak"
        return peak

    def _total(self, terms: Sequence[Product], peaks: Sequence[Value], add: Combine, scale: Value, count: Dim) -> Base:
        """The sum of `count` terms at most. `peaks` has the `scale` as each of `terms` sees it."""
        parts = list(map(self._scaling.scaled, terms))
        values, errors = zip(*map(self._scaling.estimate, parts, peaks))
        spread = max(term.spread for term in terms) + math.log(_count(count))
        is_moderate = all(part.is_moderate for part in parts) and spread <= MODERATE_SPREAD
        return Base(
            add(values),
            scale,
            spread=spread if is_moderate else math.inf,
            is_positive=all(term.is_positive for term in terms),
            may_be_nan=_may_be_nan(terms),
            error=None if all(part.is_proved for part in parts) else add(errors),
            traits=sum_traits(terms),
        )

    def _unscaled_total(self, terms: Sequence[Product], add: Combine) -> Base:
        """A sum of weights that have no error is a weight like those that the program computes itself."""
        parts, error = list(map(self._scaling.scaled, terms)), None
        if any(part.error for part in parts):
            roundings = [self._do("mul", ROUNDINGS * self._scaling.epsilon, self._scaling.size(x)) for x in parts]
            error = add([self._do("add", x.error, own) if x.error else own for x, own in zip(parts, roundings)])
        is_positive = all(term.is_positive for term in terms)
        return Base(add([part.mantissa for part in parts]), is_positive=is_positive, error=error, traits=Traits())

    def _reduced(self, name: str, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
        b, x = self._b, padded(self._b, x, len(shape))
        x = b.broadcast(x, [shape[axis] if axis in axes else size for axis, size in enumerate(x.shape)])
        rest = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape) if rest]
        return b.reshape(b.op(name, [x], Type(rest, x.dtype), a.Axes(tuple(axes))), kept)


def _count(length: Dim) -> int:
    return length if isinstance(length, int) else _SYMBOLIC_LENGTH


def _may_be_nan(terms: Sequence[Product]) -> bool:
    return any(base.may_be_nan for term in terms for base in term.powers)

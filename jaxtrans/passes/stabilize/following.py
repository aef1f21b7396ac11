"""What each op makes of the `Product`s of its inputs."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtrans.ir import Constant, Op, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import combiner, data_positions, fill_value
from jaxtrans.ir.shapes import factors, sizes_along
from jaxtrans.passes.stabilize.angles import ANGLES
from jaxtrans.passes.stabilize.cancellations import ASSEMBLING, SELECTING
from jaxtrans.passes.stabilize.intervals import Interval
from jaxtrans.passes.stabilize.peaks import is_lined_up
from jaxtrans.passes.stabilize.products import Base, Product, Traits, exponential_base, plain
from jaxtrans.passes.stabilize.rebuilding import padded
from jaxtrans.passes.stabilize.scaling import Scaling
from jaxtrans.passes.stabilize.sums import Sums

_LARGEST_EXPONENT = 12
# That of a sum whose largest term is 1, for up to some 20,000 terms. More of them only come nearer to overflow.
_SHIFTED_SUM_SPREAD = 10
# That of `angle / sin(angle)`, for the float32 cosine next to -1.
_ANGLE_RATIO_SPREAD = 10


@dataclass(frozen=True)
class Operand:
    """An input of an op, in the new program."""

    value: Value
    followed: Product | None
    interval: Interval


class Follower:
    """Follows one op of the old program."""

    def __init__(
        self, scaling: Scaling, op: Op[Any], operands: Sequence[Operand], *, keeps_rounding: bool, is_used_once: bool
    ) -> None:
        """If the op `keeps_rounding`, a difference from 1 does not get its exact form."""
        self._scaling, self._sums, self._b = scaling, Sums(scaling), scaling.b
        self._op, self._operands = op, operands
        self._keeps_rounding, self._is_used_once = keeps_rounding, is_used_once

    def product(self) -> Product | None:
        """That of the op's result, if it holds an exponential or a root."""
        if not self._operands:
            return None
        rule = _RULES.get(self._op.name) if any(x.followed for x in self._operands) else None
        return (rule and rule(self, *self._operands)) or self._source(self._operands[0])

    def slope_of_angle(self, slope: Value, angle: Value) -> Product:
        """The `slope` of an `acos` or an `acosh` is a smooth factor over the `angle` itself, which so is a root."""
        do = self._scaling.do
        ratio = do("where", do("eq", angle, 0), 1, do("mul", angle, slope))
        smooth = Base(ratio, spread=_ANGLE_RATIO_SPREAD, is_positive=True, may_be_nan=True)
        return Product(1.0, {smooth: 1, Base(angle, is_root=True): -1})

    def factors(self) -> list[Product]:
        """What a product, a quotient or a whole power multiplies."""
        first = self._of(self._operands[0])
        if self._op.name in ("mul", "dot"):
            return [first, self._of(self._operands[1])]
        if self._op.name == "div":
            return [first, self._of(self._operands[1]).reciprocal()]
        exponent = self._exponent()
        if exponent % 1 or not 0 < abs(exponent) <= _LARGEST_EXPONENT:
            return []
        return [(first if exponent > 0 else first.reciprocal()) ** int(abs(exponent))]

    def sum(self, left: Product, right: Product) -> Product | None:
        """`left + right`."""
        for first, second in ((left, right), (right, left)):
            if exact := self._one_plus(second / first):
                return first * exact
        # What cannot overflow is as good as any number, once it is added to one.
        if bool(left.scaled) != bool(right.scaled) and left.traits.has_ceiling and right.traits.has_ceiling:
            return None
        common = _common_factor(left, right)
        # Were a sum multiplied out for one of its users only, the others would see it rounded in another way.
        may_multiply_out = self._is_used_once and not self._keeps_rounding
        return common * self._sums.add(left / common, right / common, may_multiply_out=may_multiply_out)

    def _of(self, x: Operand) -> Product:
        return x.followed or plain(self._b.unbroadcast(x.value))

    def _exponent(self) -> float:
        """That of a power with a fixed exponent; else 0."""
        op = self._op
        if op.name == "pow" and isinstance(exponent := self._operands[1].value, Constant) and not exponent.shape:
            return float(exponent.array)
        if op.name == "integer_pow":
            return float(op.attrs.exponent)
        return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(op.name, 0)

    def _source(self, x: Operand) -> Product | None:
        op, scaling, may_be_nan = self._op, self._scaling, x.interval.is_unsafe
        if op.name in ("exp", "expm1", "cosh", "sinh"):
            # As in `logaddexp`, which is stable as it is.
            negation = self._b.match(x.value, "neg")
            is_harmless = negation and self._b.match(negation.inputs[0], "abs")
            return None if is_harmless else scaling.exponential(op.name, x.value, may_be_nan, x.interval.reaches_high)
        if op.name == "logistic":
            exponential = scaling.exponential("exp", x.value, may_be_nan)
            return exponential / scaling.one_plus(*exponential.powers)
        if op.name in ANGLES:
            return Product(1.0, {Base(self._b.elementwise(op.name, x.value), is_root=True): 1})
        halves = 2 * self._exponent()
        if halves % 2 == 1 and (x.interval.may_be_zero or x.interval.low < 0):
            may_be_nan |= x.interval.low < 0
            root = Base(self._b.elementwise("sqrt", x.value), is_root=True, may_be_nan=may_be_nan)
            return Product(1.0, {root: int(halves)})
        return None

    # Products

    def _multiplied(self, *_: Operand) -> Product | None:
        factors = self.factors()
        return self._product_of(factors) if factors else None

    def _product_of(self, factors: Sequence[Product]) -> Product:
        """A base that cancels leaves a factor that is NaN where the base is, and else 1."""
        product = functools.reduce(operator.mul, factors)
        cancelled = [base for factor in factors for base in factor.powers if base not in product.powers]
        for array in dict.fromkeys(base.arrays[0] for base in cancelled if base.may_be_nan):
            nan_or_one = self._b.elementwise("where", self._b.elementwise("ne", array, array), array, 1)
            product *= Product(1.0, {Base(nan_or_one, spread=0, is_positive=True, may_be_nan=True): 1})
        return product

    # Sums

    def _added(self, left: Operand, right: Operand) -> Product | None:
        return self.sum(self._of(left), -self._of(right) if self._op.name == "sub" else self._of(right))

    def _one_plus(self, ratio: Product) -> Product | None:
        """`1 + ratio`, if that has an exact form."""
        if not ratio.powers:
            return Product(1 + ratio.number) if ratio.number != -1 else None
        (base, power), *others = sorted(ratio.powers.items(), key=lambda entry: entry[1])
        is_exponential = not base.mantissa and power == 1 and not others
        if is_exponential and ratio.number == 1:
            return self._scaling.one_plus(base)
        if ratio.number != -1 or self._keeps_rounding:
            return None
        if is_exponential and base.scale:
            (exact,) = self._scaling.exponential("expm1", base.scale, base.may_be_nan).powers
            return Product(-1.0, {replace(exact, traits=replace(exact.traits, origins=base.traits.origins)): 1})
        if base.logit and power == -1:
            # 1 / (1 + e) and e / (1 + e) add up to 1.
            exponential = exponential_base(base.logit, Traits(base.traits.origins, base.traits.signs), base.may_be_nan)
            if not others:
                return Product(1.0, {base: -1, exponential: 1})
            if others == [(exponential, 1)]:
                return Product(1.0, {base: -1})
        return None

    def _summed(self, x: Operand) -> Product | None:
        op, term = self._op, self._of(x)
        if x.interval.reaches_high and x.interval.high >= 1 and x.interval.low >= 0 and term.traits.has_ceiling:
            # The maximum has been taken out already, though perhaps along other axes.
            total = Base(
                self._b.op(op.name, [x.value], op.output.type, op.attrs),
                is_positive=True,
                may_be_nan=x.interval.is_unsafe,
                traits=replace(term.traits, signs=frozenset()),
            )
            return Product(1.0, {replace(total, spread=_SHIFTED_SUM_SPREAD) if self._is_shifted(x.value) else total: 1})
        return self._without(self._sums.along(term, x.value.shape, op.attrs.axes), len(x.value.shape), op.attrs.axes)

    def _is_shifted(self, terms: Value) -> bool:
        """Whether they are `exp(x - max(x))`, with the maximum along the axes of the sum."""
        b, axes = self._b, self._op.attrs.axes
        exponential = b.match(terms, "exp")
        difference = exponential and b.match(exponential.inputs[0], "sub")
        if not difference:
            return False
        x, peak = difference.inputs
        maximum = peak
        while copy := b.match(maximum, "reshape", "stop_gradient"):
            maximum = copy.inputs[0]
        reduction = b.match(maximum, "reduce_max")
        return reduction is not None and reduction.attrs.axes == axes and is_lined_up(reduction, x, peak.shape)

    def _running(self, x: Operand) -> Product | None:
        return self._sums.running(self._op, self._of(x)) if self._of(x).scaled else None

    def _without(self, product: Product, rank: int, axes: Sequence[int]) -> Product:
        """`product` without these axes, along which it does not vary."""

        def squeezed(part: Value, _: float) -> Value:
            shape = padded(self._b, part, rank).shape
            return self._b.reshape(
                part, [size for axis, size in enumerate(shape) if axis not in axes] if part.shape else ()
            )

        return _mapped_with_logarithms(product, squeezed)

    def _dot(self, left: Operand, right: Operand) -> Product | None:
        """A product with a vector is a sum like any other.

        One of two matrices would take the memory of all its terms that way. It stays a `dot` if one factor's scale is
        the same for all its columns, and is not followed if neither factor can overflow.
        """
        layout = _DotLayout(self._scaling, self._op, [left.value, right.value])
        shape, axes = layout.shape, layout.contracted
        sides = [self._of(x).mapped(functools.partial(layout.laid_out, side)) for side, x in enumerate((left, right))]
        is_matrix_by_matrix = all(layout.own)
        if is_matrix_by_matrix:
            if all(side.traits.has_ceiling for side in sides):
                return None
            for uniform, other in ((1, 0), (0, 1)):
                weights = self._scaling.scaled(sides[uniform])
                if all(padded(self._b, weights.scale, len(shape)).shape[axis] == 1 for axis in layout.own[uniform]):
                    # The other factor takes its scale.
                    bases = sides[uniform].scaled.items()
                    scale = Product.of(
                        (exponential_base(base.scale, base.traits), k) for base, k in bases if base.scale
                    )
                    multiply = functools.partial(layout.multiply, other)
                    total = self._sums.matrix_product(sides[other] * scale, weights, layout.span(other), axes, multiply)
                    return self._without(total, len(shape), axes)
        return self._without(self._sums.along(self._product_of(sides), shape, axes), len(shape), axes)

    # Moving elements

    def _converted(self, x: Operand) -> Product | None:
        """Scales in float64 would lose their last digits, which matter once they are exponentiated."""
        return None if x.value.dtype.needs_x64 and not self._op.output.dtype.needs_x64 else x.followed

    def _moved(self, x: Operand, *indices: Operand) -> Product | None:
        op, b = self._op, self._b
        fills = fill_value(op) is not None
        if fills and not math.isnan(op.attrs.fill):
            return None

        def moved(part: Value, _: float) -> Value:
            if not part.shape and (not fills or isinstance(part, Constant)):
                return part
            inputs = [b.broadcast(part, x.value.shape), *(index.value for index in indices)]
            return b.unbroadcast(b.op(op.name, inputs, Type(op.output.shape, part.dtype), op.attrs))

        product = _mapped_with_logarithms(self._of(x), moved)
        if not fills:
            return product
        # Every array of every base is filled with NaN, so any one of them keeps it in the product.
        factors = [(replace(base, may_be_nan=True), power) for base, power in product.powers.items()]
        return Product.of(factors, product.number) if any(base.scale or base.is_root for base, _ in factors) else None

    def _assembled(self, *operands: Operand) -> Product | None:
        op, b = self._op, self._b
        places = data_positions(op)
        sources, combine = [self._of(operands[k]) for k in places], combiner(op)

        def build(arrays: Sequence[Value], attrs: object = op.attrs) -> Value:
            inputs = [x.value for x in operands]
            for k, array in zip(places, arrays):
                inputs[k] = b.broadcast(array, inputs[k].shape)
            return b.op(op.name, inputs, Type(op.output.shape, arrays[0].dtype), attrs)

        def write(combine: str, arrays: Sequence[Value]) -> Value:
            return build(arrays, replace(op.attrs, combine=combine))

        def read(array: Value) -> Value:
            indices, spec = [x.value for x in operands[2:]], op.attrs
            bounds: a.Bounds = "inside" if spec.bounds == "inside" else "clip"
            if op.name == "put":
                return b.take(array, indices, a.Take(spec.axis, bounds, spec.wrap))
            shape = operands[1].value.shape
            window = a.DynamicSlice(spec.axes, tuple(shape[axis] for axis in spec.axes), bounds, spec.wrap)
            return b.op("dynamic_slice", [array, *indices], Type(shape, array.dtype), window)

        if not any(source.scaled for source in sources):
            return None
        if combine == "add":
            return self._sums.scattered(write, read, *sources)
        return self._sums.assembled(build, sources) if combine == "set" else None


class _DotLayout:
    """Lays both operands of a `dot` out along (batch, left, right, contracted), where it is a sum of products.

    A `side` is 0 for the left operand and 1 for the right.
    """

    def __init__(self, scaling: Scaling, op: Op[a.Dot], operands: Sequence[Value]) -> None:
        self._b, self._op = scaling.b, op
        lhs, rhs = factors(op)
        self._orders = [list(lhs.order), list(rhs.order)]
        rank, middle = len(op.output.shape), len(lhs.batch) + len(lhs.free)
        self.shape: Shape = (*op.output.shape, *sizes_along(operands[0], lhs.contracted))
        self.contracted = range(rank, len(self.shape))
        self.own = range(len(lhs.batch), middle), range(middle, rank)
        """For each side, the axes that only it has."""
        self._foreign = self.own[::-1]

    def span(self, side: int) -> Shape:
        """The shape of an operand that is laid out."""
        return tuple(1 if axis in self._foreign[side] else size for axis, size in enumerate(self.shape))

    def laid_out(self, side: int, part: Value, _: float) -> Value:
        """An array that broadcasts to an operand, in this layout."""
        if not part.shape:
            return part
        turned = self._b.transpose(padded(self._b, part, len(self._orders[side])), self._orders[side])
        sizes = iter(turned.shape)
        return self._b.reshape(turned, [1 if k in self._foreign[side] else next(sizes) for k in range(len(self.shape))])

    def multiply(self, side: int, x: Value, other: Value) -> Value:
        """The `dot` of arrays that are laid out, with `x` on this side. The contracted axes stay with the length 1."""
        b, spec, operands = self._b, self._op.attrs, list[Value]()
        for position, array in enumerate((x, other) if side == 0 else (other, x)):
            sizes = [size for axis, size in enumerate(self.shape) if axis not in self._foreign[position]]
            operands.append(b.reshape(b.broadcast(array, self.span(position)), sizes))
        left, right = (tuple(range(len(y.shape) - len(self.contracted), len(y.shape))) for y in operands)
        batch = tuple(range(len(spec.lhs_batch)))
        attrs = a.Dot(left, right, batch, batch, spec.precision)
        product = b.op("dot", operands, Type(self._op.output.shape, x.dtype), attrs)
        return b.reshape(product, product.shape + (1,) * len(self.contracted))


def _common_factor(left: Product, right: Product) -> Product:
    """A root is taken out as far as leaves no negative power of it, so that the rest is finite where it is zero."""
    factors = []
    for base in {**left.powers, **right.powers}:
        first, second = left.powers.get(base, 0), right.powers.get(base, 0)
        if base.is_root:
            factors.append((base, min(first, second)))
        elif first * second > 0:
            factors.append((base, min(first, second, key=abs)))
    return Product.of(factors)


def _mapped_with_logarithms(product: Product, move: Callable[[Value, float], Value]) -> Product:
    """`product` with its elements moved. Unlike `Product.mapped`, it leaves the number as it is."""
    factors = [
        (replace(base.mapped(move), logarithm=base.logarithm and move(base.logarithm, 0)), power)
        for base, power in product.powers.items()
    ]
    return Product.of(factors, product.number)


_RULES: dict[str, Callable[..., Product | None]] = {
    **dict.fromkeys(("mul", "div", "square", "integer_pow", "pow"), Follower._multiplied),
    **dict.fromkeys(("add", "sub"), Follower._added),
    **dict.fromkeys(("broadcast", "optimization_barrier"), lambda follower, x: x.followed),
    **dict.fromkeys(SELECTING, Follower._moved),
    **dict.fromkeys(ASSEMBLING, Follower._assembled),
    "convert": Follower._converted,
    "neg": lambda follower, x: -x.followed,
    "reduce_sum": Follower._summed,
    "cumsum": Follower._running,
    "dot": Follower._dot,
}

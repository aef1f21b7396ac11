"""Replaces formulas that overflow or cancel by ones that are equal on paper.

    e = exp(x); t = 1 + e
    y = log(t)                     ->      y = softplus(x)
    d_x = (g / t) * e                      d_x = g * sigmoid(x)

Each value that holds an exponential or a root is followed as a `Product`. An op is replaced where it takes the
logarithm of one, or where what may overflow meets what may underflow.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from jaxtrans.ir import Constant, Op, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.passes.stabilize.products import LARGEST_NUMBER, Base, Product, Traits, plain
from jaxtrans.passes.stabilize.rewrites import Rewrite
from jaxtrans.passes.stabilize.scaling import Pair, Scaling
from jaxtrans.passes.stabilize.walker import Item, Walker, padded

_Item: TypeAlias = Item[Product]
_Repair: TypeAlias = tuple[Value, Rewrite]

# These keep the pass linear, and a formula from spreading over a whole model.
_DEEPEST_SUM = 10
_MOST_FACTORS = 32
_LARGEST_EXPONENT = 12


class FormulaWalker(Walker[Product]):
    _scaling: Scaling

    def visit(self, op: Op[Any], items: Sequence[_Item]) -> tuple[Value, Product | None]:
        value = self.again(op, [x.value for x in items])
        if op.output.dtype.kind != "float" or 0 in op.output.shape or any(0 in x.value.shape for x in items):
            return value, None
        self._scaling = Scaling(self.b, op.output.dtype)
        rule = _RULES.get(op.name) if any(x.note for x in items) else None
        product = (rule and rule(self, op, *items)) or self._source(op, value, items)
        if repair := self._repair(op, items, product) or self._cancellation(op, items):
            stable = self.b.broadcast(self.b.convert(repair[0], value.dtype), value.shape)
            value = repair[1].mark(self.b, stable)
        return value, product if product and _is_worth_following(product) else None

    def crossing(self, item: _Item) -> Product | None:
        if item.value.dtype.kind != "float":
            return None
        return item.note or Product(1.0, {Base(item.value): 1})

    def merged(self, notes: Sequence[Product]) -> Product | None:
        product = functools.reduce(operator.mul, notes)
        return None if product.is_plain else product

    def _of(self, item: _Item) -> Product:
        return item.note or plain(self.b.unbroadcast(item.value))

    # Following

    def _source(self, op: Op[Any], value: Value, items: Sequence[_Item]) -> Product | None:
        if not items:
            return None
        scaling, x, origin = self._scaling, items[0], frozenset([items[0].value])
        if op.name in ("exp", "expm1", "cosh", "sinh"):
            # As in `logaddexp`, which is stable as it is.
            negation = self.b.match(x.value, "neg")
            is_harmless = negation and self.b.match(negation.inputs[0], "abs")
            return None if is_harmless else scaling.exponential(op.name, x.value, origin, x.hazard.reaches_high)
        if op.name == "logistic":
            exponential = scaling.exponential("exp", x.value, origin)
            return exponential / scaling.one_plus(*exponential.powers)
        if op.name == "library" and op.attrs.path == "jax.nn.softmax":
            exponential, axis = scaling.exponential("exp", x.value, origin), dict(op.attrs.keywords).get("axis", -1)
            return exponential / scaling.sum(exponential, value.shape, [axis % len(value.shape)])
        halves = 2 * _exponent(op, items)
        if halves % 2 == 1 and x.hazard.low <= 0:
            root = Base(self.b.elementwise("sqrt", x.value), is_root=True, is_positive=x.hazard.low == 0)
            return Product(1.0, {root: int(halves)})
        return None

    def _factors(self, op: Op[Any], items: Sequence[_Item]) -> list[Product]:
        """What a product, a quotient or a whole power multiplies."""
        if op.name in ("mul", "div", "dot"):
            return [self._of(items[0]), self._of(items[1]) ** (-1 if op.name == "div" else 1)]
        exponent = _exponent(op, items)
        return (
            [self._of(items[0]) ** int(exponent)]
            if 0 < abs(exponent) <= _LARGEST_EXPONENT and exponent % 1 == 0
            else []
        )

    def _multiplied(self, op: Op[Any], *items: _Item) -> Product | None:
        factors = self._factors(op, items)
        return functools.reduce(operator.mul, factors) if factors else None

    def _added(self, op: Op[Any], left: _Item, right: _Item) -> Product | None:
        return self._sum(self._of(left), -self._of(right) if op.name == "sub" else self._of(right))

    def _sum(self, left: Product, right: Product) -> Product | None:
        for first, second in ((left, right), (right, left)):
            if exact := self._one_plus(second / first):
                return first * exact
        # What cannot overflow is as good as any number, once it is added to one.
        if bool(left.scaled) != bool(right.scaled) and left.traits.has_ceiling and right.traits.has_ceiling:
            return None
        pairs = {
            base: (left.powers.get(base, 0), right.powers.get(base, 0)) for base in {**left.powers, **right.powers}
        }
        common = Product.of(
            (base, min(p) if base.is_root else min(p, key=abs) * (p[0] * p[1] > 0)) for base, p in pairs.items()
        )
        return common * self._scaling.add(left / common, right / common)

    def _one_plus(self, ratio: Product) -> Product | None:
        """`1 + ratio`, if that has an exact form."""
        if not ratio.powers:
            return Product(1 + ratio.number) if ratio.number != -1 else None
        (base, power), *others = sorted(ratio.powers.items(), key=lambda entry: entry[1])
        if base.scale and not base.mantissa and not base.traits.is_sum and power == 1 and not others:
            if ratio.number == -1:
                return -self._scaling.exponential("expm1", base.scale, base.traits.origins)
            return self._scaling.one_plus(base) if ratio.number == 1 else None
        if base.logit and power == -1 and ratio.number == -1:
            # 1 / (1 + e) and e / (1 + e) add up to 1.
            exponential = Base(
                None, base.logit, is_positive=True, traits=Traits(base.traits.origins, base.traits.signs)
            )
            if others in ([], [(exponential, 1)]):
                return Product.of([(base, -1), (exponential, int(not others))])
        return None

    def _summed(self, op: Op[a.Axes], x: _Item) -> Product | None:
        term = self._of(x)
        if term.traits.has_ceiling and self.hazards[op.output].low >= 1:
            # The maximum has been taken out already.
            total = Base(self.again(op, [x.value]), is_positive=True, traits=replace(term.traits, signs=frozenset()))
            return Product(1.0, {total: 1})
        return self._without(self._scaling.sum(term, x.value.shape, op.attrs.axes), len(x.value.shape), op.attrs.axes)

    def _without(self, product: Product, rank: int, axes: Sequence[int]) -> Product:
        """`product` without these axes, along which it does not vary."""

        def squeezed(part: Value, _: float) -> Value:
            shape = padded(self.b, part, rank).shape
            return self.b.reshape(
                part, [size for axis, size in enumerate(shape) if axis not in axes] if part.shape else ()
            )

        return product.mapped(squeezed)

    def _dot(self, op: Op[a.Dot], *items: _Item) -> Product | None:
        """Both operands are laid out along (batch, left, right, contracted), where it is a sum of products."""
        b, spec, rank = self.b, op.attrs, len(op.output.shape)
        batch, inner = (spec.lhs_batch, spec.rhs_batch), (spec.lhs_contracting, spec.rhs_contracting)
        free = [[k for k in range(len(x.value.shape)) if k not in (*batch[s], *inner[s])] for s, x in enumerate(items)]
        shape: Shape = (*op.output.shape, *(items[0].value.shape[axis] for axis in inner[0]))
        axes, middle = range(rank, len(shape)), rank - len(free[1])
        own = range(len(batch[0]), middle), range(middle, rank)

        def laid_out(side: int, part: Value, _: float) -> Value:
            turned = b.transpose(
                padded(b, part, len(items[side].value.shape)), [*batch[side], *free[side], *inner[side]]
            )
            sizes = iter(turned.shape)
            return (
                b.reshape(turned, [1 if k in own[1 - side] else next(sizes) for k in range(len(shape))])
                if part.shape
                else part
            )

        terms = [self._of(x).mapped(functools.partial(laid_out, side)) for side, x in enumerate(items)]
        term = terms[0] * terms[1]
        if not (free[0] and free[1]):
            return self._without(self._scaling.sum(term, shape, axes), len(shape), axes)
        if all(factor.traits.has_ceiling for factor in terms):
            return None
        scales = [padded(b, self._scaling.pair(factor)[1], len(shape)) for factor in terms]
        flat = next((side for side in (1, 0) if all(scales[side].shape[k] == 1 for k in own[side])), None)
        if flat is None:
            return self._without(self._scaling.sum(term, shape, axes), len(shape), axes)
        # One operand's scale is the same for all its columns, so the other can take it, and the product stays one.
        spans = [tuple(1 if k in own[1 - side] else size for k, size in enumerate(shape)) for side in (0, 1)]
        weights = b.broadcast(self._scaling.pair(terms[flat])[0], spans[flat])
        scale = Product.of((replace(base, mantissa=None, logit=None), k) for base, k in terms[flat].scaled.items())

        def weigh(operand: Value, shift: Value) -> Pair:
            sides = [weights, operand][:: 1 - 2 * flat]
            left, right = (
                b.reshape(x, [n for k, n in enumerate(spans[s]) if k not in own[1 - s]]) for s, x in enumerate(sides)
            )
            last = [tuple(range(len(x.shape) - len(axes), len(x.shape))) for x in (left, right)]
            first = tuple(range(len(batch[0])))
            product = b.op(
                "dot",
                [left, right],
                Type(op.output.shape, left.dtype),
                a.Dot(last[0], last[1], first, first, spec.precision),
            )
            return product, b.reshape(shift, padded(b, shift, len(shape)).shape[:rank])

        return self._scaling.shifted(terms[1 - flat] * scale, spans[1 - flat], axes, weigh)

    def _moved(self, op: Op[Any], x: _Item, *indices: _Item) -> Product | None:
        fill = getattr(op.attrs, "fill", None)
        if fill is not None and fill == fill and op.attrs.bounds == "drop":
            return None

        def moved(part: Value, _: float) -> Value:
            inputs = [self.b.broadcast(part, x.value.shape), *(index.value for index in indices)]
            return self.b.unbroadcast(self.b.op(op.name, inputs, Type(op.output.shape, part.dtype), op.attrs))

        fills = getattr(op.attrs, "bounds", None) == "drop"
        return self._of(x).mapped(
            lambda part, k: moved(part, k) if part.shape or (fills and not isinstance(part, Constant)) else part
        )

    def _assembled(self, op: Op[Any], *items: _Item) -> Product | None:
        places = [k for k, x in enumerate(items) if x.value.dtype.kind == "float"]
        parts, combine = [self._of(items[k]) for k in places], getattr(op.attrs, "combine", "set")

        def build(arrays: Sequence[Value], attrs: object = op.attrs) -> Value:
            inputs = [x.value for x in items]
            for k, array in zip(places, arrays):
                inputs[k] = self.b.broadcast(array, inputs[k].shape)
            return self.b.op(op.name, inputs, Type(op.output.shape, arrays[0].dtype), attrs)

        def write(old: Value, new: Value, combine: str) -> Value:
            return build([old, new], replace(op.attrs, combine=combine))

        def read(array: Value) -> Value:
            indices, spec = [x.value for x in items[2:]], op.attrs
            bounds = "inside" if spec.bounds == "inside" else "clip"
            if op.name == "put":
                return self.b.take(array, indices, a.Take(spec.axis, bounds, spec.wrap))  # type: ignore[arg-type]
            shape = items[1].value.shape
            window = a.DynamicSlice(spec.axes, tuple(shape[axis] for axis in spec.axes), bounds, spec.wrap)  # type: ignore[arg-type]
            return self.b.op("dynamic_slice", [array, *indices], Type(shape, array.dtype), window)

        if not any(part.scaled for part in parts):
            return None
        if combine == "add":
            return self._scaling.scattered(write, read, *parts)
        return self._scaling.assembled(build, parts) if combine == "set" else None

    # Rewriting

    def _repair(self, op: Op[Any], items: Sequence[_Item], product: Product | None) -> _Repair | None:
        if op.name in ("log", "log1p"):
            return self._logarithm(op, items[0]) if items[0].note else None
        factors = self._factors(op, items) if product and any(x.note for x in items) else []
        if not (product and factors):
            return None
        if _overflow_meets_underflow(factors) or (op.name != "mul" and _is_sigmoid(product, factors[-1] ** -1)):
            change = _SIGMOIDS.get(_logit_powers(product)) or _QUOTIENT
            return self._scaling.value(product), Rewrite("exponential", change, op.span)
        roots = [base for factor in factors for base, power in factor.powers.items() if base.is_root and power < 0]
        if op.name == "dot" or not roots or any(product.powers.get(root, 0) < 0 for root in roots):
            return None
        value = self._scaling.value(product)
        for root in (self.b.convert(base.arrays[0], value.dtype) for base in roots if not base.is_positive):
            value = self.b.elementwise("where", self.b.elementwise("ne", root, root), root, value)
        return value, Rewrite("root", "sqrt(x) / sqrt(x) -> 1", op.span)

    def _logarithm(self, op: Op[Any], x: _Item) -> _Repair | None:
        product = self._sum(Product(), self._of(x)) if op.name == "log1p" else self._of(x)
        if product is None or not product.scaled:
            return None
        value, powers = self._scaling.log(product), _logit_powers(product)
        near_one = self._cancellation(op, [x]) if op.name == "log" else (self.again(op, [x.value]),)
        if near_one and not powers:
            # Until it overflows, `log1p` keeps more digits.
            small = self.b.convert(near_one[0], value.dtype)
            value = self.b.elementwise("where", self.b.elementwise("is_finite", small), small, value)
        change = _SOFTPLUSES.get(powers) or _LOGARITHMS[min(product.scaled.values()) < 0 or product.traits.has_ceiling]
        return value, Rewrite("exponential", change, op.span)

    def _cancellation(self, op: Op[Any], items: Sequence[_Item]) -> _Repair | None:
        """log(1 + x) and exp(x) - 1, in any of their spellings."""
        b = self.b
        inner = b.match(items[0].value, "add", "sub") if op.name == "log" else op
        if inner is None or inner.name not in ("add", "sub"):
            return None
        left, right = inner.inputs if op.name == "log" else [x.value for x in items]
        sign = 1 if inner.name == "add" else -1
        # The sum is `scale * other + offset`.
        for other, scale, constant, constant_scale in ((left, 1, right, sign), (right, sign, left, 1)):
            if op.name == "log" and b.is_all(constant, constant_scale):
                value, change = b.elementwise("log1p", b.elementwise("mul", scale, other)), "log(1 + x) -> log1p(x)"
            elif op is inner and (exp := b.match(other, "exp")) and b.is_all(constant, -scale * constant_scale):
                value, change = (
                    b.elementwise("mul", scale, b.elementwise("expm1", *exp.inputs)),
                    "exp(x) - 1 -> expm1(x)",
                )
            else:
                continue
            return value, Rewrite("cancellation", change, op.span)
        return None


def _is_worth_following(product: Product) -> bool:
    is_small = product.traits.depth <= _DEEPEST_SUM and sum(map(abs, product.powers.values())) <= _MOST_FACTORS
    is_telling = not product.is_plain or not product.powers
    return is_small and is_telling and 1 / LARGEST_NUMBER < abs(product.number) < LARGEST_NUMBER


def _exponent(op: Op[Any], items: Sequence[_Item]) -> float:
    """That of a power with a fixed exponent; else 0."""
    if op.name == "pow" and isinstance(exponent := items[1].value, Constant) and not exponent.shape:
        return float(exponent.array)
    return op.attrs.exponent if op.name == "integer_pow" else {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(op.name, 0)


def _overflow_meets_underflow(factors: Sequence[Product]) -> bool:
    if len(factors) != 2:
        return False
    left, right = (factor.traits for factor in factors)
    bounded = left.has_ceiling + right.has_ceiling
    is_opposed = any(-sign in right.signs for sign in left.signs)
    return is_opposed and (bounded == 0 or (bounded == 1 and not left.origins.isdisjoint(right.origins)))


def _is_sigmoid(product: Product, divisor: Product) -> bool:
    return bool(_logit_powers(product)) and product.traits.has_ceiling and not divisor.traits.has_ceiling


def _logit_powers(product: Product) -> tuple[int, ...]:
    """The powers of e and of 1 + e, if it holds no other exponentials."""
    total = next((base for base in product.powers if base.logit), None)
    bases = (Base(None, total.logit), total) if total else ()
    return tuple(product.powers.get(base, 0) for base in bases) if product.scaled.keys() <= set(bases) else ()


_SIGMOIDS: dict[tuple[int, ...], str] = {
    (0, -1): "1 / (1 + exp(-x)) -> sigmoid(x)",
    (1, -1): "exp(x) / (1 + exp(x)) -> sigmoid(x)",
    (1, -2): "exp(x) / (1 + exp(x))**2 -> sigmoid(x) * sigmoid(-x)",
}
_QUOTIENT = "exp(x) / sum(exp(y)) -> exp(x - max(y)) / sum(exp(y - max(y)))"
_SOFTPLUSES: dict[tuple[int, ...], str] = {
    (0, 1): "log(1 + exp(x)) -> softplus(x)",
    (0, -1): "log(1 / (1 + exp(x))) -> -softplus(x)",
    (1, -1): "log(exp(x) / (1 + exp(x))) -> -softplus(-x)",
}
_LOGARITHMS = {False: "log(sum(exp(x))) -> logsumexp(x)", True: "log(softmax(x)) -> x - logsumexp(x)"}
_RULES: dict[str, Callable[..., Product | None]] = {
    **dict.fromkeys(("mul", "div", "square", "integer_pow", "pow"), FormulaWalker._multiplied),
    **dict.fromkeys(("add", "sub"), FormulaWalker._added),
    **dict.fromkeys(("broadcast", "convert", "optimization_barrier"), lambda walker, op, x: x.note),
    **dict.fromkeys("reshape transpose rev slice dynamic_slice take gather".split(), FormulaWalker._moved),
    **dict.fromkeys("where pad concatenate stack put update_slice".split(), FormulaWalker._assembled),
    "neg": lambda walker, op, x: -x.note,
    "reduce_sum": FormulaWalker._summed,
    "cumsum": lambda walker, op, x: walker._scaling.cumsum(op, x.note) if x.note.scaled else None,
    "dot": FormulaWalker._dot,
}

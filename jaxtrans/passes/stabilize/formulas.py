"""Replaces formulas that overflow or cancel by ones that are equal on paper.

    e = exp(x); t = 1 + e
    y = log(t)                     ->      y = softplus(x)
    d_x = (g / t) * e                      d_x = g * sigmoid(x)

Each value that holds an exponential or a root is followed as a `Product`. An op is replaced where it takes the
logarithm of one, or where what may overflow meets what may underflow. This file decides where; that the replacement
does no harm is the business of values.py.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jaxtrans.ir import Module, Op, Value
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize import values
from jaxtrans.passes.stabilize.angles import ANGLES, angles_by_slope
from jaxtrans.passes.stabilize.cancellations import balanced_cancellations
from jaxtrans.passes.stabilize.following import Follower, Operand
from jaxtrans.passes.stabilize.products import LARGEST_NUMBER, Base, Product
from jaxtrans.passes.stabilize.rebuilding import Change, Item, Rebuilder
from jaxtrans.passes.stabilize.scaling import Scaling

# These keep the pass linear, and a formula from spreading over a whole model.
_DEEPEST_SUM = 10
_MOST_FACTORS = 32


@dataclass(frozen=True)
class Formula:
    """The two ways to compute a value."""

    product: Product
    original: Value
    """As JAX computes it, without the rewrites inside this formula."""

    def mapped(self, change: Change) -> Formula:
        return Formula(self.product.mapped(change), change(self.original, 1))


class _Repair(NamedTuple):
    value: Value
    rewrite: Rewrite


class _Term(NamedTuple):
    sign: int
    value: Value


_Item: TypeAlias = Item[Formula]


class FormulaRebuilder(Rebuilder[Formula]):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._balanced = balanced_cancellations(module, self.intervals)
        self._angles = angles_by_slope(module)
        self._uses = Counter(value for op in module.walk() for value in op.inputs)
        self._uses.update(value for op in module.walk() for region in op.regions for value in region.results)

    def visit(self, op: Op[Any], items: Sequence[_Item]) -> tuple[Value, Formula | None]:
        b, value = self.b, self.again(op, [x.value for x in items])
        if op.output.dtype.kind != "float" or 0 in op.output.shape or any(0 in x.value.shape for x in items):
            return value, None
        original = self.again(
            op, [b.broadcast(x.abstract.original, x.value.shape) if x.abstract else x.value for x in items]
        )
        scaling = Scaling(b, op.output.dtype)
        operands = [Operand(x.value, x.abstract.product if x.abstract else None, x.interval) for x in items]
        follower = Follower(
            scaling, op, operands, keeps_rounding=op in self._balanced, is_used_once=self._uses[op.output] <= 1
        )
        product, repair = follower.product(), None
        if angle := self._angles.get(op):
            product = follower.slope_of_angle(value, self.again(angle, [self.read(angle.inputs[0]).value]))
        if op.name in ("log", "log1p") and (argument := operands[0].followed):
            argument = follower.sum(Product(), argument) if op.name == "log1p" else argument
            repair = self._logarithm(scaling, op, items[0], argument, original) if argument else None
        elif product and any(x.abstract for x in items):
            repair = self._quotient(scaling, op, follower.factors(), product, original)
        if repair := repair or self._cancellation(op, items):
            value = repair.rewrite.mark(b, b.broadcast(b.convert(repair.value, value.dtype), value.shape))
        return value, Formula(product, original) if product and _is_worth_following(product) else None

    def crossing(self, item: _Item) -> Formula | None:
        if item.value.dtype.kind != "float":
            return None
        return item.abstract or Formula(Product(1.0, {Base(item.value): 1}), item.value)

    def merged(self, formulas: Sequence[Formula]) -> Formula | None:
        product = functools.reduce(operator.mul, [formula.product for formula in formulas])
        if product.is_plain:
            return None
        multiply = functools.partial(self.b.elementwise, "mul")
        return Formula(product, functools.reduce(multiply, [formula.original for formula in formulas]))

    def _quotient(
        self, scaling: Scaling, op: Op[Any], factors: Sequence[Product], product: Product, original: Value
    ) -> _Repair | None:
        """A product of these factors in which exponentials or roots cancel."""
        if not factors:
            return None
        roots = [base for factor in factors for base, power in factor.powers.items() if base.is_root and power < 0]
        if _overflow_meets_underflow(factors) or (op.name != "mul" and _is_sigmoid(product, factors[-1] ** -1)):
            rewrite = Rewrite("exponential", _SIGMOIDS.get(_logit_powers(product)) or _QUOTIENT, op.span)
        elif op.name != "dot" and any(self._is_angle(root) and product.powers.get(root, 0) >= 0 for root in roots):
            rewrite = Rewrite("root", _ANGLE, op.span)
        elif op.name != "dot" and roots and all(product.powers.get(root, 0) >= 0 for root in roots):
            rewrite = Rewrite("root", "sqrt(x) / sqrt(x) -> 1", op.span)
        else:
            return None
        proved = values.proved_value(scaling, product)
        return _Repair(
            proved or values.where_lost(scaling, original, values.estimated_value(scaling, product)), rewrite
        )

    def _is_angle(self, root: Base) -> bool:
        return bool(root.mantissa and self.b.match(root.mantissa, *ANGLES))

    def _logarithm(self, scaling: Scaling, op: Op[Any], x: _Item, argument: Product, original: Value) -> _Repair | None:
        """`log` or `log1p` of exponentials: a softplus, another proved form, or an estimate where JAX's is lost."""
        if not argument.scaled:
            return None
        logit_powers = _logit_powers(argument)
        is_quotient = min(argument.scaled.values()) < 0 or argument.traits.has_ceiling
        change = _SOFTPLUSES.get(logit_powers) or (_LOG_SOFTMAX if is_quotient else _LOGSUMEXP)
        rewrite = Rewrite("exponential", change, op.span)
        proved = None if op in self._balanced else values.proved_logarithm(scaling, argument)
        is_softplus = bool(logit_powers)
        if proved and is_softplus:
            return _Repair(proved, rewrite)
        # Until it overflows, `log1p` keeps more digits.
        as_log1p = self._as_log1p(op, x.value) or (self.again(op, [x.value]) if op.name == "log1p" else None)
        if proved and as_log1p:
            return _Repair(scaling.do("where", scaling.do("is_finite", as_log1p), as_log1p, proved), rewrite)
        if proved:
            return _Repair(proved, rewrite)
        estimate = values.estimated_logarithm(scaling, argument)
        direct = scaling.do("where", scaling.do("is_finite", original), as_log1p, original) if as_log1p else original
        return _Repair(values.where_lost(scaling, self.b.convert(direct, op.output.dtype), estimate), rewrite)

    def _cancellation(self, op: Op[Any], items: Sequence[_Item]) -> _Repair | None:
        if op.name == "log" and (value := self._as_log1p(op, items[0].value)):
            return _Repair(value, Rewrite("cancellation", "log(1 + x) -> log1p(x)", op.span))
        if op.name in ("add", "sub") and (value := self._as_expm1(op, items[0].value, items[1].value)):
            return _Repair(value, Rewrite("cancellation", "exp(x) - 1 -> expm1(x)", op.span))
        return None

    def _as_log1p(self, op: Op[Any], argument: Value) -> Value | None:
        """`log(1 + x)`, in any of its spellings."""
        b, total = self.b, self.b.match(argument, "add", "sub")
        if op.name != "log" or total is None or op in self._balanced:
            return None
        for term, one in _term_orders(total.name, *total.inputs):
            if b.is_all(one.value, one.sign):
                return b.elementwise("log1p", b.elementwise("mul", term.sign, term.value))
        return None

    def _as_expm1(self, op: Op[Any], left: Value, right: Value) -> Value | None:
        """`exp(x) - 1` or `1 - exp(x)`, in any of their spellings."""
        if op in self._balanced:
            return None
        b = self.b
        for term, one in _term_orders(op.name, left, right):
            if (exp := b.match(term.value, "exp")) and b.is_all(one.value, -term.sign * one.sign):
                return b.elementwise("mul", term.sign, b.elementwise("expm1", *exp.inputs))
        return None


def _term_orders(name: str, left: Value, right: Value) -> list[tuple[_Term, _Term]]:
    """The terms of an `add` or a `sub`, in both orders."""
    first, second = _Term(1, left), _Term(1 if name == "add" else -1, right)
    return [(first, second), (second, first)]


def _is_worth_following(product: Product) -> bool:
    is_small = product.traits.depth <= _DEEPEST_SUM and sum(map(abs, product.powers.values())) <= _MOST_FACTORS
    is_telling = not product.is_plain or not product.powers
    return is_small and is_telling and 1 / LARGEST_NUMBER < abs(product.number) < LARGEST_NUMBER


def _overflow_meets_underflow(factors: Sequence[Product]) -> bool:
    """Whether one of two factors may grow without bound while the other shrinks, which ends in `inf * 0`."""
    if len(factors) != 2:
        return False
    left, right = (factor.traits for factor in factors)
    if not any(-sign in right.signs for sign in left.signs):
        return False  # exp(x) * exp(y)
    if left.has_ceiling and right.has_ceiling:
        return False  # sigmoid(x) * sigmoid(-x)
    if left.has_ceiling or right.has_ceiling:
        return not left.origins.isdisjoint(right.origins)  # exp(x) * sigmoid(-x), but not exp(x) * sigmoid(-y)
    return True  # exp(x) / exp(y)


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
_ANGLE = "angle / sin(angle) -> 1 at zero"
_LOGSUMEXP = "log(sum(exp(x))) -> logsumexp(x)"
_LOG_SOFTMAX = "log(softmax(x)) -> x - logsumexp(x)"

"""Guards the products in which the pole of a slope meets a zero that cancels it.

    d_square = g * (0.5 / root)                d_square = g * (0.5 / root)
    d_x = 2 * x * d_square           ->        d_x = 2 * x * where(x == 0, g, d_square)

The product is then 0, which is the slope if there is one, and else the subgradient of a norm. It stays NaN if `g` is
not finite, as for `log(norm(x))`. So each value that a pole has gone into is followed without that pole too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from jaxtrans.ir import Constant, Module, Op, Span, Type, Value, broadcast_shapes
from jaxtrans.ir.nodes import expression_of
from jaxtrans.ir.ops import Algebra, algebra_of
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize.rebuilding import Change, Item, Rebuilder
from jaxtrans.passes.stabilize.singular_points import Pole, SingularPoints

_OF_ROOT = "the slope of a length at zero -> 0, a subgradient where it has no slope"
_OF_LOGARITHM = "the slope of a log-sum of nothing but -inf -> 0"
_OF_POWER = "the slope of x ** 0 at zero -> 0"


@dataclass(frozen=True)
class Steep:
    """A value that is linear in a pole."""

    pole: Pole
    without_pole: Value
    """What it would be if the pole were 1."""
    is_otherwise_finite: bool
    """Whether that is known to be finite, and so need not be computed."""

    def mapped(self, change: Change) -> Steep:
        return replace(self, without_pole=change(self.without_pole, 0))


_Item: TypeAlias = Item[Steep]
_Visited: TypeAlias = tuple[Value, Steep | None]


class PoleRebuilder(Rebuilder[Steep]):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._points = SingularPoints(module, self.intervals)

    def visit(self, op: Op[Any], items: Sequence[_Item]) -> _Visited:
        if op.name == "mul" and (guarded := self._product(op, items)):
            return guarded, None
        value = self.again(op, [x.value for x in items])
        if pole := self._points.poles.get(op):
            return self._pole(op, pole, items, value)
        if difference := self._points.difference_in_share(op):
            are_impossible = [self.b.elementwise("eq", self.read(x).value, -math.inf) for x in difference.inputs]
            share = self.b.elementwise("where", self.b.elementwise("and", *are_impossible), 0, value)
            return self._marked(share, _OF_LOGARITHM, op.span), None
        return value, self._followed(op, items) if _is_linear_in_poles(op, items) else None

    def crossing(self, item: _Item) -> Steep | None:
        return item.abstract

    def merged(self, steeps: Sequence[Steep]) -> Steep:
        total = functools.reduce(functools.partial(self.b.elementwise, "add"), [x.without_pole for x in steeps])
        return _joined(steeps, total)

    def carried(self, old: Steep | None, new: Steep | None) -> Steep | None:
        if new is None:
            return old
        known = [old, new] if old else [new]
        shape = broadcast_shapes(x.without_pole.shape for x in known)
        both = _joined(known, Value(Type(shape, new.without_pole.dtype)))
        is_same = old and old.without_pole.shape == shape and replace(both, without_pole=old.without_pole) == old
        return old if is_same else both

    def _marked(self, value: Value, change: str, span: Span | None) -> Value:
        return Rewrite("limit", change, span and span.as_forward()).mark(self.b, value)

    def _pole(self, op: Op[Any], pole: Pole, items: Sequence[_Item], value: Value) -> _Visited:
        if pole.origin.name != "log":
            return value, Steep(pole, Constant(1, value.dtype), is_otherwise_finite=True)
        numerator, total = items
        if _computes_tangent(op):
            is_flat = self.b.elementwise("eq", numerator.value, 0)
            guarded = self.again(op, [numerator.value, self.b.elementwise("where", is_flat, 1, total.value)])
            return self._marked(guarded, _OF_LOGARITHM, pole.origin.span), None
        return value, Steep(pole, numerator.value, not numerator.interval.is_unsafe)

    def _product(self, op: Op[Any], items: Sequence[_Item]) -> Value | None:
        """The guarded product, if one factor cancels a pole in the other."""
        b = self.b
        for old, factor, other in zip(op.inputs, items, items[::-1]):
            steep = None if factor.abstract else other.abstract
            if self._points.is_exponent_in_slope(op, old):
                change, span, stand_in = _OF_POWER, op.span, None
            elif steep and self._cancels(op, old, steep.pole):
                change, span = _OF_LOGARITHM if steep.pole.origin.name == "log" else _OF_ROOT, steep.pole.origin.span
                stand_in = None if steep.is_otherwise_finite else steep.without_pole
            else:
                continue
            is_zero = b.elementwise("eq", factor.value, 0)
            if stand_in:
                guarded = b.elementwise("mul", factor.value, b.elementwise("where", is_zero, stand_in, other.value))
            else:
                guarded = b.elementwise("where", is_zero, 0, self.again(op, [x.value for x in items]))
            return self._marked(guarded, change, span)
        return None

    def _cancels(self, op: Op[Any], factor: Value, pole: Pole) -> bool:
        if isinstance(factor, Constant):
            return False
        if op.span is None or op.span.backward:
            return self._points.cancels(factor, pole)
        # In forward mode the pole meets the whole slope of the root's operand at once.
        return op.span.is_forward_mode and expression_of(op) == expression_of(pole.origin)

    def _followed(self, op: Op[Any], items: Sequence[_Item]) -> Steep:
        inputs = [self.b.broadcast(x.abstract.without_pole, x.value.shape) if x.abstract else x.value for x in items]
        steep = _joined([x.abstract for x in items if x.abstract], self.again(op, inputs))
        may_overflow = any(x.interval.is_unsafe for x in items if not x.abstract)
        may_divide_by_zero = op.name == "div" and items[1].interval.may_be_zero
        return replace(steep, is_otherwise_finite=False) if may_overflow or may_divide_by_zero else steep


def _computes_tangent(op: Op[Any]) -> bool:
    return op.span is not None and op.span.is_forward_mode and not op.span.backward


def _is_linear_in_poles(op: Op[Any], items: Sequence[_Item]) -> bool:
    count = sum(x.abstract is not None for x in items)
    if op.name == "div":
        return count == 1 and items[0].abstract is not None
    if algebra_of(op) is Algebra.BILINEAR:
        return count == 1
    return count > 0 and (algebra_of(op) is not Algebra.GENERAL or op.name == "convert")


def _joined(steeps: Sequence[Steep], without_pole: Value) -> Steep:
    pole = steeps[0].pole
    for other in steeps[1:]:
        pole = pole._replace(zeros=pole.zeros | other.pole.zeros, root=pole.root | other.pole.root)
    return Steep(pole, without_pole, all(x.is_otherwise_finite for x in steeps))

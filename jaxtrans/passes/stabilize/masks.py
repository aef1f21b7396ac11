"""Guards the products in which a zero by construction may meet a NaN or an inf.

    d_y = where(small, 0, g)               d_y = where(small, 0, g)
    d_x = d_y * (0.5 / root)       ->      d_x = where(small, 0, d_y * (0.5 / root))

A zero is one by construction if a select, a 0/1 mask or the transpose of an index put it there. It stays zero when the
inputs move a little, so the product is zero too. One that arithmetic gave does not, and is never followed.

That holds for a derivative. The function itself may have no value there, as the mean of no elements has none, so its
own products get a guard only where a 0/1 mask is the factor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from jaxtrans.ir import Constant, Global, Module, Op, Span, Type, Value, Weight, broadcast_shapes
from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import Loop, Operands
from jaxtrans.ir.ops import OPS, Algebra, combiner, data_positions, fill_value
from jaxtrans.ir.shapes import Factor, factors
from jaxtrans.ir.types import BOOL
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize.rebuilding import Change, Item, Rebuilder, padded
from jaxtrans.passes.stabilize.solvers import harmless_library_loops

_TRUE, _FALSE = Constant(True), Constant(False)
_GLANCE = 16


@dataclass(frozen=True)
class Mask:
    """Where a value is zero by construction."""

    zeros: Value
    """Bools that broadcast to the value's shape."""
    span: Span | None = None
    suspects: int = 0
    """The arguments that may hold NaN or inf where it is set."""
    is_indicator: bool = False
    """Whether the value is 1 everywhere else."""

    def mapped(self, change: Change) -> Mask:
        return replace(self, zeros=change(self.zeros, False))


_Item: TypeAlias = Item[Mask]
_Visited: TypeAlias = tuple[Value, Mask | None]


@dataclass
class _Side:
    """A factor of `dot`."""

    item: _Item
    factor: Factor
    output_axes: list[int]
    """Where its batch axes and its free ones lie in the result."""
    guarded: Value


class MaskRebuilder(Rebuilder[Mask]):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        # A guard in the middle of a product is not needed once there is one at its end.
        self._unguarded: dict[Value, tuple[Value, Value]] = {}
        self._has_weights = any(isinstance(x, Weight) for op in module.walk() for x in op.inputs)
        self._harmless_loops = harmless_library_loops(module, self.intervals)

    def loop(self, loop: Loop, operands: Operands[_Item]) -> list[_Item]:
        if loop.op in self._harmless_loops and not any(x.abstract and x.abstract.suspects for x in operands.stacks):
            return self.loop_without_carried(loop, operands)
        return super().loop(loop, operands)

    def visit(self, op: Op[Any], items: Sequence[_Item]) -> _Visited:
        if op.name in _PRODUCTS and any(x.abstract for x in items):
            return _PRODUCTS[op.name](self, op, *items)
        rule = _MASKS.get(op.name) or _BY_ALGEBRA.get(OPS[op.name].algebra)
        return self.again(op, [x.value for x in items]), rule(self, op, *items) if rule else None

    def of_constant(self, constant: Constant) -> Mask | None:
        return Mask(Constant(constant.array == 0), is_indicator=True) if _holds_a_mask(constant) else None

    def of_weight(self, weight: Weight) -> Mask | None:
        return Mask(self.b.elementwise("eq", weight, 0), is_indicator=True) if _holds_a_mask(weight) else None

    def crossing(self, item: _Item) -> Mask | None:
        """A constant zero counts where it is chosen or written, but not as a factor: it may be a variable's value."""
        is_zero = item.value.dtype.is_inexact and self.b.is_all(item.value, 0)
        return item.abstract or (Mask(_TRUE) if is_zero else None)

    def merged(self, masks: Sequence[Mask]) -> Mask | None:
        return self._mask(self._combined("or", [mask.zeros for mask in masks]), masks)

    def carried(self, old: Mask | None, new: Mask | None) -> Mask | None:
        if new is None:
            return old
        known = [old, new] if old else [new]
        shape, suspects = broadcast_shapes(x.zeros.shape for x in known), known[0].suspects | new.suspects
        if old and (old.zeros.shape, old.suspects) == (shape, suspects):
            return old
        return Mask(Value(Type(shape, BOOL)), new.span or known[0].span, suspects)

    # Building masks

    def _mask(self, zeros: Value, sources: Iterable[Mask | None], chooser: Sequence[_Item] = ()) -> Mask | None:
        """A mask that is made from others. `chooser` has the conditions or indices, if this op leaves elements out.

        Users leave out rows that they have padded with NaN. So where the arguments decide what is left out, every
        float argument is a suspect, but for those that the choice compares as numbers.
        """
        if self.b.is_all(zeros, False):
            return None
        known = [mask for mask in sources if mask]
        suspects = functools.reduce(int.__or__, [mask.suspects for mask in known], 0)
        if self.b.span and self.b.span.backward and any(x.interval.arguments for x in chooser):
            suspects |= self.intervals.floats & ~functools.reduce(int.__or__, [x.interval.compared for x in chooser])
        span = next((mask.span for mask in known if mask.span), self.b.span)
        return Mask(self.b.unbroadcast(zeros), span, suspects)

    def _combined(self, name: str, flags: Sequence[Value]) -> Value:
        """The two sides of one select are never both zero by construction."""
        if name == "and" and any((op := self.b.match(x, "not")) and op.inputs[0] in flags for x in flags):
            return _FALSE
        return functools.reduce(functools.partial(self.b.elementwise, name), flags)

    def _not(self, flags: Value) -> Value:
        return self.b.elementwise("not", flags)

    def _all_along(self, mask: Mask, rank: int, axes: Iterable[int]) -> Mask:
        """Where a whole line is zero. The axes stay, with the length 1."""
        zeros = padded(self.b, mask.zeros, rank)
        if not (varying := tuple(axis for axis in sorted(axes) if zeros.shape[axis] != 1)):
            return replace(mask, zeros=zeros, is_indicator=False)
        rest = tuple(size for axis, size in enumerate(zeros.shape) if axis not in varying)
        reduced = self.b.op("reduce_and", [zeros], Type(rest, BOOL), a.Axes(varying))
        kept = [1 if axis in varying else size for axis, size in enumerate(zeros.shape)]
        return Mask(self.b.reshape(reduced, kept), mask.span)

    def _laid_out(self, zeros: Value, places: dict[int, int], rank: int) -> Value:
        """`zeros` with each axis at its place among `rank`. The axes that have none are of length 1."""
        order = sorted(places, key=places.__getitem__)
        turned = self.b.transpose(zeros, [*order, *(axis for axis in range(len(zeros.shape)) if axis not in places)])
        sizes = {place: zeros.shape[axis] for axis, place in places.items()}
        return self.b.reshape(turned, [sizes.get(place, 1) for place in range(rank)])

    def _where(self, op: Op[Any], condition: Item[Any], *branches: _Item) -> Mask | None:
        chosen, (first, second) = condition.value, map(self.crossing, branches)
        sides = [(chosen, first), (self._not(chosen), second)]
        flags = [self._combined("and", [side, mask.zeros]) for side, mask in sides if mask]
        mask = self._mask(self._combined("or", flags), [first, second], [condition]) if flags else None
        is_indicator = any(self.b.is_all(x.value, 1) for x in branches) and any(
            self.b.is_all(x.value, 0) for x in branches
        )
        return mask and replace(mask, is_indicator=is_indicator)

    def _convert(self, op: Op[Any], x: _Item) -> Mask | None:
        return Mask(self._not(x.value), op.span, is_indicator=True) if x.value.dtype is BOOL else x.abstract

    def _eye(self, op: Op[Any]) -> Mask:
        return Mask(self._not(self.b.op("eye", [], Type(op.output.shape, BOOL))), op.span, is_indicator=True)

    def _sum(self, op: Op[Any], left: _Item, right: _Item) -> Mask | None:
        if op.name == "sub" and self.b.is_all(left.value, 1) and right.abstract and right.abstract.is_indicator:
            return replace(right.abstract, zeros=self._ones(right))
        first, second = self.crossing(left), self.crossing(right)
        return first and second and self._mask(self._combined("and", [first.zeros, second.zeros]), [first, second])

    def _ones(self, x: _Item) -> Value:
        """Where an indicator is 1. A weight that looks like one may be replaced by anything."""
        assert x.abstract
        if self._has_weights:
            return self.b.unbroadcast(self.b.elementwise("eq", x.value, 1))
        return self._not(x.abstract.zeros)

    def _moved(self, op: Op[Any], *items: _Item) -> Mask | None:
        """An op that moves or adds up elements does the same to their masks, with `and` for the sum."""
        places, combine, fill = data_positions(op), combiner(op), fill_value(op)
        assembles_arrays = len(places) > 1
        masks = {k: self.crossing(items[k]) if assembles_arrays else items[k].abstract for k in places}
        if combine not in ("set", "add", "sub") or not (any(masks.values()) or fill == 0):
            return None
        inputs = [x.value for x in items]
        for k, mask in masks.items():
            inputs[k] = self.b.broadcast(mask.zeros if mask else _FALSE, inputs[k].shape)
        attrs = op.attrs if combine == "set" else replace(op.attrs, combine="min")
        if fill is not None:
            attrs = replace(attrs, fill=fill == 0)
        zeros = self.b.op(op.name, inputs, Type(op.output.shape, BOOL), attrs)
        if assembles_arrays:
            return self._mask(zeros, masks.values(), [x for k, x in enumerate(items) if k not in masks])
        source, mask = items[0].abstract, self._mask(zeros, masks.values())
        is_indicator = source is not None and source.is_indicator and fill in (None, 0, 1)
        return mask and replace(mask, is_indicator=is_indicator)

    def _spread(self, op: Op[Any], x: _Item, *others: _Item) -> Mask | None:
        """The gradient of pooling, and running or sliding sums: zero where no live element arrives."""
        if x.abstract is None and op.name != "select_and_scatter_add":
            return None
        arrived = self.again(op, [self._live(x), *(other.value for other in others)])
        return self._mask(self.b.elementwise("eq", arrived, 0), [x.abstract])

    def _linear(self, op: Op[Any], *items: _Item) -> Mask | None:
        """For any linear op on one array: zero wherever all that its axes let in is zero."""
        x, *others = items
        if others or x.abstract is None:
            return None
        places = {
            old: new
            for (old,), (new,), *_ in OPS[op.name].axes(op)
            if old is not None and new is not None and x.value.shape[old] == op.output.shape[new]
        }
        rank = len(x.value.shape)
        lines = self._all_along(x.abstract, rank, set(range(rank)).difference(places))
        return self._mask(self._laid_out(lines.zeros, places, len(op.output.shape)), [lines])

    def _live(self, x: _Item) -> Value:
        """1 where `x` is not masked, and else 0."""
        flags = self._not(x.abstract.zeros if x.abstract else _FALSE)
        return self.b.broadcast(self.b.convert(flags, x.value.dtype), x.value.shape)

    # Guards

    def _is_exposed(self, mask: Mask, other: _Item, axes: Iterable[int | None]) -> bool:
        """Whether `other` may be NaN or inf under the mask, which varies along these of its axes.

        None is an axis that `other` does not have. A NaN that is the same along it would reach the live elements too.
        """
        suspects = mask.suspects & other.interval.arguments
        for axis in axes:
            suspects &= 0 if axis is None else other.interval.along[axis]
        return other.interval.is_unsafe or bool(suspects)

    def _may_guard(self, op: Op[Any], mask: Mask) -> bool:
        span = self.b.span
        if span and span.backward:
            return True
        # Where a tangent is divided by zero, the function is infinite or has no value.
        return op.name != "div" and (mask.is_indicator or span is None or span.is_forward_mode)

    def _where_still_zero(self, value: Value, mask: Mask | None) -> Mask | None:
        """The mask of a product that has no guard."""
        return mask and self._mask(self._combined("and", [mask.zeros, self.b.elementwise("eq", value, 0)]), [mask])

    def _marked(self, value: Value, mask: Mask) -> Value:
        return Rewrite("mask", "0 * nan -> 0", self.b.span, mask.span).mark(self.b, value)

    def _guarded(self, value: Value, mask: Mask) -> Value:
        guarded = self._marked(self.b.elementwise("where", mask.zeros, 0, value), mask)
        self._unguarded[guarded] = value, mask.zeros
        return guarded

    def _product(self, op: Op[Any], left: _Item, right: _Item) -> _Visited:
        """A `mul` or a `div`, with one guard for all its masks that may meet a NaN. A masked divisor makes no zero."""
        inputs = {x.value: x.value for x in (left, right)}
        masks: list[Mask] = []
        guards: list[Mask] = []
        has_unguarded_nan = False
        for own, other in [(left, right), (right, left)] if op.name == "mul" else [(left, right)]:
            if (mask := own.abstract) is None:
                continue
            masks.append(mask)
            axes = _varying_axes(mask.zeros, len(other.interval.along))
            if not (self._is_exposed(mask, other, axes) or (op.name == "div" and other.interval.may_be_zero)):
                continue
            if self._may_guard(op, mask):
                guards.append(mask)
                unguarded, guarded_zeros = self._unguarded.get(own.value, (own.value, None))
                inputs[own.value] = unguarded if guarded_zeros is mask.zeros else own.value
            else:
                has_unguarded_nan = True
        value = self.again(op, [inputs[x.value] for x in (left, right)])
        if guards and (guard := self.merged(guards)):
            value = self._guarded(value, guard)
        of_result = self.merged(masks) if masks else None
        return value, self._where_still_zero(value, of_result) if has_unguarded_nan else of_result

    def _dot(self, op: Op[a.Dot], left: _Item, right: _Item) -> _Visited:
        (lhs, rhs), rank = factors(op), len(op.output.shape)
        batch, middle = range(len(lhs.batch)), len(lhs.batch) + len(lhs.free)
        sides = [
            _Side(left, lhs, [*batch, *range(len(batch), middle)], left.value),
            _Side(right, rhs, [*batch, *range(middle, rank)], right.value),
        ]
        rows: list[Mask] = []
        guards: list[Mask] = []
        careful: list[int] = []
        has_unguarded_nan = False
        for position, (own, other) in enumerate([sides, sides[::-1]]):
            if (mask := own.item.abstract) is None:
                continue
            axes, own_rank = own.factor, len(own.item.value.shape)
            zeros = padded(self.b, mask.zeros, own_rank)
            partners = dict(zip(axes.batch + axes.contracted, other.factor.batch + other.factor.contracted))
            lines = self._all_along(mask, own_rank, axes.contracted)
            in_output = self._laid_out(lines.zeros, dict(zip(axes.batch + axes.free, own.output_axes)), rank)
            rows.append(replace(lines, zeros=in_output))
            varying = [axis for axis, size in enumerate(zeros.shape) if size != 1]
            if not self._is_exposed(mask, other.item, [partners.get(axis) for axis in varying]):
                continue
            if not self._may_guard(op, mask):
                has_unguarded_nan = True
            elif set(varying).isdisjoint(axes.contracted):
                # Whole rows are masked, so the guard goes on the result.
                guards.append(rows[-1])
            elif set(varying).isdisjoint(axes.free):
                # Whole terms are masked, so it goes on the other factor.
                flags = self._laid_out(zeros, partners, len(other.item.value.shape))
                other.guarded = self._guarded(other.guarded, replace(mask, zeros=flags))
            else:
                careful.append(position)
        value = self._bilinear(op, (left, right), [side.guarded for side in sides], careful)
        if guards and (guard := self.merged(guards)):
            value = self._guarded(value, guard)
        return value, self._where_still_zero(value, self.merged(rows)) if has_unguarded_nan else self.merged(rows)

    def _conv(self, op: Op[a.Conv], *items: _Item) -> _Visited:
        pairs = enumerate((items, items[::-1]))
        # Padding is looked for along the first axis, where the batch is.
        exposed = {side: x.abstract for side, (x, y) in pairs if x.abstract and self._is_exposed(x.abstract, y, [0])}
        careful = [side for side, mask in exposed.items() if self._may_guard(op, mask)]
        value, of_result = self._bilinear(op, items, [x.value for x in items], careful), self._conv_mask(op, *items)
        return value, self._where_still_zero(value, of_result) if len(careful) < len(exposed) else of_result

    def _conv_mask(self, op: Op[a.Conv], *items: _Item) -> Mask | None:
        spec, (image, _), rank = op.attrs, items, len(op.output.shape)
        zeros, batch = image.abstract and padded(self.b, image.abstract.zeros, rank), spec.lhs_spec[0]
        if zeros and zeros.type.size == zeros.shape[batch] and spec.batch_groups == 1:
            return self._mask(self._laid_out(zeros, {batch: spec.out_spec[0]}, rank), [image.abstract])
        arrived = self.again(op, map(self._live, items))
        return self._mask(
            self.b.elementwise("eq", arrived, 0), [replace(x.abstract, suspects=0) for x in items if x.abstract]
        )

    def _bilinear(self, op: Op[Any], items: Sequence[_Item], inputs: list[Value], sides: Sequence[int]) -> Value:
        """The product without the terms that the masks of these `sides` leave out. That is rarely needed, and slow."""
        b, plain = self.b, self.again(op, inputs)
        if not sides or plain.dtype.kind != "float":
            return plain

        def carefully() -> list[Value]:
            cleaned, hits = list(inputs), []
            for masked in sides:
                other = 1 if masked == 0 else 0
                is_finite = b.elementwise("is_finite", inputs[other])
                cleaned[other] = b.elementwise("where", is_finite, inputs[other], 0)
                # This product counts the terms in which a live element meets a NaN or an inf.
                counted = {
                    masked: self._live(items[masked]),
                    other: b.convert(self._not(is_finite), inputs[other].dtype),
                }
                hits.append(b.elementwise("gt", self.again(op, [counted[0], counted[1]]), 0))
            return [b.elementwise("where", self._combined("or", hits), plain, self.again(op, cleaned))]

        every = a.Axes(tuple(range(len(plain.shape))))
        is_fine = b.op("reduce_and", [b.elementwise("is_finite", plain)], Type((), BOOL), every)
        (value,) = b.emit(
            "cond", [is_fine], [plain.type], None, [b.region((), carefully), b.region((), lambda: [plain])]
        )
        return self._marked(value, next(filter(None, (items[side].abstract for side in sides))))

    def _solve(self, op: Op[a.TriangularSolve], matrix: _Item, rhs: _Item) -> _Visited:
        value, rank = self.again(op, [matrix.value, rhs.value]), len(rhs.value.shape)
        mixed = rank - 2 if op.attrs.left_side else rank - 1
        mask = rhs.abstract and self._mask(self._all_along(rhs.abstract, rank, [mixed]).zeros, [rhs.abstract])
        if mask and self._may_guard(op, mask):
            return self._guarded(value, mask), mask
        return value, self._where_still_zero(value, mask)


def _varying_axes(flags: Value, rank: int) -> list[int | None]:
    """The axes along which they vary, as those of an array of this rank that they are broadcast against."""
    extra = len(flags.shape) - rank
    return [axis - extra if axis >= extra else None for axis, size in enumerate(flags.shape) if size != 1]


def _holds_a_mask(value: Global) -> bool:
    """Whether it has zeros and ones, and nothing else. Most weights show otherwise at a glance."""
    array = value.array
    if value.dtype.kind != "float" or not np.isin(array.flat[:_GLANCE], (0, 1)).all():
        return False
    return bool(array.any() and not array.all() and ((array == 0) | (array == 1)).all())


_PRODUCTS: dict[str, Callable[..., _Visited]] = {
    "mul": MaskRebuilder._product,
    "div": MaskRebuilder._product,
    "dot": MaskRebuilder._dot,
    "conv": MaskRebuilder._conv,
    "triangular_solve": MaskRebuilder._solve,
}
_BY_ALGEBRA: dict[Algebra, Callable[..., Mask | None]] = {
    Algebra.IDENTITY: lambda w, op, x: x.abstract,
    Algebra.VIEW: MaskRebuilder._moved,
    Algebra.MOVE: MaskRebuilder._moved,
    Algebra.LINEAR: MaskRebuilder._linear,
}
# These can say more, or more simply, than their algebra does.
_MASKS: dict[str, Callable[..., Mask | None]] = {
    "broadcast": lambda w, op, x: x.abstract,
    **dict.fromkeys(
        ("neg", "conj", "real", "imag"), lambda w, op, x: x.abstract and replace(x.abstract, is_indicator=False)
    ),
    **dict.fromkeys(("add", "sub", "complex"), MaskRebuilder._sum),
    **dict.fromkeys(("cumsum", "window_sum", "select_and_scatter_add"), MaskRebuilder._spread),
    "where": MaskRebuilder._where,
    "convert": MaskRebuilder._convert,
    "eye": MaskRebuilder._eye,
}

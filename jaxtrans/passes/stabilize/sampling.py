"""Makes of a program the function that `repeated_values` samples: one that is NaN where it cannot trust a gap."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtrans.ir import OPS, Builder, Constant, Module, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, F64, I32
from jaxtrans.passes.stabilize.gaps import Gaps
from jaxtrans.simplify.simplifier import Simplifier

_ROUNDING_GAP = 1e-13
"""Relative to the largest value: one that rounding alone may have made."""
_SPREAD = 1e-2
"""How far tied values move, relative to the arguments."""


def sampled_body(wide: Module) -> Region:
    """That of a program in float64, with three further parameters.

    They are how far its arguments have been moved, the smallest relative gap that it is to trust, and whether its
    prints and checks are to happen.
    """
    gaps, b, body = Gaps(wide), Simplifier(), wide.main.body
    shift, smallest_gap = Value(Type((), F64), "shift"), Value(Type((), F64), "smallest_gap")
    has_effects = Value(Type((), BOOL), "has_effects")
    originals = _in_order_of_copying(body)

    def rule(_: Builder, op: Op[Any]) -> Sequence[Value] | None:
        original = next(originals)
        if OPS[op.name].has_effect:
            return b.emit("cond", [has_effects], [], None, [Region((), (), ()), Region((), (op,), ())])
        if original in gaps.decompositions:
            outputs, position = list(b.add(op)), Gaps.position_of_values(op)
            outputs[position] = _with_ties_spread(b, outputs[position], shift)
            return outputs
        return [_trusted_gaps(b, op, smallest_gap)] if original in gaps.differences else None

    params = [Value(x.type, x.name) for x in body.params]
    return b.region([*params, shift, smallest_gap, has_effects], lambda *_: b.inline(body, params, rule))


def _in_order_of_copying(region: Region) -> Iterator[Op[Any]]:
    for op in region.ops:
        for inner in op.regions:
            yield from _in_order_of_copying(inner)
        yield op


def _trusted_gaps(b: Builder, difference: Op[Any], smallest_gap: Value) -> Value:
    do, (gaps,) = b.elementwise, b.add(difference)
    # JAX adds ones on the diagonal, which say nothing of the values.
    off_diagonal = _off_diagonal(b, gaps)
    sizes = named(do("where", off_diagonal, do("add", *(size_of(b, x) for x in difference.inputs)), 0), "sizes")
    # The function may vary on the scale of 1 however small the values are, as `exp` of a strain does.
    least = do("add", do("mul", smallest_gap, do("max", sizes, 1)), do("mul", _ROUNDING_GAP, largest_of(b, sizes, 2)))
    is_repeated = do("and", do("le", size_of(b, named(gaps, "gaps")), least), off_diagonal)
    return do("where", named(is_repeated, "is_repeated"), math.nan, gaps)


def _with_ties_spread(b: Builder, values: Value, shift: Value) -> Value:
    """Moves apart the values that stay equal however the arguments move, as those of `x * eye(3)` do."""
    do, (*batch, count) = b.elementwise, values.shape
    distances = do("abs", do("sub", b.reshape(values, (*batch, count, 1)), b.reshape(values, (*batch, 1, count))))
    largest = largest_of(b, do("abs", values), 1)
    is_close = do("le", distances, b.reshape(do("mul", 10 * _ROUNDING_GAP, largest), (*batch, 1, 1)))
    are_twins = do("and", is_close, _off_diagonal(b, distances))
    is_tied = b.op("reduce_or", [are_twins], Type(values.shape, BOOL), a.Axes((len(values.shape),)))
    rank = do("div", b.op("iota", [], Type((count,), F64)), b.convert(b.size(count, I32), F64))
    # Zeros have to move as well.
    scale = do("add", do("abs", values), do("mul", _SPREAD, unless_zero(b, largest)))
    spread = named(do("mul", do("mul", do("mul", _SPREAD, shift), rank), scale), "spread")
    return do("where", named(is_tied, "is_tied"), do("add", values, spread), values)


def _off_diagonal(b: Builder, matrices: Value) -> Value:
    return named(b.elementwise("not", b.op("eye", [], Type(matrices.shape[-2:], BOOL))), "off_diagonal")


def size_of(b: Builder, x: Value) -> Value:
    """The absolute value of a real or a complex number."""
    return b.op("abs", [x], Type(x.shape, F64))


def largest_of(b: Builder, sizes: Value, last_axes: int | None = None) -> Value:
    """Along the last axes, which stay with the length 1; or else as a scalar."""
    kept = sizes.shape[:-last_axes] if last_axes else ()
    largest = b.op("reduce_max", [sizes], Type(kept, sizes.dtype), a.Axes(tuple(range(len(kept), len(sizes.shape)))))
    return b.reshape(largest, kept + (1,) * (last_axes or 0))


def unless_zero(b: Builder, size: Value) -> Value:
    """Or else 1."""
    return b.elementwise("where", b.elementwise("gt", size, 0), size, 1)


def named(value: Value, name: str) -> Value:
    if not isinstance(value, Constant):
        value.name = value.name or name
    return value

"""Which elements of an op's inputs an element of its output is made from.

Each NaN or inf carries a tag: an integer that says where it arose, and is smaller if that was earlier. `spread` gives
each element of the outputs the smallest tag among its sources.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import OPS, Op, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import MOVES, combiner
from jaxtrans.ir.shapes import Factor, factors
from jaxtrans.ir.types import I32

Tags: TypeAlias = NDArray[np.int64]
Run: TypeAlias = Callable[[Op[Any], Sequence[Any]], list[Any]]

UNTAGGED = np.iinfo(np.int64).max
ELEMENT_BITS = 36
"""A tag holds the number of an event, and below it the flat position of an element."""

_AS_MINIMUM = {
    **dict.fromkeys(["reduce_sum", "reduce_prod", "reduce_max", "reduce_min"], "reduce_min"),
    **dict.fromkeys(["window_sum", "window_max", "window_min"], "window_min"),
    **{name: "cummin" for name, kind in OPS.items() if kind.attrs is a.Cumulative},
}


def picks_an_operand(op: Op[Any]) -> bool:
    """Whether an inf in the output can only come from an inf of the same sign."""
    return op.name.endswith(("max", "min", "clamp")) or combiner(op) in ("min", "max")


def spread(run: Run, op: Op[Any], inputs: Sequence[Any], tags: Sequence[Tags]) -> list[Tags]:
    """Tags for the outputs, or arrays that broadcast to them."""
    if op.name == "where":
        return [np.where(inputs[0], tags[1], tags[2])]
    if OPS[op.name].elementwise:
        return [functools.reduce(np.minimum, tags)]
    if op.name == "dot":
        return [_dot(op, *tags)]
    if op.name == "top_k":
        return [np.take_along_axis(tags[0], run(op, inputs)[1], op.attrs.axis)] * 2
    if op.name == "sort":
        return _by_rank(tags, lambda ranks, _: _sorted(run, op, inputs, ranks))
    if (op.name in MOVES or op.name in _AS_MINIMUM or op.name == "optimization_barrier") and not op.regions:
        return _by_rank(tags, lambda ranks, none: _moved(run, op, inputs, ranks, none))
    return _probe(run, op, inputs, tags)


def _by_rank(tags: Sequence[Tags], move: Callable[[list[Any], int], list[Any]]) -> list[Tags]:
    """JAX may be without 64-bit integers, so it moves the tags' ranks."""
    table = np.unique(np.concatenate([*(part.ravel() for part in tags), [UNTAGGED]]))
    ranks = [np.asarray(np.searchsorted(table, part), np.int32) for part in tags]
    return [table[np.minimum(moved, len(table) - 1)] for moved in move(ranks, len(table) - 1)]


def _as_ranks(values: Sequence[Value]) -> tuple[Value, ...]:
    return tuple(Value(Type(value.shape, I32)) for value in values)


def _moved(run: Run, op: Op[Any], inputs: Sequence[Any], ranks: list[Any], none: int) -> list[Any]:
    attrs = op.attrs
    if hasattr(attrs, "fill"):
        attrs = replace(attrs, fill=none)
    if combiner(op) != "set":
        attrs = replace(attrs, combine="min")
    mirror = replace(op, name=_AS_MINIMUM.get(op.name, op.name), outputs=_as_ranks(op.outputs), attrs=attrs)
    return run(mirror, [rank if value.dtype.is_inexact else x for value, x, rank in zip(op.inputs, inputs, ranks)])


def _sorted(run: Run, op: Op[Any], inputs: Sequence[Any], ranks: list[Any]) -> list[Any]:
    return run(replace(op, outputs=op.outputs + _as_ranks(op.outputs)), [*inputs, *ranks])[len(inputs) :]


def _dot(op: Op[a.Dot], left: Tags, right: Tags) -> Tags:
    def lines(tags: Tags, factor: Factor) -> Tags:
        summed = tuple(range(tags.ndim - len(factor.contracted), tags.ndim))
        return np.asarray(tags.transpose(factor.order).min(summed, initial=UNTAGGED))

    lhs, rhs = factors(op)
    rows, columns, count = lines(left, lhs), lines(right, rhs), len(lhs.batch)
    return np.minimum(
        rows.reshape(rows.shape + (1,) * (columns.ndim - count)),
        columns.reshape(columns.shape[:count] + (1,) * (rows.ndim - count) + columns.shape[count:]),
    )


def _probe(run: Run, op: Op[Any], inputs: Sequence[Any], tags: Sequence[Tags]) -> list[Tags]:
    """For any op: runs it with the NaNs and infs of one event at a time, and sees which outputs they spoil."""
    every = np.unique(np.concatenate([part[part != UNTAGGED] for part in tags]))
    events, firsts = np.unique(every >> ELEMENT_BITS, return_index=True)
    results = [np.asarray(UNTAGGED)] * len(op.outputs)
    for event, tag in zip(events, every[firsts]):
        trial = [
            np.where(np.isfinite(x) | (part >> ELEMENT_BITS == event), x, np.ones_like(x))
            if value.dtype.is_inexact
            else x
            for value, x, part in zip(op.inputs, inputs, tags)
        ]
        results = [
            np.minimum(old, np.where(np.isfinite(new), UNTAGGED, tag)) for old, new in zip(results, run(op, trial))
        ]
    return results

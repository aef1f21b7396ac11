"""Arithmetic on shapes, which the builder, the ops' rules and the passes share."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxtrans.ir import attrs as a
from jaxtrans.ir import dims
from jaxtrans.ir.dims import Dim
from jaxtrans.ir.nodes import Op, Value
from jaxtrans.ir.types import Shape, broadcast_shapes


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    """`shape` with another dimension at `axis`."""
    return (*shape[:axis], dim, *shape[axis + 1 :])


def taken_shape(x: Value, indices: Sequence[Value], axis: int) -> Shape:
    """The shape of what `take` reads and `put` writes."""
    return x.shape[:axis] + broadcast_shapes(index.shape for index in indices) + x.shape[axis + len(indices) :]


def axis_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, without those of length 1, that have as many elements in one shape as in the other."""

    def ends(shape: Shape) -> dict[Dim, int]:
        return {dims.product(shape[: axis + 1]): axis + 1 for axis, size in enumerate(shape) if size != 1}

    def runs(shape: Shape, stops: list[int]) -> list[list[int]]:
        pairs = itertools.pairwise([0, *stops[:-1], len(shape)])
        return [[axis for axis in range(*pair) if shape[axis] != 1] for pair in pairs]

    old_ends, new_ends = ends(old), ends(new)
    shared = [size for size in old_ends if size in new_ends]
    groups = zip(runs(old, [old_ends[size] for size in shared]), runs(new, [new_ends[size] for size in shared]))
    return [group for group in groups if group[0]]


class Factor(NamedTuple):
    """An operand of `dot`, with its axes by role. The result has the batch axes, and then each factor's free ones."""

    value: Value
    batch: a.Ints
    free: a.Ints
    contracted: a.Ints

    @property
    def order(self) -> a.Ints:
        """The transposition that makes it a stack of rows."""
        return self.batch + self.free + self.contracted


def factors(op: Op[a.Dot]) -> tuple[Factor, Factor]:
    """The left and the right one."""

    def factor(x: Value, batch: a.Ints, contracted: a.Ints) -> Factor:
        free = tuple(axis for axis in range(len(x.shape)) if axis not in batch + contracted)
        return Factor(x, batch, free, contracted)

    (lhs, rhs), spec = op.inputs, op.attrs
    return factor(lhs, spec.lhs_batch, spec.lhs_contracting), factor(rhs, spec.rhs_batch, spec.rhs_contracting)


def sizes_along(x: Value, axes: Sequence[int]) -> Shape:
    """The lengths of these axes."""
    return tuple(x.shape[axis] for axis in axes)

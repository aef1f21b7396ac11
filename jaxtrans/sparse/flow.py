"""For each op without regions, the elements of its inputs that an element of its output may depend on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxtrans.ir import OPS, Op
from jaxtrans.ir import attrs as a
from jaxtrans.ir.moves import RUN_IN_NUMPY, Array, moved, places, static_shape
from jaxtrans.ir.ops import combiner, data_positions
from jaxtrans.ir.shapes import Factor, factors
from jaxtrans.sparse.graph import NONE, Graph

Shape: TypeAlias = tuple[int, ...]


class Item(NamedTuple):
    """What is known of an array, whatever the inputs' values."""

    shape: Shape
    nodes: Array | None = None
    """The graph's node for each element. None if no element depends on an input."""
    known: Array | None = None
    """The value, if it is always the same."""

    def all_nodes(self) -> Array:
        return np.broadcast_to(np.int32(NONE), self.shape) if self.nodes is None else self.nodes


class Flow:
    """Each rule gives the nodes of an output of this shape, for an op of which some input has nodes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.narrowings = 0
        """How often a known index, condition or zero has ruled dependences out."""

    def nodes_of(self, op: Op[Any], position: int, inputs: Sequence[Item]) -> Array | None:
        """Those of the output at this position."""
        shape = static_shape(op.outputs[position])
        if rule := _own_rule(op):
            return rule(self, op, inputs, shape)
        return self._by_axes(op, position, inputs, shape)

    def union(self, arrays: Iterable[Array | None], shape: Shape) -> Array | None:
        """Element by element, with broadcasting."""
        present = [x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays if x is not None]
        return functools.reduce(self.graph.either, present) if present else None

    def merged(self, nodes: Array, axes: Iterable[int]) -> Array:
        """The union along these axes, which keep the length 1."""
        merged = set(axes)
        shape = tuple(1 if axis in merged else size for axis, size in enumerate(nodes.shape))
        return self.graph.grouped(_numbers(shape), nodes, math.prod(shape)).reshape(shape)

    def elementwise(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array | None:
        if op.name == "where" and (condition := inputs[0].known) is not None:
            self.narrowings += 1
            return np.broadcast_to(np.where(condition, inputs[1].all_nodes(), inputs[2].all_nodes()), shape)
        if op.name == "mul":
            for x, factor in (inputs, inputs[::-1]):
                if factor.known is not None and not factor.known.all():
                    self.narrowings += 1
                    return np.broadcast_to(np.where(factor.known != 0, x.all_nodes(), NONE), shape)
        return self.union([x.nodes for x in inputs], shape)

    def move(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array:
        count = len(data_positions(op))
        data, indices = [x.all_nodes() for x in inputs[:count]], [x.known for x in inputs[count:]]
        known = [index for index in indices if index is not None]
        if len(known) < len(indices):
            return self._move_anywhere(op, inputs)
        self.narrowings += len(known)
        if combiner(op) == "set":
            return moved(op, [*data, *known], NONE)
        targets, updates = np.broadcast_arrays(places(op, known), data[1])
        written, groups = np.unique(targets[targets >= 0], return_inverse=True)
        result = data[0].flatten()
        result[written] = self.graph.either(
            result[written], self.graph.grouped(groups, updates[targets >= 0], len(written))
        )
        return result.reshape(shape)

    def _move_anywhere(self, op: Op[Any], inputs: Sequence[Item]) -> Array:
        """An index that only a run can tell may have any value. Those that are known, as of a vmap, still count."""
        x, indices = inputs[0], inputs[len(data_positions(op)) :]
        axes = op.attrs.axes if hasattr(op.attrs, "axes") else range(op.attrs.axis, op.attrs.axis + len(indices))
        free = [axis for axis, index in zip(axes, indices) if index.known is None]
        self.narrowings += len(indices) - len(free)
        # A line is all the elements that differ only along the free axes.
        lines = _numbers(tuple(1 if axis in free else size for axis, size in enumerate(x.shape)))
        some_places = places(
            op, [np.zeros(index.shape, int) if index.known is None else index.known for index in indices]
        )
        line_of = np.where(some_places < 0, -1, np.broadcast_to(lines, x.shape).flat[some_places])
        if op.name in ("take", "dynamic_slice"):
            return np.where(line_of < 0, NONE, self.merged(x.all_nodes(), free).flat[line_of])
        written = self.graph.grouped(line_of, inputs[1].all_nodes(), lines.size).reshape(lines.shape)
        return self.graph.either(x.all_nodes(), np.broadcast_to(written, x.shape))

    def dot(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array | None:
        left, right = map(_as_matrices, inputs, factors(op))
        from_left, from_right = self._through_product(left, right), self._through_product(right, left)
        parts = [from_left, None if from_right is None else from_right.swapaxes(1, 2)]
        return self.union([part.reshape(shape) for part in parts if part is not None], shape)

    def _through_product(self, x: Item, factor: Item) -> Array | None:
        """What `x` adds to a product of stacks of matrices, along the batch, its own rows and the factor's rows."""
        if x.nodes is None:
            return None
        shape = (*x.shape[:2], factor.shape[1])
        if factor.known is None or factor.known.all():
            return np.broadcast_to(self.merged(x.nodes, [2]), shape)
        self.narrowings += 1
        batch, row, term = np.nonzero(factor.known)
        united = self.graph.grouped(_numbers(shape)[batch, :, row], x.nodes[batch, :, term], math.prod(shape))
        return united.reshape(shape)

    def cumulative(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array:
        """By doubling the distance, which keeps the graph shallow."""
        result = inputs[0].all_nodes().copy()
        running = np.moveaxis(result, op.attrs.axis, 0)
        running, distance = running[::-1] if op.attrs.reverse else running, 1
        while distance < len(running):
            running[distance:] = self.graph.either(running[distance:], running[:-distance])
            distance *= 2
        return result

    def _by_axes(self, op: Op[Any], position: int, inputs: Sequence[Item], shape: Shape) -> Array | None:
        """For any op: an element depends on all that the op's axes do not keep apart from it."""
        axes = [axis for axis in OPS[op.name].axes(op) if axis.shift is None]
        parts = []
        for number, x in enumerate(inputs):
            if x.nodes is None:
                continue
            pairs = [(axis.outputs[position], axis.inputs[number]) for axis in axes]
            kept = {
                new: old for new, old in pairs if new is not None and old is not None and x.shape[old] == shape[new]
            }
            mixed = [axis for axis in range(len(x.shape)) if axis not in kept.values()]
            lines = self.merged(x.nodes, mixed).transpose([*(kept[new] for new in sorted(kept)), *mixed])
            parts.append(lines.reshape([size if axis in kept else 1 for axis, size in enumerate(shape)]))
        return self.union([self.union(parts, np.broadcast_shapes(*(part.shape for part in parts)))], shape)


def _numbers(shape: Shape) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def _as_matrices(x: Item, factor: Factor) -> Item:
    """An operand of `dot` with three axes: the batch, the free ones and the contracted ones."""
    shape = tuple(
        math.prod(x.shape[axis] for axis in group) for group in (factor.batch, factor.free, factor.contracted)
    )

    def laid_out(array: Array | None) -> Array | None:
        return None if array is None else array.transpose(factor.order).reshape(shape)

    return Item(shape, laid_out(x.nodes), laid_out(x.known))


Rule: TypeAlias = Callable[[Flow, Op[Any], Sequence[Item], Shape], Array | None]


def _own_rule(op: Op[Any]) -> Rule | None:
    """One that can tell more than the op's axes do."""
    if OPS[op.name].elementwise:
        return Flow.elementwise
    if op.name in RUN_IN_NUMPY:
        return Flow.move
    if isinstance(op.attrs, a.Cumulative):
        return Flow.cumulative
    return Flow.dot if op.name == "dot" else None


def has_exact_rule(op: Op[Any]) -> bool:
    """Whether a decomposition of the op would give no finer pattern."""
    return _own_rule(op) is not None or OPS[op.name].is_dense or op.name in ("bitcast", "rng_bit_generator")

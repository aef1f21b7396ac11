"""For each op without regions, the elements of its inputs that an element of its output may depend on."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxtrans.ir import OPS, Op
from jaxtrans.ir.moves import INDEXED, MOVES, Array, moved, places
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.sparse.graph import NONE, Graph

Shape: TypeAlias = tuple[int, ...]

# Each works on the last two axes, or on the last one of a vector, and keeps the others apart.
_LINEAR_ALGEBRA = """cholesky lu geqrf geqp3 hessenberg householder_product cholesky_update lu_pivots_to_permutation
    triangular_solve ormqr qr svd eigh tridiagonal eig schur""".split()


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
        count = INDEXED.get(op.name, len(inputs))
        data, indices = [x.all_nodes() for x in inputs[:count]], [x.known for x in inputs[count:]]
        known = [index for index in indices if index is not None]
        if len(known) < len(indices):
            return self._move_anywhere(op, inputs)
        self.narrowings += len(known)
        if getattr(op.attrs, "combine", "set") == "set":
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
        x, indices = inputs[0], inputs[INDEXED[op.name] :]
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
        spec, (lhs, rhs) = op.attrs, inputs
        left = _as_matrices(lhs, spec.lhs_batch, spec.lhs_contracting)
        right = _as_matrices(rhs, spec.rhs_batch, spec.rhs_contracting)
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

    def reduction(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array:
        return self.merged(inputs[0].all_nodes(), op.attrs.axes).reshape(shape)

    def cumulative(self, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array:
        """By doubling the distance, which keeps the graph shallow."""
        result = inputs[0].all_nodes().copy()
        running = np.moveaxis(result, op.attrs.axis, 0)
        running, distance = running[::-1] if op.attrs.reverse else running, 1
        while distance < len(running):
            running[distance:] = self.graph.either(running[distance:], running[:-distance])
            distance *= 2
        return result

    def mixed(self, inputs: Sequence[Item], kept: Sequence[int], shape: Shape) -> Array | None:
        """Each element depends on all that have its position along the `kept` axes."""
        layout = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
        parts = [self.merged(x.nodes, set(range(len(x.shape))) - set(kept)) for x in inputs if x.nodes is not None]
        united = self.union([part.reshape(layout) for part in parts], layout)
        return self.union([united], shape)


def _numbers(shape: Shape) -> Array:
    return np.arange(math.prod(shape)).reshape(shape)


def _as_matrices(x: Item, batch: Sequence[int], contracted: Sequence[int]) -> Item:
    """An operand of `dot` with three axes: the batch, the free ones and the contracted ones."""
    free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *contracted)]
    shape = tuple(math.prod(x.shape[axis] for axis in group) for group in (batch, free, contracted))

    def laid_out(array: Array | None) -> Array | None:
        return None if array is None else array.transpose([*batch, *free, *contracted]).reshape(shape)

    return Item(shape, laid_out(x.nodes), laid_out(x.known))


Rule: TypeAlias = Callable[[Flow, Op[Any], Sequence[Item], Shape], Array | None]


def _along_one_axis(flow: Flow, op: Op[Any], inputs: Sequence[Item], shape: Shape) -> Array | None:
    return flow.mixed(inputs, [axis for axis in range(len(shape)) if axis != op.attrs.axis], shape)


def _along_last_axes(count_of: Callable[[Op[Any]], int]) -> Rule:
    """For an op that mixes the last axes of its first input."""
    return lambda flow, op, inputs, shape: flow.mixed(inputs, range(len(inputs[0].shape) - count_of(op)), shape)


RULES: dict[str, Rule] = {
    **{name: Flow.elementwise for name, kind in OPS.items() if kind.elementwise},
    **dict.fromkeys(MOVES, Flow.move),
    **{f"reduce_{name}": Flow.reduction for name in REDUCTIONS},
    **dict.fromkeys("cumsum cumprod cummax cummin cumlogsumexp".split(), Flow.cumulative),
    **dict.fromkeys(("sort", "top_k"), _along_one_axis),
    **dict.fromkeys(_LINEAR_ALGEBRA, _along_last_axes(lambda op: 2)),
    "tridiagonal_solve": _along_last_axes(lambda op: 1),
    "fft": _along_last_axes(lambda op: len(op.attrs.lengths)),
    "dot": Flow.dot,
}

"""A graph of what depends on what, and the inputs that each result reaches in it.

A node stands for a set of inputs: the first nodes are the inputs, and each other one is the union of its sources.
Moving an element adds nothing to the graph, and a loop of any length is a cycle. No set is formed before the end, and
then only those that the results need.
"""

from __future__ import annotations

import bisect
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import Span
from jaxtrans.ir.moves import Array

Matrix: TypeAlias = Any
"""A CSR array of bools."""

NONE = -1
"""In place of a node, for an element that depends on no input."""
MOST_ENTRIES = 100_000_000
"""Of a pattern, and also the most edges."""
# The sets that are united often overlap, so their sizes may add up to several times the limit.
_USUAL_OVERLAP = 4


class Graph:
    def __init__(self, inputs: int) -> None:
        self._inputs = self._count = inputs
        self._targets: list[Array] = []
        self._sources: list[Array] = []
        self._first_nodes: list[int] = [0]
        self._spans: list[Span | None] = [None]
        self.span: Span | None = None
        """That of the op for which nodes are being added."""
        self.edge_count = 0

    def new_nodes(self, count: int) -> Array:
        """Nodes without sources."""
        if self.span is not self._spans[-1]:
            self._first_nodes.append(self._count)
            self._spans.append(self.span)
        self._count += count
        return np.arange(self._count - count, self._count, dtype=np.int32)

    def connect(self, targets: Array, sources: Array) -> None:
        """Makes each target include its source."""
        is_edge = sources != NONE
        self._targets.append(targets[is_edge])
        self._sources.append(sources[is_edge])
        self.edge_count += len(self._sources[-1])
        if self.edge_count > MOST_ENTRIES:
            raise _too_dense(self.span)

    def either(self, first: Array, second: Array) -> Array:
        """The union of two arrays of nodes of one shape, element by element."""
        united = np.asarray(np.maximum(first, second))
        is_new = (np.minimum(first, second) != NONE) & (first != second)
        if count := int(np.count_nonzero(is_new)):
            united[is_new] = nodes = self.new_nodes(count)
            self.connect(nodes, first[is_new])
            self.connect(nodes, second[is_new])
        return united

    def grouped(self, groups: Array, nodes: Array, count: int) -> Array:
        """For each of `count` groups, the union of its nodes. The arrays broadcast, and a negative group is none."""
        if np.broadcast(groups, nodes).size > MOST_ENTRIES:
            raise _too_dense(self.span)
        groups, nodes = np.broadcast_arrays(groups, nodes)
        is_member = (groups >= 0) & (nodes != NONE)
        groups, nodes = groups[is_member], nodes[is_member]
        united, is_mixed = np.full(count, NONE, np.int32), np.zeros(count, bool)
        united[groups] = nodes
        is_mixed[groups[united[groups] != nodes]] = True
        if mixed := int(np.count_nonzero(is_mixed)):
            united[is_mixed] = self.new_nodes(mixed)
            self.connect(united[groups[is_mixed[groups]]], nodes[is_mixed[groups]])
        return united

    def pattern(self, results: Array) -> Matrix:
        """A row for each of these nodes, with the inputs that it reaches."""
        distinct, rows = np.unique(results, return_inverse=True)
        inputs, outputs = np.arange(self._inputs), self.new_nodes(len(distinct))
        self.connect(outputs, distinct)
        edges = _matrix(np.concatenate(self._targets), np.concatenate(self._sources), self._count)
        edges = _without_cycles(_reached_from(outputs, edges))
        try:
            # As with forward and reverse mode, the sets are smaller if they hold the side that has fewer.
            if 2 * len(outputs) < len(inputs):
                reached = _leaves_reached(edges.T.tocsr(), inputs, outputs).T.tocsr()
            else:
                reached = _leaves_reached(edges, outputs, inputs)
        except _TooManyEntriesError as error:
            is_output = error.node >= outputs[0]
            raise _too_dense(self._span_of(distinct[error.node - outputs[0]] if is_output else error.node)) from None
        lengths = np.diff(reached.indptr)[rows]
        if lengths.sum() > MOST_ENTRIES:
            raise _too_dense(self._span_of(results[np.argmax(lengths)]))
        return reached[rows]

    def _span_of(self, node: int) -> Span | None:
        return self._spans[bisect.bisect_right(self._first_nodes, node) - 1]


class _TooManyEntriesError(Exception):
    def __init__(self, node: int) -> None:
        self.node = node


def _too_dense(span: Span | None) -> UnsupportedError:
    problem = f"the pattern would take over {MOST_ENTRIES:,} entries, so the derivative is not sparse"
    return UnsupportedError(f"{span}: {problem}" if span else problem)


def _matrix(targets: Array, sources: Array, count: int) -> Matrix:
    """A row for each node, with its sources other than itself."""
    is_edge = targets != sources
    return scipy.sparse.csr_array((is_edge[is_edge], (targets[is_edge], sources[is_edge])), (count, count))


def _reached_from(roots: Array, edges: Matrix) -> Matrix:
    """Without the edges that no root needs."""
    count, (targets, sources) = edges.shape[0], edges.nonzero()
    with_top = _matrix(np.append(targets, np.full(len(roots), count)), np.append(sources, roots), count + 1)
    is_reached = np.zeros(count + 1, bool)
    is_reached[csgraph.breadth_first_order(with_top, count, return_predecessors=False)] = True
    return _matrix(targets[is_reached[targets]], sources[is_reached[targets]], count)


def _without_cycles(edges: Matrix) -> Matrix:
    """The nodes of a cycle have the same set, so one of them takes all their edges."""
    count, components = csgraph.connected_components(edges, connection="strong")
    if count == edges.shape[0]:
        return edges
    members = np.empty(count, np.int32)
    members[components] = np.arange(len(components))
    targets, sources = edges.nonzero()
    return _matrix(members[components[targets]], members[components[sources]], edges.shape[0])


def _without_steps_between(edges: Matrix, leaves: Array) -> Matrix:
    """A node with one user hands its sources to that user. So a long running sum forms one set, and not each."""
    count, (targets, sources) = edges.shape[0], edges.nonzero()
    has_one_user = np.bincount(sources, minlength=count) == 1
    has_one_user[leaves] = False
    is_dropped, owners = has_one_user[sources], np.arange(count, dtype=np.int32)
    owners[sources[is_dropped]] = targets[is_dropped]
    while has_one_user[owners].any():
        owners = owners[owners]
    return _matrix(owners[targets[~is_dropped]], sources[~is_dropped], count)


def _leaves_reached(edges: Matrix, roots: Array, leaves: Array) -> Matrix:
    """A row for each root, and a column for each leaf. Each round forms the set of each node whose sources have one."""
    edges = _without_steps_between(edges, leaves)
    users = edges.T.tocsr()
    unformed_sources, uses_left = np.diff(edges.indptr), np.diff(users.indptr)
    uses_left[roots] += 1
    sets = _Sets(uses_left, len(leaves))
    sets.store(leaves, scipy.sparse.eye_array(len(leaves), dtype=bool, format="csr"))
    formed = np.flatnonzero(unformed_sources == 0)
    while True:
        waiting, _ = _rows(users, formed)
        np.subtract.at(unformed_sources, waiting, 1)
        formed = np.unique(waiting[unformed_sources[waiting] == 0])
        if not len(formed):
            return sets.matrix(roots)
        sources, starts = _rows(edges, formed)
        sets.unite(formed, sources, starts)
        np.subtract.at(uses_left, sources, 1)


def _rows(matrix: Matrix, rows: Array) -> tuple[Array, Array]:
    """The columns of these rows, and where each row starts among them. For a few rows this is quicker than SciPy."""
    starts = matrix.indptr[rows]
    return _segments(matrix.indices, starts, matrix.indptr[rows + 1] - starts)


def _segments(array: Array, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """These parts of `array` joined, and their bounds in the result."""
    bounds = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=bounds[1:])
    places = np.repeat(starts - bounds[:-1], lengths)
    places += np.arange(bounds[-1], dtype=np.int32)
    return array[places], bounds


class _Sets:
    """The set of each node, all in one array. A set that has no uses left gives up its room."""

    def __init__(self, uses_left: Array, width: int) -> None:
        self._uses_left, self._width = uses_left, width
        self._starts, self._lengths = np.zeros((2, len(uses_left)), np.int32)
        self._members, self._end = np.empty(len(uses_left), np.int32), 0

    def matrix(self, nodes: Array) -> Matrix:
        members, bounds = _segments(self._members, self._starts[nodes], self._lengths[nodes])
        return scipy.sparse.csr_array((np.ones(len(members), bool), members, bounds), (len(nodes), self._width))

    def unite(self, nodes: Array, sources: Array, starts: Array) -> None:
        """Gives each node the union of its sources, which lie between its start and the next."""
        lengths = self._lengths[sources].astype(np.int64)
        least = np.maximum.reduceat(lengths, starts[:-1])
        most = np.minimum(np.add.reduceat(lengths, starts[:-1]), self._width)
        if least.sum() > MOST_ENTRIES or most.sum() > _USUAL_OVERLAP * MOST_ENTRIES:
            raise _TooManyEntriesError(nodes[np.argmax(most)])
        distinct, columns = np.unique(sources, return_inverse=True)
        choice = (np.ones(len(sources), bool), columns.astype(np.int32), starts)
        self.store(nodes, scipy.sparse.csr_array(choice, (len(nodes), len(distinct))) @ self.matrix(distinct))

    def store(self, nodes: Array, sets: Matrix) -> None:
        if self._end + sets.nnz > len(self._members):
            self._make_room(sets.nnz, nodes[0])
        self._members[self._end : self._end + sets.nnz] = sets.indices
        self._starts[nodes], self._lengths[nodes] = self._end + sets.indptr[:-1], np.diff(sets.indptr)
        self._end += sets.nnz

    def _make_room(self, count: int, node: int) -> None:
        self._lengths[self._uses_left == 0] = 0
        # A set and the one that is formed from it are alive at the same time.
        if (needed := int(self._lengths.sum()) + count) > 2 * MOST_ENTRIES:
            raise _TooManyEntriesError(node)
        members, bounds = _segments(self._members, self._starts, self._lengths)
        self._members = np.empty(2 * needed + len(self._starts), np.int32)
        self._members[: len(members)] = members
        self._starts, self._end = bounds[:-1], len(members)

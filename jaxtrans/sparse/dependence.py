"""Finds the inputs on which each element of a program's results may depend, whatever their values.

A value's dependences are a sparse boolean matrix with a row for each element. Constants are followed too, since a known
index, mask or zero rules dependences out. asdex does this on jaxprs, but needs a newer JAX than jaxtrans supports.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from jaxtrans.errors import UnsupportedError
from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.ir import OPS, Constant, Module, Op, Region, Value
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.moves import INDEXED, MOVES, Array, moved, places, static_shape

Matrix: TypeAlias = Any

MOST_ENTRIES = 100_000_000
_MOST_FOLLOWED_STEPS = 2000
# Each works on the last two axes, or on the last one of a vector, and keeps the others apart.
LINEAR_ALGEBRA = frozenset(
    """cholesky lu geqrf geqp3 hessenberg householder_product cholesky_update lu_pivots_to_permutation triangular_solve
    tridiagonal_solve ormqr qr svd eigh tridiagonal eig schur""".split()
)


class Item(NamedTuple):
    shape: tuple[int, ...]
    rows: Matrix | None = None
    """None if no element depends on an input."""
    known: Array | None = None
    """The value, if it is always the same."""

    @property
    def numbers(self) -> Array:
        return np.arange(math.prod(self.shape)).reshape(self.shape)


def dependences(module: Module, first: int) -> Matrix:
    """Of the flattened results on the flattened parameters from `first` on. All ops must be among `RULES`."""
    body = module.main.body
    sizes = [math.prod(static_shape(param)) for param in body.params[first:]]
    identity = scipy.sparse.eye_array(sum(sizes), dtype=bool, format="csr")
    seeds = [identity[end - size : end] for size, end in zip(sizes, np.cumsum(sizes))]
    flow = _Flow(module, sum(sizes))
    given = [Item(static_shape(param), rows) for param, rows in zip(body.params, [None] * first + seeds)]
    return flow.stacked(flow.region(body, given, {}))


def _union(matrices: Iterable[Matrix | None]) -> Matrix | None:
    present = [matrix for matrix in matrices if matrix is not None]
    return functools.reduce(operator.add, present) if present else None


def _combined(rows: Matrix, targets: Array, sources: Array, count: int) -> Matrix:
    """`count` rows, of which each target has the union of its sources. A negative number stands for none."""
    targets, sources = (x.ravel() for x in np.broadcast_arrays(targets, sources))
    is_valid = (targets >= 0) & (sources >= 0)
    pairs = targets[is_valid], sources[is_valid]
    lengths = np.minimum(np.bincount(pairs[0], np.diff(rows.indptr)[pairs[1]], count), rows.shape[1])
    if lengths.sum() > MOST_ENTRIES:
        raise MemoryError
    return scipy.sparse.csr_array((np.ones(len(pairs[0]), bool), pairs), (count, rows.shape[0])) @ rows


def _picked(rows: Matrix, sources: Array) -> Matrix:
    return _combined(rows, np.arange(sources.size).reshape(sources.shape), sources, sources.size)


def _spread(x: Item, shape: tuple[int, ...], is_live: Any = True) -> Matrix | None:
    if x.rows is None or (x.shape == shape and is_live is True):
        return x.rows
    return _picked(x.rows, np.broadcast_to(np.where(is_live, x.numbers, -1), shape))


def _merged(x: Item, axes: Iterable[int]) -> Item:
    """With these axes of length 1, and the union along them."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Item(shape, None if x.rows is None else _combined(x.rows, Item(shape).numbers, x.numbers, math.prod(shape)))


def _mixed(inputs: Sequence[Item], kept: Sequence[int], shape: tuple[int, ...]) -> Matrix | None:
    """Each element depends on all that have its position along the `kept` axes."""
    groups = [_merged(x, [axis for axis in range(len(x.shape)) if axis not in kept]) for x in inputs]
    layout = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
    return _spread(Item(layout, _union(group.rows for group in groups)), shape)


class _Flow:
    def __init__(self, module: Module, columns: int) -> None:
        self._module, self._columns, self._evaluator = module, columns, Evaluator(module, ())

    def stacked(self, items: Sequence[Item]) -> Matrix:
        blocks = [
            scipy.sparse.csr_array((math.prod(x.shape), self._columns), dtype=bool) if x.rows is None else x.rows
            for x in items
        ]
        return scipy.sparse.vstack(blocks, format="csr")

    def region(self, region: Region, arguments: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        items = {value: outer[value] for value in region.captures} | dict(zip(region.params, arguments, strict=True))
        last_users = {value: op for op in region.ops for value in op.uses} | dict.fromkeys(region.results)

        def read(values: Iterable[Value]) -> list[Item]:
            return [Item(x.array.shape, None, x.array) if isinstance(x, Constant) else items[x] for x in values]

        for op in region.ops:
            try:
                items.update(zip(op.outputs, self._op(op, read(op.inputs), items), strict=True))
            except MemoryError:
                problem = f"the pattern would have over {MOST_ENTRIES:,} entries here, so the derivative is not sparse"
                raise UnsupportedError(f"{op.span or 'unknown line'}: {problem}") from None
            for value in op.uses:
                if last_users[value] is op:
                    items.pop(value, None)
        return read(region.results)

    def _op(self, op: Op[Any], inputs: list[Item], outer: Mapping[Value, Item]) -> list[Item]:
        shapes = [static_shape(output) for output in op.outputs]
        if op.name in _CONTROL:
            return _CONTROL[op.name](self, op, inputs, outer)
        if OPS[op.name].has_effect or op.name == "empty":
            return list(map(Item, shapes))
        if len(arrays := [x.known for x in inputs if x.known is not None]) == len(inputs) and not op.regions:
            folded = fold_constants(Op(op.name, tuple(map(Constant, arrays)), op.outputs, op.attrs), MOST_ENTRIES)
            results = [folded.array] if folded else self._evaluator.op(op, arrays, {})
            return [Item(shape, None, np.asarray(result)) for shape, result in zip(shapes, results)]
        if all(x.rows is None for x in inputs):
            return list(map(Item, shapes))
        return [
            Item(shape, RULES[op.name](self, op, inputs, shape) if y.dtype.is_inexact and 0 not in shape else None)
            for y, shape in zip(op.outputs, shapes)
        ]

    def elementwise(self, op: Op[Any], inputs: Sequence[Item], shape: tuple[int, ...]) -> Matrix | None:
        live: list[Any] = [True] * len(inputs)
        if op.name == "where" and inputs[0].known is not None:
            live[1:] = inputs[0].known, ~inputs[0].known
        elif op.name == "mul":
            live = [True if x.known is None or x.known.all() else x.known != 0 for x in inputs[::-1]]
        return _union(_spread(x, shape, is_live) for x, is_live in zip(inputs, live))

    def move(self, op: Op[Any], inputs: Sequence[Item], shape: tuple[int, ...]) -> Matrix | None:
        count = INDEXED.get(op.name, len(inputs))
        data, indices = inputs[:count], [x.known for x in inputs[count:] if x.known is not None]
        if len(indices) < len(inputs) - count:
            return self._anywhere(op, inputs, shape)
        if getattr(op.attrs, "combine", "set") != "set":
            targets, (x, updates) = places(op, indices), data
            return _union(
                [
                    x.rows,
                    None
                    if updates.rows is None
                    else _combined(updates.rows, targets, updates.numbers, math.prod(shape)),
                ]
            )
        ends = np.cumsum([math.prod(x.shape) * (x.rows is not None) for x in data])
        numbers = [
            np.full(x.shape, -1) if x.rows is None else x.numbers + (end - x.numbers.size) for x, end in zip(data, ends)
        ]
        present = [x for x in data if x.rows is not None]
        return _picked(
            present[0].rows if len(present) == 1 else self.stacked(present), moved(op, [*numbers, *indices], -1)
        )

    def _anywhere(self, op: Op[Any], inputs: Sequence[Item], shape: tuple[int, ...]) -> Matrix | None:
        """An index that only a run can tell may have any value. Those that are known, as of a vmap, still count."""
        count, x = INDEXED[op.name], inputs[0]
        axes = getattr(op.attrs, "axes", None) or range(op.attrs.axis, op.attrs.axis + len(inputs) - count)
        free = [axis for axis, index in zip(axes, inputs[count:]) if index.known is None]
        indices = [np.zeros(index.shape, int) if index.known is None else index.known for index in inputs[count:]]
        lines = _merged(x, free)
        line_of = np.append(np.broadcast_to(lines.numbers, x.shape), -1)[places(op, indices)]
        if count == 1:
            return _picked(lines.rows, line_of)
        if (updates := inputs[1]).rows is None:
            return x.rows
        written = Item(lines.shape, _combined(updates.rows, line_of, updates.numbers, math.prod(lines.shape)))
        return _union([x.rows, _spread(written, shape)])

    def dot(self, op: Op[Any], inputs: Sequence[Item], shape: tuple[int, ...]) -> Matrix | None:
        batch, inner = (op.attrs.lhs_batch, op.attrs.rhs_batch), (op.attrs.lhs_contracting, op.attrs.rhs_contracting)

        def laid_out(side: int, array: Array) -> Array:
            """Along (batch, free, contracted)."""
            groups = batch[side], [k for k in range(array.ndim) if k not in batch[side] + inner[side]], inner[side]
            return array.transpose([*groups[0], *groups[1], *groups[2]]).reshape(
                [math.prod(array.shape[k] for k in group) for group in groups]
            )

        numbers = [laid_out(side, x.numbers) for side, x in enumerate(inputs)]
        outputs, parts = Item(shape).numbers.reshape(*numbers[0].shape[:2], numbers[1].shape[1]), []
        for side, (x, other) in enumerate((inputs, inputs[::-1])):
            targets = outputs if side else outputs.transpose(0, 2, 1)
            if x.rows is not None and other.known is not None and not other.known.all():
                b, free, k = np.nonzero(laid_out(1 - side, other.known))
                parts.append(_combined(x.rows, targets[b, free], numbers[side][b, :, k], outputs.size))
            elif x.rows is not None:
                lines = Item(numbers[side].shape[:2]).numbers
                rows = _combined(x.rows, lines[..., None], numbers[side], lines.size)
                parts.append(_combined(rows, targets, lines[:, None], outputs.size))
        return _union(parts)

    def cumulative(self, op: Op[Any], inputs: Sequence[Item], shape: tuple[int, ...]) -> Matrix | None:
        numbers = np.moveaxis(inputs[0].numbers, op.attrs.axis, 0)[:: -1 if op.attrs.reverse else 1]
        rows, distance = inputs[0].rows, 1
        while distance < len(numbers):
            rows, distance = rows + _combined(rows, numbers[distance:], numbers[:-distance], numbers.size), 2 * distance
        return rows

    def _call(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        return self.region(self._module.callee(op).body, inputs, {})

    def _cond(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        if (index := inputs[0].known) is not None:
            return self.region(op.regions[min(max(int(index), 0), len(op.regions) - 1)], (), outer)
        columns = zip(*(self.region(branch, (), outer) for branch in op.regions))
        return [Item(column[0].shape, _union(x.rows for x in column)) for column in columns]

    def _any_number_of(self, step: Callable[[list[Item]], Sequence[Item]], carries: Sequence[Item]) -> list[Item]:
        """The union over any number of steps."""
        state = [Item(x.shape, x.rows) for x in carries]
        while True:
            grown = [Item(old.shape, _union([old.rows, new.rows])) for old, new in zip(state, step(state))]
            if [getattr(x.rows, "nnz", 0) for x in grown] == [getattr(x.rows, "nnz", 0) for x in state]:
                return grown
            state = grown

    def _while(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        return self._any_number_of(lambda state: self.region(op.regions[1], state, outer), inputs)

    def _for(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        (start, stop, *state), (body,) = inputs, op.regions
        if start.known is None or stop.known is None or int(stop.known) - int(start.known) > _MOST_FOLLOWED_STEPS:
            return self._any_number_of(lambda state: self.region(body, [Item(()), *state], outer), state)
        for count in np.arange(int(start.known), int(stop.known), dtype=start.known.dtype)[
            :: -1 if op.attrs.reverse else 1
        ]:
            state = self.region(body, [Item((), None, np.asarray(count)), *state], outer)
        return state

    def _scan(self, op: Op[Any], inputs: Sequence[Item], outer: Mapping[Value, Item]) -> list[Item]:
        count, direction = op.attrs.carries, -1 if op.attrs.reverse else 1
        state, steps = list(inputs[:count]), []
        for k in range(op.attrs.length)[::direction]:
            sizes = [math.prod(x.shape[1:]) for x in inputs[count:]]
            rows = [
                Item(
                    x.shape[1:],
                    None if x.rows is None else x.rows[k * size : (k + 1) * size],
                    None if x.known is None else np.asarray(x.known[k]),
                )
                for x, size in zip(inputs[count:], sizes)
            ]
            results = self.region(op.regions[0], [*state, *rows], outer)
            state = results[:count]
            steps.append(results[count:])
        return [*state, *map(self._rows_joined, op.outputs[count:], zip(*steps[::direction]))]

    def _rows_joined(self, output: Value, rows: Sequence[Item]) -> Item:
        known = [row.known for row in rows if row.known is not None]
        is_varied = any(row.rows is not None for row in rows)
        return Item(
            static_shape(output),
            self.stacked(rows) if is_varied else None,
            np.stack(known) if len(known) == len(rows) else None,
        )


def _along(axes_of: Callable[[Op[Any]], Iterable[int]]) -> Callable[..., Matrix | None]:
    return lambda flow, op, inputs, shape: _mixed(inputs, [k for k in range(len(shape)) if k not in axes_of(op)], shape)


_CONTROL: dict[str, Callable[..., list[Item]]] = {
    "call": _Flow._call,
    "cond": _Flow._cond,
    "while": _Flow._while,
    "for": _Flow._for,
    "scan": _Flow._scan,
}
RULES: dict[str, Callable[..., Matrix | None]] = {
    **{name: _Flow.elementwise for name, kind in OPS.items() if kind.elementwise},
    **dict.fromkeys(MOVES, _Flow.move),
    **{
        name: lambda flow, op, inputs, shape: _merged(inputs[0], op.attrs.axes).rows
        for name in OPS
        if name.startswith("reduce_") and OPS[name].arity == 1 and not OPS[name].elementwise
    },
    **{name: _Flow.cumulative for name in OPS if name.startswith("cum")},
    **dict.fromkeys(("sort", "top_k"), _along(lambda op: [op.attrs.axis])),
    **dict.fromkeys(
        LINEAR_ALGEBRA, _along(lambda op: range(len(op.inputs[0].shape) - 2 + (op.name == "tridiagonal_solve"), 99))
    ),
    "fft": _along(lambda op: range(len(op.output.shape) - len(op.attrs.lengths), 99)),
    "dot": _Flow.dot,
}
FOLLOWED = frozenset([*RULES, *_CONTROL, *"iota empty argmax argmin bitcast check print rng_bit_generator".split()])
"""The ops that `dependences` takes."""

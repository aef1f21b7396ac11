"""Reductions, and running ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.ir import Dim, DType, Op, attrs, dims, dtype_of
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.ir.types import BOOL
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Computed, Stored, Uniform, every_index, from_elements, is_small
from jaxtrans.loops.folding import literal, position
from jaxtrans.loops.indices import Index, at_most, pick, unpick
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import INDEX, Expression
from jaxtrans.loops.rules.elementwise import mapped
from jaxtrans.loops.target import Target

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}
_WIDER = {"float32": "float64", "complex64": "complex128"}


def combiner(op: str, dtype: DType) -> str:
    """The scalar op that means `op` for this type."""
    return _ON_BOOLS.get(op, op) if dtype is BOOL else op


def _neutral(op: str, dtype: DType) -> n.Literal:
    return literal(dtype.identity(op), dtype)


def _wider(x: Array) -> DType:
    return dtype_of(_WIDER.get(x.dtype.name, x.dtype.name)) if x.writer.target.float64 else x.dtype


def fastest_axis(array: Array) -> int | None:
    """The axis along which elements most likely lie next to each other."""
    axes = [axis for axis, size in enumerate(array.shape) if size != 1]
    if isinstance(array, Stored):
        axes = [axis for axis in axes if array.strides[axis] in (1, -1)] or axes
    return axes[-1] if axes else None


def reduce(x: Array, axes: Sequence[int], op: str, name: str, along: int | None) -> Array:
    """Combines the elements of `x` over `axes`. Memory is best read `along` that axis."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = pick(x.shape, kept)
    if any(x.shape[axis] == 0 for axis in axes):
        return Uniform(x.writer, shape, _neutral(op, x.dtype))
    order = [*kept, *sorted(axes, key=lambda axis: (axis == along, axis))]
    by_columns = along in kept and typical(x.shape[along]) >= current_machine().short_loop
    return _reduce_tail(
        x.transpose(order), len(kept), op, name, kept.index(along) if along in kept and by_columns else None
    )


def _reduce_tail(x: Array, rank: int, op: str, name: str, column: int | None) -> Array:
    """Keeps the first `rank` axes. With a `column`, that kept axis is the innermost loop."""
    writer, shape, tail = x.writer, x.shape[:rank], x.shape[rank:]
    length = dims.product(tail)
    if isinstance(length, int):
        is_few = is_small(shape) and is_small(tail) and typical(x.size) <= current_machine().most_unrolled_terms
        if is_few or length <= writer.short_loop:

            def element(index: Index) -> Expression:
                terms = (x.at(index + rest) for rest in every_index(tail))
                return writer.combine(op, terms)

            return Computed(writer, shape, x.dtype, element, [x], length - 1 + (length - 1) * x.cost)
    block = current_machine().row_block if column is None else current_machine().column_block
    if isinstance(length, int) and length <= 2 * block:
        return _accumulate(x, rank, op, name, column)
    rows = _even_block(tail[0], block // max(1, typical(dims.product(tail[1:]))))
    if rows <= 1 or tail[0] == 1:
        partial = _reduce_tail(x, rank + 1, op, f"partial_{name}", column)
    else:
        partial = _accumulate(x, rank, op, f"partial_{name}", column, rows)
    finish = _reduce_tail if isinstance(partial.size, int) else _accumulate
    if op != "add" or at_most(dims.product(partial.shape[rank:]), current_machine().short_loop):
        return finish(partial, rank, op, name, column)
    wide = mapped("convert", partial, dtype=_wider(x))
    return mapped("convert", finish(wide, rank, op, name, column), dtype=x.dtype)


def _even_block(length: Dim, most: int) -> int:
    """A size for blocks that fill whole vectors, and if possible leave no shorter block at the end."""
    sizes = range(most - most % (2 * current_machine().vector_lanes), most // 2, -2 * current_machine().vector_lanes)
    return next((size for size in sizes if length % size == 0), most)


def _accumulate(x: Array, rank: int, op: str, name: str, column: int | None, block: int | None = None) -> Array:
    """With a `block`, the result has one more axis: an entry for each block of the first reduced axis."""
    writer, tail, neutral = x.writer, x.shape[rank:], _neutral(op, x.dtype)
    shape = x.shape[:rank] + (((tail[0] + block - 1) // block,) if block else ())

    def over_terms(index: Index, visit: Callable[[Index], object], independent: bool, step: int = 1) -> None:
        first: Dim = index[rank] * block if block else 0
        count = (block or tail[0]) // step
        if block and tail[0] % block != 0:
            left = position(tail[0] // step - index[rank] * count, INDEX)
            count = writer.index(writer.let(n.Apply("min", (position(count, INDEX), left), INDEX), "count"), (1, count))
        writer.nest((count, *tail[1:]), lambda rest: visit((first + step * rest[0], *rest[1:])), independent)

    def total(index: Index) -> Expression:
        variable = writer.declare(neutral, role=name)
        over_terms(index, lambda rest: writer.add(n.Accumulate(variable, x.at(index[:rank] + rest), op)), True)
        return variable

    if not shape:
        return from_elements(writer, (), [total(())], name)
    if column is None:
        result = Stored.allocate(writer, name, shape, x.dtype)
        writer.nest(shape, lambda index: result.set(index, total(index)))
        return result
    # The blocks' results lie outside the column axis, so that it stays contiguous.
    order = [*(axis for axis in range(len(shape)) if axis != column), column]
    layout = order if block else sorted(order)
    stored = Stored.allocate(writer, name, pick(shape, layout), x.dtype)
    result = stored.view(shape, lambda index: pick(index, layout))
    # Taking several rows at once spares loads and stores of the sums.
    is_even = [isinstance(tail[0], int) and tail[0] % size == 0 and (block or size) % size == 0 for size in (4, 2)]
    group = 1 if x.cost > current_machine().short_loop else 4 if is_even[0] else 2 if is_even[1] else 1

    def sum_columns(outer: Index) -> None:
        def add_row(rest: Index) -> None:
            def add(j: Dim) -> None:
                index = unpick((*outer, j), order)
                terms = [x.at((*index[:rank], rest[0] + k, *rest[1:])) for k in range(group)]
                result.set(index, writer.combine(op, terms), op)

            writer.loop(0, shape[column], add)

        writer.loop(0, shape[column], lambda j: result.set(unpick((*outer, j), order), neutral))
        over_terms(unpick((*outer, 0), order), add_row, False, group)

    writer.nest(pick(shape, order[:-1]), sum_columns)
    return result


def _reduction(lowering: Lowering, op: Op[attrs.Axes], x: Array) -> Array:
    scalar_op = combiner(REDUCTIONS[op.name.removeprefix("reduce_")], x.dtype)
    return reduce(x, op.attrs.axes, scalar_op, lowering.name, fastest_axis(x))


def _argument(lowering: Lowering, op: Op[attrs.Axis], x: Array) -> Array:
    """Finds the extreme and then its first place: two passes that both run in vector lanes."""
    writer, axis, dtype = lowering.writer, op.attrs.axis, op.output.dtype
    best = reduce(x, [axis], combiner(op.name.removeprefix("arg"), x.dtype), "extreme", fastest_axis(x))
    best = lowering.evaluated(best, "extreme") if isinstance(best, Computed) else best
    wide = dtype if dtype.bits >= 32 else dtype_of("int32")

    def place(index: Index) -> Expression:
        value = x.at(index)
        is_best = writer.apply("eq", value, best.at(index[:axis] + index[axis + 1 :]))
        is_found = writer.apply("or", is_best, writer.apply("ne", value, value))
        return writer.apply("where", is_found, position(index[axis], wide), position(x.shape[axis], wide))

    first = reduce(Computed(writer, x.shape, wide, place, [x, best], 4), [axis], "min", lowering.name, fastest_axis(x))
    return Computed(writer, first.shape, dtype, lambda index: writer.convert(first.at(index), dtype), [first], 0)


def _cumulative(lowering: Lowering, op: Op[attrs.Cumulative], x: Array) -> Array:
    writer, axis = lowering.writer, op.attrs.axis
    scalar_op, length, inner = (
        combiner(REDUCTIONS[op.name.removeprefix("cum")], x.dtype),
        x.shape[axis],
        x.shape[axis + 1 :],
    )
    is_long = not isinstance(length, int) or length > current_machine().longest_plain_run
    wide = _wider(x) if is_long and scalar_op == "add" else x.dtype
    is_compensated = is_long and scalar_op == "add" and wide.name in _WIDER
    if x.cost >= current_machine().vector_lanes and not inner:
        x = x.stored("terms")
    result = Stored.allocate(writer, lowering.name, x.shape, x.dtype)

    def run(outer: Index) -> None:
        running = Uniform(writer, inner, _neutral(scalar_op, wide)).stored("running")
        excess = Uniform(writer, inner, _neutral("add", wide)).stored("excess") if is_compensated else None

        def step(count: Dim, rest: Index) -> None:
            index = (*outer, length - 1 - count if op.attrs.reverse else count, *rest)
            if excess:
                _add_compensated(running, excess, rest, x.at(index))
            else:
                running.set(rest, writer.convert(x.at(index), wide), scalar_op)
            result.set(index, writer.convert(writer.let(n.Load(running.buffer, running.address(rest))), x.dtype))

        writer.loop(0, length, lambda count: writer.nest(inner, functools.partial(step, count)), False)

    writer.nest(x.shape[:axis], run)
    return result


def _add_compensated(totals: Stored, excesses: Stored, index: Index, term: Expression) -> None:
    """Kahan's summation: what rounding has added to the total is taken off the next term."""
    writer = totals.writer
    total, excess = (writer.let(n.Load(x.buffer, x.address(index)), x.buffer.name) for x in (totals, excesses))
    corrected = writer.apply("sub", term, excess)
    new_total = writer.apply("add", total, corrected)
    error = writer.apply("sub", writer.apply("sub", new_total, total), corrected)
    zero = _neutral("add", term.dtype)
    is_finite = writer.apply("eq", writer.apply("sub", error, error), zero)
    totals.set(index, new_total)
    excesses.set(index, writer.apply("where", is_finite, error, zero))


def _has_arithmetic(op: Op[Any], target: Target) -> bool:
    dtype = op.inputs[0].dtype
    return not dtype.is_narrow_float and not (dtype.kind == "complex" and op.name.endswith(("min", "max")))


RULES = {
    **{f"reduce_{name}": Rule(_reduction, _has_arithmetic) for name in REDUCTIONS},
    **dict.fromkeys(("argmax", "argmin"), Rule(_argument, _has_arithmetic)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), Rule(_cumulative, _has_arithmetic)),
}

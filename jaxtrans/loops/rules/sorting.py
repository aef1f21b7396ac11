"""Sorting and selection, by the target's library or else by a merge sort in plain loops."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Dim, Op, attrs, dtype_of
from jaxtrans.ir.meaning.costs import SORT_COST
from jaxtrans.ir.types import BOOL, I32
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Computed, Stored
from jaxtrans.loops.folding import literal, position
from jaxtrans.loops.indices import Index
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.rules.elementwise import mapped
from jaxtrans.loops.rules.routines import call_routine
from jaxtrans.loops.target import Target
from jaxtrans.loops.writer import Writer


def _last_axis(rank: int, axis: int) -> list[int]:
    """The permutation that exchanges `axis` and the last one."""
    return [rank - 1 if other == axis else axis if other == rank - 1 else other for other in range(rank)]


def _wanted(lowering: Lowering, op: Op[attrs.Sort]) -> Dim:
    """How many of the first elements are used."""
    length, stops = op.inputs[0].shape[op.attrs.axis], [1]
    for user in (user for value in op.outputs for user in lowering.usage.users[value]):
        if user is None or user.name != "slice" or not isinstance(stop := user.attrs.stops[op.attrs.axis], int):
            return length
        stops.append(stop)
    return max(stops)


def _on_rows(lowering: Lowering, name: str, x: Stored, outputs: Sequence[Stored], *counts: Dim) -> None:
    def one(index: Index) -> None:
        length = x.shape[-1]
        arguments = [x.pointer(index), *(output.pointer(index, True) for output in outputs), length, *counts]
        call_routine(lowering, name, x.dtype, arguments, [length], work=SORT_COST * length)

    lowering.writer.nest(x.shape[:-1], one)


def _sort(lowering: Lowering, op: Op[attrs.Sort], *arrays: Array) -> list[Array]:
    writer, order = lowering.writer, _last_axis(len(arrays[0].shape), op.attrs.axis)
    rows = [array.transpose(order) for array in arrays]
    for place, row in enumerate(rows):
        rows[place] = row.contiguous("unsorted") if place < op.attrs.num_keys or row.cost else row
    keys = [part.contiguous("keys") for key in rows[: op.attrs.num_keys] for part in _real_parts(key)]
    *batch, length = rows[0].shape
    has_library = "sort" in lowering.context.target.routines
    count = _wanted(lowering, op) if has_library and len(keys) == 1 else length
    counts = [] if count == length else [count]
    if has_library and len(keys) == len(rows) == 1:
        result = Stored.allocate(writer, lowering.name, (*batch, count), keys[0].dtype)
        _on_rows(lowering, "smallest" if counts else "sort", keys[0], [result], *counts)
        return [result.transpose(order)]
    places = Stored.allocate(writer, "order", (*batch, count), I32)
    if has_library:
        _on_rows(lowering, "argsmallest" if counts else "argsort", keys[-1], [places], *counts)
        for key in reversed(keys[:-1]):
            _on_rows(lowering, "refine_order", key, [places])
    else:
        writer.nest(batch, lambda index: _merge_sort(writer, keys, places, index))

    def permuted(row: Array) -> Array:
        def element(index: Index) -> n.Expression:
            return row.at((*index[:-1], writer.index(places.at(index), (0, length - 1))))

        return Computed(writer, places.shape, row.dtype, element, [row, places], 5).transpose(order)

    return [permuted(row) for row in rows]


def _real_parts(key: Array) -> list[Array]:
    if key.dtype.kind != "complex":
        return [key]
    return [mapped(part, key, dtype=dtype_of(f"float{key.dtype.bits // 2}")) for part in ("real", "imag")]


def _merge_sort(writer: Writer, keys: Sequence[Stored], places: Stored, row: Index) -> None:
    """Merges runs of 1, 2, 4... places, from one row of `places` to a spare one and back."""
    length = places.shape[-1]
    spare = Stored.allocate(writer, "merged", (length,), I32)
    writer.loop(0, length, lambda i: places.set((*row, i), position(i, I32)))
    width = writer.declare(literal(1, n.INDEX), role="width")
    total, one = position(length, n.INDEX), literal(1, n.INDEX)

    def place_at(cursor: n.Expression) -> n.Expression:
        inside = writer.index(writer.apply("min", cursor, position(length - 1, n.INDEX)), (0, length - 1))
        return writer.let(n.Load(places.buffer, places.address((*row, inside))), "place")

    def precedes(first: n.Expression, second: n.Expression) -> n.Expression:
        result: n.Expression = literal(False, BOOL)
        for key in reversed(keys):
            a, b = (key.at((*row, writer.index(place, (0, length - 1)))) for place in (first, second))
            result = writer.apply(
                "or",
                _is_less(writer, a, b),
                writer.apply("where", _is_less(writer, b, a), literal(False, BOOL), result),
            )
        return result

    def merge_all() -> None:
        left, middle, right, end = (
            writer.declare(literal(0, n.INDEX), role=r) for r in ("left", "middle", "right", "end")
        )

        def start_pair(i: Dim) -> None:
            half = writer.apply("min", writer.apply("add", position(i, n.INDEX), width), total)
            whole = writer.apply("min", writer.apply("add", half, width), total)
            for variable, value in ((left, position(i, n.INDEX)), (middle, half), (right, half), (end, whole)):
                writer.add(n.Assign(variable, value))

        def step(i: Dim) -> None:
            writer.when(writer.apply("eq", position(i, n.INDEX), end), lambda: start_pair(i))
            a, b = place_at(left), place_at(right)
            is_less = writer.apply("and", writer.apply("lt", right, end), precedes(b, a))
            takes_right = writer.apply("or", writer.apply("eq", left, middle), is_less)
            spare.set((i,), writer.apply("where", takes_right, b, a))
            advance = [(n.Assign(cursor, n.Apply("add", (cursor, one), n.INDEX)),) for cursor in (right, left)]
            writer.add(n.If(takes_right, *advance))

        writer.loop(0, length, step, independent=False)
        writer.loop(0, length, lambda i: places.set((*row, i), writer.let(n.Load(spare.buffer, i))))
        writer.add(n.Assign(width, writer.apply("add", width, width)))

    writer.add(n.While((), n.Apply("lt", (width, total), BOOL), writer.block(merge_all)))


def _is_less(writer: Writer, a: n.Expression, b: n.Expression) -> n.Expression:
    """In the order that puts NaN last."""
    only_b_is_nan = writer.apply("and", writer.apply("eq", a, a), writer.apply("ne", b, b))
    return writer.apply("or", writer.apply("lt", a, b), only_b_is_nan)


def _top_k(lowering: Lowering, op: Op[attrs.TopK], x: Array) -> list[Array]:
    order = _last_axis(len(x.shape), op.attrs.axis)
    rows = x.transpose(order).contiguous("candidates")
    shape = (*rows.shape[:-1], op.attrs.k)
    outputs = [Stored.allocate(lowering.writer, v.name or "top", shape, v.dtype) for v in op.outputs]
    _on_rows(lowering, "top_k", rows, outputs, op.attrs.k)
    return [output.transpose(order) for output in outputs]


def _can_sort(op: Op[Any], target: Target) -> bool:
    return "sort" in target.routines or not any(value.dtype.is_narrow_float for value in op.inputs[: op.attrs.num_keys])


RULES = {
    "sort": Rule(_sort, _can_sort),
    "top_k": Rule(_top_k, lambda op, target: "top_k" in target.routines and op.outputs[1].dtype is I32),
}

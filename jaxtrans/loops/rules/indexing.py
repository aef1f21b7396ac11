"""Reads and writes at indices that are only known at run time.

A write goes to a copy of its operand. `coalesce` later removes the copy wherever the operand is not needed again.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Dim, Op, Shape, attrs, broadcast_shapes
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import DIVISION_COST
from jaxtrans.ir.shapes import taken_shape
from jaxtrans.ir.types import BOOL, I32, U32
from jaxtrans.loops.arrays import Array, Computed, Stored, Uniform, each, every_index, from_elements, is_small
from jaxtrans.loops.folding import as_index, fits, literal, position
from jaxtrans.loops.indices import Index, at_most, dot, is_below, limits, variables_of
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import INDEX, Apply, Assign, Expression, Literal, Load, Variable
from jaxtrans.loops.passes.parts import copy_part
from jaxtrans.loops.rules.elementwise import mapped
from jaxtrans.loops.rules.reductions import combiner
from jaxtrans.loops.rules.views import patched
from jaxtrans.loops.target import Target
from jaxtrans.loops.writer import Writer

_TRUE = literal(True, BOOL)
_FALSE = literal(False, BOOL)


def _locate(writer: Writer, value: Expression, size: Dim, last: Dim, rules: Any) -> tuple[Dim, Expression]:
    """A place in [0, last] along an axis of `size`, and whether the index counts as valid."""
    if rules.bounds == "inside" and not rules.wrap:
        return writer.index(value, (0, last)), _TRUE
    index = writer.index(value)
    if at_most(0, index) and at_most(index, last):
        return index, _TRUE
    has_limits = as_index(value) is not None or (isinstance(value, Variable) and value.limits is not None)
    if not has_limits and value.dtype.bits <= 32 and fits(size, I32):
        return _locate_in_32_bits(writer, value, size, last, rules)
    if rules.wrap and is_below(index, 0) is not False:
        is_negative = writer.apply("lt", position(index, INDEX), position(0, INDEX))
        known = limits(index)
        wrapped = writer.apply("where", is_negative, position(index + size, INDEX), position(index, INDEX))
        index = writer.index(wrapped, (0, last) if rules.bounds == "inside" else known and (known[0], known[1] + size))
    if rules.bounds == "inside":
        return index, _TRUE
    place = writer.clamp(index, last)
    is_valid = writer.apply("eq", position(place, INDEX), position(index, INDEX)) if rules.bounds == "drop" else _TRUE
    return place, is_valid


def _locate_in_32_bits(writer: Writer, value: Expression, size: Dim, last: Dim, rules: Any) -> tuple[Dim, Expression]:
    """Indices as narrow as the data share its vector lanes."""
    dtype = value.dtype if value.dtype.bits == 32 else I32
    value, zero = writer.convert(value, dtype), literal(0, dtype)
    if rules.wrap and dtype is I32:
        value = writer.apply(
            "where", writer.apply("lt", value, zero), writer.apply("add", value, position(size, dtype)), value
        )
    place = value if rules.bounds == "inside" else writer.apply("clamp", zero, value, position(last, dtype))
    is_valid = writer.apply("eq", place, value) if rules.bounds == "drop" else _TRUE
    return writer.index(writer.convert(place, I32), (0, last)), is_valid


def _locate_if_valid(writer: Writer, value: Expression, size: Dim, last: Dim, rules: Any) -> tuple[Dim, Expression]:
    """For a place that is only used if it is valid. One unsigned comparison tests both ends."""
    is_known = as_index(value) is not None or (isinstance(value, Variable) and value.limits is not None)
    if is_known or value.dtype is not I32 or not fits(size, I32):
        return _locate(writer, value, size, last, rules)
    if rules.wrap:
        is_negative = writer.apply("lt", value, literal(0, I32))
        value = writer.apply("where", is_negative, writer.apply("add", value, position(size, I32)), value)
    is_valid = writer.apply("lt", writer.convert(value, U32), position(size, U32))
    return writer.index(value, (0, last)), is_valid


def _starts(writer: Writer, x: Array, shape: Shape, starts: Sequence[Array], rules: Any) -> tuple[Index, Expression]:
    corner: list[Dim] = [0] * len(x.shape)
    is_valid: Expression = _TRUE
    for axis, start in zip(rules.axes, starts):
        corner[axis], valid = _locate(writer, start.at(()), x.shape[axis], x.shape[axis] - shape[axis], rules)
        is_valid = writer.apply("and", is_valid, valid)
    return tuple(corner), is_valid


def _places(
    x: Array, indices: Sequence[Array], at: Index, rules: Any, is_guarded: bool = False
) -> tuple[Index, Expression]:
    sizes = x.shape[rules.axis :]
    locate = _locate_if_valid if is_guarded and rules.bounds == "drop" else _locate
    found = [locate(x.writer, index.at(at), size, size - 1, rules) for index, size in zip(indices, sizes)]
    is_valid = x.writer.combine("and", [_TRUE, *(valid for _, valid in found)])
    return tuple(place for place, _ in found), is_valid


def _dynamic_slice(lowering: Lowering, op: Op[attrs.DynamicSlice], x: Array, *starts: Array) -> Array:
    corner, _ = _starts(lowering.writer, x, op.output.shape, starts, op.attrs)
    return x.window(corner, op.output.shape)


def _take(lowering: Lowering, op: Op[attrs.Take], x: Array, *arrays: Array) -> Array:
    writer, axis, shape = lowering.writer, op.attrs.axis, op.output.shape
    spread = broadcast_shapes(array.shape for array in arrays)
    indices, end = [array.broadcast(spread) for array in arrays], axis + len(spread)
    fill = literal(0 if op.attrs.fill is None else op.attrs.fill, x.dtype)
    if 0 in x.shape:
        return Uniform(writer, shape, fill)
    if not spread:
        places, is_valid = _places(x, indices, (), op.attrs)
        if is_valid == _TRUE:
            return x.view(shape, lambda index: (*index[:axis], *places, *index[axis:]))

    def element(index: Index) -> Expression:
        places, is_valid = _places(x, indices, index[axis:end], op.attrs)
        return writer.apply("where", is_valid, _gathered(x, index[:axis], places, index[end:]), fill)

    return Computed(writer, shape, x.dtype, element, [x, *indices], 2 + 3 * len(indices))


def _gathered(x: Array, before: Index, places: Index, after: Index) -> Expression:
    """Several indices are joined in 32 bits, since only then does a gather run in vector lanes."""
    writer = x.writer
    if isinstance(x, Stored) and not after and sum(map(bool, map(variables_of, places))) > 1:
        strides = x.strides[len(before) :]
        offset = dot(places, strides)
        if all(isinstance(stride, int) and stride > 0 for stride in strides) and fits(offset, I32):
            narrow = [writer.integer(place, I32) for place in places]
            terms = (writer.apply("mul", literal(stride, I32), place) for place, stride in zip(narrow, strides))
            return writer.load(x.buffer, x.address(before) + writer.index(writer.combine("add", terms), limits(offset)))
    return x.at((*before, *places, *after))


def _combining_op(op: Op[attrs.Put] | Op[attrs.UpdateSlice]) -> str | None:
    return None if op.attrs.combine == "set" else combiner(op.attrs.combine, op.output.dtype)


def _writable_copy(lowering: Lowering, op: Op[Any], x: Array) -> Stored:
    lowering.release(x)
    name = op.output.name or op.inputs[0].name or (x.buffer.name if isinstance(x, Stored) else lowering.name)
    return x.copied(name)


def _written_back(lowering: Lowering, op: Op[Any], x: Array, corner: Index) -> Stored:
    part = lowering.array(op.inputs[1]).contiguous("part")
    result = _writable_copy(lowering, op, x)
    lowering.writer.add(copy_part(result.pointer(corner), part.pointer(), part.size))
    return result


def _update_slice(lowering: Lowering, op: Op[attrs.UpdateSlice], x: Array, update: Array, *starts: Array) -> Array:
    if 0 in update.shape:
        return x
    writer, combine = lowering.writer, _combining_op(op)
    corner, is_valid = _starts(writer, x, update.shape, starts, op.attrs)
    if op in lowering.context.in_place.write_backs:
        return _written_back(lowering, op, x, corner)
    is_fixed = is_valid == _TRUE and not any(map(variables_of, corner)) and op.inputs[1].type.is_static
    # One pass that writes all of a new array beats a pass for the update and another to put it in place.
    is_large = 2 * typical(update.size) >= typical(x.size) and bool(update.reads & x.reads or not isinstance(x, Stored))
    if is_fixed and (is_small(x.shape) or is_large):
        return patched(x, mapped(combine, x.window(corner, update.shape), update) if combine else update, corner)
    result = _writable_copy(lowering, op, x)
    update = lowering.array(op.inputs[1])

    def write(index: Index) -> None:
        result.set(tuple(i + start for i, start in zip(index, corner)), update.at(index), combine)

    writer.when(is_valid, lambda: each(writer, update.shape, write))
    return result


def _put(lowering: Lowering, op: Op[attrs.Put], x: Array, updates: Array, *arrays: Array) -> Array:
    writer, axis, combine = lowering.writer, op.attrs.axis, _combining_op(op)
    shape = taken_shape(op.inputs[0], op.inputs[2:], axis)
    if 0 in shape:
        return x
    if op in lowering.context.in_place.write_backs:
        return _written_back(lowering, op, x, (0,) * axis + _places(x, arrays, (), op.attrs)[0])
    spread = broadcast_shapes(array.shape for array in arrays)
    if is_small(x.shape) and is_small(shape):
        indices = [array.broadcast(spread) for array in arrays]
        if all(isinstance(value, Literal) for index in indices for value in index.elements()):
            return _put_scalars(lowering, op, x, updates.broadcast(shape), indices)
    result = _writable_copy(lowering, op, x)
    updates, *arrays_now = map(lowering.array, op.inputs[1:])
    row = typical(shape[-1]) if len(shape) > axis + len(spread) else 1
    if spread and updates.cost > 2 * DIVISION_COST and row < current_machine().vector_lanes:
        # The loop over the indices runs in order, so expensive updates are computed before it, in vector lanes.
        updates = updates.stored("updates")
    updates, indices = updates.broadcast(shape), [array.broadcast(spread) for array in arrays_now]

    is_long_list = len(x.shape) == len(spread) == 1 and at_most(1, x.shape[0]) and not is_small(shape)
    if op.attrs.in_runs and combine and is_long_list:
        return _put_in_runs(op, result, updates, indices, combine)

    def write_at(before: Index, at: Index) -> None:
        places, is_valid = _places(x, indices, at, op.attrs, is_guarded=True)

        def write(after: Index) -> None:
            result.set((*before, *places, *after), updates.at((*before, *at, *after)), combine)

        writer.when(is_valid, lambda: visit(shape[axis + len(spread) :], write))

    visit = functools.partial(each, writer) if is_small(shape) else writer.nest
    visit(shape[:axis], lambda before: visit(spread, functools.partial(write_at, before), False))
    return result


def _put_in_runs(op: Op[attrs.Put], x: Stored, updates: Array, indices: Sequence[Array], combine: str) -> Array:
    """An element stays in a variable until the index changes, so that no step waits for the store before it."""
    writer = x.writer
    held_place = writer.declare(position(0, INDEX), "place")
    held = writer.declare(Load(x.buffer, x.address((0,))), "running")

    def write_back() -> None:
        x.set((writer.index(writer.let(held_place, "last_place"), (0, x.shape[0] - 1)),), held)

    def move_to(place: Dim) -> None:
        write_back()
        writer.add(Assign(held_place, position(place, INDEX)))
        writer.add(Assign(held, Load(x.buffer, x.address((place,)))))

    def update(at: Index, place: Dim) -> None:
        writer.when(Apply("ne", (held_place, position(place, INDEX)), BOOL), lambda: move_to(place))
        writer.add(Assign(held, Apply(combine, (held, updates.at(at)), x.dtype)))

    def step(at: Index) -> None:
        (place,), is_valid = _places(x, indices, at, op.attrs, is_guarded=True)
        writer.when(is_valid, lambda: update(at, place))

    writer.nest(updates.shape, step, independent=False)
    write_back()
    return x


def _put_scalars(lowering: Lowering, op: Op[attrs.Put], x: Array, updates: Array, indices: Sequence[Array]) -> Array:
    axis, combine = op.attrs.axis, _combining_op(op)
    end = axis + len(indices[0].shape)
    values = dict(zip(every_index(x.shape), x.elements()))
    for index in every_index(updates.shape):
        places, is_valid = _places(x, indices, index[axis:end], op.attrs)
        if is_valid != _FALSE:
            place, new = (*index[:axis], *places, *index[end:]), updates.at(index)
            values[place] = lowering.writer.apply(combine, values[place], new) if combine else new
    return from_elements(lowering.writer, x.shape, list(values.values()), lowering.name)


def _can_combine(op: Op[Any], target: Target) -> bool:
    dtype = op.output.dtype
    if op.attrs.combine == "set":
        return True
    return not dtype.is_narrow_float and not (dtype.kind == "complex" and op.attrs.combine in ("min", "max"))


RULES = {
    "dynamic_slice": Rule(_dynamic_slice),
    "take": Rule(_take),
    "update_slice": Rule(_update_slice, _can_combine),
    "put": Rule(_put, _can_combine),
}

"""Ops that make each element from scalars."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.ir import OPS, DType, Op, attrs, dims, dtype_of
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST
from jaxtrans.loops.arrays import Array, Computed, Stored, Uniform
from jaxtrans.loops.costs import op_cost
from jaxtrans.loops.folding import fits, literal, position
from jaxtrans.loops.indices import Index
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import INDEX, Expression, Literal
from jaxtrans.loops.rules.routines import call_routine


def mapped(name: str, *operands: Array, dtype: DType | None = None, attributes: object = None) -> Array:
    """A scalar op on arrays of one shape."""
    writer, result = operands[0].writer, dtype or operands[-1].dtype

    def element(index: Index) -> Expression:
        return writer.apply(name, *(operand.at(index) for operand in operands), dtype=result, attrs=attributes)

    return _array_of(element, name, operands, result)


def _array_of(element: Callable[[Index], Expression], name: str, operands: Sequence[Array], dtype: DType) -> Array:
    writer, shape = operands[0].writer, operands[0].shape
    if shape and all(isinstance(operand, Uniform) for operand in operands):
        return Uniform(writer, shape, element(()))
    return Computed(writer, shape, dtype, element, operands, op_cost(name))


def _elementwise(lowering: Lowering, op: Op[Any], *operands: Array) -> Array:
    spread = [operand.broadcast(op.output.shape) for operand in operands]
    shape = op.output.shape
    if op.name in ("add", "sub") and op.span and op.span.backward and op.output.dtype.kind == "float":
        return _summed_cotangents(op.name, *spread)
    routine, size = f"{op.name}_each", op.output.type.size
    most = dims.at_its_most(size)
    is_short = (
        isinstance(most, int) and 2 * current_machine().vector_lanes <= most <= current_machine().longest_routine_map
    )
    if routine in lowering.context.target.routines and op.output.dtype.kind == "float" and is_short:
        result = Stored.allocate(lowering.writer, lowering.name, shape, op.output.dtype)
        arguments = [size, spread[0].contiguous("angles").pointer(), result.pointer((), True)]
        call_routine(lowering, routine, result.dtype, arguments, work=size * FUNCTION_COST)
        return result
    row = typical(shape[-1]) if shape else 0
    lanes = current_machine().vector_lanes
    has_odd_rows = lanes // 2 < row < 3 * lanes and row % (lanes // 2) and typical(size) >= lanes * row
    if op_cost(op.name) < FUNCTION_COST or not has_odd_rows:
        return mapped(op.name, *spread, dtype=op.output.dtype, attributes=op.attrs)
    # Row by row, much of an expensive function would fall outside the vector lanes, so it gets one flat loop.
    flat = [x if isinstance(x, Uniform) else x.contiguous("operand") for x in spread]
    return mapped(op.name, *flat, dtype=op.output.dtype, attributes=op.attrs).stored(lowering.name)


def _summed_cotangents(name: str, left: Array, right: Array) -> Array:
    """The zeros around a part's cotangent are not added, as they are not under XLA."""
    writer = left.writer

    def element(index: Index) -> Expression:
        first, second = left.at(index), right.at(index)
        if _is_zero(second):
            return first
        if _is_zero(first):
            return second if name == "add" else writer.apply("neg", second)
        return writer.apply(name, first, second)

    return _array_of(element, name, [left, right], right.dtype)


def _is_zero(value: Expression) -> bool:
    return isinstance(value, Literal) and bool(value.value == 0)


def _iota(lowering: Lowering, op: Op[None]) -> Array:
    writer, (size,), dtype = lowering.writer, op.output.shape, op.output.dtype
    exact = dtype if fits(size, dtype) else INDEX
    return Computed(writer, (size,), dtype, lambda index: writer.convert(position(index[0], exact), dtype), [], 0)


def _dimension(lowering: Lowering, op: Op[attrs.Size]) -> Array:
    return Uniform(lowering.writer, (), lowering.writer.convert(position(op.attrs.size, INDEX), op.output.dtype))


def _empty(lowering: Lowering, op: Op[None]) -> Array:
    return Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)


def _bitcast(lowering: Lowering, op: Op[None], x: Array) -> Array:
    writer, dtype = lowering.writer, op.output.dtype
    if x.dtype.bits == dtype.bits:
        return mapped("bitcast", x, dtype=dtype)
    old, new = dtype_of(f"uint{x.dtype.bits}"), dtype_of(f"uint{dtype.bits}")

    def piece(index: Index) -> Expression:
        whole = writer.apply("bitcast", x.at(index[:-1]), dtype=old)
        shifted = writer.apply("shift_right_logical", whole, position(index[-1] * new.bits, old))
        return writer.apply("bitcast", writer.convert(shifted, new), dtype=dtype)

    def joined(index: Index) -> Expression:
        pieces = [writer.apply("bitcast", x.at((*index, k)), dtype=old) for k in range(new.bits // old.bits)]
        shifted = [
            writer.apply("shift_left", writer.convert(bits, new), literal(k * old.bits, new))
            for k, bits in enumerate(pieces)
        ]
        return writer.apply("bitcast", writer.combine("or", shifted), dtype=dtype)

    return Computed(writer, op.output.shape, dtype, piece if old.bits > new.bits else joined, [x], 4)


RULES = {
    **{name: Rule(_elementwise, lambda op, _: len(op.outputs) == 1) for name, kind in OPS.items() if kind.elementwise},
    "iota": Rule(_iota),
    "dimension": Rule(_dimension),
    "empty": Rule(_empty),
    "bitcast": Rule(_bitcast),
    "unsigned_zeros": Rule(lambda lowering, op, x: x),
    "optimization_barrier": Rule(lambda lowering, op, *arrays: arrays),
}

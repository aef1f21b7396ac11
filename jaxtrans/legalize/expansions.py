"""Decompositions that are built straight in the IR, because they rearrange ops rather than compute."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtrans.ir import Builder, Constant, DType, Op, Type, Value, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import F32, I32

# Their results depend on the format itself.
_NEVER_WIDENED = ("convert", "bitcast", "nextafter", "call", "library", "print", "unsupported", "unsupported_effect")
_COUNT_BITS = ("clz", "mulhi", "window_min", "window_max")
_SEE_THE_WIDTH = {
    "int": (*_COUNT_BITS, "population_count", "shift_right_logical"),
    "uint": (*_COUNT_BITS, "shift_right_arithmetic"),
}


def _wider(dtype: DType) -> DType:
    if dtype.is_integer and dtype.bits < 8:
        return dtype_of(f"{dtype.kind}8")
    return F32 if dtype.is_narrow_float else dtype


def widened(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    """An op on narrow floats, done in float32 and rounded once as XLA does on a CPU; or one on part bytes, in bytes."""
    narrow = {x.dtype for x in op.inputs + op.outputs if _wider(x.dtype) is not x.dtype}
    if op.regions or op.name in _NEVER_WIDENED or not narrow:
        return None
    if op.name == "broadcast":  # Simplifying would move the conversion in front of it again.
        return None
    if any(op.name in _SEE_THE_WIDTH.get(dtype.kind, ()) for dtype in narrow):
        return None
    inputs = [b.convert(x, _wider(x.dtype)) for x in op.inputs]
    types = [Type(x.shape, _wider(x.dtype)) for x in op.outputs]
    return [b.convert(wide, x.dtype) for wide, x in zip(b.emit(op.name, inputs, types, op.attrs), op.outputs)]


def _scan(b: Builder, op: Op[a.Scan]) -> Sequence[Value]:
    (body,), count = op.regions, op.attrs.carries
    stacks = [b.op("empty", [], output.type) for output in op.outputs[count:]]
    for stack, output in zip(stacks, op.outputs[count:]):
        stack.name = stack.name or output.name

    def step(counter: Value, *carries: Value) -> list[Value]:
        rows = [b.take(xs, [counter], a.Take(0, "inside")) for xs in op.inputs[count:]]
        for row, param in zip(rows, body.params[count:]):
            if b.producer(row):
                row.name = row.name or param.name
        results = b.inline(body, [*carries[:count], *rows])
        put = a.Put(0, "inside", unique=True)
        filled = [b.op("put", [ys, y, counter], ys.type, put) for ys, y in zip(carries[count:], results[count:])]
        return results[:count] + filled

    carries = [Value(x.type, x.name) for x in (*body.params[:count], *op.outputs[count:])]
    region = b.region([Value(Type((), I32)), *carries], step)
    inputs = [Constant(0, I32), b.size(op.attrs.length, I32), *op.inputs[:count], *stacks]
    return b.emit("for", inputs, [x.type for x in op.outputs], a.For(op.attrs.reverse), [region])


def _stack(b: Builder, op: Op[a.Axis]) -> Sequence[Value]:
    shape = replaced(op.output.shape, op.attrs.axis, 1)
    return [b.concatenate([b.reshape(part, shape) for part in op.inputs], op.attrs.axis)]


def _eye(b: Builder, op: Op[None]) -> Sequence[Value]:
    rows, columns = (b.op("iota", [], Type((size,), I32)) for size in op.output.shape)
    return [b.convert(b.elementwise("eq", b.reshape(rows, (*rows.shape, 1)), columns), op.output.dtype)]


EXPANSIONS: dict[str, Callable[[Builder, Op[Any]], Sequence[Value] | None]] = {
    "scan": _scan,
    "parallel_for": lambda b, op: b.emit("scan", op.inputs, [x.type for x in op.outputs], op.attrs, op.regions),
    "sharding_constraint": lambda b, op: op.inputs,
    "unsigned_zeros": lambda b, op: op.inputs,
    "stack": _stack,
    "eye": _eye,
    "stop_gradient": lambda b, op: op.inputs,
    "optimization_barrier": lambda b, op: op.inputs,
    "empty": lambda b, op: [b.full(op.output.type, 0)],
}

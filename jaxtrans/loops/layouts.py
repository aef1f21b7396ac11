"""Where the elements of an IR value lie in memory, and how a value is best had in another order."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Op, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.kernels import Stride
from jaxtrans.ir.ops import VIEWS
from jaxtrans.ir.shapes import axis_groups
from jaxtrans.ir.types import F32
from jaxtrans.loops.indices import dot, pick, row_major

NARROW = ("float16", "bfloat16", "int8", "uint8")
"""The types that kernels widen to float32 themselves."""
_STRIDED = VIEWS - {"broadcast"}


def as_stored(b: Builder, x: Value) -> Value:
    """`x` before it was widened from a narrow type, or else `x`."""
    if (widening := b.match(x, "convert")) and x.dtype is F32 and widening.inputs[0].dtype.name in NARROW:
        source = b.match(widening.inputs[0], "convert")
        # Every 8-bit integer is a 16-bit float too.
        is_exact = source and source.inputs[0].dtype.name in NARROW[2:] and source.output.dtype.is_narrow_float
        return source.inputs[0] if source and is_exact else widening.inputs[0]
    if (view := b.match(x, *_STRIDED)) and (narrow := as_stored(b, view.inputs[0])) is not view.inputs[0]:
        return b.op(view.name, [narrow], Type(x.shape, narrow.dtype), view.attrs)
    return x


def merged(strides: Iterable[Stride]) -> tuple[Stride, ...]:
    """The same positions in the same order, along as few axes as possible."""
    result: list[Stride] = []
    for count, step in (stride for stride in strides if stride.length != 1):
        if result and result[-1].step == count * step:
            count *= result.pop().length
        result.append(Stride(count, step))
    return tuple(result) or (Stride(1, 1),)


class Location(NamedTuple):
    source: Value
    offset: int
    strides: tuple[Stride, ...]


def located(b: Builder, x: Value) -> Location:
    """The array that `x`, of a static shape, is a strided view of; or else `x` itself."""
    if view := b.match(x, *_STRIDED):
        source, offset, strides = located(b, view.inputs[0])
        steps = [stride.step for stride in strides]
        if view.name == "transpose":
            steps = list(pick(steps, view.attrs.axes))
        elif view.name == "slice":
            offset += fixed(dot(view.attrs.starts, steps))
            steps = [step * stride for step, stride in zip(steps, view.attrs.strides)]
        elif view.name == "rev":
            offset += sum(fixed((x.shape[axis] - 1) * steps[axis]) for axis in view.attrs.axes)
            steps = [-step if axis in view.attrs.axes else step for axis, step in enumerate(steps)]
        else:
            steps = [1] * len(x.shape)
            for old, new in axis_groups(view.inputs[0].shape, x.shape):
                run, *others = merged(strides[axis] for axis in old)
                if others:
                    return located(b, b.op("copy", [x], x.type))
                for axis, step in zip(new, row_major(pick(x.shape, new))):
                    steps[axis] = step * run.step
        return Location(source, offset, tuple(map(Stride, x.shape, steps)))
    return Location(x, 0, tuple(map(Stride, x.shape, row_major(x.shape))))


def inverse(order: Sequence[int]) -> list[int]:
    """Of a transposition."""
    return [order.index(axis) for axis in range(len(order))]


def before_transposing(b: Builder, op: Op[Any], order: a.Ints) -> Value:
    """An elementwise op or a pooling, done on its operands as they were before a transposition in this order.

    So a network that has its channels first keeps them last from one convolution to the next.
    """
    back, attrs = inverse(order), op.attrs
    inputs = [
        b.transpose(b.reshape(x, (1,) * (len(order) - len(x.shape)) + x.shape), back) if x.shape else x
        for x in op.inputs
    ]
    if isinstance(attrs, a.Window):
        attrs = a.Window(*(tuple(getattr(attrs, field.name)[axis] for axis in back) for field in fields(attrs)))
    return b.transpose(b.op(op.name, inputs, Type(pick(op.output.shape, back), op.output.dtype), attrs), order)

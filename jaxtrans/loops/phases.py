"""Splits a transposed convolution into one for each phase of its output, which skips the zeros between the pixels.

y = conv(spread(x, 2), k)      ->      y[0::2] = conv(x, k[1::2]); y[1::2] = conv(x, k[0::2])
"""

import itertools
import math
from dataclasses import replace

from jaxtrans.ir import Builder, Constant, Op, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import BOOL

_MOST_PHASES = 16


def phased_axis(spec: a.Conv, images: Value, kernel: Value) -> int | None:
    """The first axis of space to split, for images and a kernel that have their channels last."""
    if math.prod(spec.lhs_dilation) > _MOST_PHASES or not kernel.type.is_static:
        return None
    for axis, (spread, stride, gap) in enumerate(zip(spec.lhs_dilation, spec.strides, spec.rhs_dilation)):
        is_fixed = all(isinstance(size, int) for size in (images.shape[1 + axis], *spec.padding[axis]))
        if (
            1 < spread <= fixed(kernel.shape[axis])
            and stride == gap == 1
            and is_fixed
            and min(map(fixed, spec.padding[axis])) >= 0
        ):
            return axis
    return None


def in_phases(b: Builder, spec: a.Conv, images: Value, kernel: Value, result: Type, axis: int) -> Value:
    rank, spread, taps = len(result.shape), spec.lhs_dilation[axis], fixed(kernel.shape[axis])
    length, pixels, low = fixed(result.shape[1 + axis]), fixed(images.shape[1 + axis]), fixed(spec.padding[axis][0])
    count, last = math.ceil(length / spread), (0, rank - 1, *range(1, rank - 1))
    plain = replace(spec, lhs_spec=last, rhs_spec=(rank - 1, rank - 2, *range(rank - 2)), out_spec=last)
    plain = replace(plain, lhs_dilation=(*spec.lhs_dilation[:axis], 1, *spec.lhs_dilation[axis + 1 :]))
    phases = []
    for phase in range(spread):
        own = range((low - phase) % spread, taps, spread)
        before = (low - phase - own.start) // spread
        padding = (*spec.padding[:axis], (before, count + len(own) - 1 - pixels - before), *spec.padding[axis + 1 :])
        steps = tuple(spread if k == axis else 1 for k in range(rank))
        bounds = a.Slice(replaced((0,) * rank, axis, own.start), kernel.shape, steps)
        part = b.op("slice", [kernel], Type(replaced(kernel.shape, axis, len(own)), kernel.dtype), bounds)
        y = b.op(
            "conv",
            [images, part],
            Type(replaced(result.shape, 1 + axis, count), result.dtype),
            replace(plain, padding=padding),
        )
        y = b.elementwise("add", y, _times_zeros(b, kernel, axis, own))
        phases.append(b.reshape(y, (*y.shape[: 2 + axis], 1, *y.shape[2 + axis :])))
    woven = b.reshape(b.concatenate(phases, 2 + axis), replaced(result.shape, 1 + axis, count * spread))
    return b.slice_axis(woven, 1 + axis, 0, length)


def repeated(b: Builder, op: Op[a.Window]) -> Value | None:
    """A `window_sum` in which each window has one pixel among zeros, as in the gradient of an average pooling."""
    spread, window = b.match(op.inputs[0], "pad"), op.attrs
    if not spread or not isinstance(zero := spread.inputs[1], Constant) or zero.array != 0:
        return None
    gaps, x = tuple(size - 1 for size in window.sizes), spread.inputs[0]
    is_plain = {*window.strides, *window.base_dilation, *window.window_dilation} == {1} and set(window.padding) == {
        (0, 0)
    }
    if not (is_plain and spread.attrs.low == spread.attrs.high == spread.attrs.interior == gaps):
        return None
    copies = b.broadcast(
        b.reshape(x, (k for size in x.shape for k in (size, 1))), itertools.chain(*zip(x.shape, window.sizes))
    )
    return b.reshape(b.elementwise("add", copies, zero), op.output.shape)


def _times_zeros(b: Builder, kernel: Value, axis: int, own: range) -> Value:
    """What the other taps add to each feature: NaN if one of them is not finite, and else zero."""
    is_own = Constant([tap in own for tap in range(fixed(kernel.shape[axis]))], BOOL)
    is_own_tap = b.reshape(is_own, (*is_own.shape, *(1 for _ in kernel.shape[axis + 1 :])))
    products = b.elementwise("where", is_own_tap, 0, b.elementwise("mul", kernel, 0))
    return b.op(
        "reduce_sum", [products], Type(kernel.shape[-1:], kernel.dtype), a.Axes(tuple(range(len(kernel.shape) - 1)))
    )

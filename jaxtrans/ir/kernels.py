"""The ops for a library's kernels: their attributes, types, axes and costs. Only the loop layer makes and sees them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxtrans.ir import attrs as a
from jaxtrans.ir import dims
from jaxtrans.ir.dims import Dim, typical
from jaxtrans.ir.meaning import costs
from jaxtrans.ir.meaning.axes import IterationAxis
from jaxtrans.ir.nodes import Op


class Stride(NamedTuple):
    """`length` positions that lie `step` elements apart."""

    length: Dim
    step: Dim


@dataclass(frozen=True, slots=True)
class Packing:
    """`pack(x)` lays out a matrix that lies in `x` as a kernel reads it. The result is flat, and means nothing else."""

    offset: int
    terms: tuple[Stride, ...]
    columns: Stride
    groups: int = 1
    """So many matrices, each of which has the next `columns`."""
    winograd_side: int = 0
    """If not 0, the terms are 3 by 3 by the channels, and are transformed for tiles of this side."""


class Finish(NamedTuple):
    """A kernel gives `min(max(sums + bias, low), high)`. A bias is its last input, and runs along the last axis."""

    has_bias: bool = False
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Finishing:
    finish: Finish = field(default_factory=Finish)


@dataclass(frozen=True)
class PackedDot(Finishing):
    """`packed_dot(lhs, x, packed)` multiplies the last axis of `lhs` by the matrix that was packed."""

    packing: Packing


@dataclass(frozen=True)
class Convolve(Finishing):
    """`convolve(images[batch, *space, channel], kernel[*taps, channel, feature], first[, packed])`, with no padding.

    Along the first axis of space, the result starts at the row `first` of the whole convolution.

    `correlate(images, others)` gives `[*space, channel, feature]`, summed over the batch, as for a kernel's gradient:
    `others[batch, *taps, feature]` slide over the images.
    """

    strides: a.Ints
    dilation: a.Ints
    groups: int
    low: a.Dims = ()
    """For `depthwise`, which has a group for each channel and zeros around its images: those before each axis."""


@dataclass(frozen=True)
class Winograd(Finishing):
    """`winograd(images, kernel, packed)` is `convolve` for 3 by 3 taps, on images that have zeros around them."""

    side: int
    top: int
    left: int


def packed_dot_type(op: Op[PackedDot]) -> bool:
    return op.output.shape == (*op.inputs[0].shape[:-1], op.attrs.packing.columns.length)


def convolution_type(op: Op[Any]) -> bool:
    images, kernel, *_ = op.inputs
    batch, *space, features = op.output.shape
    return (batch, len(space) + 2, features) == (images.shape[0], len(images.shape), kernel.shape[-1])


def correlation_type(op: Op[Convolve]) -> bool:
    images, others = op.inputs
    return images.shape[0] == others.shape[0] and op.output.shape[-2:] == (images.shape[-1], others.shape[-1])


def _axis(op: Op[Any], inputs: tuple[int | None, ...], output: int | None, **kind: Any) -> IterationAxis:
    return IterationAxis((*inputs, *(None for _ in op.inputs[len(inputs) :])), (output,), **kind)


def packed_dot_axes(op: Op[PackedDot]) -> Iterator[IterationAxis]:
    return (_axis(op, (axis,), axis) for axis in range(len(op.output.shape) - 1))


def convolve_axes(op: Op[Convolve]) -> Iterator[IterationAxis]:
    yield _axis(op, (0,), 0)
    yield _axis(op, (), 1, start=2)


def correlation_axes(op: Op[Convolve]) -> Iterator[IterationAxis]:
    yield _axis(op, (0, 0), None, reduction="reduce_sum")


def winograd_axes(op: Op[Winograd]) -> Iterator[IterationAxis]:
    yield _axis(op, (0,), 0)


def packed_dot_cost(op: Op[PackedDot]) -> float:
    return costs.sums_of_products(op.output, typical(op.inputs[0].shape[-1]), op.inputs[:2])


def convolve_cost(op: Op[Convolve]) -> float:
    return costs.sums_of_products(op.output, typical(dims.product(op.inputs[1].shape[:-1])), op.inputs[1:2])


def depthwise_cost(op: Op[Convolve]) -> float:
    return costs.elements(op.output) * typical(dims.product(op.inputs[1].shape[:-1]))


def winograd_cost(op: Op[Winograd]) -> float:
    return costs.sums_of_products(op.output, 4 * typical(op.inputs[0].shape[-1]), op.inputs)

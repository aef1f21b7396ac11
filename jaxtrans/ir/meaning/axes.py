"""The axes of an op's iteration domain, with the axis of each input and output that runs along them.

An op can be cut along any axis that it lists: on a part of its inputs it gives the same part of its outputs. So
an output's element depends on no input at another position along that axis. Listing fewer is always safe.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxtrans.ir import attrs as a
from jaxtrans.ir.nodes import Op, Value
from jaxtrans.ir.shapes import axis_groups, factors, taken_shape

_REDUCING_OPS = {"add": "reduce_sum", "mul": "reduce_prod", "max": "reduce_max", "min": "reduce_min"}


class IterationAxis(NamedTuple):
    """None stands for an array that does not run along the axis, so that every part needs all of it."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    reduction: str | None = None
    """The op that joins the results of the parts, if the axis is reduced. An update's operand must be neutral."""
    shift: int | None = None
    """Where the output starts in the input, if a slice shortens the axis."""
    start: int | None = None
    """The position of a scalar input that says where along the axis the output starts, if no input is cut."""


AxesRule: TypeAlias = Callable[[Op[Any]], Iterable[IterationAxis]]


def _axis(
    op: Op[Any],
    inputs: Sequence[int | None],
    output: int | None,
    reduction: str | None = None,
    shift: int | None = None,
) -> IterationAxis:
    """The inputs beyond those listed do not run along it."""
    unlisted = (None,) * (len(op.inputs) - len(inputs))
    return IterationAxis((*inputs, *unlisted), (output,) * len(op.outputs), reduction, shift)


def _aligned(x: Value, rank: int, axis: int) -> int | None:
    """The axis of `x` that broadcasting puts at this `axis` of `rank`."""
    own = axis - rank + len(x.shape)
    return own if own >= 0 and x.shape[own] != 1 else None


def none(op: Op[Any]) -> Iterable[IterationAxis]:
    return ()


def broadcasting(op: Op[Any]) -> Iterator[IterationAxis]:
    rank = len(op.outputs[0].shape)
    for axis in range(rank):
        yield _axis(op, [_aligned(x, rank, axis) for x in op.inputs], axis)


def _all_but(op: Op[Any], core: Iterable[int]) -> Iterator[IterationAxis]:
    """For an op whose other axes have the same place in all its arrays. A scalar input has none."""
    arrays = [x for x in op.inputs + op.outputs if x.shape]
    for axis in sorted(set(range(len(op.inputs[0].shape))).difference(core)):
        if len({x.shape[axis : axis + 1] for x in arrays}) == 1:
            yield _axis(op, [axis if x.shape else None for x in op.inputs], axis)


def all_but_its_axis(op: Op[Any]) -> Iterator[IterationAxis]:
    return _all_but(op, [op.attrs.axis])


def all_but_its_axes(op: Op[Any]) -> Iterator[IterationAxis]:
    return _all_but(op, op.attrs.axes)


def _leading(op: Op[Any], core_rank: int) -> Iterator[IterationAxis]:
    rank = len(op.inputs[0].shape)
    return _all_but(op, range(rank - core_rank, rank))


def batch_of_matrices(op: Op[Any]) -> Iterator[IterationAxis]:
    return _leading(op, 2)


def batch_of_vectors(op: Op[Any]) -> Iterator[IterationAxis]:
    return _leading(op, 1)


def fft(op: Op[a.Fft]) -> Iterator[IterationAxis]:
    return _leading(op, len(op.attrs.lengths))


def pad(op: Op[a.Pad]) -> Iterator[IterationAxis]:
    edges = zip(op.attrs.low, op.attrs.high, op.attrs.interior)
    return _all_but(op, [axis for axis, amounts in enumerate(edges) if any(amounts)])


def window(op: Op[a.Window] | Op[a.WindowChoice]) -> Iterator[IterationAxis]:
    spec = op.attrs if isinstance(op.attrs, a.Window) else op.attrs.window
    settings = zip(spec.sizes, spec.strides, spec.base_dilation, spec.padding)
    return _all_but(op, [axis for axis, setting in enumerate(settings) if setting != (1, 1, 1, (0, 0))])


def bitcast(op: Op[None]) -> Iterable[IterationAxis]:
    return broadcasting(op) if op.output.shape == op.inputs[0].shape else ()


def reshape(op: Op[None]) -> Iterator[IterationAxis]:
    """The two axes may differ in length. They are cut in proportion."""
    for old, new in axis_groups(op.inputs[0].shape, op.output.shape):
        yield _axis(op, old[:1], new[0])


def transpose(op: Op[a.Axes]) -> Iterator[IterationAxis]:
    return (_axis(op, [old], new) for new, old in enumerate(op.attrs.axes))


def stack(op: Op[a.Axis]) -> Iterator[IterationAxis]:
    kept = [axis for axis in range(len(op.output.shape)) if axis != op.attrs.axis]
    return (_axis(op, [old] * len(op.inputs), new) for old, new in enumerate(kept))


def slice_(op: Op[a.Slice]) -> Iterator[IterationAxis]:
    for axis, (start, stride) in enumerate(zip(op.attrs.starts, op.attrs.strides)):
        if stride == 1 and isinstance(start, int):
            is_whole = op.output.shape[axis] == op.inputs[0].shape[axis]
            yield _axis(op, [axis], axis, shift=None if is_whole else start)


def _kept(op: Op[Any], reduced: Sequence[int]) -> Iterator[IterationAxis]:
    kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in reduced]
    for new, old in enumerate(kept):
        yield _axis(op, [old if x.shape else None for x in op.inputs], new)


def reduction(op: Op[a.Axes]) -> Iterator[IterationAxis]:
    yield from _kept(op, op.attrs.axes)
    yield from (_axis(op, [axis], None, reduction=op.name) for axis in op.attrs.axes)


def general_reduction(op: Op[a.Axes]) -> Iterator[IterationAxis]:
    return _kept(op, op.attrs.axes)


def search(op: Op[a.Axis]) -> Iterator[IterationAxis]:
    return _kept(op, [op.attrs.axis])


def dot(op: Op[a.Dot]) -> Iterator[IterationAxis]:
    lhs, rhs = factors(op)
    kept: list[tuple[int | None, int | None]] = [*zip(lhs.batch, rhs.batch)]
    kept += [(axis, None) for axis in lhs.free]
    kept += [(None, axis) for axis in rhs.free]
    yield from (_axis(op, pair, axis) for axis, pair in enumerate(kept))
    yield from (_axis(op, pair, None, reduction="reduce_sum") for pair in zip(lhs.contracted, rhs.contracted))


def conv(op: Op[a.Conv]) -> Iterator[IterationAxis]:
    spec = op.attrs
    (batch, channel, *_), (kernel_feature, kernel_channel, *_) = spec.lhs_spec, spec.rhs_spec
    if spec.batch_groups == 1:
        yield _axis(op, [batch, None], spec.out_spec[0])
    if spec.batch_groups == spec.feature_groups == 1:
        yield _axis(op, [None, kernel_feature], spec.out_spec[1])
        yield _axis(op, [channel, kernel_channel], None, reduction="reduce_sum")


def take(op: Op[a.Take]) -> Iterator[IterationAxis]:
    x, *indices = op.inputs
    for axis, (own, of_indices) in enumerate(_taken_axes(x, indices, op.attrs.axis)):
        yield _axis(op, [own, *of_indices], axis)


def put(op: Op[a.Put]) -> Iterator[IterationAxis]:
    x, updates, *indices = op.inputs
    taken = _taken_axes(x, indices, op.attrs.axis)
    for axis, (own, of_indices) in enumerate(taken):
        inputs = [own, _aligned(updates, len(taken), axis), *of_indices]
        if own is not None:
            yield _axis(op, inputs, own)
        elif op.attrs.combine in _REDUCING_OPS:
            yield _axis(op, inputs, None, reduction=_REDUCING_OPS[op.attrs.combine])


class _TakenAxis(NamedTuple):
    of_operand: int | None
    of_indices: Sequence[int | None] = ()


def _taken_axes(x: Value, indices: Sequence[Value], first: int) -> list[_TakenAxis]:
    """Those of `x[:, ..., i, j]`: the axes before the indexed ones, those of the indices, and the axes after."""
    after = range(first + len(indices), len(x.shape))
    index_rank = len(taken_shape(x, indices, first)) - first - len(after)
    middle = [_TakenAxis(None, [_aligned(index, index_rank, axis) for index in indices]) for axis in range(index_rank)]
    return [*map(_TakenAxis, range(first)), *middle, *map(_TakenAxis, after)]

"""Ops that only rearrange elements. They become maps of indices, not copies."""

import itertools
from collections.abc import Sequence

from jaxtrans.ir import Dim, Op, Shape, attrs, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import BOOL
from jaxtrans.loops.arrays import Array, Computed, Stored, is_small, reshaped
from jaxtrans.loops.folding import literal
from jaxtrans.loops.indices import Index, at_most
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Expression, Literal


class _Joined(Computed):
    """Arrays one after the other along an axis."""

    def __init__(self, parts: Sequence[Array], axis: int, shape: Shape) -> None:
        super().__init__(parts[0].writer, shape, parts[0].dtype, self._choose, parts, len(parts) - 1)
        self._axis = axis
        ends = itertools.accumulate(part.shape[axis] for part in parts)
        self._parts = [(end - part.shape[axis], end, part) for end, part in zip(ends, parts)]

    def _choose(self, index: Index) -> Expression:
        writer, along = self.writer, index[self._axis]
        choices = []
        for start, end, part in self._parts:
            is_before_end = writer.is_below(along, end) if end != self.shape[self._axis] else literal(True, BOOL)
            if is_before_end != literal(False, BOOL):
                inside = replaced(index, self._axis, writer.clamp(along - start, end - start - 1))
                choices.append((is_before_end, part.at(inside)))
                if isinstance(is_before_end, Literal):
                    break
        value = choices.pop()[1]
        for is_before_end, earlier in reversed(choices):
            value = writer.apply("where", is_before_end, earlier, value)
        return value

    def write_to(self, target: Array) -> None:
        for start, _, part in self._parts:
            part.write_to(target.window(replaced((0,) * len(self.shape), self._axis, start), part.shape))


def patched(base: Array, patch: Array, starts: Index) -> Array:
    """`base` with `patch`, which is not empty, laid over it at `starts`. The patch may hang over the edges."""
    writer = base.writer

    def element(index: Index) -> Expression:
        tests: list[Expression] = []
        for i, start, size, whole in zip(index, starts, patch.shape, base.shape):
            if not at_most(start, 0):
                tests.append(writer.apply("not", writer.is_below(i, start)))
            if not at_most(whole, start + size):
                tests.append(writer.is_below(i, start + size))
        is_inside = writer.combine("and", [literal(True, BOOL), *tests])
        if is_inside == literal(False, BOOL):
            return base.at(index)
        value = patch.at(tuple(writer.clamp(i - start, size - 1) for i, start, size in zip(index, starts, patch.shape)))
        return value if isinstance(is_inside, Literal) else writer.apply("where", is_inside, value, base.at(index))

    return Computed(writer, base.shape, base.dtype, element, [base, patch])


def _has_elements(array: Array) -> bool:
    return all(at_most(1, size) for size in array.shape)


def _concatenate(lowering: Lowering, op: Op[attrs.Axis], *arrays: Array) -> Array:
    parts = [array for array in arrays if 0 not in array.shape]
    if len(parts) == 1:
        return parts[0]
    joined = _Joined(parts, op.attrs.axis, op.output.shape)
    users = lowering.usage.users[op.output]
    is_written_once = len(users) == 1 and (users[0] is None or users[0].name == "concatenate")
    is_profitable = (
        len(parts) <= current_machine().most_lazy_parts and typical(joined.size) >= current_machine().lazy_concatenation
    )
    stays_lazy = is_small(joined.shape) or is_written_once or is_profitable
    return joined if stays_lazy and all(map(_has_elements, parts)) else joined.stored(lowering.name)


def _pad(lowering: Lowering, op: Op[attrs.Pad], x: Array, fill: Array) -> Array:
    background, pad = fill.broadcast(op.output.shape), op.attrs
    if 0 in x.shape:
        return background
    if not any(pad.interior) and _has_elements(x):
        return patched(background, x, pad.low)
    steps = [gap + 1 for gap in pad.interior]

    def cropped(edge: Dim, step: int) -> Dim:
        return 0 if at_most(0, edge) else dims.apply("max", 0, (step - 1 - edge) // step)

    firsts = tuple(map(cropped, pad.low, steps))
    kept = tuple(
        size - first - cropped(high, step) for size, first, high, step in zip(x.shape, firsts, pad.high, steps)
    )
    result = background.stored(lowering.name)
    if not any(at_most(size, 0) for size in kept):
        target = result.view(
            kept,
            lambda index: tuple(low + (i + first) * step for i, low, first, step in zip(index, pad.low, firsts, steps)),
        )
        x.window(firsts, kept).write_to(target)
    return result


def _slice(lowering: Lowering, op: Op[attrs.Slice], x: Array) -> Array:
    starts, strides = op.attrs.starts, op.attrs.strides
    return x.view(op.output.shape, lambda index: tuple(a + i * step for a, i, step in zip(starts, index, strides)))


def _rev(lowering: Lowering, op: Op[attrs.Axes], x: Array) -> Array:
    axes = op.attrs.axes
    return x.view(x.shape, lambda index: tuple(x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)))


def _transpose(lowering: Lowering, op: Op[attrs.Axes], x: Array) -> Array:
    # Stored as it is, the operand is worked out along its own rows, in vector lanes.
    moves_rows = op.attrs.axes[-1:] != (len(x.shape) - 1,) and not isinstance(x, Stored)
    return (x.stored(lowering.name) if moves_rows and x.cost > current_machine().vector_lanes else x).transpose(
        op.attrs.axes
    )


RULES = {
    "reshape": Rule(lambda lowering, op, x: reshaped(x, op.output.shape, lowering.name)),
    "broadcast": Rule(lambda lowering, op, x: x.broadcast(op.output.shape)),
    "transpose": Rule(_transpose),
    "slice": Rule(_slice),
    "rev": Rule(_rev),
    "concatenate": Rule(_concatenate),
    "pad": Rule(_pad),
    "copy": Rule(lambda lowering, op, x: x.contiguous(lowering.name)),
}

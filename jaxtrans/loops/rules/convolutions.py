"""Convolutions, as calls of the library. Each reads its images where they lie."""

from jaxtrans.ir import Dim, Op, dims
from jaxtrans.ir.kernels import Convolve, Stride, Winograd
from jaxtrans.loops.arrays import Array, Stored
from jaxtrans.loops.layouts import merged
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.rules.products import in_memory, panel_size
from jaxtrans.loops.rules.routines import call_routine


def _taps(kernel: Stored) -> tuple[Stride, ...]:
    return merged(map(Stride, kernel.shape[:-1], kernel.strides))


def _convolve(lowering: Lowering, op: Op[Convolve], x: Array, w: Array, first: Array, *packed: Stored) -> Array:
    images, kernel, spec, writer = in_memory(x, "images"), in_memory(w, "kernel"), op.attrs, lowering.writer
    (*places, features), (*taps, channels, _) = op.output.shape, kernel.shape
    batch_step, *space_steps, channel_step = images.strides
    pixel_steps = [batch_step, *(stride * step for stride, step in zip(spec.strides, space_steps))]
    window_steps = [*(gap * step for gap, step in zip(spec.dilation, space_steps)), channel_step]
    pixels, window = merged(map(Stride, places, pixel_steps)), merged(map(Stride, (*taps, channels), window_steps))
    first_row = writer.index(first.at(()), (0, images.shape[1])) * spec.strides[0]
    width, terms = features // spec.groups, dims.product(kernel.shape[:-1])
    y = Stored.allocate(writer, lowering.name, op.output.shape, op.output.dtype)
    corner = (0,) * (len(taps) - 1)

    def convolve_group(group: Dim) -> None:
        arguments = [
            *(pixels, window, images.pointer((0, first_row, *corner, group * channels))),
            *(_taps(kernel), Stride(width, kernel.strides[-1]), kernel.pointer((0, *corner, 0, group * width))),
            *((packed[0].pointer(), group * panel_size(terms, width, kernel.dtype)) if packed else ()),
            *(y.pointer((0, 0, *corner, group * width), True), features),
        ]
        name = "convolve_packed" if packed else "convolve"
        call_routine(lowering, name, y.dtype, arguments, work=dims.product(places) * width * terms)

    # Groups share the lines of the result, so the routine's own threads take rows instead.
    writer.loop(0, spec.groups, convolve_group, independent=False, name="group")
    return y


def _winograd(lowering: Lowering, op: Op[Winograd], x: Array, w: Array, packed: Stored) -> Array:
    images, kernel, spec = in_memory(x, "images"), in_memory(w, "kernel"), op.attrs
    images = images if images.strides[-1] == 1 else images.stored("images")
    (_, height, width, features), channels = op.output.shape, images.shape[-1]
    y = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    arguments = [
        *(spec.side, tuple(map(Stride, images.shape[:-1], images.strides)), spec.top, spec.left, images.pointer()),
        *(_taps(kernel), Stride(features, kernel.strides[-1]), kernel.pointer(), packed.pointer()),
        *(y.pointer((), True), height, width),
    ]
    call_routine(lowering, "winograd_convolve", y.dtype, arguments, [spec.side, channels], work=4 * y.size * channels)
    return y


RULES = {
    "convolve": Rule(_convolve, lambda op, target: "convolve" in target.routines),
    "winograd": Rule(_winograd, lambda op, target: "convolve" in target.routines),
}

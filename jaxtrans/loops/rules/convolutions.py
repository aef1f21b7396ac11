"""Convolutions, as calls of the library. Each reads its images where they lie."""

from jaxtrans.ir import Dim, Op, dims
from jaxtrans.ir.kernels import Convolve, Stride, Winograd
from jaxtrans.loops.arrays import Array, Stored
from jaxtrans.loops.layouts import merged
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.rules.products import finish_of, has_kernels, in_memory, panel_size
from jaxtrans.loops.rules.routines import Argument, call_routine


def _taps(kernel: Stored) -> tuple[Stride, ...]:
    return merged(map(Stride, kernel.shape[:-1], kernel.strides))


def _convolve(lowering: Lowering, op: Op[Convolve], x: Array, w: Array, first: Array, *others: Array) -> Array:
    images, kernel, spec, writer = in_memory(x, "images"), in_memory(w, "kernel"), op.attrs, lowering.writer
    (*places, features), (*taps, channels, _) = op.output.shape, kernel.shape
    batch_step, *space_steps, channel_step = images.strides
    pixel_steps = [batch_step, *(stride * step for stride, step in zip(spec.strides, space_steps))]
    window_steps = [*(gap * step for gap, step in zip(spec.dilation, space_steps)), channel_step]
    pixels, window = merged(map(Stride, places, pixel_steps)), merged(map(Stride, (*taps, channels), window_steps))
    first_row = writer.index(first.at(()), (0, images.shape[1])) * spec.strides[0]
    rows, width, terms = dims.product(places), features // spec.groups, dims.product(kernel.shape[:-1])
    y = Stored.allocate(writer, lowering.name, op.output.shape, op.output.dtype)
    packed = [in_memory(others[0], "packed")] if len(others) > spec.finish.has_bias else []
    corner = (0,) * (len(taps) - 1)

    def convolve_group(group: Dim) -> None:
        arguments = [
            *(pixels, window, images.pointer((0, first_row, *corner, group * channels))),
            *(_taps(kernel), Stride(width, kernel.strides[-1]), kernel.pointer((0, *corner, 0, group * width))),
            *((packed[0].pointer(), group * panel_size(terms, width, kernel.dtype)) if packed else ()),
            *(y.pointer((0, 0, *corner, group * width), True), features),
            *finish_of(op, others, group * width),
        ]
        name = "convolve_packed" if packed else "convolve"
        call_routine(lowering, name, y.dtype, arguments, [rows, width, terms, False], work=rows * width * terms)

    # Groups share the lines of the result, so the routine's own threads take rows instead.
    writer.loop(0, spec.groups, convolve_group, independent=False, name="group")
    return y


def _correlate(lowering: Lowering, op: Op[Convolve], x: Array, w: Array) -> Array:
    images, others, spec = in_memory(x, "images"), in_memory(w, "others"), op.attrs
    (*places, features), (batch_step, *space_steps, channel_step) = op.output.shape, images.strides
    place_steps = [*(stride * step for stride, step in zip(spec.strides, space_steps)), channel_step]
    window_steps = [batch_step, *(gap * step for gap, step in zip(spec.dilation, space_steps))]
    rows, terms = dims.product(places), dims.product(others.shape[:-1])
    y = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    arguments = [
        *(
            merged(map(Stride, places, place_steps)),
            merged(map(Stride, others.shape[:-1], window_steps)),
            images.pointer(),
        ),
        *(_taps(others), Stride(features, others.strides[-1]), others.pointer(), y.pointer((), True), features, ()),
    ]
    call_routine(lowering, "convolve", y.dtype, arguments, [rows, features, terms, True], work=y.size * terms)
    return y


def _by_pixels(x: Array) -> Stored:
    return x if isinstance(x, Stored) and x.strides[-1] == 1 else x.stored("images")


def _depthwise(lowering: Lowering, op: Op[Convolve], x: Array, w: Array, first: Array, *bias: Array) -> Array:
    images, kernel, spec = _by_pixels(x), w.contiguous("kernel"), op.attrs
    firsts = lowering.writer.index(first.at(())), 0
    starts = [number * stride - low for number, stride, low in zip(firsts, spec.strides, spec.low)]
    slidings = zip(op.output.shape[1:-1], starts, spec.strides, kernel.shape, spec.dilation)
    y = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    pixels = tuple(map(Stride, images.shape[:-1], images.strides))
    arguments: list[Argument] = [
        pixels,
        images.pointer(),
        *slidings,
        spec.groups,
        kernel.pointer(),
        y.pointer((), True),
    ]
    call_routine(
        lowering,
        "depthwise",
        y.dtype,
        [*arguments, *finish_of(op, bias)],
        work=y.size * dims.product(kernel.shape[:-1]),
    )
    return y


def _winograd(lowering: Lowering, op: Op[Winograd], x: Array, w: Array, packed: Stored, *bias: Array) -> Array:
    images, kernel, spec = _by_pixels(x), in_memory(w, "kernel"), op.attrs
    (_, height, width, features), channels = op.output.shape, images.shape[-1]
    y = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    arguments = [
        *(spec.side, tuple(map(Stride, images.shape[:-1], images.strides)), spec.top, spec.left, images.pointer()),
        *(_taps(kernel), Stride(features, kernel.strides[-1]), kernel.pointer(), packed.pointer()),
        *(y.pointer((), True), height, width),
        *(finish_of(op, bias) or [()]),
    ]
    call_routine(lowering, "winograd_convolve", y.dtype, arguments, [spec.side, channels], work=4 * y.size * channels)
    return y


RULES = {
    "convolve": Rule(_convolve, has_kernels),
    "correlate": Rule(_correlate, has_kernels),
    "depthwise": Rule(_depthwise, has_kernels),
    "winograd": Rule(_winograd, has_kernels),
}

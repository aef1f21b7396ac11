"""Puts products and convolutions in the forms that the library's kernels take.

    x @ w.T.astype(f32)                    ->      packed_dot(x, w, pack(w))          # w is a weight
    conv(x, k), channels first             ->      convolve(copy(pad(x.transposed)), k.transposed).transposed

A narrow factor stays narrow, and is widened in registers. `preparation` then takes a weight's `pack` out of the call.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import OPS, Constant, Factor, Module, Op, Type, Value, Weight, dims, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import fixed, typical
from jaxtrans.ir.kernels import Convolve, PackedDot, Packing, Winograd
from jaxtrans.ir.shapes import factors, sizes_along
from jaxtrans.ir.types import F32, F64, I32
from jaxtrans.legalize.expansions import widened
from jaxtrans.loops.finishing import with_finishes
from jaxtrans.loops.layouts import NARROW, as_stored, before_transposing, inverse, located, merged
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.phases import in_phases, phased_axis, repeated
from jaxtrans.loops.preparation import Origins
from jaxtrans.loops.rules.products import needs_library, packed_size
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier

_MOST_SPACE_AXES = 3
# With fewer features in a group, most vector lanes would be idle.
_FEWEST_FEATURES = 4
# For a kernel that has the channels in its vector lanes.
_FEWEST_CHANNELS = 16
# With fewer, the maps cost what they save. Large tiles round as little as XLA does only where its own sums are long.
_FEWEST_WINOGRAD_CHANNELS, _FEWEST_FOR_LARGE_TILES = 32, 128
# In tiles of 4 by 4: to repay reading a kernel of four times the size, and transforming it in each call.
_FEWEST_LARGE_TILES, _FEWEST_TILES_WITHOUT_WEIGHTS = 8, 100
# A sum that has yet to be scaled is kept this much smaller, or it could overflow where the scaled terms do not.
_HEADROOM = 2.0**20


def with_kernels(module: Module) -> Module:
    """`module` with the ops of `ir/kernels.py`."""
    has_weights = any(isinstance(x, Weight) for op in module.walk() for x in op.inputs)
    has_narrow = any(dtype.name in NARROW for dtype in module.dtypes())
    if not any(op.name == "conv" or (op.name == "dot" and (has_weights or has_narrow)) for op in module.walk()):
        return module
    return remove_dead_code(rewrite(module, None, _Rewriter)).with_bodies(with_finishes)


class _Rewriter(Simplifier):
    def __init__(self) -> None:
        super().__init__()
        self._origins = Origins()
        self._turned: dict[Value, a.Ints] = {}
        """The transpositions that lead back from channels last."""

    def keep(self, op: Op[Any]) -> tuple[Value, ...]:
        if op.name in ("dot", "conv") and (results := self._product(op)):
            return tuple(results)
        if op.name == "window_sum" and (copies := repeated(self, op)):
            return (copies,)
        if order := self._order_to_delay(op):
            return (self._noted(before_transposing(self, op, order)),)
        self._origins.add(op)
        return super().keep(op)

    def _noted(self, result: Value) -> Value:
        if transposition := self.match(result, "transpose"):
            self._turned[result] = transposition.attrs.axes
        return result

    def _order_to_delay(self, op: Op[Any]) -> a.Ints | None:
        is_local = OPS[op.name].elementwise or isinstance(op.attrs, a.Window)
        if not is_local or op.regions or len(op.outputs) != 1:
            return None
        orders = {self._turned[x] for x in op.inputs if x in self._turned}
        return orders.pop() if len(orders) == 1 and len(min(orders)) == len(op.output.shape) else None

    def _product(self, op: Op[Any]) -> Sequence[Value] | None:
        if op.output.dtype.is_narrow_float:
            return widened(self, op)
        if any(x.dtype not in (F32, F64) or 0 in x.shape for x in (*op.inputs, op.output)):
            return None
        result = self._dot(op) if op.name == "dot" else self._conv(op)
        return [result] if result else None

    def _dot(self, op: Op[a.Dot]) -> Value | None:
        lhs, rhs = factors(op)
        m, n = (dims.product(sizes_along(x.value, x.free)) for x in (lhs, rhs))
        k = dims.product(sizes_along(lhs.value, lhs.contracted))
        if not needs_library(m, n, k, current_machine().short_loop) or all(map(self._origins.is_fixed, op.inputs)):
            return None
        if product := self._by_kernel(lhs, rhs):
            return product
        # A layer may be written `w @ x`. Its rows are then those of x, provided that they lie in memory as rows.
        has_rows = min(rhs.contracted) > max(rhs.free, default=-1)
        if has_rows and (product := self._by_kernel(rhs, lhs)):
            batch, middle = len(rhs.batch), len(rhs.batch) + len(rhs.free)
            return self.transpose(product, [*range(batch), *range(middle, len(product.shape)), *range(batch, middle)])
        return None

    def _by_kernel(self, lhs: Factor, rhs: Factor) -> Value | None:
        """The product, if its right factor is a weight or is narrow."""
        stored, columns = as_stored(self, rhs.value), dims.product(sizes_along(rhs.value, rhs.free))
        if scaled := self._scaled_afterwards(lhs, rhs):
            return scaled
        leading, dtype = sizes_along(lhs.value, lhs.batch + lhs.free), lhs.value.dtype
        result = Type((*leading, *sizes_along(rhs.value, rhs.free)), dtype)
        if lhs.batch or columns == 1 or not self._origins.has_weights(stored):
            spec = a.Dot(lhs.contracted, rhs.contracted, lhs.batch, rhs.batch)
            return None if stored.dtype is dtype else self.op("widening_dot", [lhs.value, stored], result, spec)
        terms = dims.product(sizes_along(lhs.value, lhs.contracted))
        matrix = self.reshape(self.transpose(stored, rhs.contracted + rhs.free), (terms, columns))
        source, packing = self._packing(matrix, needs_rows=True)
        rows = self.reshape(self.transpose(lhs.value, lhs.order), (*leading, terms))
        inputs = [rows, source, self._pack(source, packing)]
        return self.reshape(
            self.op("packed_dot", inputs, Type((*leading, columns), dtype), PackedDot(packing)), result.shape
        )

    def _scaled_afterwards(self, lhs: Factor, rhs: Factor) -> Value | None:
        """`x @ (w * scales)` as `(x @ w) * scales`, for 8-bit weights that have a scale for each column."""
        turned = self.match(rhs.value, "transpose")
        scaling = self.match(turned.inputs[0] if turned else rhs.value, "mul")
        for whole, scales in (scaling.inputs, scaling.inputs[::-1]) if scaling and not lhs.batch else ():
            if not as_stored(self, whole).dtype.is_integer or whole.type.size != rhs.value.type.size:
                continue
            rank = len(rhs.value.shape)
            aligned = (self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in (whole, scales))
            whole, scales = (self.transpose(x, turned.attrs.axes) if turned else x for x in aligned)
            if set(sizes_along(scales, rhs.contracted)) != {1}:
                continue
            dtype = lhs.value.dtype
            smaller = self.elementwise("mul", lhs.value, Constant(1 / _HEADROOM, dtype))
            if product := self._by_kernel(lhs._replace(value=smaller), rhs._replace(value=whole)):
                scales = self.reshape(scales, sizes_along(scales, rhs.free))
                # Among the terms of an infinite scale there would be NaN, or both infinities.
                scales = self.elementwise("add", scales, self.elementwise("sub", scales, scales))
                return self.elementwise("mul", self.elementwise("mul", product, scales), Constant(_HEADROOM, dtype))
        return None

    def _packing(self, matrix: Value, needs_rows: bool = False) -> tuple[Value, Packing]:
        """The array that the terms by columns lie in, and where. With `needs_rows`, one of their steps is 1."""
        source, offset, strides = located(self, matrix)
        *terms, columns = strides
        if needs_rows and not (
            1 in (terms[0].step, columns.step) and min(map(fixed, (terms[0].step, columns.step))) > 0
        ):
            return self._packing(self.op("copy", [matrix], matrix.type))
        return source, Packing(offset, merged(terms), columns)

    def _pack(self, source: Value, packing: Packing) -> Value:
        packed = self.op("pack", [source], Type((packed_size(packing, source.dtype),), source.dtype), packing)
        packed.name = f"{source.name or 'weights'}_packed"
        return packed

    def _conv(self, op: Op[a.Conv]) -> Value | None:
        (lhs, rhs), spec = op.inputs, op.attrs
        features = rhs.shape[spec.rhs_spec[0]]
        is_depthwise = (
            features == spec.feature_groups
            and spec.feature_groups >= _FEWEST_CHANNELS
            and rhs.shape[spec.rhs_spec[1]] == 1
        )
        has_lanes = typical(features) >= _FEWEST_FEATURES * spec.feature_groups or (
            is_depthwise and len(spec.strides) == 2
        )
        if spec.batch_groups > 1 or not 1 <= len(spec.strides) <= _MOST_SPACE_AXES or not has_lanes:
            return None
        if _is_kernel_gradient(op):
            return self._correlation(op)
        images = self.transpose(lhs, _channels_last(spec.lhs_spec))
        kernel = self.transpose(rhs, (*spec.rhs_spec[2:], spec.rhs_spec[1], spec.rhs_spec[0]))
        result = Type(sizes_along(op.output, _channels_last(spec.out_spec)), op.output.dtype)
        is_weight = self._origins.has_weights(kernel)
        if (axis := phased_axis(spec, images, kernel)) is not None:
            y = in_phases(self, spec, images, kernel, result, axis)
        elif is_depthwise:
            y = self._depthwise(spec, images, kernel, result)
        elif side := _winograd_side(op, kernel, result, is_weight):
            source, packing = self._packing(kernel)
            inputs = [self._by_pixels(images), kernel, self._pack(source, replace(packing, winograd_side=side))]
            y = self.op("winograd", inputs, result, Winograd(side, *(fixed(low) for low, _ in spec.padding)))
        else:
            y = self._direct(spec, self._by_pixels(self._padded(images, spec)), kernel, result, is_weight)
        return self._noted(self.transpose(y, inverse(_channels_last(spec.out_spec))))

    def _correlation(self, op: Op[a.Conv]) -> Value:
        spec, order = op.attrs, (*op.attrs.out_spec[2:], *op.attrs.out_spec[:2])
        images, others = (
            self.transpose(x, (axes[1], *axes[2:], axes[0]))
            for x, axes in zip(op.inputs, (spec.lhs_spec, spec.rhs_spec))
        )
        inputs = [self._by_pixels(self._padded(images, spec)), self._by_pixels(others)]
        result = Type(sizes_along(op.output, order), op.output.dtype)
        return self.transpose(
            self.op("correlate", inputs, result, Convolve(spec.strides, spec.rhs_dilation, 1)), inverse(order)
        )

    def _direct(self, spec: a.Conv, images: Value, kernel: Value, result: Type, is_weight: bool) -> Value:
        *taps, channels, features = kernel.shape
        if {*taps, *spec.strides, spec.feature_groups} == {1}:
            matrix = self.reshape(kernel, (channels, features))
            return self.op("dot", [images, matrix], result, a.Dot((len(images.shape) - 1,), (0,)))
        inputs = [images, as_stored(self, kernel), Constant(0, I32)]
        if is_weight:
            source, packing = self._packing(inputs[1])
            columns = packing.columns._replace(length=features // spec.feature_groups)
            inputs.append(self._pack(source, replace(packing, columns=columns, groups=spec.feature_groups)))
        return self.op("convolve", inputs, result, Convolve(spec.strides, spec.rhs_dilation, spec.feature_groups))

    def _depthwise(self, spec: a.Conv, images: Value, kernel: Value, result: Type) -> Value:
        low = tuple(before for before, _ in spec.padding)
        if set(spec.lhs_dilation) != {1}:
            images, low = self._padded(images, spec), (0, 0)
        inputs = [
            self._by_pixels(images),
            self.op("copy", [kernel], kernel.type) if self.producer(kernel) else kernel,
            Constant(0, I32),
        ]
        return self.op("depthwise", inputs, result, Convolve(spec.strides, spec.rhs_dilation, spec.feature_groups, low))

    def _padded(self, images: Value, spec: a.Conv) -> Value:
        low, high = ((0, *side, 0) for side in zip(*spec.padding))
        gaps = (0, *(dilation - 1 for dilation in spec.lhs_dilation), 0)
        if not any((*low, *high, *gaps)):
            return images
        shape = tuple(
            before + size + (size - 1) * gap + after for size, before, after, gap in zip(images.shape, low, high, gaps)
        )
        return self.op("pad", [images, Constant(0, images.dtype)], Type(shape, images.dtype), a.Pad(low, high, gaps))

    def _by_pixels(self, images: Value) -> Value:
        """With the channels of a pixel next to each other in memory."""
        return self.op("copy", [images], images.type) if self.match(images, "transpose") else images


def _is_kernel_gradient(op: Op[a.Conv]) -> bool:
    """Its windows are then larger than its result, and what it sums over lies outside its batch in memory."""
    spec, (images, kernel) = op.attrs, op.inputs
    taps, places = (
        typical(dims.product(sizes_along(x, axes[2:])))
        for x, axes in [(kernel, spec.rhs_spec), (op.output, spec.out_spec)]
    )
    return (
        spec.feature_groups == 1
        and taps > places
        and (spec.lhs_spec[1] < spec.lhs_spec[0] or images.shape[spec.lhs_spec[1]] == 1)
    )


def _channels_last(spec: a.Ints) -> a.Ints:
    return spec[0], *spec[2:], spec[1]


def _winograd_side(op: Op[a.Conv], kernel: Value, result: Type, is_weight: bool) -> int:
    """The side of the tiles, or 0 for a direct convolution."""
    spec = op.attrs
    is_plain = {*spec.strides, *spec.lhs_dilation, *spec.rhs_dilation, spec.feature_groups} == {1}
    if not (is_plain and kernel.type.is_static and kernel.shape[:-2] == (3, 3) and kernel.dtype is F32):
        return 0
    has_fixed_padding = all(isinstance(low, int) for low, _ in spec.padding)
    if spec.precision or not has_fixed_padding:
        return 0
    if min(map(fixed, kernel.shape[-2:])) < _FEWEST_WINOGRAD_CHANNELS:
        return 0
    batch, *space = map(typical, result.shape[:-1])
    # A symbolic batch is often of one.
    tiles = (batch if isinstance(result.shape[0], int) else 1) * math.prod(math.ceil(side / 4) for side in space)
    if min(space) < 4 or (not is_weight and tiles < _FEWEST_TILES_WITHOUT_WEIGHTS):
        return 0
    return (
        4
        if tiles >= _FEWEST_LARGE_TILES and typical(kernel.shape[-2]) >= _FEWEST_FOR_LARGE_TILES
        else 2
        if tiles > 1
        else 0
    )

"""Reductions over sliding windows, and their derivatives."""

import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxtrans.ir.attrs import Window
from jaxtrans.legalize.decompositions.common import Ints, Region, Table, highest, is_empty, is_static, lowest, on_arrays

_MOST_UNROLLED = 9


def window_counts(shape: Sequence[int], sizes: Sequence[int], strides: Ints, dilation: Ints) -> list[int]:
    """How many windows fit along each axis of an array that is already padded."""
    counts = [(n - (size - 1) * gap - 1) // stride + 1 for n, size, stride, gap in zip(shape, sizes, strides, dilation)]
    return [max(count, 0) if is_static(count) else count for count in counts]


def fold_windows(
    step: Callable[[Any, list[Array], Any], Any],
    totals: Any,
    arrays: Sequence[Array],
    sizes: Sequence[int],
    strides: Ints,
    dilation: Ints,
    *,
    most_unrolled: int = _MOST_UNROLLED,
) -> Any:
    """Runs `totals = step(totals, elements, number)` for each place in a window, in row-major order.

    `elements` has, for each array, what all windows hold at that place. With `totals=None` they start the fold.
    """
    counts = window_counts(arrays[0].shape, sizes, strides, dilation)
    spans = [(count - 1) * stride + 1 for count, stride in zip(counts, strides)]

    def elements_at(place: Sequence[int]) -> list[Array]:
        starts = [offset * gap for offset, gap in zip(place, dilation)]
        return [lax.slice(x, starts, [start + span for start, span in zip(starts, spans)], strides) for x in arrays]

    first = 0
    if totals is None:
        first, totals = 1, elements_at([0] * len(sizes))
    if is_static(*sizes) and prod(sizes) <= most_unrolled:
        for number, place in list(enumerate(itertools.product(*map(range, sizes))))[first:]:
            totals = step(totals, elements_at(place), number)
        return totals

    def visit(number: Array, totals: Any) -> Any:
        moving = [axis for axis, size in enumerate(sizes) if size != 1]
        starts = [jnp.zeros_like(number)] * len(sizes)
        rest = number
        for axis in reversed(moving[1:]):
            size = jnp.array(sizes[axis], number.dtype)
            starts[axis], rest = lax.rem(rest, size) * dilation[axis], lax.div(rest, size)
        starts[moving[0]] = rest * dilation[moving[0]]
        blocks = [lax.dynamic_slice(x, starts, spans, allow_negative_indices=False) for x in arrays]
        return step(totals, [lax.slice(block, [0] * len(spans), spans, strides) for block in blocks], number)

    return lax.fori_loop(first, prod(sizes), visit, totals)


def _padded(x: Array, fill: Array, padding: Sequence[tuple[Any, Any]], base_dilation: Ints) -> Array:
    widths = [(low, high, gap - 1) for (low, high), gap in zip(padding, base_dilation)]
    return x if all(width == (0, 0, 0) for width in widths) else lax.pad(x, fill, widths)


def _pool(x: Array, combine: Callable[..., Array], reduce: Callable[..., Array], identity: Array, w: Any) -> Array:
    """One axis at a time, which costs the sum of the window's sizes and not their product."""
    x = _padded(x, identity, w.padding, w.base_dilation)
    counts = window_counts(x.shape, w.sizes, w.strides, w.window_dilation)
    if is_empty(counts):
        return lax.broadcast(identity, counts)
    for axis, (count, size, stride, gap) in enumerate(zip(counts, w.sizes, w.strides, w.window_dilation)):
        is_tiled = gap == 1 and (stride == size or count == 1)
        if is_tiled and not (is_static(size) and size <= _MOST_UNROLLED):
            tiles = lax.slice_in_dim(x, 0, count * size, axis=axis)
            x = reduce(tiles.reshape((*x.shape[:axis], count, size, *x.shape[axis + 1 :])), (axis + 1,))
        elif (size, stride) != (1, 1):
            line = [tuple(value if a == axis else 1 for a in range(x.ndim)) for value in (size, stride, gap)]
            (x,) = fold_windows(lambda totals, elements, _: [combine(*totals, *elements)], None, [x], *line)
    return x


def window_sum(x: Array, **window: Any) -> Array:
    return _pool(x, jnp.add, lax.reduce_sum, jnp.zeros((), x.dtype), Window(**window))


def window_max(x: Array, **window: Any) -> Array:
    return _pool(x, lax.max, lax.reduce_max, lowest(x.dtype), Window(**window))


def window_min(x: Array, **window: Any) -> Array:
    return _pool(x, lax.min, lax.reduce_min, highest(x.dtype), Window(**window))


def reduce_window(
    *inputs: Array,
    sizes: Ints,
    strides: Ints,
    padding: tuple[tuple[int, int], ...],
    base_dilation: Ints,
    window_dilation: Ints,
    region: Region,
) -> Sequence[Array]:
    operands, initial = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    arrays = [_padded(x, fill, padding, base_dilation) for x, fill in zip(operands, initial)]
    counts = window_counts(arrays[0].shape, sizes, strides, window_dilation)
    totals = [lax.broadcast(value, counts) for value in initial]
    if is_empty(counts):
        return totals
    combine = on_arrays(region, len(counts))
    # XLA passes over padding, which shows when the initial value is not the identity.
    has_padding = any(widths != (0, 0) for widths in padding) or any(gap != 1 for gap in base_dilation)
    if has_padding:
        arrays.append(_padded(jnp.ones(operands[0].shape, bool), jnp.array(False), padding, base_dilation))

    def step(totals: list[Array], elements: list[Array], _: object) -> list[Array]:
        combined = combine(*totals, *elements[: len(totals)])
        return [jnp.where(elements[-1], new, old) if has_padding else new for new, old in zip(combined, totals)]

    return list(fold_windows(step, totals, arrays, sizes, strides, window_dilation))


def _choose(best: Sequence[Array], candidate: Sequence[Array], largest: bool) -> list[Array]:
    """Of two (key, payload) pairs, the first, unless the second has a better key."""
    keep = best[0] >= candidate[0] if largest else best[0] <= candidate[0]
    return [jnp.where(keep, old, new) for old, new in zip(best, candidate)]


def select_and_scatter_add(source: Array, operand: Array, *, window: Any, largest: bool) -> Array:
    if is_empty(source.shape) or is_empty(operand.shape):
        return jnp.zeros(operand.shape, source.dtype)
    worst = lowest(operand.dtype) if largest else highest(operand.dtype)
    padded = _padded(operand, worst, window.padding, window.base_dilation)
    position_type = jnp.int32 if is_static(padded.size) and padded.size < 2**31 else jnp.int64
    position = lax.iota(position_type, padded.size).reshape(padded.shape)
    _, chosen = fold_windows(
        lambda best, candidate, _: _choose(best, candidate, largest),
        None,
        [padded, position],
        window.sizes,
        window.strides,
        window.window_dilation,
    )
    spread = jnp.zeros(padded.size, source.dtype).at[chosen.ravel()]
    write = spread.max if source.dtype == jnp.bool_ else spread.add
    total = write(source.ravel(), mode="promise_in_bounds", wrap_negative_indices=False).reshape(padded.shape)
    cropping = [(-low, -high) for low, high in window.padding]
    return _padded(total, jnp.zeros((), source.dtype), cropping, window.base_dilation)


def select_and_gather_add(tangents: Array, operand: Array, *, window: Any, largest: bool) -> Array:
    return reduce_window(
        operand,
        tangents,
        lowest(operand.dtype) if largest else highest(operand.dtype),
        jnp.zeros((), tangents.dtype),
        sizes=window.sizes,
        strides=window.strides,
        padding=window.padding,
        base_dilation=window.base_dilation,
        window_dilation=window.window_dilation,
        region=lambda *pairs: _choose(pairs[:2], pairs[2:], largest),
    )[1]


DECOMPOSITIONS: Table = {
    function.__name__: function
    for function in (window_sum, window_max, window_min, reduce_window, select_and_scatter_add, select_and_gather_add)
}

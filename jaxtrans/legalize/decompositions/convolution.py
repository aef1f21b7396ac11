"""Convolution, as a product of image patches with the kernel."""

from math import prod

import jax.numpy as jnp
from jax import Array, lax

from jaxtrans.legalize.decompositions.common import Ints, Table, is_empty, is_static
from jaxtrans.legalize.decompositions.windows import fold_windows, window_counts

# Written out, the taps are one pass over the image.
_MOST_UNROLLED_TAPS = 25


def conv(
    lhs: Array,
    rhs: Array,
    *,
    strides: Ints,
    padding: tuple[tuple[int, int], ...],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    lhs_spec: Ints,
    rhs_spec: Ints,
    out_spec: Ints,
    feature_groups: int,
    batch_groups: int,
    precision: object = None,
) -> Array:
    images = lhs.transpose((lhs_spec[0], *lhs_spec[2:], lhs_spec[1]))
    kernel = rhs.transpose((*rhs_spec[2:], rhs_spec[1], rhs_spec[0]))
    widths = [(low, high, gap - 1) for (low, high), gap in zip(padding, lhs_dilation)]
    if any(width != (0, 0, 0) for width in widths):
        images = lax.pad(images, jnp.zeros((), lhs.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    *sizes, channels, features = kernel.shape
    batch, space = images.shape[0] // batch_groups, images.shape[1:-1]
    counts = window_counts(space, sizes, strides, rhs_dilation)
    shape = (batch, *counts, features)
    if is_empty(shape) or is_empty(kernel.shape):
        return jnp.moveaxis(jnp.zeros(shape, lhs.dtype), range(lhs.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))

    # From here on: images[batch, *space, group, channel] and kernel[*sizes, channel, group, feature].
    groups = feature_groups * batch_groups
    if batch_groups > 1:
        images = jnp.moveaxis(images.reshape((groups, batch, *space, channels)), 0, -2)
    images = images.reshape((batch, *space, groups, channels))
    kernel = kernel.reshape((*sizes, channels, groups, features // groups))
    is_depthwise = channels == 1 and features == groups
    has_few_taps = is_static(*sizes) and (not is_static(*counts) or prod(sizes) <= prod(counts))
    if is_depthwise and has_few_taps:
        result = _weighted_shifts(images, kernel, counts, strides, rhs_dilation)
    else:
        result = _patch_product(images, kernel, counts, strides, rhs_dilation)
    return jnp.moveaxis(result.reshape(shape), range(lhs.ndim), (out_spec[0], *out_spec[2:], out_spec[1]))


def _patch_product(images: Array, kernel: Array, counts: list[int], strides: Ints, dilation: Ints) -> Array:
    *sizes, channels, groups, features = kernel.shape
    rank = len(sizes)

    def steps(position: int, count: int, step: int) -> Array:
        shape = [count if axis == position else 1 for axis in range(2 * rank)]
        return (lax.iota(jnp.int32, count) * step).reshape(shape)

    if all(size == 1 for size in sizes):
        patches = lax.slice(images, [0] * images.ndim, images.shape, (1, *strides, 1, 1))
    else:
        places = [steps(i, counts[i], strides[i]) + steps(rank + i, sizes[i], dilation[i]) for i in range(rank)]
        patches = images.at[(slice(None), *places)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    rows, taps = images.shape[0] * prod(counts), prod(sizes)
    if groups == 1:
        return patches.reshape((rows, taps * channels)) @ kernel.reshape((taps * channels, features))
    patches = patches.reshape((rows, taps, groups, channels)).transpose((2, 0, 1, 3))
    weights = kernel.reshape((taps * channels, groups, features)).swapaxes(0, 1)
    return (patches.reshape((groups, rows, taps * channels)) @ weights).swapaxes(0, 1)


def _weighted_shifts(images: Array, kernel: Array, counts: list[int], strides: Ints, dilation: Ints) -> Array:
    """With one channel in and one out per group, there is no matrix to multiply by."""
    *sizes, _, groups, _ = kernel.shape
    weights = kernel.reshape((prod(sizes), groups))

    def add_tap(total: Array, shifted: list[Array], tap: Array | int) -> Array:
        return total + shifted[0] * lax.expand_dims(weights[tap], range(total.ndim - 1))

    zeros = jnp.zeros((images.shape[0], *counts, groups), images.dtype)
    total: Array = fold_windows(
        add_tap,
        zeros,
        [images.squeeze(-1)],
        (1, *sizes, 1),
        (1, *strides, 1),
        (1, *dilation, 1),
        most_unrolled=_MOST_UNROLLED_TAPS,
    )
    return total


DECOMPOSITIONS: Table = {"conv": conv}

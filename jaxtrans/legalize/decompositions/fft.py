"""Fourier transforms of any length in O(n log n): Cooley-Tukey over small factors, Bluestein for large primes."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxtrans.legalize.decompositions.common import Table, is_empty, is_static

# A transform up to this length is one matrix product.
LARGEST_RADIX = 16


def fft(x: Array, *, kind: str, lengths: tuple[int, ...]) -> Any:
    if not is_static(*lengths):
        return NotImplemented
    if is_empty(x.shape + lengths):
        shape = x.shape[: x.ndim - len(lengths)] + lengths
        if kind == "rfft" and lengths[-1]:
            shape = (*shape[:-1], lengths[-1] // 2 + 1)
        return jnp.zeros(shape, x.real.dtype if kind == "irfft" else jnp.result_type(x.dtype, jnp.complex64))
    axes = range(x.ndim - len(lengths), x.ndim)
    if kind == "fft":
        return _transform_axes(x, axes)
    if kind == "rfft":
        return _transform_axes(_half_spectrum(x), axes[:-1])
    # The inverse is the conjugate of the transform of the conjugate.
    if kind == "ifft":
        return jnp.conj(_transform_axes(jnp.conj(x), axes)) / math.prod(lengths)
    half = _transform_axes(jnp.conj(x), axes[:-1])
    mirrored = jnp.conj(half[..., 1 : (lengths[-1] + 1) // 2][..., ::-1])
    spectrum = jnp.concatenate([_with_real_ends(half, lengths[-1]), mirrored], axis=-1)
    return _transform(spectrum).real / math.prod(lengths)


def _half_spectrum(x: Array) -> Array:
    n = x.shape[-1]
    spectrum = _transform(x.astype(jnp.result_type(x.dtype, jnp.complex64)))
    return _with_real_ends(spectrum[..., : n // 2 + 1], n)


def _with_real_ends(half: Array, n: int) -> Array:
    """A real signal's spectrum is real at frequency zero and at the Nyquist frequency."""
    frequency = jnp.arange(half.shape[-1], dtype=jnp.int32)
    return jnp.where((frequency == 0) | (2 * frequency == n), half.real, half)


def _transform_axes(x: Array, axes: range) -> Array:
    for axis in axes:
        x = jnp.moveaxis(_transform(jnp.moveaxis(x, axis, -1)), -1, axis)
    return x


def _unit_roots(powers: Array, n: int, dtype: DTypeLike) -> Array:
    """exp(-2 pi i powers / n), from whole float64 powers. They are reduced exactly, and quarter turns are exact."""
    powers = lax.rem(powers, float(n))
    angle = powers * (-2 * math.pi / n)
    is_quarter = lax.rem(4 * powers, float(n)) == 0
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    roots = lax.complex(jnp.where(is_quarter, lax.round(cos), cos), jnp.where(is_quarter, lax.round(sin), sin))
    return roots.astype(dtype)


def _root_table(rows: int, columns: int, n: int, dtype: DTypeLike) -> Array:
    powers = jnp.arange(rows, dtype=jnp.float64)[:, None] * jnp.arange(columns, dtype=jnp.float64)
    return _unit_roots(powers, n, dtype)


def _transform(x: Array) -> Array:
    """The forward transform along the last axis."""
    *batch, n = x.shape
    if n == 1:
        return x
    if n <= LARGEST_RADIX:
        return x @ _root_table(n, n, n, x.dtype)
    radix = max(factor for factor in range(1, LARGEST_RADIX + 1) if n % factor == 0)
    if radix == 1:
        return _transform_by_convolution(x)
    rest = n // radix
    columns = _transform(x.reshape(*batch, radix, rest).mT).mT
    rows = _transform(columns * _root_table(radix, rest, n, x.dtype))
    return rows.mT.reshape(x.shape)


def _transform_by_convolution(x: Array) -> Array:
    """jk = (j^2 + k^2 - (k - j)^2) / 2 makes the transform a convolution, which may be padded to a power of two."""
    n = x.shape[-1]
    size = 1 << (2 * n - 2).bit_length()
    index = jnp.arange(n, dtype=jnp.int64)
    chirp = _unit_roots(lax.rem(index * index, 2 * n).astype(jnp.float64), 2 * n, x.dtype)
    kernel = jnp.conj(jnp.concatenate([chirp, jnp.zeros(size - 2 * n + 1, x.dtype), chirp[1:][::-1]]))
    signal = jnp.pad(x * chirp, [(0, 0)] * (x.ndim - 1) + [(0, size - n)])
    product = _transform(signal) * _transform(kernel)
    return jnp.conj(_transform(jnp.conj(product))[..., :n]) * (chirp / size)


DECOMPOSITIONS: Table = {"fft": fft}

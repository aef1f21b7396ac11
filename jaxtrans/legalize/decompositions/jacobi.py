"""Hermitian eigenvectors and singular vectors by Jacobi rotations. Each function takes one matrix.

A round rotates row i of the first half against row i of the second, for all i at once, and then reseats the rows as in
a round-robin tournament. After n - 1 rounds, a sweep, every pair has met and every row is back in its place.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.matrices import (
    adjoint,
    column_norms,
    diagonal,
    hermitian_from_lower,
    nan_if,
    phase,
    positions,
    repeat,
    safe_scale,
    squared,
)

# Convergence is quadratic, and takes about ten sweeps.
MAX_SWEEPS = 60

Round = Callable[[Array, Array], tuple[Array, Array, Array]]


def _rotation(first: Array, second: Array, coupling: Array, is_needed: Array) -> tuple[Array, Array, Array]:
    """(cos, sin, shift) that turn [[first, coupling], [coupling*, second]] into diag(first - shift, second + shift)."""
    size = abs(coupling)
    gap = (second - first) / 2
    tan = jnp.where(is_needed, phase(gap) * size / (abs(gap) + jnp.hypot(gap, size)), 0)
    cos = 1 / jnp.sqrt(1 + tan**2)
    return cos, tan * cos * phase(coupling), tan * size


def _rotate_rows(a: Array, cos: Array, sin: Array) -> Array:
    top, bottom = jnp.split(a, 2)
    # Written as a small correction, because a cosine that is rounded to 1 would lengthen the rows in every round.
    versine = (squared(sin) / (1 + cos))[:, None]
    new_top = top - (versine * top + sin[:, None] * bottom)
    new_bottom = bottom - (versine * bottom - jnp.conj(sin)[:, None] * top)
    return _reseat(new_top, new_bottom)


def _reseat(top: Array, bottom: Array) -> Array:
    if top.shape[0] == 1:
        return jnp.concatenate([top, bottom])
    return jnp.concatenate([top[:1], bottom[:1], top[1:-1], bottom[1:], top[-1:]])


def _sweep_until_still(play_round: Round, a: Array) -> tuple[Array, Array, Array]:
    """Gives the final `a`, the product of the rotations, and whether they failed to die down."""
    n = a.shape[0]

    def next_round(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, basis, has_moved = state
        a, basis, is_rotated = play_round(a, basis)
        return a, basis, has_moved | jnp.any(is_rotated)

    def sweep(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        a, basis, _, sweeps = state
        return *repeat(n - 1, next_round, (a, basis, jnp.bool_(False))), sweeps + 1

    start = (a, jnp.eye(n, dtype=a.dtype), jnp.bool_(True), jnp.int32(0))
    a, basis, has_moved, _ = lax.while_loop(lambda state: state[2] & (state[3] < MAX_SWEEPS), sweep, start)
    return a, basis, has_moved


def _diagonalize_round(a: Array, basis: Array) -> tuple[Array, Array, Array]:
    n = a.shape[0]
    precision = np.finfo(a.dtype)
    first, second = jnp.split(diagonal(a).real, 2)
    coupling = diagonal(a, n // 2)
    negligible = precision.eps * jnp.sqrt(abs(first)) * jnp.sqrt(abs(second))
    is_needed = abs(coupling) > jnp.maximum(negligible, precision.tiny / precision.eps)
    cos, sin, shift = _rotation(first, second, coupling, is_needed)
    a = _rotate_rows(adjoint(_rotate_rows(a, cos, sin)), cos, sin)
    # Each pair's own 2x2 block is known more exactly than the rotation computes it.
    index, pair = positions(n), _reseat(positions(n // 2), positions(n // 2))
    block = jnp.where(index[:, None] == index, _reseat(first - shift, second + shift), 0)
    a = jnp.where(pair[:, None] == pair, block, hermitian_from_lower(a))
    return a, _rotate_rows(basis, cos, sin), is_needed


def eigh(a: Array, *, lower: bool) -> tuple[Array, Array]:
    n = a.shape[0]
    if n == 0:
        return a, jnp.zeros(0, a.real.dtype)
    a = hermitian_from_lower(a if lower else adjoint(a))
    scale = safe_scale(a)
    # An added row and column of zeros are never rotated.
    rotated, basis, failed = _sweep_until_still(_diagonalize_round, jnp.pad(a / scale, (0, n % 2)))
    values, order = lax.sort_key_val(diagonal(rotated).real[:n] * scale, positions(n))
    vectors = adjoint(basis[order, :n])
    if jnp.iscomplexobj(a):
        # LAPACK's vectors are real in the row where its reduction starts.
        vectors *= jnp.conj(phase(vectors[0 if lower else n - 1]))
    failed |= ~jnp.all(jnp.isfinite(a))
    return nan_if(failed, vectors), nan_if(failed, values)


def _orthogonalize_round(a: Array, basis: Array) -> tuple[Array, Array, Array]:
    precision = np.finfo(a.dtype)
    top, bottom = jnp.split(a, 2)
    first, second = jnp.split(jnp.sum(squared(a), axis=1), 2)
    coupling = jnp.sum(top * jnp.conj(bottom), axis=1)
    negligible = 2 * a.shape[1] ** 0.5 * float(precision.eps) * jnp.sqrt(first) * jnp.sqrt(second)
    is_needed = (abs(coupling) > negligible) & (jnp.minimum(first, second) > precision.tiny / precision.eps)
    cos, sin, _ = _rotation(first, second, coupling, is_needed)
    return _rotate_rows(a, cos, sin), _rotate_rows(basis, cos, sin), is_needed


def svd(a: Array, *, full_matrices: bool, compute_uv: bool, algorithm: str | None = None) -> tuple[Array, ...]:
    m, n = a.shape
    values, u, vh = _tall_svd(a if m >= n else adjoint(a), full_matrices)
    if not compute_uv:
        return (values,)
    return (values, u, vh) if m >= n else (values, adjoint(vh), adjoint(u))


def _tall_svd(a: Array, full_matrices: bool) -> tuple[Array, Array, Array]:
    m, n = a.shape
    if n == 0:
        return jnp.zeros(0, a.real.dtype), jnp.eye(m, m if full_matrices else 0, dtype=a.dtype), a[:0]
    scale = safe_scale(a)
    q, r = lax.linalg.qr(a / scale, full_matrices=full_matrices)
    # r = basis^H @ rows, and the rows end up orthogonal.
    rows, basis, failed = _sweep_until_still(_orthogonalize_round, jnp.pad(r[:n], ((0, n % 2), (0, 0))))
    negated, order = lax.sort_key_val(-column_norms(rows[:n].T), positions(n))
    # QR normalizes the rows, and finds directions for those of length zero.
    v, lengths = lax.linalg.qr(adjoint(rows[order]))
    vh = adjoint(v * phase(diagonal(lengths)))
    u = jnp.concatenate([q[:, :n] @ adjoint(basis[order, :n]), q[:, n:]], axis=1)
    failed |= ~jnp.all(jnp.isfinite(a))
    return nan_if(failed, -negated * scale), nan_if(failed, u), nan_if(failed, vh)

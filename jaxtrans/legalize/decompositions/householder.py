"""QR and the reductions made of reflectors I - tau v v^H, stored as LAPACK does. Each function takes one matrix."""

import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim

from jaxtrans.legalize.decompositions.matrices import (
    column_norms,
    diagonal,
    first_largest,
    hermitian_from_lower,
    positions,
    repeat,
    swap,
)


def reflector(x: Array, k: Array | int) -> tuple[Array, Array, Array]:
    """(v, tau, packed) for the reflector whose adjoint clears `x` below `k`.

    `packed` is the reflected `x`, with v in place of the zeros.
    """
    index = positions(x.shape[0])
    head = x[k]
    length = column_norms(jnp.where(index >= k, x, 0))
    # The reciprocal has the sign of a negative zero too.
    new_head = jnp.where(1 / head.real < 0, length, -length)
    is_clear = jnp.all((index <= k) | (x == 0))
    if jnp.iscomplexobj(x):
        is_clear &= head.imag == 0
    tau = jnp.where(is_clear, 0, (new_head - head) / new_head)
    tail = x / jnp.where(is_clear, 1, head - new_head)
    packed = jnp.where(index > k, tail, jnp.where((index == k) & ~is_clear, new_head, x))
    return _unpack(tail, k), tau, packed


def _unpack(packed: Array, k: Array | int) -> Array:
    index = positions(packed.shape[0])
    return jnp.where(index > k, packed, (index == k).astype(packed.dtype))


def reflect_rows(a: Array, v: Array, tau: Array) -> Array:
    """(I - tau v v^H) @ a"""
    return a - (tau * v)[:, None] * (jnp.conj(v) @ a)


def reflect_columns(a: Array, v: Array, tau: Array) -> Array:
    """a @ (I - tau v v^H)"""
    return a - (a @ v)[:, None] * (tau * jnp.conj(v))


def _clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    a, taus = state
    v, tau, packed = reflector(a[:, k], k)
    is_open = (positions(a.shape[0])[:, None] >= k) & (positions(a.shape[1]) > k) & (tau != 0)
    a = jnp.where(is_open, reflect_rows(a, v, jnp.conj(tau)), a)
    return a.at[:, k].set(packed), taus.at[k].set(tau)


def geqrf(a: Array) -> tuple[Array, Array]:
    steps = min_dim(*a.shape)
    return repeat(steps, _clear_column, (a, jnp.zeros(steps, a.dtype)))


def geqp3(a: Array, leading: Array) -> tuple[Array, Array, Array]:
    """QR with column pivoting. Columns where `leading` is not zero come first, and the order counts from 1."""
    columns = positions(a.shape[1])

    def move_forward(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        order, count = state
        is_leading = leading[j] != 0
        return swap(order, j, jnp.where(is_leading, count, j)), count + is_leading

    order, count = repeat(a.shape[1], move_forward, (columns, jnp.int32(0)))
    a, taus, order = _pivoted_geqrf(a[:, order], order, count)
    return a, (order + 1).astype(leading.dtype), taus


def _pivoted_geqrf(a: Array, order: Array, fixed: Array | int) -> tuple[Array, Array, Array]:
    """After the first `fixed` columns, each step takes the column whose remainder is longest."""
    rows, columns = positions(a.shape[0]), positions(a.shape[1])

    def clear_longest(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, taus, order = state
        lengths = column_norms(jnp.where(rows[:, None] >= k, a, 0))
        best = jnp.where(k < fixed, k, first_largest(jnp.where(columns >= k, lengths, -1)))
        a, taus = _clear_column(k, (swap(a.T, k, best).T, taus))
        return a, taus, swap(order, k, best)

    steps = min_dim(*a.shape)
    return repeat(steps, clear_longest, (a, jnp.zeros(steps, a.dtype), order))


def householder_product(a: Array, taus: Array) -> Array:
    return _orthogonal_factor(a, taus, a.shape[1])


def _orthogonal_factor(a: Array, taus: Array, width: int) -> Array:
    count = taus.shape[0]
    columns = positions(width)

    def apply_reflector(step: Array, q: Array) -> Array:
        k = count - 1 - step
        return jnp.where(columns >= k, reflect_rows(q, _unpack(a[:, k], k), taus[k]), q)

    return repeat(count, apply_reflector, jnp.eye(a.shape[0], width, dtype=a.dtype))


def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    count = taus.shape[0]
    reflect = reflect_rows if left else reflect_columns

    def apply_reflector(step: Array, c: Array) -> Array:
        k = step if left == transpose else count - 1 - step
        return reflect(c, _unpack(a[:, k], k), jnp.conj(taus[k]) if transpose else taus[k])

    return repeat(count, apply_reflector, c)


def qr(a: Array, *, full_matrices: bool, pivoting: bool) -> tuple[Array, ...]:
    m, n = a.shape
    width = m if full_matrices else min_dim(m, n)
    if pivoting:
        # Without rows, JAX's order is all zeros.
        packed, taus, order = _pivoted_geqrf(a, jnp.zeros(n, jnp.int32) if m == 0 else positions(n), 0)
    else:
        packed, taus = geqrf(a)
    q = _orthogonal_factor(packed, taus, width)
    r = jnp.triu(packed[:width])
    return (q, r, order) if pivoting else (q, r)


def hessenberg(a: Array) -> tuple[Array, Array]:
    n = a.shape[0]
    index = positions(n)

    def clear_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        v, tau, packed = reflector(a[:, k], k + 1)
        a = jnp.where(index > k, reflect_rows(reflect_columns(a, v, tau), v, jnp.conj(tau)), a)
        return a.at[:, k].set(packed), taus.at[k].set(tau)

    return repeat(n - 1, clear_column, (a, jnp.zeros(n - 1, a.dtype)))


def tridiagonal(a: Array, *, lower: bool) -> tuple[Array, ...]:
    if not lower:
        return tuple(lax.rev(x, range(x.ndim)) for x in tridiagonal(lax.rev(a, (0, 1)), lower=True))
    # The Hessenberg form of a Hermitian matrix is tridiagonal.
    packed, taus = lax.linalg.hessenberg(hermitian_from_lower(a))
    index = positions(a.shape[0])
    packed = jnp.where(index[:, None] > index, packed, jnp.where(index[:, None] == index, packed.real, a))
    return packed, diagonal(packed).real, diagonal(packed, -1).real, taus

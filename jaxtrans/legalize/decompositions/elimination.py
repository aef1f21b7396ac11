"""Cholesky and LU factors, and triangular and tridiagonal solves. Each function takes one matrix."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import min_dim

from jaxtrans.legalize.decompositions.matrices import (
    first_largest,
    is_tiny,
    magnitude,
    nan_if,
    positions,
    repeat,
    squared,
    swap,
)


def cholesky(a: Array) -> Array:
    """The lower factor, which is all NaN if a pivot is not positive."""
    n = a.shape[0]
    if is_tiny(n):
        return _cholesky_unrolled(a)
    index = positions(n)

    def add_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, failed = state
        column = a[:, k] - factor @ jnp.conj(factor[k])
        pivot = column[k].real
        root = jnp.sqrt(pivot)
        column = jnp.where(index > k, column / root, jnp.where(index == k, root, 0))
        return factor.at[:, k].set(column), failed | (pivot <= 0)

    factor, failed = repeat(n, add_column, (jnp.zeros_like(a), jnp.bool_(False)))
    return nan_if(failed & (index[:, None] >= index), factor)


def _cholesky_unrolled(a: Array) -> Array:
    n = a.shape[0]
    rows: list[list[Array]] = [[] for _ in range(n)]
    failures = []
    for k in range(n):
        pivot = functools.reduce(operator.sub, map(squared, rows[k]), a[k, k].real)
        failures.append(pivot <= 0)
        root = jnp.sqrt(pivot)
        for i in range(k + 1, n):
            entry = functools.reduce(operator.sub, (x * jnp.conj(y) for x, y in zip(rows[i], rows[k])), a[i, k])
            rows[i].append(entry / root)
        rows[k].append(root.astype(a.dtype))
    failed = functools.reduce(operator.or_, failures)
    zero = jnp.zeros((), a.dtype)
    return _matrix([[nan_if(failed, entry) for entry in row] + [zero] * (n - len(row)) for row in rows])


def _matrix(rows: list[list[Array]]) -> Array:
    return jnp.stack([jnp.stack(row) for row in rows])


def cholesky_update(r: Array, w: Array) -> Array:
    """The upper factor of r.T @ r + outer(w, w), by one plane rotation for each row."""

    def rotate_row(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r, w = state
        row = r[k]
        length = jnp.hypot(row[k], w[k])
        cos = jnp.where(w[k] == 0, 1, row[k] / length)
        sin = jnp.where(w[k] == 0, 0, w[k] / length)
        return r.at[k].set(cos * row + sin * w), cos * w - sin * row

    return repeat(r.shape[0], rotate_row, (r, w))[0]


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Elimination with partial pivoting."""
    m, n = a.shape
    if is_tiny(m, n):
        return _lu_unrolled(a)
    rows, columns = positions(m), positions(n)

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, permutation = state
        best = first_largest(jnp.where(rows >= k, magnitude(a[:, k]), -1))
        a = swap(a, k, best)
        multipliers = jnp.where(rows > k, a[:, k] * _pivot_inverse(a[k, k]), a[:, k])
        a = jnp.where((rows[:, None] > k) & (columns > k), a - multipliers[:, None] * a[k], a)
        return a.at[:, k].set(multipliers), pivots.at[k].set(best), swap(permutation, k, best)

    steps = min_dim(m, n)
    return repeat(steps, eliminate, (a, jnp.zeros(steps, jnp.int32), rows))


def _pivot_inverse(pivot: Array) -> Array:
    """LAPACK leaves the column under a zero pivot as it is."""
    return 1 / jnp.where(magnitude(pivot) < np.finfo(pivot.dtype).tiny, 1, pivot)


def _lu_unrolled(a: Array) -> tuple[Array, Array, Array]:
    m, n = a.shape
    # Each row carries its original position as a last entry, so that the swaps make the permutation too.
    rows = [[*(a[i, j] for j in range(n)), jnp.int32(i)] for i in range(m)]
    pivots = []
    for k in range(min(m, n)):
        best, largest = jnp.int32(k), magnitude(rows[k][k])
        for i in range(k + 1, m):
            size = magnitude(rows[i][k])
            is_larger = size > largest
            best = jnp.where(is_larger, jnp.int32(i), best)
            largest = jnp.where(is_larger, size, largest)
        pivots.append(best)
        _swap_unrolled(rows, k, best)
        inverse = _pivot_inverse(rows[k][k])
        for row in rows[k + 1 :]:
            multiplier = row[k] * inverse
            row[k:n] = [multiplier, *(row[j] - multiplier * rows[k][j] for j in range(k + 1, n))]
    return _matrix([row[:n] for row in rows]), jnp.stack(pivots), jnp.stack([row[n] for row in rows])


def _swap_unrolled(rows: list[list[Array]], k: int, other: Array, start: int | None = None) -> None:
    """Exchanges row `k` with row `other`, which is at least `start` (by default, `k`)."""
    for i in range(k if start is None else start, len(rows)):
        if i != k:
            is_chosen = other == i
            pairs = list(zip(rows[k], rows[i]))
            rows[k] = [jnp.where(is_chosen, theirs, ours) for ours, theirs in pairs]
            rows[i] = [jnp.where(is_chosen, ours, theirs) for ours, theirs in pairs]


def lu_pivots_to_permutation(pivots: Array, *, size: int) -> Array:
    count = pivots.shape[0]
    if not is_tiny(size):
        return repeat(count, lambda k, permutation: swap(permutation, k, pivots[k]), positions(size))
    rows = [[jnp.int32(i)] for i in range(size)]
    for k in range(count):
        _swap_unrolled(rows, k, pivots[k], start=0)
    return jnp.stack([row[0] for row in rows])


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    if conjugate_a:
        a = jnp.conj(a)
    # x @ a = b is a.T @ x.T = b.T.
    if transpose_a == left_side:
        a, lower = a.T, not lower
    substitute = _substitute_unrolled if is_tiny(a.shape[0]) else _substitute
    return substitute(a, b, lower, unit_diagonal) if left_side else substitute(a, b.T, lower, unit_diagonal).T


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    n = a.shape[0]
    index = positions(n)

    def solve_row(step: Array, x: Array) -> Array:
        k = step if lower else n - 1 - step
        is_solved = index < k if lower else index > k
        remainder = b[k] - jnp.where(is_solved, a[k], 0) @ x
        return x.at[k].set(remainder if unit_diagonal else remainder / a[k, k])

    return repeat(n, solve_row, jnp.zeros_like(b))


def _substitute_unrolled(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    n = a.shape[0]
    solved: dict[int, Array] = {}
    for k in range(n) if lower else reversed(range(n)):
        remainder = functools.reduce(operator.sub, (a[k, j] * x for j, x in solved.items()), b[k])
        solved[k] = remainder if unit_diagonal else remainder / a[k, k]
    return jnp.stack([solved[k] for k in range(n)])


def tridiagonal_solve(below: Array, main: Array, above: Array, b: Array, *, perturb_singular: bool) -> Array:
    """Elimination with partial pivoting. A zero pivot gives NaN, unless `perturb_singular` replaces it."""
    if b.size == 0:
        return b
    zero = jnp.zeros(1, b.dtype)
    # A row is three adjacent entries of the matrix, from the column being eliminated on, and then its right side.
    bands = jnp.stack([below, main, jnp.concatenate([above[:-1], zero])], axis=1)
    rows = jnp.concatenate([bands, b], axis=1)

    def advance(row: Array) -> Array:
        return jnp.concatenate([row[1:3], zero, row[3:]])

    def eliminate(row: Array, next_row: Array) -> tuple[Array, Array]:
        keep = magnitude(row[0]) >= magnitude(next_row[0])
        pivot_row, other = jnp.where(keep, row, next_row), jnp.where(keep, next_row, row)
        multiplier = jnp.where(other[0] == 0, 0, other[0] / pivot_row[0])
        return advance(other - multiplier * pivot_row), pivot_row

    last_row, upper = lax.scan(eliminate, advance(rows[0]), rows[1:])
    upper = jnp.concatenate([upper, last_row[None]])
    pivots = upper[:, 0]
    if perturb_singular:
        precision = np.finfo(b.dtype)
        largest = jnp.max(abs(upper[:, :3]))
        nudge = precision.eps * jnp.where(largest == 0, 1, largest)
        pivots = jnp.where(abs(pivots) < precision.tiny, nudge, pivots)

    def substitute(solved: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        pivot, row = inputs
        x = (row[3:] - row[1] * solved[0] - row[2] * solved[1]) / pivot
        return (x, solved[0]), x

    nothing = jnp.zeros_like(b[0])
    _, x = lax.scan(substitute, (nothing, nothing), (pivots, upper), reverse=True)
    return nan_if(jnp.any(pivots == 0), x)

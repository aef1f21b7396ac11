"""Linear algebra that is copied into NumPy output when it uses it. Where NumPy raises, JAX gives NaN or inf."""

import contextlib
import math

import numpy as np


def _each_matrix(function, *batches):
    """Applies `function` along the first axis, so that one bad matrix does not spoil the others."""
    results = [function(*matrices) for matrices in zip(*batches)]
    return tuple(map(np.stack, zip(*results))) if type(results[0]) is tuple else np.stack(results)


def _nans(shape, dtype):
    return np.full(shape, complex(np.nan, np.nan) if dtype.kind == "c" else np.nan, dtype)


def _cholesky(a):
    """The lower factor, which is NaN if `a` is not positive definite."""
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return _each_matrix(_cholesky, a) if a.ndim > 2 else np.tril(_nans(a.shape, a.dtype))


def _eigh(a, triangle="L"):
    """Eigenvectors and ascending eigenvalues, which are NaN if they do not converge."""
    try:
        values, vectors = np.linalg.eigh(a, triangle)
        return vectors, values
    except np.linalg.LinAlgError:
        if a.ndim > 2:
            return _each_matrix(lambda matrix: _eigh(matrix, triangle), a)
        return _nans(a.shape, a.dtype), _nans(len(a), a.real.dtype)


def _eig(a):
    """Complex eigenvalues and right eigenvectors, which are NaN if they do not converge."""
    dtype = np.result_type(a, np.complex64)
    try:
        values, vectors = np.linalg.eig(a)
        return values.astype(dtype), vectors.astype(dtype)
    except np.linalg.LinAlgError:
        return _each_matrix(_eig, a) if a.ndim > 2 else (_nans(len(a), dtype), _nans(a.shape, dtype))


def _eigvals(a):
    """Complex eigenvalues, which are NaN if they do not converge."""
    dtype = np.result_type(a, np.complex64)
    try:
        return np.linalg.eigvals(a).astype(dtype)
    except np.linalg.LinAlgError:
        return _each_matrix(_eigvals, a) if a.ndim > 2 else _nans(len(a), dtype)


def _svd(a, full_matrices):
    """(s, u, vh), which are NaN if they do not converge."""
    try:
        # On an infinite entry LAPACK may never return.
        u, s, vh = np.linalg.svd(np.asarray_chkfinite(a), full_matrices)
        return s, u, vh
    except (ValueError, np.linalg.LinAlgError):
        if a.ndim > 2:
            return _each_matrix(lambda matrix: _svd(matrix, full_matrices), a)
        return tuple(_nans(x.shape, x.dtype) for x in _svd(np.zeros_like(a), full_matrices))


def _svdvals(a):
    """Singular values, which are NaN if they do not converge."""
    try:
        return np.linalg.svdvals(np.asarray_chkfinite(a))
    except (ValueError, np.linalg.LinAlgError):
        return _each_matrix(_svdvals, a) if a.ndim > 2 else _nans(min(a.shape), a.real.dtype)


def _geqrf(a):
    """R, with the Householder vectors under its diagonal, and their scales."""
    transposed, taus = np.linalg.qr(a, mode="raw")
    return transposed.mT, taus


def _lu(a, block=64):
    """(factors, pivots, permutation), by Crout's method on a block of columns at a time."""
    *batch, m, n = a.shape
    count, steps = math.prod(batch), min(m, n)
    a, each = a.reshape(count, m, n).copy(), np.arange(count)
    pivots = np.zeros((count, steps), np.int32)
    order = np.tile(np.arange(m, dtype=np.int32), (count, 1))
    tiny = np.finfo(a.dtype).tiny
    for start in range(0, steps, block):
        stop = min(start + block, steps)
        for k in range(start, stop):
            column = a[:, k:, k : k + 1]
            column -= a[:, k:, start:k] @ a[:, start:k, k : k + 1]
            best = pivots[:, k] = k + np.argmax(abs(column.real) + abs(column.imag), axis=1)[:, 0]
            a[each, k], a[each, best] = a[each, best], a[each, k]
            order[each, k], order[each, best] = order[each, best], order[each, k]
            column[:, 1:] *= 1 / np.where(abs(column[:, :1]) < tiny, 1, column[:, :1])
            a[:, k : k + 1, k + 1 :] -= a[:, k : k + 1, start:k] @ a[:, start:k, k + 1 :]
        a[:, stop:, stop:] -= a[:, stop:, start:stop] @ a[:, start:stop, stop:]
    return a.reshape(*batch, m, n), pivots.reshape(*batch, steps), order.reshape(*batch, m)


def _solve_triangular(a, b, lower, unit_diagonal=False):
    """Solves a @ x = b, reading one triangle of `a` only."""
    n, x = a.shape[-1], b.copy()
    if n > 32:
        halves = slice(n // 2), slice(n // 2, n)
        first, last = halves if lower else halves[::-1]
        x[..., first, :] = _solve_triangular(a[..., first, first], b[..., first, :], lower, unit_diagonal)
        remainder = b[..., last, :] - a[..., last, first] @ x[..., first, :]
        x[..., last, :] = _solve_triangular(a[..., last, last], remainder, lower, unit_diagonal)
        return x
    if lower:
        return _solve_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], False, unit_diagonal)[..., ::-1, :].copy()
    upper = np.triu(a, 1) + np.eye(n, dtype=a.dtype) if unit_diagonal else np.triu(a)
    # On an upper triangle LAPACK only substitutes, but it spreads a NaN further than JAX does.
    with contextlib.suppress(np.linalg.LinAlgError):
        if np.isfinite(solution := np.linalg.solve(upper, b)).all():
            return solution
    for k in reversed(range(n)):
        row, solved = slice(k, k + 1), slice(k + 1, n)
        x[..., row, :] = (b[..., row, :] - upper[..., row, solved] @ x[..., solved, :]) / upper[..., row, row]
    return x


def _solve(a, b):
    """np.linalg.solve, except that a singular matrix gives inf and NaN."""
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        if b.ndim == 1:
            return _solve(a, b[:, None])[..., 0]
    batch, n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    if batch:
        return _each_matrix(_solve, *(np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)))
    rows = np.hstack([a, b])
    for k in range(n):
        best = k + np.argmax(abs(rows[k:, k]))
        rows[[k, best]] = rows[[best, k]]
        rows[k + 1 :] -= np.outer(rows[k + 1 :, k] * (1 / (rows[k, k] or 1)), rows[k])
    for k in reversed(range(n)):
        rows[k, n:] = (rows[k, n:] - rows[k, k + 1 : n] @ rows[k + 1 :, n:]) / rows[k, k]
    return rows[:, n:]


def _inv(a):
    """np.linalg.inv, except that a singular matrix gives inf and NaN."""
    return _solve(a, np.eye(a.shape[-1], dtype=a.dtype))

"""How much scratch each routine of the runtime needs, in elements of its type (complex, for an FFT).

The formulas only add and multiply, so sizes may be symbolic. That is also why `k`, the lesser of `m` and `n`, is passed
in. `cholesky` and `triangular_solve` need no scratch.
"""

import math
from typing import Any

# An integer, or a symbolic dimension that adds and multiplies like one.
Size = Any

_LAPACK_BLOCK = 32
_INSERTION_LIMIT = 80
_SORT_COUNT_BYTES = 8192
_FFT_ROWS = 32
_FFT_PRIMES = math.prod((2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31))
_WINOGRAD_TILES, _WINOGRAD_FEATURES, _PANEL = 30, 64, 16

GATHERED_BLOCK = 192 * 256
"""For `jt::matmul` of a transposed left factor, which gains from it if no side is shorter than the following."""
LEAST_GATHERED_SIDE = 64


def winograd(side: int, channels: int) -> int:
    """For `jt::winograd_convolve` with tiles of this side."""
    return ((side + 2) ** 2 * _WINOGRAD_TILES + 1) * (-(-channels // _PANEL) * _PANEL + _WINOGRAD_FEATURES + 2 * _PANEL)


def lu(m: Size, n: Size) -> Size:
    """For `jt::lu` of an m by n matrix."""
    return m * n


def qr(m: Size, n: Size) -> Size:
    """For `jt::geqrf` and `jt::householder_product` of an m by n matrix."""
    return m * n + _LAPACK_BLOCK * n


def eigh(n: Size) -> Size:
    """For `jt::eigh` of an n by n matrix."""
    return 5 * n * n + 50 * n + 8


def svd(m: Size, n: Size, k: Size, u_columns: Size = 0, vh_rows: Size = 0) -> Size:
    """For `jt::svd` of an m by n matrix or, without the last two sizes, for `jt::singular_values`."""
    vectors = u_columns * (m + _LAPACK_BLOCK) + vh_rows * (n + _LAPACK_BLOCK)
    return 2 * m * n + vectors + 7 * k * k + 212 * k + m + n


def fft(rows: Size, n: Size) -> Size:
    """For `jt::fft`, `jt::rfft` and `jt::irfft` of `rows` signals of n points."""
    has_small_factors = isinstance(n, int) and (n == 0 or pow(_FFT_PRIMES, n.bit_length(), n) == 0)
    length = n if has_small_factors else 4 * n
    return n + (2 + 2 * (min(rows, _FFT_ROWS) if isinstance(rows, int) else _FFT_ROWS)) * length


def sort_bytes(n: Size, itemsize: int) -> Size:
    """For every routine of sort.h on a row of n elements. Unlike the others, it is in bytes."""
    return 4 * max(itemsize, 4) * n + (0 if isinstance(n, int) and n <= _INSERTION_LIMIT else _SORT_COUNT_BYTES)

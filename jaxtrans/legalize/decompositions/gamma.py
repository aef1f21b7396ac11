"""The gamma function's family: its logarithm and derivatives, zeta, and the incomplete gamma and beta functions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions import coefficients
from jaxtrans.legalize.decompositions.common import Table, value_in_jax, with_sign_of
from jaxtrans.legalize.decompositions.special import polynomial, rational

_BERNOULLI = {
    **{2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66},
    **{12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510, 18: 43867 / 798},
}
_LANCZOS = (
    *(676.5203681218851, -1259.1392167224028, 771.3234287776531, -176.6150291621406),
    *(12.507343278686905, -0.13857109526572012, 9.984369578019572e-6, 1.5056327351493116e-7),
)
_ZETA_TERMS = 10
# Enough for a shape parameter of 1e10, by which the factor in front has lost half its digits.
_MOST_TERMS = 1e6


def _asymptotic_terms(x: Array) -> list[tuple[int, float]]:
    """The Bernoulli numbers that a series in 1/x needs from x = 8 on, the highest first."""
    return list(_BERNOULLI.items())[: 3 if x.dtype == jnp.float32 else None][::-1]


def _lanczos(z: Array) -> Array:
    """Lanczos's formula with g = 7. Where JAX uses it, its float32 rounding is the whole result near 1 and 2."""
    shifted, total = z - 1, jnp.ones_like(z)
    for k, coefficient in enumerate(_LANCZOS, 1):
        total = total + coefficient / (shifted + k)
    log_base = math.log(7.5) + lax.log1p(shifted / 7.5)
    power = (shifted + 0.5 - (shifted + 7.5) / log_base) * log_base
    return jnp.where(z == math.inf, z, 0.5 * math.log(2 * math.pi) + power + lax.log(total))


def lgamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    near = (z - 1) * (z - 2) * rational(coefficients.LGAMMA, z)
    series = polynomial([number / (n * (n - 1)) for n, number in _asymptotic_terms(x)], 1 / (z * z)) / z
    stirling = (z - 0.5) * (lax.log(z) - 1) + (0.5 * math.log(2 * math.pi) - 0.5 + series)
    is_lanczos = x.dtype == jnp.float32 and value_in_jax(lax.lgamma, 1) != 0
    direct = _lanczos(z) if is_lanczos else jnp.where(z < 8, near, stirling)
    reflected = math.log(math.pi) - lax.log(lax.sin(math.pi * jnp.abs(x - jnp.rint(x)))) - direct
    is_pole = (x <= 0) & (x == lax.floor(x))
    return jnp.where(is_pole, math.inf, jnp.where(x < 0.5, reflected, direct))


def digamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    near = (z - coefficients.DIGAMMA_ROOT) * rational(coefficients.DIGAMMA, z)
    inverse_square = 1 / (z * z)
    series = polynomial([number / n for n, number in _asymptotic_terms(x)], inverse_square) * inverse_square
    direct = jnp.where(z < 8, near, lax.log(z) - 0.5 / z - series)
    angle = math.pi * (x - jnp.rint(x))
    reflected = jnp.where(angle == 0, math.nan, direct - math.pi * lax.cos(angle) / lax.sin(angle))
    at_zero = with_sign_of(x, jnp.full_like(x, value_in_jax(lax.digamma, 0)))
    return jnp.where(x == 0, at_zero, jnp.where(x < 0.5, reflected, direct))


def zeta(x: Array, q: Array) -> Array:
    """The first terms of the sum, and the Euler-Maclaurin formula for the rest."""
    head = lax.pow(q, -x)
    for k in range(1, _ZETA_TERMS):
        head = head + lax.pow(q + k, -x)
    start = q + _ZETA_TERMS
    first = lax.pow(start, -x)
    inverse_square = 1 / (start * start)
    (_, last), *terms = [(n, number / math.factorial(n)) for n, number in _asymptotic_terms(x)]
    series: Array | float = last
    for n, term in terms:
        series = term + series * (x + (n - 1)) * (x + n) * inverse_square
    tail = lax.pow(start, 1 - x) / (x - 1) + jnp.where(first == 0, 0, first * (0.5 + series * x / start))
    total = jnp.where(q == math.inf, value_in_jax(lax.zeta, 2, math.inf), head + tail)

    is_pole = (q <= 0) & (q == lax.floor(q))
    total = jnp.where(is_pole, jnp.where(lax.rem(x, jnp.full_like(x, 2)) == 0, math.inf, total * math.nan), total)
    is_undefined = (x < 1) | ~jnp.isfinite(x) | ((q <= 0) & (x != lax.floor(x)))
    return jnp.where(x == 1, math.inf, jnp.where(is_undefined, math.nan, total))


def polygamma(order: Array, x: Array) -> Array:
    size = lax.exp(lax.lgamma(order + 1)) * lax.zeta(order + 1, x)
    value = jnp.where(lax.rem(order, jnp.full_like(order, 2)) == 0, -size, size)
    value = jnp.where(order == 0, lax.digamma(jnp.where(x == 0, 0, x)), value)
    return jnp.where((order < 0) | (order != lax.floor(order)), math.nan, value)


def _depth(shape_parameter: Array, matters: Array, dtype: Any) -> Array:
    """How many terms make the slowest element converge to the precision of `dtype`."""
    digits = -math.log(np.finfo(dtype).eps)
    largest = jnp.max(jnp.where(matters, shape_parameter, 0), initial=0)
    return jnp.minimum(digits * digits / 10 + lax.sqrt(2 * digits * largest), _MOST_TERMS).astype(jnp.int32)


def _gamma_tail(a: Array, x: Array, dtype: Any) -> tuple[Array, Array]:
    """The share of the gamma distribution on one side of x, and whether that is the lower side.

    The lower side has a power series and the upper one a continued fraction; both are summed from the far end.
    """
    is_lower = x < a + 1
    front = lax.exp(a * lax.log(x) - x - lax.lgamma(a + 1))
    depth = _depth(a, front > 0, dtype)

    def add_term(i: Array, rest: Array) -> Array:
        k = (depth - i).astype(a.dtype)
        return jnp.where(is_lower, x * (1 + rest), k * (a - k)) / jnp.where(is_lower, a + k, x - a + 2 * k + 1 + rest)

    rest = lax.fori_loop(jnp.int32(0), depth, add_term, jnp.zeros_like(x))
    share = front * jnp.where(is_lower, 1 + rest, a / (x - a + 1 + rest))
    return jnp.where(front == 0, 0, share), is_lower


def _incomplete_gamma(a: Array, x: Array, lower: bool) -> Array:
    # The factor in front is a difference of large terms, so float32 is computed in float64 too.
    share, is_lower = _gamma_tail(a.astype(jnp.float64), x.astype(jnp.float64), x.dtype)
    value = jnp.where(is_lower if lower else ~is_lower, share, 1 - share).astype(x.dtype)
    function = lax.igamma if lower else lax.igammac
    value = jnp.where((a == math.inf) & (x >= 1), value_in_jax(function, math.inf, 1), value)
    value = jnp.where((x == math.inf) | (a == 0), float(lower), jnp.where(x == 0, float(not lower), value))
    value = jnp.where((a == math.inf) & (x == math.inf), value_in_jax(function, math.inf, math.inf), value)
    # At a = 0, JAX's lower function has a value only from x = 1 on.
    is_defined = ((a > 0) & (x >= 0)) | ((a == 0) & (x >= 1 if lower else x > 0))
    return jnp.where(is_defined, value, math.nan)


def igamma(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, lower=True)


def igammac(a: Array, x: Array) -> Array:
    return _incomplete_gamma(a, x, lower=False)


def igamma_grad_a(a: Array, x: Array) -> Array:
    wide_a, wide_x = a.astype(jnp.float64), x.astype(jnp.float64)
    _, slope, is_lower = jax.jvp(lambda a: _gamma_tail(a, wide_x, x.dtype), [wide_a], [jnp.ones_like(wide_a)], True)
    slope = jnp.where(x == 0, 0, jnp.where(is_lower, slope, -slope)).astype(x.dtype)
    return jnp.where((a > 0) & ((x == 0) | ((x > 0) & (a < math.inf))), slope, math.nan)


def betainc(a: Array, b: Array, x: Array) -> Array:
    dtype = x.dtype
    a, b, x = a.astype(jnp.float64), b.astype(jnp.float64), x.astype(jnp.float64)
    # The continued fraction (DLMF 8.17.22) converges fast below the mean; above it, the mirror image does.
    is_lower = x < (a + 1) / (a + b + 2)
    p, q, t = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a), jnp.where(is_lower, x, 1 - x)
    log_beta = lax.lgamma(p + 1) + lax.lgamma(q) - lax.lgamma(p + q)
    front = lax.exp(a * lax.log(x) + b * lax.log1p(-x) - log_beta)
    depth = _depth(jnp.minimum(a, b), front > 0, dtype)

    def add_two_terms(i: Array, rest: Array) -> Array:
        m = (depth - i).astype(jnp.float64)
        odd = -(p + m) * (p + q + m) * t / ((p + 2 * m) * (p + 2 * m + 1))
        even = m * (q - m) * t / ((p + 2 * m - 1) * (p + 2 * m))
        return even / (1 + odd / (1 + rest))

    rest = lax.fori_loop(jnp.int32(0), depth, add_two_terms, jnp.zeros_like(x))
    share = jnp.where(front == 0, 0, front / (1 - (p + q) * t / (p + 1) / (1 + rest)))
    value = jnp.where(is_lower, share, 1 - share)

    is_all_at_zero, is_all_at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    value = jnp.where((x == 0) | is_all_at_one, 0, value)
    value = jnp.where((x == 1) | (is_all_at_zero & (x > 0)), 1, value)
    is_defined = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(is_all_at_zero & is_all_at_one)
    return jnp.where(is_defined, value, math.nan).astype(dtype)


DECOMPOSITIONS: Table = {
    function.__name__: function
    for function in (lgamma, digamma, zeta, polygamma, igamma, igammac, igamma_grad_a, betainc)
}

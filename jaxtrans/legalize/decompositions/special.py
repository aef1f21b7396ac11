"""Error functions and Bessel functions."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist

import jax.numpy as jnp
from jax import Array, lax

from jaxtrans.legalize.decompositions import coefficients
from jaxtrans.legalize.decompositions.common import Table, value_in_jax, with_sign_of

# Giles, "Approximating the erfinv function" (2010). XLA has the same polynomials, so normal samples agree.
_GILES_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_GILES_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)


def polynomial(terms: Sequence[float], x: Array) -> Array:
    """Highest power first, by Horner's rule."""
    return functools.reduce(lambda total, term: total * x + term, terms[2:], terms[0] * x + terms[1])


def rational(fit: coefficients.Rational, x: Array) -> Array:
    numerator_terms, denominator_terms = fit[x.dtype.name]
    numerator = polynomial(numerator_terms, x)
    denominator = polynomial(denominator_terms, x)
    return numerator / denominator


def erf(x: Array) -> Array:
    square = x * x
    near_zero = x * rational(coefficients.ERF, square)
    if x.dtype == jnp.float32:
        return jnp.where(jnp.abs(x) < 3.84, jnp.clip(near_zero, -1, 1), lax.sign(x))
    return jnp.where(jnp.abs(x) < 1, near_zero, with_sign_of(x, 1 - lax.erfc(jnp.abs(x))))


def erfc(x: Array) -> Array:
    size = jnp.minimum(jnp.abs(x), 28)
    tail = lax.exp(-size * size) * rational(coefficients.ERFC, size)
    return jnp.where(x < 0, 2 - tail, tail)


def _jax_rounds_the_square() -> bool:
    """Whether JAX's erf_inv starts from a rounded x * x, as older versions do. It shows in the tails of samples."""
    x = 1 - 2.0**-13
    return abs(value_in_jax(lax.erf_inv, x) + NormalDist().inv_cdf((1 - x) / 2) / math.sqrt(2)) > 3e-6


def erf_inv(x: Array) -> Array:
    w = -(lax.log1p(-x * x) if _jax_rounds_the_square() else lax.log((1 - x) * (1 + x)))
    if x.dtype == jnp.float32:
        centre = polynomial(_GILES_CENTRE, w - 2.5)
        tail = polynomial(_GILES_TAIL, lax.sqrt(w) - 3)
        slope = jnp.where(w < 5, centre, tail)
    else:
        centre = rational(coefficients.ERF_INV_CENTRE, w)
        tail = rational(coefficients.ERF_INV_TAIL, lax.sqrt(w) - 2)
        slope = jnp.where(w < 4, centre, tail)
    return x * jnp.where(w == math.inf, w, slope)


def bessel_i0e(x: Array) -> Array:
    size = jnp.abs(x)
    near = rational(coefficients.I0_NEAR, x * x) * lax.exp(-size)
    far = rational(coefficients.I0_FAR, 0.125 - 1 / size) / lax.sqrt(size)
    return jnp.where(size < 8, near, far)


def bessel_i1e(x: Array) -> Array:
    size = jnp.abs(x)
    near = x * rational(coefficients.I1_NEAR, x * x) * lax.exp(-size)
    far = lax.sign(x) * rational(coefficients.I1_FAR, 0.125 - 1 / size) / lax.sqrt(size)
    return jnp.where(size < 8, near, far)


DECOMPOSITIONS: Table = {function.__name__: function for function in (erf, erfc, erf_inv, bessel_i0e, bessel_i1e)}

"""Elementary functions of real numbers, and those whose one formula also serves complex numbers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions import complex_math
from jaxtrans.legalize.decompositions.common import Table, is_complex, real_or_complex, signed_bits, with_sign_of

# Beyond this, adding 1 to a square changes nothing, even in float64.
_LARGE = 2.0**28


def square(x: Array) -> Array:
    return x * x


def rsqrt(x: Array) -> Array:
    return 1 / lax.sqrt(x)


def cbrt(x: Array) -> Array:
    size = jnp.abs(x)
    root = lax.pow(size, jnp.array(1 / 3, x.dtype))
    # One Newton step makes up for the rounding of 1/3.
    refined = root - (root - size / (root * root)) / 3
    return with_sign_of(x, jnp.where(jnp.isnan(refined), root, refined))


def exp2(x: Array) -> Array:
    return lax.pow(jnp.array(2, x.dtype), x)


def log2(x: Array) -> Array:
    estimate = lax.log(x) * (1 / math.log(2))
    is_power_of_two = signed_bits(x) & ((1 << np.finfo(x.dtype).nmant) - 1) == 0
    return jnp.where(is_power_of_two, jnp.rint(estimate), estimate)


def logistic(x: Array) -> Array:
    return 1 / (1 + lax.exp(-x))


def tan(x: Array) -> Array:
    return lax.sin(x) / lax.cos(x)


def asin(x: Array) -> Array:
    return lax.atan2(x, lax.sqrt((1 - x) * (1 + x)))


def acos(x: Array) -> Array:
    return lax.atan2(lax.sqrt((1 - x) * (1 + x)), x)


def atan(x: Array) -> Array:
    return lax.atan2(x, jnp.ones((), x.dtype))


def sinh(x: Array) -> Array:
    # From half the argument, since exp(x) overflows before sinh(x) does.
    growth = lax.expm1(0.5 * jnp.abs(x))
    inverse = 1 / (growth + 1)
    half_sinh = 0.5 * growth * (1 + inverse)
    return with_sign_of(x, half_sinh * (growth + 1 + inverse))


def cosh(x: Array) -> Array:
    root = lax.exp(0.5 * jnp.abs(x))
    half = 0.5 * root * root
    return half + 0.25 / half


def asinh(x: Array) -> Array:
    size = jnp.abs(x)
    is_large = size > _LARGE
    logarithm = lax.log1p(jnp.where(is_large, size - 1, size + x * x / (1 + lax.sqrt(1 + x * x))))
    return with_sign_of(x, jnp.where(is_large, logarithm + math.log(2), logarithm))


def acosh(x: Array) -> Array:
    excess = x - 1
    is_large = x > _LARGE
    logarithm = lax.log1p(jnp.where(is_large, excess, excess + lax.sqrt(excess) * lax.sqrt(x + 1)))
    return jnp.where(is_large, logarithm + math.log(2), logarithm)


def atanh(x: Array) -> Array:
    size = jnp.abs(x)
    return with_sign_of(x, 0.5 * lax.log1p(2 * size / (1 - size)))


def round_away(x: Array) -> Array:
    size = jnp.abs(x)
    whole = lax.floor(size)
    return with_sign_of(x, jnp.where(size - whole >= 0.5, whole + 1, whole))


def is_finite(x: Array) -> Array:
    return jnp.abs(x) < math.inf


def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(x, low), high)


def integer_pow(x: Array, *, exponent: int) -> Array:
    result = None
    power = x
    for bit in range(abs(exponent).bit_length()):
        if bit:
            power = power * power
        if abs(exponent) >> bit & 1:
            result = power if result is None else result * power
    if result is None:
        return jnp.ones_like(x)
    return 1 / result if exponent < 0 else result


def power(x: Array, y: Array) -> Any:
    if x.dtype != y.dtype:
        return lax.pow(x, y.astype(x.dtype))
    return complex_math.power(x, y) if is_complex(x) else NotImplemented


DECOMPOSITIONS: Table = {
    **{function.__name__: function for function in (cbrt, logistic, is_finite, clamp, integer_pow)},
    **{
        function.__name__: real_or_complex(function, getattr(complex_math, function.__name__))
        for function in (square, rsqrt, exp2, log2, tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh)
    },
    "round": round_away,
    "pow": power,
}

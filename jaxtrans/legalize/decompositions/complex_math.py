"""Elementwise functions of complex numbers, from their real and imaginary parts.

On a branch cut, `sqrt`, `asin`, `acos`, `asinh` and `acosh` take -0 as 0, as JAX does; the others go by its sign.
"""

import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.common import Table, is_complex, real_or_complex, with_sign_of


def conj(z: Array) -> Array:
    return lax.complex(z.real, -z.imag) if is_complex(z) else lax.complex(z, jnp.zeros_like(z))


def mul(z: Array, w: Array) -> Array:
    return lax.complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def square(z: Array) -> Array:
    x, y = z.real, z.imag
    return lax.complex(jnp.where(jnp.isfinite(x) & (jnp.abs(x) == jnp.abs(y)), 0, (x - y) * (x + y)), 2 * (x * y))


def div(z: Array, w: Array) -> Array:
    """Smith's method, with C's rules for zeros and infinities."""
    a, b, c, d = z.real, z.imag, w.real, w.imag
    is_steep = jnp.abs(c) < jnp.abs(d)
    major, minor = jnp.where(is_steep, d, c), jnp.where(is_steep, c, d)
    ratio = minor / major
    scale = major + minor * ratio
    x = jnp.where(is_steep, a * ratio + b, a + b * ratio) / scale
    y = jnp.where(is_steep, b * ratio - a, b - a * ratio) / scale

    # Where both parts are NaN, the quotient may still be infinite or zero, in the direction of z * conj(w).
    is_z_finite, is_w_finite = jnp.isfinite(a) & jnp.isfinite(b), jnp.isfinite(c) & jnp.isfinite(d)
    overflows = (jnp.isinf(a) | jnp.isinf(b)) & is_w_finite
    vanishes = (jnp.isinf(c) | jnp.isinf(d)) & is_z_finite
    top = jnp.where(overflows, _direction(z), z)
    bottom = jnp.where(vanishes, _direction(w), w)
    limit = _scaled(mul(top, conj(bottom)), jnp.where(overflows, math.inf, jnp.zeros_like(a)))
    is_lost = jnp.isnan(x) & jnp.isnan(y)
    quotient = jnp.where(is_lost & (overflows | vanishes), limit, lax.complex(x, y))
    return jnp.where((c == 0) & (d == 0), _scaled(z, 1 / c), quotient)


def _direction(z: Array) -> Array:
    """±1 for an infinite part, and ±0 for any other."""
    return lax.complex(*(with_sign_of(part, jnp.isinf(part).astype(part.dtype)) for part in (z.real, z.imag)))


def _scaled(z: Array, factor: Array | float) -> Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _times_i(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return lax.complex(z.imag, -z.real)


def _larger_and_ratio(z: Array) -> tuple[Array, Array]:
    """The size of the larger part, and the smaller one's as a fraction of it."""
    larger = jnp.maximum(jnp.abs(z.real), jnp.abs(z.imag))
    smaller = jnp.minimum(jnp.abs(z.real), jnp.abs(z.imag))
    return larger, jnp.where(larger == smaller, 1, smaller / larger)


def magnitude(z: Array) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return larger * lax.sqrt(1 + ratio * ratio)


def sign(z: Array) -> Array:
    size = lax.abs(z)
    return jnp.where(size == 0, 0, lax.complex(z.real / size, z.imag / size))


def _lexicographic(strict: Callable[..., Array], on_ties: Callable[..., Array]) -> Callable[..., Array]:
    def compare(z: Array, w: Array) -> Array:
        return jnp.where(z.real == w.real, on_ties(z.imag, w.imag), strict(z.real, w.real))

    return compare


_ORDERINGS = {
    "lt": _lexicographic(operator.lt, operator.lt),
    "le": _lexicographic(operator.lt, operator.le),
    "gt": _lexicographic(operator.gt, operator.gt),
    "ge": _lexicographic(operator.gt, operator.ge),
}


def maximum(z: Array, w: Array) -> Array:
    return jnp.where(_ORDERINGS["gt"](z, w), z, w)


def minimum(z: Array, w: Array) -> Array:
    return jnp.where(_ORDERINGS["lt"](z, w), z, w)


def sqrt(z: Array) -> Array:
    x, y = z.real, z.imag
    larger, ratio = _larger_and_ratio(z)
    # sqrt((|x| + |z|) / 2), with the larger part taken out so that nothing overflows.
    major = lax.sqrt(larger) * lax.sqrt(0.5 * (jnp.where(jnp.abs(x) == larger, 1, ratio) + lax.sqrt(1 + ratio * ratio)))
    major = jnp.where(y == 0, lax.sqrt(larger), major)
    minor = jnp.where((larger == 0) | jnp.isinf(y), major, 0.5 * (jnp.abs(y) / major))
    height = jnp.where(x < 0, major, minor)
    return lax.complex(jnp.where(x < 0, minor, major), jnp.where(y < 0, -height, height))


def rsqrt(z: Array) -> Array:
    root = lax.sqrt(z)
    size = lax.abs(root)
    x = jnp.where(jnp.isinf(size), 0, jnp.where(size == 0, math.inf, root.real / size / size))
    y = jnp.where(jnp.isinf(size), 0, jnp.abs(root.imag) / size / size)
    return lax.complex(x, -with_sign_of(z.imag, y))


def exp(z: Array) -> Array:
    x, y = z.real, z.imag
    # In two factors where one would overflow, since the cosine or the sine may bring it back.
    is_large = x > math.log(np.finfo(x.dtype).max) - 1
    first = lax.exp(jnp.where(is_large, 0.5 * x, x))
    second = jnp.where(is_large, first, 1)
    return lax.complex(first * lax.cos(y) * second, jnp.where(y == 0, 0, first * lax.sin(y) * second))


def exp2(z: Array) -> Array:
    return lax.exp(_scaled(z, math.log(2)))


def expm1(z: Array) -> Array:
    x, y = z.real, z.imag
    half_sine = lax.sin(0.5 * y)
    plain = lax.exp(z)
    near_zero = lax.expm1(x) * lax.cos(y) - 2 * half_sine * half_sine
    return lax.complex(jnp.where(x > 1, plain.real - 1, near_zero), plain.imag)


def log(z: Array) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return lax.complex(lax.log(larger) + 0.5 * lax.log1p(ratio * ratio), lax.atan2(z.imag, z.real))


def log2(z: Array) -> Array:
    return _scaled(lax.log(z), 1 / math.log(2))


def log1p(z: Array) -> Array:
    x, y = z.real, z.imag
    plain = lax.log(lax.complex(1 + x, y))
    is_small = (jnp.abs(x) < 0.5) & (jnp.abs(y) < 0.5)
    return lax.complex(jnp.where(is_small, 0.5 * lax.log1p(x * (2 + x) + y * y), plain.real), plain.imag)


def power(z: Array, w: Array) -> Array:
    radius, angle = lax.abs(z), lax.atan2(z.imag, z.real)
    size = lax.pow(radius, w.real) * lax.exp(-w.imag * angle)
    turn = w.real * angle + w.imag * lax.log(radius)
    result = lax.complex(size * lax.cos(turn), size * lax.sin(turn))
    is_real_limit = (w.imag == 0) & (((radius == 0) & (w.real > 0)) | ((z.real == math.inf) & (z.imag == 0)))
    result = jnp.where(is_real_limit, lax.pow(radius, w.real).astype(z.dtype), result)
    return jnp.where((w == 0) | (z == 1), 1, result)


def _hyperbolic(x: Array, even_factor: Array, odd_factor: Array) -> tuple[Array, Array]:
    """cosh(x) * even_factor and sinh(x) * odd_factor, where a zero factor wins over an infinity."""
    even = jnp.where(even_factor == 0, even_factor, lax.cosh(x) * even_factor)
    odd = jnp.where(odd_factor == 0, lax.sign(x) * odd_factor, lax.sinh(x) * odd_factor)
    return even, odd


def sinh(z: Array) -> Array:
    y, x = _hyperbolic(z.real, lax.sin(z.imag), lax.cos(z.imag))
    return lax.complex(x, y)


def cosh(z: Array) -> Array:
    return lax.complex(*_hyperbolic(z.real, lax.cos(z.imag), lax.sin(z.imag)))


def tanh(z: Array) -> Array:
    x, y = z.real, z.imag
    sine, cosine, stretch = lax.sin(y), lax.cos(y), lax.sinh(x)
    scale = stretch * stretch + cosine * cosine
    real = jnp.where(jnp.abs(x) > 20, lax.sign(x), stretch * lax.cosh(x) / scale)
    return lax.complex(
        real, jnp.where((y == 0) | jnp.isinf(x), with_sign_of(y, jnp.zeros_like(y)), sine * cosine / scale)
    )


def sin(z: Array) -> Array:
    return _over_i(lax.sinh(_times_i(z)))


def cos(z: Array) -> Array:
    return lax.cosh(_times_i(z))


def tan(z: Array) -> Array:
    return _over_i(lax.tanh(_times_i(z)))


def _arc(x: Array, y: Array) -> tuple[Array, Array]:
    """(leg, rise) with asin(x + i|y|) = atan2(x, leg) + i rise, after Kahan's "Branch cuts" (1987)."""
    x, y = jnp.abs(x), jnp.abs(y)
    below, above = lax.sqrt(lax.complex(1 - x, y)), lax.sqrt(lax.complex(1 + x, y))
    leg = below.real * above.real + below.imag * above.imag
    rise = lax.asinh(below.real * above.imag + below.imag * above.real)
    is_large = jnp.maximum(x, y) > 2.0**28
    return jnp.where(is_large, y, leg), jnp.where(is_large, lax.log(lax.complex(x, y)).real + math.log(2), rise)


def asin(z: Array) -> Array:
    leg, rise = _arc(z.real, z.imag)
    return lax.complex(lax.atan2(z.real, leg), jnp.where(z.imag < 0, -rise, rise))


def acos(z: Array) -> Array:
    leg, rise = _arc(z.real, z.imag)
    return lax.complex(lax.atan2(leg, z.real), jnp.where(z.imag < 0, rise, -rise))


def asinh(z: Array) -> Array:
    leg, rise = _arc(z.imag, z.real)
    return lax.complex(jnp.where(z.real < 0, -rise, rise), lax.atan2(z.imag, leg))


def acosh(z: Array) -> Array:
    leg, rise = _arc(z.real, z.imag)
    angle = lax.atan2(leg, z.real)
    return lax.complex(rise, jnp.where(z.imag < 0, -angle, angle))


def atanh(z: Array) -> Array:
    x, y = jnp.abs(z.real), jnp.abs(z.imag)
    gap = lax.abs(lax.complex(1 - x, y))
    near_pole = 0.5 * (math.log(2) - lax.log(gap))
    real = jnp.where(gap < 2.0**-55, near_pole, 0.25 * lax.log1p(4 * (x / gap) / gap))
    angle = 0.5 * lax.atan2(2 * y, (1 - x) * (1 + x) - y * y)
    real = jnp.where(jnp.isinf(gap), 0, real)
    angle = jnp.where(gap > 2.0**55, math.pi / 2, angle)
    return lax.complex(with_sign_of(z.real, real), with_sign_of(z.imag, angle))


def atan(z: Array) -> Array:
    return _over_i(lax.atanh(_times_i(z)))


def atan2(y: Array, x: Array) -> Array:
    return _over_i(lax.log((x + _times_i(y)) / lax.sqrt(x * x + y * y)))


# The ops whose real form is every backend's own. The others are in `elementary`, beside their real forms.
_COMPLEX_ONLY: dict[str, Callable[..., Array]] = {
    **{f.__name__: f for f in (mul, div, sign, sqrt, exp, expm1, log, log1p, sin, cos, tanh, atan2)},
    **_ORDERINGS,
    "abs": magnitude,
    "max": maximum,
    "min": minimum,
}

DECOMPOSITIONS: Table = {"conj": conj, **{name: real_or_complex(None, form) for name, form in _COMPLEX_ONLY.items()}}

"""Ops on the bits of integers and floats."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.common import Table, signed_bits, unsigned_bits


def _width(x: Array) -> int:
    return int(ml_dtypes.iinfo(x.dtype).bits)


def _as_unsigned(x: Array) -> Array:
    """The bits of an integer, in at least a byte."""
    return unsigned_bits(x) if _width(x) >= 8 else x.astype(jnp.uint8) & ((1 << _width(x)) - 1)


def population_count(x: Array) -> Array:
    bits = _as_unsigned(x)
    ones = np.iinfo(bits.dtype).max
    twos, fours, eights, each_byte = (bits.dtype.type(ones // divisor) for divisor in (3, 5, 17, 255))
    pairs = bits - ((bits >> 1) & twos)
    nibbles = (pairs & fours) + ((pairs >> 2) & fours)
    octets = (nibbles + (nibbles >> 4)) & eights
    count: Array = (octets * each_byte) >> (8 * x.dtype.itemsize - 8)
    return count.astype(x.dtype)


def clz(x: Array) -> Array:
    smeared = _as_unsigned(x)
    for distance in (1, 2, 4, 8, 16, 32):
        if distance < _width(x):
            smeared = smeared | (smeared >> distance)
    return (_width(x) - lax.population_count(smeared)).astype(x.dtype)


def mulhi(a: Array, b: Array) -> Array:
    width = _width(a)
    if width < 64:
        wide = np.dtype(f"{'u' if jnp.issubdtype(a.dtype, jnp.unsignedinteger) else 'i'}{2 * a.dtype.itemsize}")
        return ((a.astype(wide) * b.astype(wide)) >> width).astype(a.dtype)
    # The high halves keep the sign; only the product of the low halves needs all 64 bits.
    a_low, a_high = a & 0xFFFFFFFF, a >> 32
    b_low, b_high = b & 0xFFFFFFFF, b >> 32
    carry = ((unsigned_bits(a_low) * unsigned_bits(b_low)) >> 32).astype(a.dtype)
    first = a_high * b_low + carry
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def nextafter(x: Array, toward: Array) -> Array:
    bits, toward_bits = signed_bits(x), signed_bits(toward)
    sign_bit = np.iinfo(bits.dtype).min
    is_outward = ((bits ^ toward_bits) >= 0) & (toward_bits > bits)
    stepped = jnp.where(is_outward, bits + 1, bits - 1)
    stepped = jnp.where(bits & ~sign_bit == 0, (toward_bits & sign_bit) | 1, stepped)
    has_arrived = (bits == toward_bits) | ((bits | toward_bits) & ~sign_bit == 0)
    result = jnp.where(has_arrived, toward, lax.bitcast_convert_type(stepped, x.dtype))
    return jnp.where(jnp.isnan(x) | jnp.isnan(toward), np.nan, result)


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info = np.finfo(x.dtype)
    bits = signed_bits(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        is_odd = (bits >> dropped) & 1
        bits = (bits + ((1 << (dropped - 1)) - 1) + is_odd) & -(1 << dropped)
    if exponent_bits < info.nexp:
        bias, new_bias = (1 << (info.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
        all_ones = (1 << info.nexp) - 1
        exponent = (bits >> info.nmant) & all_ones
        zero = bits & np.iinfo(bits.dtype).min
        bits = jnp.where(exponent > bias + new_bias, zero | (all_ones << info.nmant), bits)
        bits = jnp.where(exponent <= bias - new_bias, zero, bits)
    return jnp.where(jnp.isnan(x), x, lax.bitcast_convert_type(bits, x.dtype))


def fma(a: Array, b: Array, c: Array) -> Array:
    """a * b + c with one rounding, by rounding to odd (Boldo and Melquiond, 2008)."""
    if a.dtype != jnp.float64:
        product = a.astype(jnp.float64) * b.astype(jnp.float64)
        return _add_rounding_to_odd(product, c.astype(jnp.float64)).astype(a.dtype)

    # Scaling keeps the product from overflowing, and its rounding error from underflowing.
    size = jnp.maximum(jnp.abs(a * b), jnp.abs(c))
    scale = jnp.where(size > 2.0**1000, 0.25, jnp.where(size < 2.0**-800, 2.0**200, jnp.ones_like(a)))
    is_a_larger = jnp.abs(a) > jnp.abs(b)
    larger, smaller, addend = jnp.where(is_a_larger, a, b) * scale, jnp.where(is_a_larger, b, a), c * scale
    product = larger * smaller
    larger_high, larger_low = _halves(larger)
    smaller_high, smaller_low = _halves(smaller)
    product_error = larger_high * smaller_high - product + larger_high * smaller_low + larger_low * smaller_high
    product_error = product_error + larger_low * smaller_low
    total, sum_error = _two_sum(addend, product)
    correction = _add_rounding_to_odd(sum_error, product_error)
    fused = jnp.where(correction == 0, total, total + correction) / scale
    plain = jnp.where(jnp.isinf(c) & jnp.isfinite(a) & jnp.isfinite(b), c, a * b + c)
    return jnp.where(jnp.isfinite(product) & jnp.isfinite(correction), fused, plain)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two float64 of 26 bits each, whose products are exact, and whose sum is x."""
    high = lax.bitcast_convert_type((signed_bits(x) + (1 << 26)) & -(1 << 27), x.dtype)
    return high, x - high


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _add_rounding_to_odd(a: Array, b: Array) -> Array:
    total, error = _two_sum(a, b)
    bits = signed_bits(total)
    toward_zero = jnp.where((error < 0) != (total < 0), bits - 1, bits)
    return jnp.where(jnp.abs(error) > 0, lax.bitcast_convert_type(toward_zero | 1, total.dtype), total)


DECOMPOSITIONS: Table = {
    function.__name__: function for function in (population_count, clz, mulhi, nextafter, reduce_precision, fma)
}

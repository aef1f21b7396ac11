"""Functions that are copied into NumPy output when it uses them, where NumPy's answer is not JAX's."""

import numpy as np


def _divide(a, b):
    """Integer division towards zero. Dividing by zero sets every bit."""
    divisor = np.where(b == 0, 1, b)
    quotient = (a - np.fmod(a, divisor)) // divisor
    return np.where(b == 0, ~np.zeros_like(quotient), quotient)[()]


def _remainder(a, b):
    """The integer remainder with the sign of `a`. Dividing by zero leaves `a`."""
    return np.where(b == 0, a, np.fmod(a, b))[()]


def _shift_right(x, count, kind):
    """Shifts `x` as if it were signed (kind "i") or unsigned (kind "u")."""
    dtype = np.dtype(f"{kind}{x.itemsize}")
    return (x.astype(dtype) >> count.astype(dtype)).astype(x.dtype)


def _saturate(x, dtype):
    """Converts floats to integers, stopping at the type's ends. NaN gives 0."""
    x, limits = x.astype(np.float64), np.iinfo(dtype)
    too_large = x >= float(limits.max)
    inside = np.where(np.isnan(x) | too_large, 0.0, np.maximum(x, float(limits.min)))
    return np.where(too_large, dtype(limits.max), inside.astype(dtype))[()]


def _maximum(a, b):
    """np.maximum, with 0.0 above -0.0."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))[()]


def _minimum(a, b):
    """np.minimum, with -0.0 below 0.0."""
    return np.where((a == 0) & (b == 0), -(-a - b), np.minimum(a, b))[()]


def _relu(x):
    """The larger of x and 0.0. The addition turns -0.0 into 0.0."""
    return np.maximum(x, 0.0) + 0.0


def _power(x, exponent):
    """x ** exponent. For 0.5 NumPy may take the square root, which differs at -inf and -0.0."""
    return np.where((exponent == 0.5) & ((x == 0) | (x == -np.inf)), abs(x), x) ** exponent


def _sign(x):
    """np.sign, but -0.0 stays -0.0."""
    return np.copysign(np.sign(x), x)


def _complex(real, imag):
    """real + 1j * imag, without the NaN that an infinite part would give."""
    z = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z[()]


def _long_sum(x, axis=None):
    """Adds in double precision, since NumPy's float32 sums can lose digits on long axes."""
    return np.sum(x, axis, np.result_type(x, np.float64)).astype(x.dtype)


def _long_cumsum(x, axis):
    """Adds in double precision, since a running float32 sum loses digits."""
    return np.cumsum(x, axis, np.result_type(x, np.float64)).astype(x.dtype)


def _bitcast(x, dtype, shape):
    """The same bytes as another dtype, which may be wider or narrower."""
    return np.array(x, order="C").reshape(-1).view(dtype).reshape(shape)[()]


def _sort_together(arrays, axis, num_keys):
    """Sorts stably by the first `num_keys` arrays, and moves the others along."""
    keys = [part for x in arrays[:num_keys] for part in ((x.real, x.imag) if np.iscomplexobj(x) else (x,))]
    order = np.lexsort(keys[::-1], axis)
    return [np.take_along_axis(array, order, axis) for array in arrays]

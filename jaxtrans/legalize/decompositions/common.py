"""What several decompositions share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.ir import dtype_of

Table: TypeAlias = dict[str, Callable[..., Any]]
Region: TypeAlias = Callable[..., Sequence[Array]]
Ints: TypeAlias = tuple[int, ...]
"""Sizes among these may be JAX's symbolic dimensions, which mostly act as integers."""


def is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_empty(shape: Sequence[int]) -> bool:
    return any(is_static(size) and size == 0 for size in shape)


def is_complex(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.complexfloating))


def real_or_complex(real_form: Callable[..., Array] | None, complex_form: Callable[..., Array]) -> Callable[..., Any]:
    """One decomposition that picks a form by its first input. With no real form, the real op is the backend's."""

    @functools.wraps(real_form or complex_form)
    def decomposition(*inputs: Array) -> Any:
        form = complex_form if is_complex(inputs[0]) else real_form
        return form(*inputs) if form else NotImplemented

    return decomposition


def signed_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def unsigned_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"uint{8 * x.dtype.itemsize}"))


def with_sign_of(x: Array, magnitude: Array) -> Array:
    """`magnitude`, negated where the sign bit of `x` is set."""
    return jnp.where(signed_bits(x) < 0, -magnitude, magnitude)


def lowest(dtype: Any) -> Array:
    """The identity of `max`."""
    return jnp.asarray(dtype_of(dtype).identity("max"))


def highest(dtype: Any) -> Array:
    """The identity of `min`."""
    return jnp.asarray(dtype_of(dtype).identity("min"))


def on_arrays(region: Region, rank: int) -> Region:
    """A function of scalars, applied to each element of arrays of one shape."""
    for _ in range(rank):
        region = jax.vmap(region)
    return region


@functools.cache
def value_in_jax(function: Callable[..., Array], *arguments: float) -> float:
    """What the installed JAX gives at a singular point on which its versions disagree."""
    with jax.ensure_compile_time_eval():
        return float(function(*map(np.float32, arguments)))

"""What the linear algebra decompositions share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = TypeVar("State")

LARGEST_UNROLLED = 6


def is_tiny(*sizes: object) -> bool:
    """Whether these sizes get straight-line code with static indices, which a compiler keeps in registers."""
    return all(isinstance(size, int) and 0 < size <= LARGEST_UNROLLED for size in sizes)


def batched(function: Callable[..., Any], rank: int = 2) -> Callable[..., Any]:
    """Maps `function` over the axes that its first input has before the last `rank`."""

    @functools.wraps(function)
    def mapped(*inputs: Array, **fields: Any) -> Any:
        each: Callable[..., Any] = functools.partial(function, **fields)
        for _ in range(inputs[0].ndim - rank):
            each = jax.vmap(each)
        return each(*inputs)

    return mapped


def repeat(count: int, step: Callable[[Array, State], State], state: State) -> State:
    """A loop with an int32 counter. With no steps the body is not traced, since it may index an empty axis."""
    if count == 0:
        return state
    stop = np.int32(count) if isinstance(count, int) else jnp.int32(count)
    result: State = lax.fori_loop(np.int32(0), stop, step, state)
    return result


def positions(count: int) -> Array:
    return lax.iota(np.int32, count)


def first_largest(x: Array) -> Array:
    return lax.argmax(x, 0, np.int32)


def swap(x: Array, i: Array, j: Array) -> Array:
    """`x` with two rows exchanged."""
    return x.at[i].set(x[j]).at[j].set(x[i])


def adjoint(a: Array) -> Array:
    return jnp.conj(a.T)


def magnitude(x: Array) -> Array:
    """The size by which LAPACK picks pivots: |re| + |im|."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def squared(x: Array) -> Array:
    """|x|^2"""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def phase(x: Array) -> Array:
    """x / |x|, and 1 at zero."""
    return jnp.where(x == 0, 1, jnp.sign(x))


def column_norms(x: Array) -> Array:
    """Euclidean norms along the first axis, scaled so that no square overflows or vanishes."""
    sizes = abs(x)
    largest = jnp.max(sizes, axis=0, initial=np.finfo(x.dtype).tiny)
    return largest * jnp.sqrt(jnp.sum((sizes / largest) ** 2, axis=0))


def safe_scale(a: Array) -> Array:
    """A divisor after which products of a few entries stay in range. It is 1 for most matrices, which costs no bits."""
    largest = jnp.max(abs(a))
    limit = float(np.finfo(a.dtype).max) ** 0.125
    is_extreme = (largest > limit) | ((largest < 1 / limit) & (largest > 0))
    return jnp.where(is_extreme, largest, 1)


def nan_if(failed: Array, x: Array) -> Array:
    return jnp.where(failed, complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan, x)


def hermitian_from_lower(a: Array) -> Array:
    """The Hermitian matrix that has a's lower triangle."""
    index = positions(a.shape[0])
    full = jnp.where(index[:, None] >= index, a, adjoint(a))
    return jnp.where(index[:, None] == index, a.real, full) if jnp.iscomplexobj(a) else full


def diagonal(a: Array, offset: int = 0) -> Array:
    """A diagonal of a square matrix, as a strided slice, which is simpler than jnp.diagonal's gather."""
    n = a.shape[0]
    start = offset if offset >= 0 else -offset * n
    return a.reshape(n * n)[start :: n + 1][: n - abs(offset)]

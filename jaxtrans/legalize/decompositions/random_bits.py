"""The Threefry and Philox generators (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxtrans.legalize.decompositions.common import Ints, Table, is_static

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)
_PHILOX_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_PHILOX_KEY_STEPS = (np.uint32(0x9E3779B9), np.uint32(0xBB67AE85))


def threefry2x32(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    key2 = key0 ^ key1 ^ _THREEFRY_PARITY
    keys = [key0, key1, key2]
    x0 = x0 + key0
    x1 = x1 + key1
    for stage in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(stage - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << distance) | (x1 >> (32 - distance))) ^ x0
        x0 = x0 + keys[stage % 3]
        x1 = x1 + (keys[(stage + 1) % 3] + stage)
    return x0, x1


def rng_bit_generator(state: Array, *, shape: Ints, dtype: str, algorithm: str) -> Any:
    """The state is a 64-bit key and a 64-bit counter, or the four halves of those."""
    is_threefry = algorithm == "RNG_THREE_FRY"
    if is_threefry and not is_static(*shape):
        return NotImplemented
    in_halves = state.dtype == jnp.uint32
    key, counter = (_join(state[0], state[1]), _join(state[2], state[3])) if in_halves else (state[0], state[1])
    generate = _threefry_block if is_threefry else _philox_block
    bits, used = generate(key, counter, shape, dtype == "uint64")
    counter = counter + jnp.array(used, jnp.uint64)
    return jnp.stack([*_split(key), *_split(counter)] if in_halves else [key, counter]), bits.astype(dtype)


def _threefry_block(key: Array, counter: Array, shape: Ints, wide: bool) -> tuple[Array, int]:
    def words(shape: Ints) -> list[Array]:
        counters = counter + lax.iota(jnp.uint64, prod(shape)).reshape(shape)
        return list(threefry2x32_p.bind(*jnp.broadcast_arrays(*_split(key), *_split(counters))))

    if wide:
        return _join(*words(shape)), prod(shape)
    # XLA interleaves the two words along the first axis of even size, or else the longest.
    sizes = shape or (1,)
    axis = next((axis for axis, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    half = (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
    pairs = jnp.stack(words(half), axis + 1).reshape((*half[:axis], 2 * half[axis], *half[axis + 1 :]))
    return lax.slice_in_dim(pairs, 0, sizes[axis], axis=axis).reshape(shape), prod(half)


def _philox_block(key: Array, counter: Array, shape: Ints, wide: bool) -> tuple[Array, int]:
    per_counter = 2 if wide else 4
    count = (prod(shape) + per_counter - 1) // per_counter
    # The key is also the upper half of the 128-bit counter.
    low = counter + lax.iota(jnp.uint64, count)
    high = key + (low < counter).astype(jnp.uint64)

    def mix(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        x0, x1, x2, x3, key0, key1 = state
        low0, high0 = _split(x0.astype(jnp.uint64) * _PHILOX_MULTIPLIERS[0])
        low2, high2 = _split(x2.astype(jnp.uint64) * _PHILOX_MULTIPLIERS[1])
        return (
            high2 ^ x1 ^ key0,
            low2,
            high0 ^ x3 ^ key1,
            low0,
            key0 + _PHILOX_KEY_STEPS[0],
            key1 + _PHILOX_KEY_STEPS[1],
        )

    x0, x1, x2, x3, _, _ = lax.fori_loop(0, 10, mix, (*_split(low), *_split(high), *_split(key)))
    words = jnp.stack([_join(x0, x1), _join(x2, x3)] if wide else [x0, x1, x2, x3], 1)
    return lax.slice_in_dim(words.ravel(), 0, prod(shape)).reshape(shape), count


def _split(word: Array) -> tuple[Array, Array]:
    return word.astype(jnp.uint32), (word >> 32).astype(jnp.uint32)


def _join(low: Array, high: Array) -> Array:
    return low.astype(jnp.uint64) | (high.astype(jnp.uint64) << 32)


DECOMPOSITIONS: Table = {"threefry2x32": threefry2x32, "rng_bit_generator": rng_bit_generator}

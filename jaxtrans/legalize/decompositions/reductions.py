"""Custom reductions, cumulative ops and top_k."""

from collections.abc import Callable, Sequence
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.common import (
    Ints,
    Region,
    Table,
    highest,
    is_empty,
    is_static,
    lowest,
    on_arrays,
    signed_bits,
)

# Long axes are cut into blocks that advance together, so loops are short and rounding errors grow slowly.
_REDUCE_BLOCK = 32
_SCAN_BLOCK = 16


def reduce(*inputs: Array, axes: Ints, region: Region) -> Sequence[Array]:
    operands, initial = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    shape = [size for axis, size in enumerate(operands[0].shape) if axis not in axes]
    length = prod(operands[0].shape[axis] for axis in axes)
    totals = [lax.broadcast(value, shape) for value in initial]
    if is_empty(operands[0].shape):
        return totals
    rows = [jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape((length, *shape)) for x in operands]
    while is_static(rows[0].shape[0]) and rows[0].shape[0] > _REDUCE_BLOCK:
        rows = _reduce_blocks(rows, region)
    combine = on_arrays(region, len(shape))
    totals, _ = lax.scan(lambda totals, row: (list(combine(*totals, *row)), None), totals, rows)
    return totals


def _reduce_blocks(rows: list[Array], region: Region) -> list[Array]:
    """One row for each whole block of rows, then the rows left over. The order of operands is kept."""
    count = rows[0].shape[0] // _REDUCE_BLOCK
    whole = count * _REDUCE_BLOCK
    blocks = [x[:whole].reshape((count, _REDUCE_BLOCK, *x.shape[1:])) for x in rows]
    combine = on_arrays(region, rows[0].ndim)

    def step(i: Array, totals: list[Array]) -> list[Array]:
        return list(combine(*totals, *(lax.dynamic_index_in_dim(x, i, 1, keepdims=False) for x in blocks)))

    totals = lax.fori_loop(1, _REDUCE_BLOCK, step, [x[:, 0] for x in blocks])
    return [jnp.concatenate([total, x[whole:]]) for total, x in zip(totals, rows)]


def reduce_xor(x: Array, *, axes: Ints) -> Array:
    if x.dtype == jnp.bool_:
        return x.sum(axes, dtype=jnp.int32) & 1 == 1
    return reduce(x, jnp.zeros((), x.dtype), axes=axes, region=lambda a, b: [a ^ b])[0]


def reduce_max(x: Array, *, axes: Ints) -> Array:
    return reduce(x, lowest(x.dtype), axes=axes, region=lambda a, b: [lax.max(a, b)])[0]


def reduce_min(x: Array, *, axes: Ints) -> Array:
    return reduce(x, highest(x.dtype), axes=axes, region=lambda a, b: [lax.min(a, b)])[0]


def cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    # An axis of unknown length is not cut into blocks, so it needs a wide accumulator.
    needs_width = not is_static(x.shape[axis]) and jnp.issubdtype(x.dtype, jnp.inexact)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float64)) if needs_width else x
    return _cumulative(wide, lax.add, jnp.zeros((), wide.dtype), axis, reverse).astype(x.dtype)


def cumprod(x: Array, *, axis: int, reverse: bool) -> Array:
    return _cumulative(x, lax.mul, jnp.ones((), x.dtype), axis, reverse)


def cummax(x: Array, *, axis: int, reverse: bool) -> Array:
    return _cumulative(x, lax.max, lowest(x.dtype), axis, reverse)


def cummin(x: Array, *, axis: int, reverse: bool) -> Array:
    return _cumulative(x, lax.min, highest(x.dtype), axis, reverse)


def cumlogsumexp(x: Array, *, axis: int, reverse: bool) -> Array:
    return _cumulative(x, jnp.logaddexp, lowest(x.dtype), axis, reverse)


def _cumulative(x: Array, combine: Callable[..., Array], identity: Array, axis: int, reverse: bool) -> Array:
    if is_empty(x.shape):
        return x
    rows = jnp.moveaxis(x, axis, 0)
    running = _prefixes(jnp.flip(rows, 0) if reverse else rows, combine, identity)
    return jnp.moveaxis(jnp.flip(running, 0) if reverse else running, 0, axis)


def _prefixes(rows: Array, combine: Callable[..., Array], identity: Array) -> Array:
    length, *shape = rows.shape
    if not is_static(length) or length <= _SCAN_BLOCK:

        def step(total: Array, row: Array) -> tuple[Array, Array]:
            total = combine(total, row)
            return total, total

        return lax.scan(step, lax.broadcast(identity, shape), rows)[1]

    no_padding = [(0, 0, 0)] * len(shape)
    padded = lax.pad(rows, identity, [(0, -length % _SCAN_BLOCK, 0), *no_padding])
    blocks = padded.reshape((padded.shape[0] // _SCAN_BLOCK, _SCAN_BLOCK, *shape))
    within = _prefixes(blocks.swapaxes(0, 1), combine, identity)
    before = lax.pad(_prefixes(within[-1, :-1], combine, identity), identity, [(1, 0, 0), *no_padding])
    return combine(before[None], within).swapaxes(0, 1).reshape(padded.shape)[:length]


def top_k(x: Array, *, k: int, axis: int) -> tuple[Array, Array]:
    """Floats go by their total order, in which -NaN < -inf and -0 < 0; of equal elements the earlier comes first."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    rank = _flip_negatives(signed_bits(x)) if is_float else x
    position = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
    descending, position = lax.sort((~rank, position), dimension=axis, is_stable=True, num_keys=1)
    top = ~lax.slice_in_dim(descending, 0, k, axis=axis)
    values = lax.bitcast_convert_type(_flip_negatives(top), x.dtype) if is_float else top
    return values, lax.slice_in_dim(position, 0, k, axis=axis)


def _flip_negatives(bits: Array) -> Array:
    """Between a float's bits and an integer of the same order, both ways."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


DECOMPOSITIONS: Table = {
    function.__name__: function
    for function in (reduce, reduce_xor, reduce_max, reduce_min, cumsum, cumprod, cummax, cummin, cumlogsumexp, top_k)
}

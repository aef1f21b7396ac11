"""General gather and scatter, as NumPy's indexing with arrays on the leading axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxtrans.legalize.decompositions.common import Ints, Region, Table, is_empty

_UPDATE_METHODS = {"set": "set", "add": "add", "sub": "subtract", "mul": "multiply", "min": "min", "max": "max"}


def gather(
    operand: Array,
    indices: Array,
    *,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    operand_batching_dims: Ints,
    start_indices_batching_dims: Ints,
    slice_sizes: Ints,
    bounds: str,
    fill: complex | None,
) -> Array:
    hidden = (*collapsed_slice_dims, *operand_batching_dims)
    batch_shape = indices.shape[:-1]
    window_shape = [size for axis, size in enumerate(slice_sizes) if axis not in hidden]
    shape = (*batch_shape, *window_shape)
    if is_empty(shape) or is_empty(operand.shape):
        windows = jnp.full(shape, fill or 0, operand.dtype)
    else:
        batching = dict(zip(operand_batching_dims, start_indices_batching_dims))
        places, inside = _places(operand.shape, indices, slice_sizes, start_index_map, batching)
        others = [axis for axis in range(operand.ndim) if axis not in places]
        order = [*places, *others]
        reachable = [operand.shape[axis] if axis in places else slice_sizes[axis] for axis in range(operand.ndim)]
        source = lax.slice(operand, [0] * operand.ndim, reachable).transpose(order)
        windows = source.at[tuple(places.values())].get(mode="promise_in_bounds", wrap_negative_indices=False)
        windows = jnp.broadcast_to(windows, (*batch_shape, *(slice_sizes[axis] for axis in order)))
        windows = jnp.moveaxis(windows, range(len(batch_shape), windows.ndim), [len(batch_shape) + a for a in order])
        windows = windows.reshape(shape)
        if bounds == "drop" and inside is not None:
            inside = inside.reshape(batch_shape + (1,) * len(window_shape))
            windows = jnp.where(inside, windows, jnp.array(fill or 0, operand.dtype))
    return jnp.moveaxis(windows, range(len(batch_shape), len(shape)), offset_dims)


def scatter(
    operand: Array,
    indices: Array,
    updates: Array,
    *,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    operand_batching_dims: Ints,
    scatter_indices_batching_dims: Ints,
    bounds: str,
    combine: str,
    unique: bool,
    region: Region | None = None,
) -> Array:
    if is_empty(operand.shape) or is_empty(updates.shape):
        return operand
    batch_shape = indices.shape[:-1]
    hidden = (*inserted_window_dims, *operand_batching_dims)
    window_shape = iter(updates.shape[axis] for axis in update_window_dims)
    sizes = [1 if axis in hidden else next(window_shape) for axis in range(operand.ndim)]

    # A window that covers part of an axis needs indices there too, as does `apply`, which goes by elements.
    partial = [axis for axis in range(operand.ndim) if combine == "apply" or sizes[axis] != operand.shape[axis]]
    if combine == "set":
        # With indices on all the leading axes the operand is not transposed, and can be updated in its place.
        partial += range(max((*partial, *scatter_dims_to_operand_dims, *operand_batching_dims), default=0))
    batching = dict(zip(operand_batching_dims, scatter_indices_batching_dims))
    places, inside = _places(operand.shape, indices, sizes, scatter_dims_to_operand_dims, batching, partial)
    order = [*places, *(axis for axis in range(operand.ndim) if axis not in places)]
    target = operand.transpose(order)
    updates = jnp.moveaxis(updates, update_window_dims, range(len(batch_shape), updates.ndim))
    updates = updates.reshape((*batch_shape, *sizes))
    updates = jnp.moveaxis(updates, [len(batch_shape) + a for a in order], range(len(batch_shape), updates.ndim))
    index = list(places.values())
    if not scatter_dims_to_operand_dims:
        # Nothing else would give the index all the batch axes.
        target = target[None]
        index.insert(0, jnp.zeros(batch_shape + (1,) * len(places), jnp.int32))
    elif bounds in ("drop", "promise") and inside is not None:
        # A window that sticks out is dropped whole.
        index[0] = jnp.where(inside.reshape(batch_shape + (1,) * len(places)), index[0], target.shape[0])

    if combine == "apply" and region is not None:
        target = _apply(target, index, updates, region, is_one_window=all(size == 1 for size in batch_shape))
    else:
        write = getattr(target.at[tuple(index)], _UPDATE_METHODS[combine])
        target = write(updates, mode="drop", unique_indices=unique and bounds == "inside", wrap_negative_indices=False)
    return jnp.moveaxis(target.reshape([operand.shape[axis] for axis in order]), range(operand.ndim), order)


def _places(
    shape: Ints,
    indices: Array,
    sizes: Sequence[int],
    start_axes: Ints,
    batching: dict[int, int],
    from_zero: Sequence[int] = (),
) -> tuple[dict[int, Array], Array | None]:
    """For each indexed axis, where the windows lie once clipped; and which windows needed no clipping.

    The index arrays broadcast to the batch shape followed by the window's size on each indexed axis.
    """
    batch_shape = indices.shape[:-1]
    axes = sorted({*start_axes, *batching, *from_zero})
    rank = len(batch_shape) + len(axes)
    indices = _signed(indices)

    def count_along(position: int, count: int) -> Array:
        return lax.broadcasted_iota(indices.dtype, [count if i == position else 1 for i in range(rank)], position)

    places = {}
    inside = None
    for position, axis in enumerate(axes, len(batch_shape)):
        if axis in batching:
            places[axis] = count_along(batching[axis], shape[axis])
        elif axis in start_axes:
            wanted = lax.index_in_dim(indices, start_axes.index(axis), len(batch_shape), keepdims=False)
            start = jnp.clip(wanted, 0, shape[axis] - sizes[axis])
            inside = start == wanted if inside is None else inside & (start == wanted)
            start = start.reshape(batch_shape + (1,) * len(axes))
            places[axis] = start if sizes[axis] == 1 else start + count_along(position, sizes[axis])
        else:
            places[axis] = count_along(position, sizes[axis])
    return places, inside


def _signed(indices: Array) -> Array:
    """The indices in a signed type that also holds an axis's size."""
    if indices.dtype == jnp.uint64:
        return jnp.minimum(indices, np.iinfo(jnp.int64).max).astype(jnp.int64)
    return indices.astype(jnp.int64 if indices.dtype in (jnp.uint32, jnp.int64) else jnp.int32)


def _apply(target: Array, index: list[Array], updates: Array, region: Region, is_one_window: bool) -> Array:
    """Maps (old, update) to the new element at each place, as often as the place is named."""
    place = index[0]
    for size, next_index in zip(target.shape[1:], index[1:]):
        place = place * size + next_index
    place = jnp.broadcast_to(place, updates.shape).ravel()
    flat, updates = target.ravel(), updates.ravel()

    def update(flat: Array, at: Array, values: Array, function: Callable[..., Any]) -> Array:
        (new,) = function(flat.at[at].get(mode="clip", wrap_negative_indices=False), values)
        return flat.at[at].set(new, mode="drop", wrap_negative_indices=False)

    if is_one_window:
        return update(flat, place, updates, jax.vmap(region))

    # The first visits to all places happen at once; only the repeats need to take turns.
    turn = lax.iota(jnp.int32, place.size)
    first_turn = jnp.full(flat.shape, place.size, jnp.int32).at[place].min(turn, mode="drop")
    is_repeat = (first_turn.at[place].get(mode="clip") != turn) & (place < flat.size)
    flat = update(flat, jnp.where(is_repeat, flat.size, place), updates, jax.vmap(region))
    _, place, updates = lax.sort((~is_repeat, place, updates), is_stable=True, num_keys=1)
    repeats = is_repeat.sum(dtype=jnp.int32)
    result: Array = lax.fori_loop(
        jnp.int32(0), repeats, lambda i, flat: update(flat, place[i], updates[i], region), flat
    )
    return result


DECOMPOSITIONS: Table = {"gather": gather, "scatter": scatter}

"""Functions that are copied into NumPy output when it uses them: JAX's answers to indices out of range."""

import numpy as np


def _position(index, size, wrap):
    """`index` as int64. With `wrap`, a negative one counts from the end."""
    index = np.asarray(index)
    if index.dtype == np.uint64:
        index = np.minimum(index, size)
    index = index.astype(np.int64)
    return index + size * (index < 0) if wrap else index


def _clip(index, size, wrap=True):
    """The valid index nearest to `index`."""
    if np.ndim(index) == 0:
        return _window(index, 1, size, wrap).start
    return np.clip(_position(index, size, wrap), 0, size - 1)


def _window(start, length, size, wrap=True):
    """The slice of `length` elements from `start`, moved as far as it takes to fit."""
    start = int(start) + (size if wrap and start < 0 else 0)
    start = min(max(start, 0), size - length)
    return slice(start, start + length)


def _locate(x, axis, indices, wrap):
    """The indices in one shape, and where all of them are in range."""
    sizes = x.shape[axis:]
    indices = np.broadcast_arrays(*(_position(i, size, wrap) for i, size in zip(indices, sizes)))
    return indices, np.all([(i >= 0) & (i < size) for i, size in zip(indices, sizes)], axis=0)


def _take_or_fill(x, axis, indices, fill, wrap=True):
    """x[..., *indices] from `axis` on, with `fill` where an index is out of range."""
    indices, valid = _locate(x, axis, indices, wrap)
    taken = x[(slice(None),) * axis + tuple(i * valid for i in indices)]
    valid = np.reshape(valid, np.shape(valid) + (1,) * (x.ndim - axis - len(indices)))
    return np.where(valid, taken, fill)[()]


def _put_or_drop(x, axis, indices, updates, combine=None, wrap=True):
    """Writes x[..., *indices] from `axis` on, in place, leaving out indices that are out of range."""
    indices, valid = _locate(x, axis, indices, wrap)
    before = (slice(None),) * axis
    updates = np.broadcast_to(updates, x.shape[:axis] + np.shape(valid) + x.shape[axis + len(indices) :])
    if not np.all(valid):
        updates = updates[(*before, valid)]
        indices = [i[valid] for i in indices]
    if combine is None:
        x[(*before, *indices)] = updates
    else:
        combine.at(x, (*before, *indices), updates)


def _pad(x, fill, config):
    """Pads each axis by (low, high, interior). A negative edge crops."""
    shape, kept, places = [], [], []
    for size, (low, high, gap) in zip(x.shape, config):
        step = gap + 1
        first, last = max(-(low // step), 0), size - max(-(high // step), 0)
        shape.append(low + size + max(size - 1, 0) * gap + high)
        kept.append(slice(first, max(last, first)))
        places.append(slice(low + first * step, low + max(last, first) * step, step))
    padded = np.full(shape, fill)
    if x[tuple(kept)].size:
        padded[tuple(places)] = x[tuple(kept)]
    return padded


def _searchsorted(a, v, side="left"):
    """np.searchsorted, with JAX's answer also where `a` is not sorted."""
    low, high = np.zeros(np.shape(v), np.int32), np.int32(len(a))
    for _ in range(len(a).bit_length()):
        middle = (low + high) // 2
        x = a[middle]
        is_left = (v <= x) | (x != x) if side == "left" else ~(v >= x) & (v == v)
        low, high = np.where(is_left, low, middle), np.where(is_left, middle, high)
    return high[()]

"""What is copied into PyTorch output when it uses it: JAX's answers to indices out of range."""

import torch


def _position(index, size, wrap):
    """`index` as int64. With `wrap`, a negative one counts from the end."""
    position = index.long()
    if index.dtype == torch.uint64:
        return torch.where(position < 0, size, position)
    return torch.where(position < 0, position + size, position) if wrap else position


def _locate(x, dim, indices, wrap):
    """The nearest valid place among the indexed axes as if they were one, and whether it is the one asked for."""
    place = valid = None
    for index, size in zip(indices, x.shape[dim:]):
        position = _position(index, size, wrap)
        nearest = position.clamp(0, size - 1)
        place = nearest if place is None else place * size + nearest
        valid = nearest == position if valid is None else valid & (nearest == position)
    return place, valid


def _take(x, dim, indices, outside=None, wrap=True):
    """x[..., *indices] from `dim` on. Out of range it is the number `outside`, or else the nearest element."""
    (place, valid), rest = _locate(x, dim, indices, wrap), x.shape[dim + len(indices) :]
    taken = x.flatten(dim, dim + len(indices) - 1).index_select(dim, place.ravel())
    taken = taken.reshape(x.shape[:dim] + place.shape + rest)
    if outside is None:
        return taken
    return torch.where(
        valid.reshape(valid.shape + (1,) * len(rest)), taken, taken.detach() if outside == "detach" else outside
    )


def _put(x, dim, indices, updates, combine, drop=False, wrap=True):
    """A copy of `x` in which x[..., *indices] from `dim` on is combined with `updates`."""
    (place, valid), before, rest = _locate(x, dim, indices, wrap), x.shape[:dim], x.shape[dim + len(indices) :]
    updates = updates.expand(before + place.shape + rest).reshape(*before, place.numel(), *rest)
    rows = x.flatten(dim, dim + len(indices) - 1)
    size = rows.shape[dim]
    # What is dropped goes to one more row.
    rows = torch.cat([rows, rows.new_zeros(*before, 1, *rest)], dim)
    place = (torch.where(valid, place, size) if drop else place).ravel()
    if combine in ("add", "sub"):
        rows = rows.index_add(dim, place, updates if combine == "add" else -updates)
    elif combine == "set":
        # The last write to a place wins, on every device.
        order = torch.arange(len(place), device=x.device)
        last = place.new_full((size + 1,), -1).scatter_reduce(0, place, order, "amax")
        rows = rows.index_copy(dim, torch.where(last[place] == order, place, size), updates)
    else:
        spread = place.reshape(-1, *[1] * len(rest)).expand(updates.shape)
        rows = rows.scatter_reduce(dim, spread, updates, {"mul": "prod", "min": "amin", "max": "amax"}[combine])
    return rows.narrow(dim, 0, size).reshape(x.shape)


def _put_in_place(x, dim, indices, updates, combine, drop=False, wrap=True):
    """The same in `x` itself. It works on the rows that are touched, so that it costs no more than they do."""
    (place, valid), sizes = _locate(x, dim, indices, wrap), x.shape[dim : dim + len(indices)]
    ordered = place.ravel().sort().values
    touched = (*[slice(None)] * dim, *torch.unravel_index(ordered, sizes))
    # The first of several equal places stands for them all.
    first = torch.searchsorted(ordered, place.contiguous())
    rows = _put(x[touched], dim, [torch.where(valid, first, -1) if drop else first], updates, combine, drop, False)
    x[touched] = rows.index_select(dim, torch.searchsorted(ordered, ordered))


def _window(start, length, size, wrap):
    """The `length` indices from `start`, moved as far as it takes to fit."""
    return _position(start, size, wrap).clamp(0, size - length) + torch.arange(length, device=start.device)


def _slice(x, starts, shape, wrap=True):
    """The window of this shape, which begins at `starts[dim]` along some axes."""
    for dim, start in starts.items():
        x = x.index_select(dim, _window(start, shape[dim], x.shape[dim], wrap))
    return x


def _update_slice(x, starts, update, wrap=True):
    """A copy of `x` with `update` in such a window."""
    if not starts:
        return update.clone()
    (dim, start), *others = starts.items()
    window = _window(start, update.shape[dim], x.shape[dim], wrap)
    return x.index_copy(dim, window, _update_slice(x.index_select(dim, window), dict(others), update, wrap))


def _update_slice_in_place(x, starts, update, wrap=True):
    """The same in `x` itself."""
    windows = [
        _window(starts[dim], length, size, wrap) if dim in starts else torch.arange(length, device=x.device)
        for dim, (length, size) in enumerate(zip(update.shape, x.shape))
    ]
    x[torch.meshgrid(*windows, indexing="ij")] = update


def _pad(x, fill, config):
    """Pads each axis by (low, high, interior). A negative edge crops."""
    shape, kept, places = [], [], []
    for size, (low, high, gap) in zip(x.shape, config):
        step = gap + 1
        first = max(-(low // step), 0)
        last = max(size - max(-(high // step), 0), first)
        shape.append(low + size + max(size - 1, 0) * gap + high)
        kept.append(slice(first, last))
        places.append(slice(low + first * step, low + last * step, step))
    padded = fill.expand(shape).clone()
    if x[tuple(kept)].numel():
        padded[tuple(places)] = x[tuple(kept)]
    return padded


def _windows(x, sizes, strides, dilation):
    """Each window's elements, along a new last axis."""
    for dim, (size, stride, gap) in enumerate(zip(sizes, strides, dilation)):
        x = x.unfold(dim, (size - 1) * gap + 1, stride)[..., ::gap]
    return x.flatten(len(sizes))

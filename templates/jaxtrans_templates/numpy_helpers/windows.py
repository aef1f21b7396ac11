"""Functions that are copied into NumPy output when it uses them: sliding windows, selection and random bits."""

import numpy as np


def _conv(images, kernel, strides=None, dilation=None):
    """Correlates images[batch, *space, channel] with kernel[*space, channel, feature], without padding."""
    rank = images.ndim - 2
    strides, dilation = strides or (1,) * rank, dilation or (1,) * rank
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape, dilation)]
    patches = np.lib.stride_tricks.sliding_window_view(images, spans, tuple(range(1, rank + 1)))
    patches = patches[tuple(slice(None, None, step) for step in (1, *strides, 1, *dilation))]
    patches = np.moveaxis(patches, rank + 1, -1)
    weights = kernel.reshape(-1, kernel.shape[-1])
    result = np.empty(patches.shape[: rank + 1] + weights.shape[1:], images.dtype)
    # Patches repeat each pixel many times, so only a few images' worth is copied at once.
    count = max(max(2**20 // len(weights), 512) * weights.shape[1] // result[0].size, 1)
    for start in range(0, len(images), count):
        rows = patches[start : start + count].reshape(-1, len(weights))
        np.matmul(rows, weights, out=result[start : start + count].reshape(len(rows), -1))
    return result


def _pool(combine, x, sizes, strides, dilation=None):
    """Reduces each window of `x` with the ufunc `combine`, one axis at a time."""
    for axis, (size, stride, gap) in enumerate(zip(sizes, strides, dilation or (1,) * x.ndim)):
        if size == stride == 1:
            continue
        windows = np.lib.stride_tricks.sliding_window_view(x, (size - 1) * gap + 1, axis)
        windows = windows[(slice(None),) * axis + (slice(None, None, stride), ..., slice(None, None, gap))]
        if size > 8:
            x = combine.reduce(windows, -1, x.dtype)
        else:
            x = windows[..., 0].copy()
            for place in range(1, size):
                combine(x, windows[..., place], out=x)
    return x


def _top_k(x, k):
    """The k largest along the last axis of float32 or int32, and their places. Of equals, the earlier comes first."""
    rank = x.view(np.int32)
    if x.dtype == np.float32:
        rank = rank ^ ((rank >> 31) & 0x7FFFFFFF)
    keys = (~rank).astype(np.int64) << 32 | np.arange(x.shape[-1])
    places = np.sort(np.partition(keys, k - 1)[..., :k]).astype(np.int32)
    return np.take_along_axis(x, places, -1), places


def _threefry2x32(key0, key1, x0, x1):
    """JAX's random bits: the Threefry-2x32 hash of the counter (x0, x1), with 20 rounds."""
    shape = np.broadcast(key0, key1, x0, x1).shape
    words = np.empty((4, *shape), np.uint32)
    words[0], words[1], words[2], words[3] = key0, key1, x0, x1
    flat = words.reshape(4, -1)
    count = flat.shape[1]
    if count <= 128:
        # NumPy's cost per call would dominate, so the elements ride 64 bits apart in Python's long integers.
        ones = int.from_bytes(b"\1\0\0\0\0\0\0\0" * count, "little")
        lanes = [int.from_bytes(row.tobytes(), "little") for row in flat.astype("<u8")]
        mixed = b"".join(x.to_bytes(8 * count, "little") for x in _threefry_rounds(ones, *lanes))
        flat[2:] = np.frombuffer(mixed, "<u8").reshape(2, count)
    else:
        # Pieces of this size stay in the cache.
        for start in range(0, count, 2**15):
            piece = flat[:, start : start + 2**15]
            piece[2], piece[3] = _threefry_rounds(1, *piece)
    return words[2], words[3]


def _threefry_rounds(ones, key0, key1, x0, x1):
    """On uint32 arrays, or on long integers that hold a word wherever `ones` has a bit."""
    mask = 0xFFFFFFFF * ones
    keys = key0, key1, key0 ^ key1 ^ (0x1BD11BDA * ones)
    x0, x1 = (x0 + key0) & mask, (x1 + key1) & mask
    for stage in range(1, 6):
        for distance in (13, 15, 26, 6) if stage % 2 else (17, 29, 16, 24):
            x0 += x1
            x1 = (x1 << distance | x1 >> (32 - distance)) ^ x0
            x1 &= mask
        x0 = (x0 + keys[stage % 3]) & mask
        x1 = (x1 + keys[(stage + 1) % 3] + stage * ones) & mask
    return x0, x1

"""The check of an argument in NumPy output, where a subclass such as np.matrix would give operators other meanings."""

import numpy as np


def _checked(name, x, dtype, shape):
    """`x` as an array of this dtype, if it has this shape and is at most rounded."""
    array = np.asarray(x, dtype if type(x) is int else None)
    if array.shape != shape:
        raise ValueError(f"{name} has the shape {array.shape}, not {shape}")
    if array.dtype.kind not in "biufV" + np.dtype(dtype).kind or np.ma.isMA(x):
        raise ValueError(f"cannot convert {name} to {dtype.__name__}: {x!r}")
    return dtype(array)


def _donated(tree, *others):
    """`tree`, with a copy of each array that is not the call's own to change."""
    arrays = _leaves([tree, others])
    shared = _overlapping([(*np.lib.array_utils.byte_bounds(np.asarray(x)), id(x)) for x in arrays])
    return _tree_map(lambda x: x if x.flags.carray and id(x) not in shared else x.copy(), tree)

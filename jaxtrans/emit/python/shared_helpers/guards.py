"""The checks of arguments, which are copied to the end of Python output. A dialect's guards.py may replace any."""

import numpy as np


def _checked(name, x, dtype, shape):
    """`x` as an array of this dtype, if it has this shape and is at most rounded."""
    is_array = hasattr(x, "shape") and isinstance(x.dtype, np.dtype)
    array = x if is_array else np.asarray(x, dtype if type(x) is int else None)
    if array.shape != shape:
        raise ValueError(f"{name} has the shape {array.shape}, not {shape}")
    if array.dtype.kind not in "biufV" + np.dtype(dtype).kind or np.ma.isMA(x):
        raise ValueError(f"cannot convert {name} to {dtype.__name__}: {x!r}")
    return dtype(array)


def _checked_exactly(name, x, dtype, shape):
    """The same where `dtype` may be that of integers or bools, which cannot round."""
    if getattr(x, "dtype", None) != dtype:
        _require_exact(name, dtype, x)
    return _checked(name, x, dtype, shape)


def _require_exact(name, dtype, x):
    array, wanted = np.asarray(x), dtype.__name__
    if array.dtype == bool or not (wanted == "bool" or "int" in wanted):
        return
    if wanted == "bool" or not (array.dtype.kind in "iu" or "int" in array.dtype.name):
        raise ValueError(f"cannot convert {name} to {wanted}: {x!r}")
    if (wrapped := array[array.astype(dtype) != array]).size:
        raise ValueError(f"{name} holds {wrapped[0]}, which is no {wanted}")


def _checked_tree(name, tree, types, check=_checked):
    """Applies `check` to each leaf. `types` has its (dtype, *shape) in its place."""
    if isinstance(types, tuple) and types and callable(types[0]):
        return check(name, tree, types[0], types[1:])
    if types is None:
        return tree
    keys = list(types) if isinstance(types, dict) else range(len(types))
    if len(tree) != len(keys) or (isinstance(types, dict) and set(tree) != set(keys)):
        raise ValueError(f"{name} must have just the items {list(keys)}")
    parts = [_checked_tree(f"{name}[{k!r}]", tree[k], types[k], check) for k in keys]
    return type(types)(zip(keys, parts) if isinstance(types, dict) else parts)


def _shaped(name, x, shape):
    """`x`, if it has this shape."""
    if tuple(x.shape) != shape:
        raise ValueError(f"{name} has the shape {tuple(x.shape)}, not {shape}")
    return x


def _symbolic_size(name, x, pattern, axis, offset=0, scale=1):
    """The symbolic size for which this axis has the length `scale * size + offset`."""
    shape = tuple(x.shape) if hasattr(x, "shape") else np.shape(x)
    if len(shape) <= axis or (shape[axis] - offset) // scale < 1:
        raise ValueError(f"{name} has the shape {shape}, not {pattern} with sizes >= 1")
    return (shape[axis] - offset) // scale


def _overlapping(spans):
    """Of these (first address, end, key), the keys of those that meet another."""
    found, farthest, its_key = set(), 0, None
    for start, end, key in sorted(spans):
        if start < farthest:
            found |= {key, its_key}
        if end > farthest:
            farthest, its_key = end, key
    return found

"""The checks of arguments, which are copied to the end of PyTorch output."""

import numpy as np
import torch


def _as_tensor(name, x):
    """With the dtype that it has. Python's floats have 64 bits."""
    if isinstance(x, torch.Tensor):
        return x
    if isinstance(x, (float, complex)):
        return torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.complex128)
    if isinstance(x, int) and -(2**63) <= x < 2**64:
        return torch.tensor(x, dtype=torch.uint64 if x >= 2**63 else None)
    if torch.compiler.is_compiling():
        return torch.as_tensor(x)
    array = np.asarray(x)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    if array.dtype.kind not in "biufc" or np.ma.isMA(x):
        raise ValueError(f"cannot convert {name} to a tensor: {x!r}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _checked(name, x, dtype, shape, device):
    """`x` as a tensor of this dtype, if it has this shape and is at most rounded."""
    x = _as_tensor(name, float(x) if type(x) is int else x)
    if x.shape != shape:
        raise ValueError(f"{name} has the shape {tuple(x.shape)}, not {shape}")
    if x.is_complex() and not dtype.is_complex:
        raise ValueError(f"cannot convert {name} from {x.dtype} to {dtype}")
    return x.to(device, dtype)


def _checked_exactly(name, x, dtype, shape, device):
    """The same for integers and bools, which cannot round."""
    x = _as_tensor(name, x)
    if x.dtype in (dtype, torch.bool):
        return _checked(name, x, dtype, shape, device)
    if x.is_floating_point() or x.is_complex() or dtype == torch.bool:
        raise ValueError(f"cannot convert {name} from {x.dtype} to {dtype}")
    # What wraps around moves far enough to show in floats, which any device can compare.
    fits = (x.to(dtype).float() == x.float()).all()
    message = f"{name} holds an integer that is no {dtype}"
    if not (torch.compiler.is_compiling() or x.is_meta):
        if not torch.func.debug_unwrap(fits).all():  # Under vmap, that is of the whole batch.
            raise ValueError(message)
    elif torch._C._are_functorch_transforms_active():
        # A compiled vmap cannot assert, but it does refuse an index out of range.
        x = x[None].index_select(0, (~fits).long()[None])[0]
    else:
        torch._assert_async(fits, message)
    return _checked(name, x, dtype, shape, device)


def _checked_tree(name, tree, types, device, real=torch.float32):
    """Checks each leaf. `types` has its (dtype, *shape) in its place, and `real` stands for float32."""
    if types is None:
        return tree
    if isinstance(types, tuple) and types and isinstance(types[0], torch.dtype):
        check = _checked if types[0].is_floating_point or types[0].is_complex else _checked_exactly
        return check(name, tree, real if types[0] == torch.float32 else types[0], types[1:], device)
    keys = list(types) if isinstance(types, dict) else range(len(types))
    if len(tree) != len(keys) or (isinstance(types, dict) and set(tree) != set(keys)):
        raise ValueError(f"{name} must have just the items {list(keys)}")
    parts = [_checked_tree(f"{name}[{k!r}]", tree[k], types[k], device, real) for k in keys]
    return dict(zip(keys, parts)) if isinstance(types, dict) else type(types)(parts)


def _donated(tree, *others):
    """`tree`, with a copy of each tensor that is not the call's own to change."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return _tree_map(torch.clone, tree)
    spans = [
        (
            x.data_ptr(),
            x.data_ptr() + x.element_size() * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride()))),
            id(x),
        )
        for x in _leaves([tree, others])
        if isinstance(x, torch.Tensor)
    ]
    shared = _overlapping(spans)
    return _tree_map(
        lambda x: x if x.is_contiguous() and not x.requires_grad and id(x) not in shared else x.clone(), tree
    )

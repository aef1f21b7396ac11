"""Reads what emitted code returned, which after an edit may be anything."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import Tree, dtype_of
from jaxtrans.runtime.leaves import as_numpy

_PYTHON_SCALARS = {
    "bool": (bool,),
    "int": (int,),
    "uint": (int,),
    "float": (int, float),
    "complex": (int, float, complex),
}


class WrongResultError(Exception):
    """The result has the wrong structure, shape or dtype."""


def result_leaves(result: Any, tree: Tree, label: str = "result") -> dict[int, Any]:
    """The leaves of `result` by position, if it has the structure `tree`."""
    if isinstance(tree, int):
        return {tree: result}
    is_same_kind = type(result) is type(tree)
    if not is_same_kind:
        raise WrongResultError(f"{label} has the structure of {_kind(result)}, not of {_kind(tree)}")
    if tree is None:
        return {}
    if isinstance(tree, dict) and result.keys() != tree.keys():
        raise WrongResultError(f"{label} has the keys {list(result)}, not {list(tree)}")
    if len(result) != len(tree):
        raise WrongResultError(f"{label} has {len(result)} items, not {len(tree)}")
    leaves = {}
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        leaves.update(result_leaves(result[key], child, f"{label}[{key!r}]"))
    return leaves


def result_array(leaf: Any, want: NDArray[Any], label: str) -> NDArray[Any]:
    """`leaf` as an array, if it has the shape and dtype of `want`. A Python scalar takes the dtype that is wanted."""
    if type(leaf) in _PYTHON_SCALARS.get(dtype_of(want.dtype).kind, ()):
        try:
            leaf = np.asarray(leaf, want.dtype)
        except OverflowError:
            raise WrongResultError(f"{label} is {leaf}, which does not fit {want.dtype}") from None
    if not isinstance(leaf, (np.ndarray, np.generic, jax.Array)):
        raise WrongResultError(f"{label} has the structure of {_kind(leaf)}, not of an array of {want.dtype}")
    array = as_numpy(leaf)
    if array.shape != want.shape:
        raise WrongResultError(f"{label} has the shape {array.shape}, not {want.shape}")
    if array.dtype != want.dtype:
        raise WrongResultError(f"{label} has the dtype {array.dtype}, not {want.dtype}")
    return array


def _kind(value: Any) -> str:
    if isinstance(value, (np.ndarray, np.generic, jax.Array)):
        return "an array"
    return "None" if value is None else f"a Python {type(value).__name__}"

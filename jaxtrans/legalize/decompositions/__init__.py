"""Ops in terms of simpler ones, written in jax.numpy and traced like the user's code when a backend lacks them.

A decomposition is called as `function(*inputs, **attributes)` in x64 mode, and gets `region=`, a function of scalars,
if the op has one. It returns exactly the op's types, or NotImplemented. Inputs of an elementwise op come broadcast.
"""

from collections.abc import Callable
from typing import Any

from jaxtrans.legalize.decompositions import (
    bits,
    complex_math,
    convolution,
    elementary,
    fft,
    gamma,
    indexing,
    linalg,
    random_bits,
    reductions,
    special,
    windows,
)

_MODULES = (
    bits,
    complex_math,
    complex_math,
    convolution,
    elementary,
    fft,
    gamma,
    indexing,
    linalg,
    random_bits,
    reductions,
    special,
    windows,
)

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    name: function for module in _MODULES for name, function in module.DECOMPOSITIONS.items()
}

"""The usual ways for a function to fail. Each takes the function and its arguments."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxtrans.api import transpile
from jaxtrans.check.comparison import Comparison, Tolerance
from jaxtrans.runtime.leaves import as_numpy

Fails: TypeAlias = Callable[..., object]


def _results(function: Callable[..., Any], args: Any) -> list[Any]:
    arrays = map(as_numpy, jax.tree.leaves(function(*args)))
    return [array for array in arrays if array.dtype != jax.dtypes.float0]


def not_finite(function: Callable[..., Any], *args: Any) -> Fails:
    """If the original gives a NaN, an inf is not enough: it is often meant, as in a mask."""
    test = np.isnan if any(np.isnan(y).any() for y in _results(function, args)) else np.isinf
    return lambda g, *arrays: any(test(y).any() for y in _results(g, arrays))


def jit_differs(function: Callable[..., Any], *args: Any) -> bool:
    """Whether jitted and eager JAX differ by far more than rounding."""
    for got, want in zip(_results(jax.jit(function), args), _results(function, args), strict=True):
        comparison = Comparison("", got, want, Tolerance())
        if (comparison.unexplained & ~(comparison.is_about(want, want) & (want.dtype.kind not in "biu"))).any():
            return True
    return False


def raises(function: Callable[..., Any], *args: Any) -> Fails:
    """Raising an error of the class that the original raises under `jax.jit`."""

    def error_of(g: Callable[..., Any], *arrays: Any) -> type | None:
        try:
            jax.block_until_ready(jax.jit(g)(*arrays))
        except Exception as error:
            return type(error)
        return None

    kind = error_of(function, *args)
    return lambda g, *arrays: kind is not None and error_of(g, *arrays) is kind


def target_differs(target: str, **keywords: Any) -> Fails:
    """The check of the transpiled function fails. `keywords` go to `transpile`."""
    return lambda g, *args: transpile(g, *args, target=target, **keywords).check(*args).status == "differs"

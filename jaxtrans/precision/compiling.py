"""`jax.jit` for a function that closes over large arrays, which XLA would copy and then fold for minutes."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxtrans.frontend import version
from jaxtrans.frontend.settings import x64_enabled
from jaxtrans.ir import Global, Module

_LARGE_BYTES = 1 << 20


def jit_for(module: Module) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The way to compile functions that hold the arrays of `module`."""
    arrays = (x.array for op in module.walk() for x in op.inputs if isinstance(x, Global))
    return _WithArraysAsArguments if any(array.nbytes >= _LARGE_BYTES for array in arrays) else jax.jit


class _WithArraysAsArguments:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        key = structure, tuple(map(jax.typeof, leaves)), x64_enabled()
        if key not in self._compiled:
            self._compiled[key] = self._compile(args)
        return self._compiled[key](leaves)

    def _compile(self, args: Any) -> Callable[..., Any]:
        jaxpr, results = jax.make_jaxpr(self._function, return_shape=True)(*args)
        large = {k: _on_device(x) for k, x in enumerate(jaxpr.consts) if np.size(x) * x.dtype.itemsize >= _LARGE_BYTES}

        @jax.jit
        def run(large: dict[int, Any], leaves: list[Any]) -> Any:
            constants = [large.get(k, x) for k, x in enumerate(jaxpr.consts)]
            flat = jaxpr_as_fun(version.closed(version.opened(jaxpr), constants))(*leaves)
            return jax.tree.unflatten(jax.tree.structure(results), flat)

        return lambda leaves: run(large, leaves)


def _on_device(array: Any) -> Any:
    """An aligned NumPy array is not copied."""
    return array if isinstance(array, jax.Array) else jax.device_put(np.asarray(array))

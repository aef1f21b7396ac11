"""Runs a loaded function from inside XLA, as a host callback. It serves any target that has no `as_jax` of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxtrans.ir import Module, Type


def called_back(module: Module, loaded: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Like `Backend.as_jax`, for a module whose arguments are flat."""
    inputs, outputs = [x.type for x in module.main.body.params], [y.type for y in module.main.body.results]

    def on_host(*sent: Any) -> list[NDArray[Any]]:
        results = jax.tree.leaves(loaded(*map(_received, sent, inputs)))
        return list(map(_reply, results, outputs))

    def function(*arrays: Any) -> list[Any]:
        reply_types = [jax.eval_shape(_to_words, stored_type(type_)) for type_ in outputs]
        replies = jax.pure_callback(on_host, reply_types, *map(_to_words, arrays))
        return [_from_words(reply, stored_type(type_).dtype) for reply, type_ in zip(replies, outputs)]

    return function


def stored_type(type_: Type) -> Any:
    """How XLA stores a value of a legalized module, in which keys are their data already: a float0 is a bool."""
    dtype = bool if type_.dtype.kind == "float0" else type_.dtype.numpy
    return jax.core.ShapedArray(type_.shape, np.dtype(dtype))


def _is_wide(dtype: Any) -> bool:
    """A callback may run on a thread outside `with jax.enable_x64()`, where JAX would narrow these on the way."""
    return dtype in (np.int64, np.uint64, np.float64, np.complex128)


def _to_words(array: Any) -> Any:
    if array.dtype == np.complex128:
        array = jnp.stack([array.real, array.imag], axis=-1)
    return lax.bitcast_convert_type(array, np.uint32) if _is_wide(array.dtype) else array


def _from_words(words: Any, dtype: Any) -> Any:
    if dtype == np.complex128:
        parts = lax.bitcast_convert_type(words, np.float64)
        return lax.complex(parts[..., 0], parts[..., 1])
    return lax.bitcast_convert_type(words, dtype) if _is_wide(dtype) else words


def _received(sent: Any, type_: Type) -> NDArray[Any]:
    stored = stored_type(type_)
    if type_.dtype.kind == "float0":
        return np.zeros(stored.shape, type_.dtype.numpy)
    array: NDArray[Any] = np.asarray(sent).reshape(-1).view(stored.dtype)
    return array.reshape(tuple(stored.shape))


def _reply(result: Any, type_: Type) -> NDArray[Any]:
    stored = stored_type(type_)
    if type_.dtype.kind == "float0":
        return np.zeros(stored.shape, bool)
    array = np.asarray(result)
    if not _is_wide(stored.dtype):
        return array
    word_axes = (2, 2) if stored.dtype == np.complex128 else (2,)
    return np.ascontiguousarray(array).view(np.uint32).reshape(*stored.shape, *word_axes)

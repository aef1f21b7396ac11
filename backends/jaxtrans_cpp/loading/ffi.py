"""Runs a compiled program inside XLA, through one handler that is built once and serves every program."""

import ctypes
import functools
import gc
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxtrans import loops
from jaxtrans.ir import Module, Type, sizes
from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.codegen.spelling import global_name
from jaxtrans_cpp.loading.libraries import function_address, open_library
from jaxtrans_cpp.loading.loader import Loaded

_TARGET = "jaxtrans_call"


def flat_jax_function(module: Module, loaded: Loaded) -> Callable[..., list[Any]]:
    """The program as a function of flat arrays, which `jax.jit` and `jax.vmap` accept."""
    body = module.main.body
    inputs, outputs = [value.type for value in body.params], [value.type for value in body.results]
    ticket, size_names = _handler().register(module, loaded), loops.symbolic_sizes(module)
    # The handler loops over a batch by itself, and reads an operand that is not batched in place.
    vmap_method = "broadcast_all" if module.aliases else "expand_dims"
    aliases = {argument: result for result, argument in module.aliases.items()}

    def function(*arrays: Any) -> list[Any]:
        known = sizes.solve(inputs, [array.shape for array in arrays])
        values = [known[name] for name in size_names]
        results = [_result_type(type_, known) for type_ in outputs]
        if not results:
            return []
        if loaded.is_column_major:
            arrays, results = tuple(x.T for x in arrays), [y.update(shape=y.shape[::-1]) for y in results]
        attributes = {
            "program": [ticket.number],
            "result_rank": [results[0].ndim],
            "workspace_bytes": [loaded.workspace_bytes(*values)],
            "item_bytes": [math.prod(x.shape) * x.dtype.itemsize for x in (*arrays, *results)],
            "sizes": values or [0],
        }
        call = jax.ffi.ffi_call(_TARGET, results, vmap_method=vmap_method, input_output_aliases=aliases)
        given = call(*arrays, **{name: np.array(numbers, np.int64) for name, numbers in attributes.items()})
        return [y.T if loaded.is_column_major else y for y in given]

    return function


def _result_type(type_: Type, known: Mapping[str, int]) -> jax.ShapeDtypeStruct:
    dtype = bool if type_.dtype.kind == "float0" else type_.dtype.numpy
    return jax.ShapeDtypeStruct([sizes.concrete(dim, known) for dim in type_.shape], dtype)


class _Ticket:
    """While it lives, XLA can compile a call of the program with this number."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Handler:
    """Keeps each program loaded until it has no ticket, and no executable calls it."""

    def __init__(self) -> None:
        path = toolchain.build_bridge("ffi", [jax.ffi.include_dir()], [jaxlib.version.__version__])
        self._library = library = open_library(path)
        library.jaxtrans_release.restype = ctypes.c_bool
        self._loaded: dict[int, Loaded] = {}
        self._tickets = weakref.WeakValueDictionary[int, _Ticket]()
        self._lock = threading.Lock()
        call = jax.ffi.pycapsule(library.jaxtrans_call)
        state = {"type_id": library.jaxtrans_call_type, "type_info": library.jaxtrans_call_type_info}
        capsules: Any = {key: jax.ffi.pycapsule(symbol) for key, symbol in state.items()}
        # JAX holds registrations back until the CPU's client exists, and then makes them in the wrong order.
        jax.devices("cpu")
        jax.ffi.register_ffi_type(_TARGET, capsules, platform="cpu")
        jax.ffi.register_ffi_target(_TARGET, {"instantiate": call, "execute": call}, platform="cpu")
        gc.callbacks.append(self._after_collection)

    def register(self, module: Module, loaded: Loaded) -> _Ticket:
        """Unlike an address, a program's number is the same in every process, as JAX's persistent cache needs."""
        digest = hashlib.sha256(loaded.digest)
        for weights in loaded.weights:
            digest.update(weights.data)
        number = int.from_bytes(digest.digest()[:7])
        with self._lock:
            ticket = self._tickets.setdefault(number, _Ticket(number))
            if number not in self._loaded:
                self._add(number, global_name(module.main.name), loaded)
            self._release_unused()
        return ticket

    def _add(self, number: int, function: str, loaded: Loaded) -> None:
        entry = ctypes.c_void_p(function_address(loaded.handle, f"{function}_entry"))
        message = ctypes.c_void_p(function_address(loaded.handle, f"{function}_message"))
        weights = (ctypes.c_void_p * len(loaded.weights))(*(array.ctypes.data for array in loaded.weights))
        self._library.jaxtrans_register(ctypes.c_int64(number), entry, message, weights, ctypes.c_int64(len(weights)))
        self._loaded[number] = loaded

    def _release_unused(self) -> None:
        for number in [number for number in self._loaded if number not in self._tickets]:
            if self._library.jaxtrans_release(ctypes.c_int64(number)):
                del self._loaded[number]

    def _after_collection(self, phase: str, info: dict[str, int]) -> None:
        """A full collection is what frees most executables. It may start while this thread holds the lock."""
        if phase == "stop" and info["generation"] == 2 and self._lock.acquire(blocking=False):
            try:
                self._release_unused()
            finally:
                self._lock.release()


_making_handler = threading.Lock()
_one_handler = functools.cache(_Handler)


def _handler() -> _Handler:
    with _making_handler:
        return _one_handler()

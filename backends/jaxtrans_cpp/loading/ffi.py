"""Runs a compiled program inside XLA, through one handler that is built once and serves every program."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxtrans import loops
from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import Module, sizes
from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.codegen.spelling import global_name
from jaxtrans_cpp.loading.libraries import function_address, open_library
from jaxtrans_cpp.loading.loader import Loaded

_TARGET = "jaxtrans_call"
# XLA may call these at any time, so their libraries stay loaded.
_registered: dict[int, Loaded] = {}


def flat_jax_function(module: Module, loaded: Loaded) -> Callable[..., list[Any]]:
    """The program as a function of flat arrays, which `jax.jit` and `jax.vmap` accept."""
    body = module.main.body
    inputs, outputs = [value.type for value in body.params], [value.type for value in body.results]
    if any(type_.dtype.kind == "float0" for type_ in inputs + outputs):
        raise UnsupportedError("as_jax() takes no float0 arguments or results, which are the gradients of integers")
    program, size_names = _register(module, loaded), loops.symbolic_sizes(module)

    def function(*arrays: Any) -> list[Any]:
        known = sizes.solve(inputs, [array.shape for array in arrays])
        values = [known[name] for name in size_names]
        results = [
            jax.ShapeDtypeStruct([sizes.concrete(dim, known) for dim in type_.shape], type_.dtype.numpy)
            for type_ in outputs
        ]
        if not results:
            return []
        operands = [*arrays, *loaded.weights]
        # The handler loops over a batch by itself, and reads an operand that is not batched in place.
        call = jax.ffi.ffi_call(_TARGET, results, vmap_method="expand_dims")
        attributes: dict[str, Any] = {
            "program": np.int64(program),
            "result_rank": np.int64(results[0].ndim),
            "workspace_bytes": np.int64(loaded.workspace_bytes(*values)),
            "bytes": np.array([math.prod(x.shape) * x.dtype.itemsize for x in (*operands, *results)], np.int64),
            "sizes": np.array(values or [0], np.int64),
        }
        return list(call(*operands, **attributes))

    return function


def _register(module: Module, loaded: Loaded) -> int:
    """The program's number. Unlike an address it is the same in every process, as JAX's persistent cache needs."""
    program, library, function = int.from_bytes(loaded.digest[:7]), loaded.handle, global_name(module.main.name)
    entry, message = (ctypes.c_void_p(function_address(library, f"{function}_{part}")) for part in ("entry", "message"))
    _registered.setdefault(program, loaded)
    _handler().jaxtrans_register(ctypes.c_int64(program), entry, message)
    return program


@functools.cache
def _handler() -> ctypes.CDLL:
    library = open_library(toolchain.build_bridge("ffi", [jax.ffi.include_dir()], [jaxlib.version.__version__]))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.jaxtrans_call), platform="cpu")
    return library

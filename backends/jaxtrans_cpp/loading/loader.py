"""Builds a saved program, which may have been edited, and calls it with pytrees."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans import loops
from jaxtrans.backend import from_flat
from jaxtrans.errors import BuildError
from jaxtrans.ir import Module, Type
from jaxtrans.spmd.job import load_mpi
from jaxtrans.weights_file import aligned_bytes, home_of
from jaxtrans_cpp.building import mpi, routines, toolchain
from jaxtrans_cpp.codegen import device
from jaxtrans_cpp.codegen.interface import weights_name
from jaxtrans_cpp.codegen.spelling import global_name
from jaxtrans_cpp.loading import blas, pool
from jaxtrans_cpp.loading.libraries import function_address, open_program
from jaxtrans_cpp.loading.native import Kernel, LeafType, load_kernel


def _build(module: Module, path: Path) -> Path:
    own_headers = (path.with_name(name) for name in (f"{module.main.name}.h", device.header_name(module)))
    paths = [path, *filter(Path.is_file, own_headers), *sorted(path.parent.glob("jaxtrans/*.h"))]
    try:
        files = {file.relative_to(path.parent).as_posix(): file.read_text(encoding="utf-8-sig") for file in paths}
    except (OSError, UnicodeDecodeError) as error:
        raise BuildError(f"cannot read the source of {path}: {error}") from None
    flags = [*pool.flags_for(files), *(mpi.build_flags() if module.ranks else ())]
    if declared := routines.declared(files):
        return toolchain.build_library(declared, [path.name], flags, routines=routines.sources())
    return toolchain.build_library(files, [path.name], flags)


class Loaded:
    """A compiled program. It takes and returns the trees of the module's signature, and keeps its library loaded."""

    def __init__(
        self, module: Module, path: Path, release_gil: bool, may_loop: bool, is_column_major: bool = False
    ) -> None:
        self.is_column_major = is_column_major
        self._signature, self._size_names = module.signature, loops.symbolic_sizes(module)
        self._inputs = [value.type for value in module.main.body.params]
        self._outputs = [value.type for value in module.main.body.results]
        library, function = _build(module, path), global_name(module.main.name)
        # The cache may be deleted at any time, so nothing reads the file later.
        self._library = open_program(library)
        self.handle = handle = self._library.handle
        self.digest = hashlib.sha256(library.read_bytes()).digest()
        size_types = [ctypes.c_int64] * len(self._size_names)
        self.workspace_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t, *size_types)(
            function_address(handle, f"{function}_workspace_bytes")
        )
        message = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_int)(function_address(handle, f"{function}_message"))
        self.messages = list(_messages(message))
        self.weights = _read_weights(handle, function, path.with_name(weights_name(module)), self.messages)

        @functools.cache
        def kernel(*communicator: int) -> Kernel:
            return load_kernel(
                library,
                f"{function}_entry",
                list(map(self._leaf_type, self._inputs)),
                list(map(self._leaf_type, self._outputs)),
                [*self.weights, *(np.array([handle], np.intc) for handle in communicator)],
                0 if self._size_names else self.workspace_bytes(),
                self.messages,
                release_gil or bool(module.ranks),
                # One rank cannot start a call again alone. Ctrl-C ends a job through its launcher.
                is_interruptible=may_loop and not module.ranks,
                aliases=module.aliases.items(),
            )

        self._call_on = functools.cache(lambda kernel: from_flat(module, functools.partial(self._run, kernel)))
        self._kernel_on = kernel
        self._kernel = kernel(load_mpi().COMM_WORLD.py2f()) if module.ranks else kernel()

    def __call__(self, *arguments: Any, **communicator: Any) -> Any:
        kernel = self._kernel_on(*(comm.py2f() for comm in communicator.values())) if communicator else self._kernel
        return self._call_on(kernel)(*arguments)

    def _run(self, kernel: Kernel, arrays: list[Any], sizes: list[int], shapes: list[Any]) -> list[Any]:
        given = [np.zeros(x.shape, bool) if _is_float0(type_) else x for x, type_ in zip(arrays, self._inputs)]
        if self.is_column_major:
            given, turned = [x.T for x in given], [shape[::-1] for shape in shapes]
            results = tuple(y.T for y in kernel.call_sized(given, sizes, turned, self.workspace_bytes(*sizes)))
        else:
            results = kernel.call_sized(given, sizes, shapes, self.workspace_bytes(*sizes))
        return [
            np.zeros(shape, type_.dtype.numpy) if _is_float0(type_) else result
            for result, shape, type_ in zip(results, shapes, self._outputs)
        ]

    def _leaf_type(self, type_: Type) -> LeafType:
        """A float0 has no bytes and is never touched, so bools can stand in for it."""
        shape = type_.shape[::-1] if self.is_column_major else type_.shape
        return shape, bool if _is_float0(type_) else type_.dtype.numpy

    def bind(self, fallback: Callable[..., Any], is_flat: bool = False) -> Callable[..., Any]:
        """The same call with no Python in it, for arguments that fit exactly; others go to `fallback`."""
        if self._size_names or self.is_column_major or any(map(_is_float0, self._inputs + self._outputs)):
            return fallback
        if is_flat:
            return self._kernel.bind(tuple(range(len(self._inputs))), tuple(range(len(self._outputs))), fallback)
        return self._kernel.bind(self._signature.arguments, self._signature.result, fallback)


def _is_float0(type_: Type) -> bool:
    return type_.dtype.kind == "float0"


def _messages(message: Callable[[int], bytes | None]) -> Iterator[str]:
    status = 1
    while (text := message(status)) is not None:
        yield text.decode(errors="replace")
        status += 1


def _read_weights(handle: ctypes.CDLL, function: str, path: Path, messages: list[str]) -> list[NDArray[Any]]:
    """What the program takes as its weights, if it has a file of them."""
    if not hasattr(handle, f"{function}_weights_bytes"):
        return []
    if not path.is_file():
        raise BuildError(f"the program needs its weights, in {path}")
    if not hasattr(handle, f"{function}_check_weights"):
        # Stored formats 1 and 2 have bare arrays, of which only the size is known.
        size = ctypes.CFUNCTYPE(ctypes.c_size_t)(function_address(handle, f"{function}_weights_bytes"))()
        if path.stat().st_size != size:
            raise BuildError(f"the program needs its weights, {size} bytes in {path}")
        return [_bytes_in(path)]
    try:
        weights = _bytes_in(home_of(path))
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot read the weights in {path}: {error}") from None
    address = function_address(handle, f"{function}_check_weights")
    check = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(address)
    if status := check(weights.ctypes.data, weights.size):
        raise BuildError(f"cannot use {path}: {messages[status - 1]}")
    return [_prepared(handle, function, weights, messages) if hasattr(handle, f"{function}_prepare") else weights]


def _prepared(handle: ctypes.CDLL, function: str, weights: NDArray[Any], messages: list[str]) -> NDArray[Any]:
    blas.connect(handle)
    pool.connect(handle)
    prepared = aligned_bytes(
        ctypes.CFUNCTYPE(ctypes.c_size_t)(function_address(handle, f"{function}_prepared_bytes"))()
    )
    # The gaps between the arrays count in the program's digest.
    prepared.fill(0)
    address = function_address(handle, f"{function}_prepare")
    prepare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address)
    if status := prepare(weights.ctypes.data, prepared.ctypes.data):
        raise BuildError(f"cannot prepare the weights: {messages[status - 1]}")
    return prepared


def _bytes_in(path: Path) -> NDArray[Any]:
    """A copy, since the file may be replaced while the program runs."""
    with path.open("rb") as file:
        data = aligned_bytes(path.stat().st_size)
        return data[: file.readinto(data.data)]

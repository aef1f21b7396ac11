"""Calls compiled kernels from Python, through one pybind11 module that is built once.

A kernel is a function in a shared library:

    extern "C" int entry(const void* const* inputs, void* const* outputs, const int64_t* dims, void* workspace);

`inputs` holds the arguments and then the weights, all C-contiguous. It returns 0, or k for the k-th error message.
"""

import functools
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
import pybind11
from numpy.typing import DTypeLike, NDArray

from jaxtrans.errors import ArgumentError, BuildError, MissingToolError, ProgramError
from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.loading import blas, pool
from jaxtrans_cpp.loading.libraries import function_address, open_program

# A shape and a dtype. A dimension that is not an integer is symbolic.
LeafType = tuple[Sequence[object], DTypeLike]
_Type = tuple[tuple[int, ...], np.dtype[Any]]

_ANY_SIZE = -1
_MODULE = "jaxtrans_caller"


class Kernel:
    """A loaded kernel. Its results are new or donated NumPy arrays, or NumPy scalars for shape ()."""

    def __init__(self, compiled: Any, inputs: Sequence[_Type]) -> None:
        self._compiled = compiled
        self._inputs = inputs

    def __call__(self, *leaves: object) -> tuple[Any, ...]:
        """Runs on flat leaves of the right shapes and dtypes, in any memory layout."""
        results: tuple[Any, ...] | None = self._compiled.call(leaves)
        return self._compiled.call(self._prepare(leaves)) if results is None else results

    def call_sized(
        self,
        leaves: Sequence[object],
        dims: Sequence[int],
        output_shapes: Sequence[Sequence[int]],
        workspace_bytes: int,
    ) -> tuple[Any, ...]:
        """Runs a kernel with symbolic dimensions. The caller vouches that `dims` and the sizes fit the leaves."""
        results: tuple[Any, ...] = self._compiled.call_sized(
            self._prepare(leaves), dims, output_shapes, workspace_bytes
        )
        return results

    def bind(self, in_spec: tuple[Any, ...], out_spec: Any, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """A compiled function from pytrees to a pytree, for a kernel without symbolic dimensions.

        A spec is nested dicts, lists, tuples and None around leaf positions; `in_spec` stands for the positional
        arguments. A call that does not match it exactly goes, unchanged, to `fallback`.
        """
        bound: Callable[..., Any] = self._compiled.bind(in_spec, out_spec, fallback)
        return bound

    def _prepare(self, leaves: Sequence[object]) -> tuple[NDArray[Any], ...]:
        if len(leaves) != len(self._inputs):
            raise ArgumentError(f"expected {len(self._inputs)} arrays, got {len(leaves)}")
        return tuple(_prepare_leaf(position, leaf, *self._inputs[position]) for position, leaf in enumerate(leaves))


def load_kernel(
    library: Path,
    symbol: str,
    inputs: Sequence[LeafType],
    outputs: Sequence[LeafType],
    weights: Sequence[NDArray[Any]] = (),
    workspace_bytes: int = 0,
    messages: Sequence[str] = (),
    release_gil: bool = True,
    is_interruptible: bool = False,
    aliases: Iterable[tuple[int, int]] = (),
) -> Kernel:
    """Loads the entry `symbol` of `library`, and connects it to BLAS and to threads if it uses them.

    `aliases` has the position of each result that may take the memory of an argument, and the position of that.
    """
    owner = open_program(library)
    handle = owner.handle
    blas.connect(handle)
    pool.connect(handle)
    input_types = [_normalize(*leaf) for leaf in inputs]
    compiled = _caller().Kernel(
        owner,
        function_address(handle, symbol),
        input_types,
        [_normalize(*leaf) for leaf in outputs],
        [_contiguous(weight, weight.dtype.newbyteorder("=")) for weight in map(np.asarray, weights)],
        workspace_bytes,
        tuple(messages),
        ProgramError,
        jax.Array,
        release_gil,
        function_address(handle, "jaxtrans_watch") if is_interruptible and hasattr(handle, "jaxtrans_watch") else 0,
        list(aliases),
    )
    return Kernel(compiled, input_types)


def _normalize(shape: Sequence[object], dtype: DTypeLike) -> _Type:
    return tuple(int(size) if isinstance(size, int | np.integer) else _ANY_SIZE for size in shape), np.dtype(dtype)


def _contiguous(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


def _prepare_leaf(position: int, leaf: object, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    is_weak = type(leaf) in (bool, int, float, complex) and np.result_type(leaf, dtype) == dtype  # type: ignore[arg-type]
    try:
        array = np.asarray(leaf, dtype if is_weak else None)
    except (OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"array {position}: {error}") from None
    fits = array.shape == shape or (
        array.ndim == len(shape) and all(want in (got, _ANY_SIZE) for want, got in zip(shape, array.shape))
    )
    if not fits or (array.dtype != dtype and array.dtype.newbyteorder("=") != dtype):
        expected = ", ".join("?" if size == _ANY_SIZE else str(size) for size in shape)
        raise ArgumentError(f"array {position}: expected {dtype}[{expected}], got {array.dtype}{list(array.shape)}")
    return _contiguous(array, dtype)


@functools.cache
def _caller() -> ModuleType:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise MissingToolError(
            "Python's C headers were not found. Install them (Debian, Ubuntu: apt install python3-dev; "
            "Fedora: dnf install python3-devel)."
        )
    includes = [
        sysconfig.get_path("include"),
        sysconfig.get_path("platinclude"),
        pybind11.get_include(),
        np.get_include(),
    ]
    versions = [sys.version, np.__version__, pybind11.__version__]
    # A DLL names the library of each function that it imports.
    python = [f"-L{Path(sys.base_prefix, 'libs')}", f"-lpython{sysconfig.get_config_var('py_version_nodot')}"]
    path = toolchain.build_bridge("caller", includes, versions, python if sys.platform == "win32" else [])
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"cannot load the module that calls compiled programs: {error}") from None
    return module

"""Loads kernels so that OpenMP's and OpenBLAS's threads share the cores, and survive a fork."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import joblib

from jaxtrans.errors import BuildError

# By default an idle thread spins for 10 to 200 ms, on a core that another pool or MPI rank needs. About a millisecond
# still keeps it awake between back-to-back calls.
_SHORT_WAITS = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1", "OPENBLAS_THREAD_TIMEOUT": "20"}
_OMP_PAUSE_SOFT = 1
_environment_lock = threading.Lock()


def available_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a quota."""
    return int(joblib.cpu_count())


@contextlib.contextmanager
def short_waits() -> Iterator[None]:
    """Thread pools that start in this block fit the cores and spin briefly, unless the user chose otherwise."""
    with _environment_lock:
        wanted = {
            "OMP_NUM_THREADS": str(available_cores()),
            **({} if "OMP_WAIT_POLICY" in os.environ else _SHORT_WAITS),
        }
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    """Loads a shared library for the rest of the process."""
    with short_waits():
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"cannot load the compiled program: {error}") from None
        if hasattr(library, "omp_get_max_threads"):
            library.omp_get_max_threads()  # LLVM's OpenMP reads its settings at the first call.
    if hasattr(library, "omp_pause_resource_all"):
        _pause_before_fork(function_address(library, "omp_pause_resource_all"))
    return library


def function_address(library: ctypes.CDLL, symbol: str) -> int:
    """Where a function of `library`, or of a library that it links to, starts."""
    try:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        raise BuildError(f"the compiled program has no function {symbol!r}") from None


@functools.cache
def _pause_before_fork(address: int) -> None:
    """A forked child would wait forever for GNU OpenMP's threads. Once ended, they restart on demand on both sides."""
    pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)
    os.register_at_fork(before=functools.partial(pause, _OMP_PAUSE_SOFT))

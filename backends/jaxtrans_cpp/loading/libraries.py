"""Loads shared libraries, and unloads a program's once nothing refers to it."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

from jaxtrans.errors import BuildError


def open_library(path: Path) -> ctypes.CDLL:
    """Loads a shared library for the rest of the process."""
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load the compiled program: {error}") from None


def function_address(library: ctypes.CDLL, symbol: str) -> int:
    """Where a function of `library`, or of a library that it links to, starts."""
    try:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        raise BuildError(f"the compiled program has no function {symbol!r}") from None


def _unloader() -> Callable[[ctypes.c_void_p], object]:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.FreeLibrary
    return ctypes.CDLL(None).dlclose


class ProgramLibrary:
    """A library that is loaded for as long as this object lives. Whoever keeps an address in it must keep this too."""

    def __init__(self, path: Path) -> None:
        self.handle = open_library(path)
        # If the user's flags link OpenMP, its idle threads would be left without their code.
        if not hasattr(self.handle, "omp_get_max_threads"):
            unloading = weakref.finalize(self, _unloader(), ctypes.c_void_p(self.handle._handle))
            # XLA's threads may still be running the program while Python exits.
            unloading.atexit = False


_open_programs: weakref.WeakValueDictionary[Path, ProgramLibrary] = weakref.WeakValueDictionary()


def open_program(path: Path) -> ProgramLibrary:
    """A library that is still loaded is not read again, since the cache may have dropped its file."""
    return _open_programs.get(path) or _open_programs.setdefault(path, ProgramLibrary(path))

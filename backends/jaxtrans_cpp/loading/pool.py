"""Hands the process's one pool of threads to a loaded kernel, which then need not compile its own."""

import ctypes
import functools
from collections.abc import Mapping

from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.loading.libraries import function_address, open_library
from jaxtrans_templates import TEMPLATES

_FOLDER = TEMPLATES / "pool"
_CONNECTOR = "jaxtrans_threads_2"
_FORMAT_2_CONNECTOR = "jaxtrans_threads_1"


def connect(library: ctypes.CDLL) -> None:
    """A library without parallel loops is left alone."""
    if hasattr(library, _CONNECTOR):
        library[_CONNECTOR](_runner(), _pool().jaxtrans_thread_count())
    elif hasattr(library, _FORMAT_2_CONNECTOR):
        library[_FORMAT_2_CONNECTOR](_runner())


def flags_for(files: Mapping[str, str]) -> list[str]:
    """The headers of format 2 use threads only under OpenMP, so they get a stand-in for it."""
    if _FORMAT_2_CONNECTOR not in files.get("jaxtrans/pool.h", ""):
        return []
    return ["-D_OPENMP", f"-I{_FOLDER}", f"-DJAXTRANS_THREAD_COUNT={_pool().jaxtrans_thread_count()}"]


def _runner() -> ctypes.c_void_p:
    return ctypes.c_void_p(function_address(_pool(), "jaxtrans_run_loop"))


@functools.cache
def _pool() -> ctypes.CDLL:
    return open_library(toolchain.build_library(toolchain.read_sources(_FOLDER), ["pool.cpp"], ["-pthread"]))

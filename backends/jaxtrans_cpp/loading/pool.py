"""Hands the process's one pool of threads to a loaded kernel, which then need not compile its own."""

import ctypes
import functools

from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.building.threads import function_address, open_library
from jaxtrans_templates import TEMPLATES


def connect(library: ctypes.CDLL) -> None:
    """A library without parallel loops is left alone."""
    if hasattr(library, "jaxtrans_threads_1"):
        library.jaxtrans_threads_1(ctypes.c_void_p(_runner()))


@functools.cache
def _runner() -> int:
    library = toolchain.build_library(toolchain.read_sources(TEMPLATES / "pool"), ["pool.cpp"])
    return function_address(open_library(library), "jaxtrans_run_loop")

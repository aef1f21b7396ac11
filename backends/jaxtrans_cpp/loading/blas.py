"""Hands SciPy's BLAS and LAPACK to a loaded kernel, so that nothing has to be installed or linked."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator

from jaxtrans_cpp.building.toolchain import available_cores
from jaxtrans_cpp.loading.libraries import function_address

_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_THREAD_CONTROLS = ("openblas_get_num_threads", "openblas_set_num_threads")
_environment_lock = threading.Lock()


def connect(library: ctypes.CDLL) -> None:
    """Fills the table of routines in blas.h. A library that does not include that header is left alone."""
    if hasattr(library, "jaxtrans_connect_blas"):
        addresses = _scipy_addresses()
        library.jaxtrans_connect_blas(_Finder(lambda name: addresses.get(name.decode())))


@contextlib.contextmanager
def _sharing_the_cores() -> Iterator[None]:
    """An OpenBLAS that is loaded in this block fits the cores and spins briefly, unless the user chose otherwise."""
    # By default its idle threads spin for 100 ms, on cores that the program's own threads need.
    wanted = {"OMP_NUM_THREADS": str(available_cores()), "OPENBLAS_THREAD_TIMEOUT": "20"}
    with _environment_lock:
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


@functools.cache
def _scipy_addresses() -> dict[str, int]:
    with _sharing_the_cores():
        from scipy.linalg import cython_blas, cython_lapack

    addresses = {}
    for name, capsule in {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}.items():
        signature = _capsule_name(capsule)
        # blas.h passes 32-bit integers, which a SciPy built for 64-bit ones would misread.
        if b" int *" in signature:
            addresses[name] = _capsule_pointer(capsule, signature)
    # A look-up in the module also searches the BLAS that it links to. SciPy's wheels prefix its names.
    module = ctypes.CDLL(cython_blas.__file__)
    for name in _THREAD_CONTROLS:
        for symbol in (name, f"scipy_{name}"):
            if hasattr(module, symbol):
                addresses[name] = function_address(module, symbol)
    return addresses

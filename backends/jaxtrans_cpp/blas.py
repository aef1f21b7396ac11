"""Hands SciPy's BLAS and LAPACK to a loaded kernel, so that nothing has to be installed or linked."""

import ctypes
import functools
from typing import Any

from jaxtrans_cpp.threads import short_waits

_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def connect(library: ctypes.CDLL) -> None:
    """Fills the table of routines in blas.h. A library that does not include that header is left alone."""
    if not hasattr(library, "jaxtrans_connect_blas"):
        return
    capsules = _scipy_capsules()

    def find(routine: bytes) -> Any:
        capsule = capsules.get(routine.decode())
        signature = b"" if capsule is None else _capsule_name(capsule)
        # blas.h passes 32-bit integers, which a SciPy built for 64-bit ones would misread.
        return _capsule_pointer(capsule, signature) if b" int *" in signature else None

    library.jaxtrans_connect_blas(_Finder(find))


@functools.cache
def _scipy_capsules() -> dict[str, object]:
    with short_waits():
        from scipy.linalg import cython_blas, cython_lapack

    return {**cython_blas.__pyx_capi__, **cython_lapack.__pyx_capi__}

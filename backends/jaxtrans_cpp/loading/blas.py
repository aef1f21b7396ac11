"""Hands SciPy's BLAS and LAPACK to a loaded kernel, so that nothing has to be installed or linked."""

import ctypes
import functools

from jaxtrans_cpp.building.threads import function_address, short_waits

_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_THREAD_CONTROLS = ("openblas_get_num_threads", "openblas_set_num_threads")


def connect(library: ctypes.CDLL) -> None:
    """Fills the table of routines in blas.h. A library that does not include that header is left alone."""
    if hasattr(library, "jaxtrans_connect_blas"):
        addresses = _scipy_addresses()
        library.jaxtrans_connect_blas(_Finder(lambda name: addresses.get(name.decode())))


@functools.cache
def _scipy_addresses() -> dict[str, int]:
    with short_waits():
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

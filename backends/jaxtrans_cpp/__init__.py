"""The cpp target: C++17 with a C interface."""

from jaxtrans_cpp.backend import CppBackend

__all__ = ["CppBackend"]

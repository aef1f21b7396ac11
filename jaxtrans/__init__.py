"""Turns any JAX function into source that you own: jax.numpy, NumPy or C++."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxtrans.errors import (
    ArgumentError,
    BuildError,
    MissingToolError,
    ProgramError,
    TranspileError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from jaxtrans.api import transpile
    from jaxtrans.check import Report
    from jaxtrans.diagnosis import find_error, find_nan
    from jaxtrans.driver.registry import targets
    from jaxtrans.frontend.foreign import register_decomposition
    from jaxtrans.jitting import jit
    from jaxtrans.program import Program
    from jaxtrans.runtime.loading import load
    from jaxtrans.shrinking import shrink

__all__ = [
    "ArgumentError",
    "BuildError",
    "MissingToolError",
    "Program",
    "ProgramError",
    "Report",
    "TranspileError",
    "UnsupportedError",
    "find_error",
    "find_nan",
    "jit",
    "load",
    "register_decomposition",
    "shrink",
    "targets",
    "transpile",
]

# Imported on first use, since importing JAX takes about a second.
_MODULE_OF = {
    "Program": "program",
    "Report": "check",
    "find_error": "diagnosis",
    "find_nan": "diagnosis",
    "jit": "jitting",
    "load": "runtime.loading",
    "register_decomposition": "frontend.foreign",
    "shrink": "shrinking",
    "targets": "driver.registry",
    "transpile": "api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "sparse":
        return importlib.import_module(f"{__name__}.sparse")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "sparse"]

"""Constants as literals that round-trip exactly, or as entries of a weights file."""

import math
import textwrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import DType, Value

LARGEST_LITERAL = 256
"""A program with an array, or a closed-over tree, of more elements has a weights file."""

_WIDTH = 80


def number_text(number: Any, dtype: DType, module: str) -> str:
    """The shortest literal that gives this very number in `dtype`. `module` has `inf` and `nan`."""
    if dtype.kind == "bool":
        return str(bool(number))
    if dtype.is_integer:
        return str(int(number))
    if dtype.kind == "complex":
        return _complex_text(number, module)
    return _float_text(np.asarray(number, dtype.numpy)[()], module)


def _float_text(number: Any, module: str) -> str:
    exact = float(number)
    if not math.isfinite(exact):
        return f"{'-' if math.copysign(1, exact) < 0 else ''}{module}.{'nan' if math.isnan(exact) else 'inf'}"
    short = float(str(number))
    with np.errstate(all="ignore"):
        survives = all(float(type(number)(via(short))) == exact for via in (float, np.float32))
    return repr(short if survives else exact)


def _complex_text(number: Any, module: str) -> str:
    real, imaginary = _float_text(number.real, module), _float_text(number.imag, module)
    text = f"{real} - {imaginary[1:]}j" if imaginary.startswith("-") else f"{real} + {imaginary}j"
    # The sum loses the sign of a zero, and has no spelling for inf.
    return text if np.isfinite(number) and "-0.0" not in (real, imaginary) else f"complex({real}, {imaginary})"


def array_text(array: NDArray[Any], dtype: DType, module: str) -> str:
    """Nested lists of literals."""
    if array.ndim == 1:
        return f"[{', '.join(number_text(number, dtype, module) for number in array)}]"
    return f"[{', '.join(array_text(row, dtype, module) for row in array)}]"


def array_literal(array: NDArray[Any], dtype: DType, spelled_dtype: str) -> str:
    """A call of `np.array`. A list too long for a line is written as text, or the formatter would make it a column."""
    texts = [number_text(number, dtype, "np") for number in array.flat]
    fits = max(map(len, texts), default=0) + 2 <= _WIDTH / array.shape[-1]
    if fits or dtype.kind not in ("int", "uint", "float") or not is_native(dtype) or not np.isfinite(array).all():
        return f"np.array({array_text(array, dtype, 'np')}, {spelled_dtype})"
    lines = textwrap.fill(" ".join(texts), _WIDTH, initial_indent="    ", subsequent_indent="    ")
    shape = f".reshape{array.shape}" if array.ndim > 1 else ""
    return f'np.array("""\n{lines}\n    """.split(), {spelled_dtype}){shape}'


def is_native(dtype: DType) -> bool:
    """Whether NumPy has the dtype without ml_dtypes."""
    return dtype.numpy.type.__module__ == "numpy"


def is_stored_as_it_is(value: Value) -> bool:
    """Whether the array that is read from a weights file has the value's own dtype, and needs no view."""
    return is_native(value.dtype) and value.dtype.name != "complex128"

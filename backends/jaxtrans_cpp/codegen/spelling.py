"""How types, numbers, names and text are written in C++."""

import math
import re
from typing import Any

import numpy as np

from jaxtrans.emit.names import Namer, identifier
from jaxtrans.ir import DType

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

# The types that C has too.
C_TYPES = {"bool": "bool", "float32": "float", "float64": "double", **{name: f"{name}_t" for name in _INTEGERS}}
TYPES = {
    **C_TYPES,
    "float16": "jt::half",
    "bfloat16": "jt::bfloat16",
    "complex64": "jt::Complex<float>",
    "complex128": "jt::Complex<double>",
    "index": "jt::Index",
    "scratch": "unsigned char",
    "float0": "unsigned char",
}

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
requires restrict return short signed sizeof static static_assert static_cast struct switch template this thread_local
throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq"""
# What is, or may be, a macro or a type once the system's headers are included.
_SYSTEM_NAMES = """I L_ctermid L_cuserid L_tmpnam P_tmpdir assert complex errno i386 imaginary linux math_errhandling
noreturn offsetof printf ptrdiff_t size_t std stderr stdin stdout unix"""
_RESERVED = frozenset(
    [*f"{_KEYWORDS} {_SYSTEM_NAMES} jt workspace weights prepared weight_arrays status comm".split(), *C_TYPES.values()]
)

_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9_]{2,}|cuda[A-Z]\w*")


def type_name(dtype: DType) -> str:
    return TYPES[dtype.name]


def new_namer() -> Namer:
    """For the outermost scope of a file."""
    return Namer(_RESERVED, ascii_only=True)


def fresh(namer: Namer, hint: str) -> str:
    """A new identifier. Those in capitals, and CUDA's, are left to macros."""
    stem = identifier(hint, ascii_only=True)
    return namer.fresh(stem.lower() if _MACRO_LIKE.fullmatch(stem) else stem)


def global_name(name: str) -> str:
    """The name of a C function. A program's name already avoids those of the C library."""
    stem = name if name.isascii() else identifier(name, ascii_only=True)
    return f"{stem}_function" if stem in _RESERVED or _MACRO_LIKE.fullmatch(stem) else stem


def number(value: Any, dtype: DType) -> str:
    """A literal of exactly this type and value."""
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.kind == "complex":
        return f"{type_name(dtype)}({_real(value.real)}, {_real(value.imag)})"
    if dtype.is_narrow_float:
        return f"{type_name(dtype)}({_real(np.float32(value))})"
    if dtype.kind == "float":
        return _real(value)
    if dtype.name in ("int32", "int64") and value == np.iinfo(dtype.numpy).min:
        return f"{dtype.name.upper()}_MIN" if dtype.bits == 32 else "int64_t{INT64_MIN}"
    digits = f"{int(value)}u" if dtype.name in ("uint32", "uint64") else str(int(value))
    return digits if dtype.name in ("int32", "uint32", "index") else f"{type_name(dtype)}{{{digits}}}"


def table_entry(value: Any, dtype: DType) -> str:
    """A constant expression for an element of an array."""
    if dtype.is_narrow_float:
        return f"{{jt::Code{{{int(np.asarray(value).view(f'u{dtype.numpy.itemsize}')):#x}}}}}"
    text = number(value, dtype)
    return text.partition("{")[2][:-1] if text.endswith("}") else text


def _real(value: np.floating[Any]) -> str:
    is_double = value.dtype == np.float64
    if not math.isfinite(value):
        sign = "-" if np.signbit(value) else ""
        return f"{sign}jt::{'nan' if math.isnan(value) else 'inf'}<{'double' if is_double else 'float'}>"
    is_plain = value == 0 or 1e-4 <= abs(value) < 1e9
    digits = np.format_float_positional(value, trim="0") if is_plain else np.format_float_scientific(value, trim="-")
    return digits if is_double else f"{digits}f"


def string(text: str) -> str:
    """A string literal, in UTF-8."""
    special = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n"}
    data = text.encode("utf-8", "replace")
    escaped = "".join(special.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in data)
    return '"' + re.sub(r"(?<=\?)\?", r"\\?", escaped) + '"'


def comment(text: str) -> str:
    """Any text, made safe to stand in one line of a comment."""
    printable = "".join(char if char.isprintable() and char != "\\" else " " for char in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable).rstrip()

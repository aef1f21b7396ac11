"""The runtime's headers: which of them a source needs, and what the loop layer may call in them."""

import functools
import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

from jaxtrans import loops
from jaxtrans.ir import MPI_OPS, Dim, DType
from jaxtrans.loops import operands, parts
from jaxtrans_cpp.building.toolchain import RUNTIME
from jaxtrans_cpp.codegen import scratch
from jaxtrans_cpp.codegen.expressions import plain_halves

_SORTS = ("sort", "smallest", "argsort", "argsmallest", "refine_order", "top_k")
_FFTS = ("fft", "fft_columns", "rfft", "irfft")
_PRODUCTS = ("matmul", "matmul_packed")
_CONTRACTIONS = ("convolve", "convolve_packed")
_BATCHED = ("cholesky_each", "lu_each", "triangular_solve_each")
_LINEAR_ALGEBRA = {
    **dict.fromkeys(("cholesky", "triangular_solve")),
    **dict.fromkeys(("geqrf", "householder_product"), scratch.qr),
    **dict.fromkeys(("svd", "singular_values"), scratch.svd),
    "lu": scratch.lu,
    **dict.fromkeys(("eigh", "eigenvalues"), scratch.eigh),
}
_MATH = """sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic pow sin cos tan asin acos atan atan2 sinh cosh
tanh asinh acosh atanh erf erfc floor ceil round round_even is_finite nextafter fma sin_each cos_each"""
# What a scalar op, a dtype, a routine or a statement needs, beyond kernel.h.
_HEADERS: dict[object, str] = {
    **dict.fromkeys(_MATH.split(), "math.h"),
    **dict.fromkeys(("float16", "bfloat16"), "half.h"),
    **dict.fromkeys(("complex64", "complex128"), "complex.h"),
    **dict.fromkeys(_SORTS, "sort.h"),
    "threads": "threads.h",
    "depthwise": "depthwise.h",
    **dict.fromkeys(_PRODUCTS, "matmul.h"),
    **dict.fromkeys(_CONTRACTIONS, "contraction.h"),
    "pack": "factors.h",
    **dict.fromkeys(("winograd_kernel", "winograd_convolve"), "winograd.h"),
    **dict.fromkeys(_LINEAR_ALGEBRA, "linalg.h"),
    **dict.fromkeys(_BATCHED, "batched.h"),
    **dict.fromkeys(_FFTS, "fft.h"),
    loops.Print: "print.h",
}
_INCLUDE = re.compile(r'^#include "(jaxtrans/[\w.]+)"\n', re.MULTILINE)


def _in_bytes(elements: Callable[..., Any]) -> Callable[..., Dim]:
    return lambda dtype, *sizes: elements(*sizes) * dtype.numpy.itemsize


def _product_bytes(dtype: DType, m: Dim, n: Dim, k: Dim, is_transposed: bool) -> Dim | None:
    gains = (
        is_transposed and dtype.kind == "float" and min(map(loops.typical, (m, n, k))) >= scratch.LEAST_GATHERED_SIDE
    )
    return scratch.GATHERED_BLOCK * dtype.numpy.itemsize if gains else None


def _sort_bytes(dtype: DType, length: Dim) -> Dim:
    return scratch.sort_bytes(length, dtype.numpy.itemsize)  # type: ignore[no-any-return]


ROUTINES: dict[str, Callable[..., Dim | None] | None] = {
    **dict.fromkeys(("sin_each", "cos_each", "depthwise", "winograd_kernel", "pack", *_BATCHED)),
    **dict.fromkeys((*_PRODUCTS, *_CONTRACTIONS), _product_bytes),
    "winograd_convolve": _in_bytes(scratch.winograd),
    **dict.fromkeys(MPI_OPS),
    **{name: elements and _in_bytes(elements) for name, elements in _LINEAR_ALGEBRA.items()},
    **dict.fromkeys(_FFTS, _in_bytes(scratch.fft)),
    **dict.fromkeys(_SORTS, _sort_bytes),
}


def includes(program: loops.Program, has_ranks: bool) -> list[str]:
    """The headers that the program's source has to include."""
    procedures = (program.main, *program.procedures, *filter(None, (program.derivation, program.packing)))
    statements = [s for procedure in procedures for s in loops.walk(procedure.body)]
    values = parts(operand for s in statements for operand in operands(s))
    typed = [*values, *(x for p in program.procedures for x in p.inputs + p.outputs)]
    needs: set[object] = {(x.buffer if isinstance(x, loops.Pointer) else x).dtype.name for x in typed}
    needs |= {x.op for x in values if isinstance(x, loops.Apply) and not (x.op == "pow" and plain_halves(x))}
    needs |= {s.callee if isinstance(s, loops.Call) else type(s) for s in statements}
    needs |= {"threads" for s in statements if isinstance(s, loops.For) and s.threads is not None}
    headers = {"kernel.h", *(["ranks.h"] if has_ranks else []), *(_HEADERS[need] for need in needs if need in _HEADERS)}
    return [f"jaxtrans/{header}" for header in sorted(headers)]


def collect(headers: Iterable[str]) -> dict[str, str]:
    """The text of these headers and of all that they include, each after those that it needs."""
    found: dict[str, str] = {}

    def visit(header: str) -> None:
        if header not in found:
            for other in _INCLUDE.findall(_read(header)):
                visit(other)
            found[header] = _read(header)

    for header in headers:
        visit(header)
    return found


def as_saved(headers: Iterable[str]) -> dict[str, str]:
    """As `collect`, but each finds the others beside itself, so that a saved program needs no include path."""
    return {header: _relocated(text) for header, text in collect(headers).items()}


def _relocated(text: str) -> str:
    return _INCLUDE.sub(lambda line: line[0].replace("jaxtrans/", ""), text)


def is_current(header: str, text: str) -> bool:
    """Whether a saved header is what this version saves."""
    return (RUNTIME / header).is_file() and text == _relocated(_read(header))


def renewed(folder: Path, saved: Container[str]) -> dict[str, str]:
    """This version of every header in `folder`, if any that is `saved` is of another: two versions do not mix."""
    present = {f"jaxtrans/{path.name}": path for path in sorted(folder.glob("jaxtrans/*.h"))}
    headers = [header for header in present if (RUNTIME / header).is_file()]
    if all(is_current(h, present[h].read_text(encoding="utf-8-sig", errors="replace")) for h in headers if h in saved):
        return {}
    return as_saved(headers)


def without_includes(text: str) -> str:
    """`text` without the lines that include the runtime."""
    return _INCLUDE.sub("", text)


@functools.cache
def _read(header: str) -> str:
    return (RUNTIME / header).read_text(encoding="utf-8")

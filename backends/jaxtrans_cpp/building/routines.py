"""The runtime's large routines, which are built once for each machine and then only linked into programs."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from jaxtrans_cpp.codegen import runtime

_REAL = ("float", "double")
_LINEAR_ALGEBRA = "cholesky lu triangular_solve geqrf householder_product eigh dense::svd"
_FACTORS = (
    "float, float",
    "double, double",
    *(f"float, {narrow}" for narrow in ("jt::half", "jt::bfloat16", "int8_t")),
)
# By header: its templates that are never inlined, and their usual arguments. Others are built with the program.
_PREBUILT = {
    "jaxtrans/factors.h": ("gemm::pack", (*_REAL, "jt::half", "jt::bfloat16", "int8_t")),
    "jaxtrans/microkernel.h": ("gemm::multiply_rows", _FACTORS),
    "jaxtrans/contraction.h": ("gemm::contract gemm::multiply_block", _FACTORS),
    "jaxtrans/matmul.h": ("gemm::multiply", _FACTORS),
    "jaxtrans/depthwise.h": ("channelwise::convolve", ("float",)),
    "jaxtrans/winograd.h": ("winograd::convolve winograd::transform", ("float",)),
    "jaxtrans/fft.h": ("fft fft_columns rfft irfft", _REAL),
    "jaxtrans/linalg.h": (_LINEAR_ALGEBRA, _REAL),
    "jaxtrans/batched.h": ("cholesky_each lu_each triangular_solve_each", _REAL),
    "jaxtrans/sort.h": ("sort smallest argsmallest refine_order top_k", ("float", "int32_t")),
}


def sources() -> dict[str, str]:
    """A file for each header and its arguments. What it needs from the headers that it includes is only declared."""
    files = {}
    for header, (_, choices) in _PREBUILT.items():
        others = [name for name in runtime.collect([header]) if name != header and name in _PREBUILT]
        head = f'#include "{header}"\n' + "".join(map(_declarations, others))
        for number, arguments in enumerate(choices):
            files[f"{PurePosixPath(header).stem}_{number}.cpp"] = head + "".join(_instantiations(header, arguments))
    return files


def _declarations(header: str) -> str:
    return "".join(f"extern {line}" for choice in _PREBUILT[header][1] for line in _instantiations(header, choice))


def declared(files: Mapping[str, str]) -> dict[str, str] | None:
    """A program's files, with its routines only declared. None if it has none, or another version of the runtime."""
    headers = [name for name in files if name.startswith("jaxtrans/")]
    if _PREBUILT.keys().isdisjoint(headers) or not all(runtime.is_current(name, files[name]) for name in headers):
        return None
    changed = dict(files)
    for header in _PREBUILT.keys() & headers:
        changed[header] += _declarations(header)
    return changed


def _instantiations(header: str, element: str) -> Iterator[str]:
    for name in _PREBUILT[header][0].split():
        yield f"template decltype(jt::{name}<{element}>) jt::{name}<{element}>;\n"

"""The runtime's large routines, which are built once for each machine and then only linked into programs."""

from collections.abc import Iterator, Mapping

from jaxtrans_cpp.codegen import runtime

_REAL = ("float", "double")
_LINEAR_ALGEBRA = "cholesky lu triangular_solve geqrf householder_product eigh dense::svd"
# By header: its templates that are never inlined, and the usual element types. Others are built with the program.
_PREBUILT = {
    "jaxtrans/matmul.h": ("gemm::multiply", _REAL),
    "jaxtrans/fft.h": ("fft fft_columns rfft irfft", _REAL),
    "jaxtrans/linalg.h": (_LINEAR_ALGEBRA, _REAL),
    "jaxtrans/batched.h": ("cholesky_each lu_each triangular_solve_each", _REAL),
    "jaxtrans/sort.h": ("sort smallest argsmallest refine_order top_k", ("float", "int32_t")),
}


def sources() -> dict[str, str]:
    """A file for each header and element type."""
    return {
        f"{header[len('jaxtrans/') : -len('.h')]}_{element}.cpp": f'#include "{header}"\n'
        + "".join(_instantiations(header, element))
        for header, (_, elements) in _PREBUILT.items()
        for element in elements
    }


def declared(files: Mapping[str, str]) -> dict[str, str] | None:
    """A program's files, with its routines only declared. None if it has none, or another version of the runtime."""
    headers = [name for name in files if name.startswith("jaxtrans/")]
    if _PREBUILT.keys().isdisjoint(headers) or not all(runtime.is_current(name, files[name]) for name in headers):
        return None
    changed = dict(files)
    for header in _PREBUILT.keys() & headers:
        lines = (line for element in _PREBUILT[header][1] for line in _instantiations(header, element))
        changed[header] += "".join(f"extern {line}" for line in lines)
    return changed


def _instantiations(header: str, element: str) -> Iterator[str]:
    for name in _PREBUILT[header][0].split():
        yield f"template decltype(jt::{name}<{element}>) jt::{name}<{element}>;\n"

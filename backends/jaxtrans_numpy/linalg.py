"""Linear algebra and Fourier transforms in NumPy. What `np.linalg` lacks is a helper, or is left to be decomposed."""

from collections.abc import Callable
from typing import Any

from jaxtrans.dialect import Expr, Rule, call, method
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.base import Printer


def _helper(p: Printer, op: Op[None]) -> Expr:
    return call(f"_{op.name}", *p.exprs_of(op.inputs))


def _triangular_solve(p: Printer, op: Op[a.TriangularSolve]) -> Expr:
    """x @ a = b is a.T @ x.T = b.T."""
    (matrix, right), solve = p.exprs_of(op.inputs), op.attrs

    def transposed(x: Expr, is_needed: bool) -> Expr:
        return Expr(f"{x.atom}.{'T' if len(op.output.shape) == 2 else 'mT'}") if is_needed else x

    is_transposed = solve.transpose_a == solve.left_side
    solution = call(
        "_solve_triangular",
        transposed(method(matrix, "conj") if solve.conjugate_a else matrix, is_transposed),
        transposed(right, not solve.left_side),
        lower=repr(solve.lower != is_transposed),
        unit_diagonal="True" if solve.unit_diagonal else None,
    )
    return transposed(solution, not solve.left_side)


def _qr(p: Printer, op: Op[a.Qr]) -> Expr:
    return p.library("linalg.qr", p.expr(op.inputs[0]), mode='"complete"' if op.attrs.full_matrices else None)


def _svd(p: Printer, op: Op[a.Svd]) -> Expr:
    x = p.expr(op.inputs[0])
    return call("_svd", x, full_matrices=repr(op.attrs.full_matrices)) if op.attrs.compute_uv else call("_svdvals", x)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("cholesky", "lu", "geqrf"), _helper),
    "eig": lambda p, op: call("_eig" if op.attrs.compute_right_eigenvectors else "_eigvals", p.expr(op.inputs[0])),
    "eigh": lambda p, op: call("_eigh", p.expr(op.inputs[0]), triangle=None if op.attrs.lower else '"U"'),
    "qr": _qr,
    "svd": _svd,
    "triangular_solve": _triangular_solve,
}

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    "eig": lambda op: not op.attrs.compute_left_eigenvectors,
    "fft": lambda op: 0 not in op.attrs.lengths,
    "qr": lambda op: not op.attrs.pivoting,
}

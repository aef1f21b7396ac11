"""Rules for linear algebra and Fourier transforms."""

from typing import Any

from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step, same_as
from jaxtrans.frontend.rules.shapes import iota_along
from jaxtrans.frontend.values import dim_of, shape_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import I32


def _cholesky(step: Step) -> Results:
    """The primitive leaves its input above the diagonal, unless it fails. JAX's functions then mask that away."""
    b, (x,), (factor,) = step.builder, step.inputs, step.emit("cholesky")
    if 0 in x.shape:
        return factor
    corner = b.slice_axis(b.slice_axis(factor, len(x.shape) - 2, 0, 1), len(x.shape) - 1, 0, 1)
    above = b.elementwise("where", b.elementwise("ne", corner, corner), corner, x)
    rows, columns = (iota_along(b, x.shape[-2:], axis, I32) for axis in (0, 1))
    return b.elementwise("where", b.elementwise("ge", rows, columns), factor, above)


def _require_whole_spectrum(step: Step, subset_by_index: tuple[Any, Any] | None) -> None:
    if subset_by_index is not None and shape_of(subset_by_index) not in [(0, n) for n in step.inputs[0].shape[-2:]]:
        raise CannotTranslateError(f"{step.eqn.primitive.name} with subset_by_index, which JAX runs only on a TPU")


def _eigh(step: Step, lower: bool, sort_eigenvalues: bool, subset_by_index: Any, algorithm: Any = None) -> Results:
    """On a CPU the values are always sorted, and there is one algorithm."""
    _require_whole_spectrum(step, subset_by_index)
    return step.emit("eigh", a.Triangle(bool(lower)))


def _svd(step: Step, full_matrices: bool, compute_uv: bool, subset_by_index: Any, algorithm: Any = None) -> Results:
    _require_whole_spectrum(step, subset_by_index)
    name = algorithm.name if algorithm is not None and step.translator.traces_jax else None
    return step.emit("svd", a.Svd(bool(full_matrices), bool(compute_uv), name))


def _eig(
    step: Step,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    enable_eigvec_derivs: bool = False,
    implementation: Any = None,
) -> Results:
    flags = compute_left_eigenvectors, compute_right_eigenvectors, enable_eigvec_derivs
    return step.emit("eig", a.Eig(*map(bool, flags)))


def _schur(step: Step, compute_schur_vectors: bool, sort_eig_vals: bool, select_callable: Any) -> Results:
    if sort_eig_vals:
        raise CannotTranslateError("schur with sort_eig_vals, which JAX itself cannot run")
    return step.emit("schur", a.Schur(bool(compute_schur_vectors)))


def _qr(step: Step, pivoting: bool, full_matrices: bool, use_magma: bool | None = None) -> Results:
    return step.emit("qr", a.Qr(bool(full_matrices), bool(pivoting)))


def _triangular_solve(
    step: Step, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Results:
    flags = left_side, lower, transpose_a, conjugate_a, unit_diagonal
    return step.emit("triangular_solve", a.TriangularSolve(*map(bool, flags)))


def _tridiagonal_solve(step: Step, perturb_singular: bool = False) -> Results:
    return step.emit("tridiagonal_solve", a.TridiagonalSolve(bool(perturb_singular)))


def _pivots_to_permutation(step: Step, permutation_size: Any) -> Results:
    return step.emit("lu_pivots_to_permutation", a.Size(dim_of(permutation_size)))


def _symmetric_product(step: Step, alpha: float, beta: float) -> Results:
    """alpha * x @ x.T + beta * y"""
    b, (x, y) = step.builder, step.inputs
    *batch, _, last = range(len(x.shape))
    product = b.op("dot", [x, x], step.type, a.Dot((last,), (last,), tuple(batch), tuple(batch)))
    return b.elementwise("add", b.elementwise("mul", alpha, product), b.elementwise("mul", beta, y))


def _fft(step: Step, fft_type: Any, fft_lengths: Any) -> Results:
    return step.emit("fft", a.Fft(fft_type.name.lower(), shape_of(fft_lengths)))


RULES: dict[str, Rule] = {
    **{name: same_as(name) for name in ("cholesky_update", "lu", "geqrf", "hessenberg", "householder_product")},
    "geqp3": lambda step, use_magma=None: step.emit("geqp3"),
    "ormqr": lambda step, left, transpose: step.emit("ormqr", a.Ormqr(bool(left), bool(transpose))),
    "tridiagonal": lambda step, lower: step.emit("tridiagonal", a.Triangle(bool(lower))),
    "cholesky": _cholesky,
    "eig": _eig,
    "eigh": _eigh,
    "fft": _fft,
    "lu_pivots_to_permutation": _pivots_to_permutation,
    "qr": _qr,
    "schur": _schur,
    "svd": _svd,
    "symmetric_product": _symmetric_product,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": _tridiagonal_solve,
}

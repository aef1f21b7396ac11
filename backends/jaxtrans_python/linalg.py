"""Linear algebra as `lax.linalg`, whose functions have the derivatives of the primitives that they bind."""

from dataclasses import asdict
from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, call
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a

# The flags that are true by default in lax.linalg, where the others are false.
_ON_BY_DEFAULT = {
    "eig": ("compute_left_eigenvectors", "compute_right_eigenvectors"),
    "eigh": ("lower",),
    "ormqr": ("left",),
    "qr": ("full_matrices",),
    "schur": ("compute_schur_vectors",),
    "svd": ("full_matrices", "compute_uv"),
    "tridiagonal": ("lower",),
}


def _call(p: Printer, op: Op[Any], **keywords: str | None) -> Expr:
    """The function of the op's name, with those of the op's flags that are not at their defaults."""
    flags = {name: flag for name, flag in asdict(op.attrs).items() if isinstance(flag, bool)} if op.attrs else {}
    changed = {name: repr(flag) for name, flag in flags.items() if flag != (name in _ON_BY_DEFAULT.get(op.name, ()))}
    return call(f"lax.linalg.{op.name}", *p.exprs_of(op.inputs), **changed, **keywords)


def _of_one_triangle(p: Printer, op: Op[Any]) -> Expr:
    return _call(p, op, symmetrize_input="False")


def _always_a_list(p: Printer, op: Op[Any]) -> Expr:
    return _call(p, op) if len(op.outputs) > 1 else Expr(f"{_call(p, op)}[0]")


def _svd(p: Printer, op: Op[a.Svd]) -> Expr | None:
    result = _call(p, op, algorithm=op.attrs.algorithm and f"lax.linalg.SvdAlgorithm.{op.attrs.algorithm}")
    if not op.attrs.compute_uv:
        return result
    values, u, vh = op.outputs
    p.write(f"{p.targets([u], 'u')}, {p.targets([values], 's')}, {p.targets([vh], 'vh')} = {result}")
    return None


def _pivots_to_permutation(p: Printer, op: Op[a.Size]) -> Expr:
    return call("lax.linalg.lu_pivots_to_permutation", p.expr(op.inputs[0]), p.dim(op.attrs.size))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("cholesky_update", "lu", "triangular_solve", "tridiagonal_solve"), _call),
    **dict.fromkeys(("qr", "householder_product", "ormqr", "hessenberg", "tridiagonal"), _call),
    **dict.fromkeys(("cholesky", "eigh"), _of_one_triangle),
    **dict.fromkeys(("eig", "schur"), _always_a_list),
    "geqrf": lambda p, op: call("_geqrf", p.expr(op.inputs[0])),
    "lu_pivots_to_permutation": _pivots_to_permutation,
    "svd": _svd,
}

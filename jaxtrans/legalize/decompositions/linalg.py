"""The table of linear algebra decompositions, which adds batch axes to functions of one matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from jaxtrans.legalize.decompositions import elimination, householder, jacobi, schur
from jaxtrans.legalize.decompositions.common import Table, is_static
from jaxtrans.legalize.decompositions.matrices import batched


def _one_by_one(function: Callable[..., tuple[Array, ...]]) -> Callable[..., tuple[Array, ...]]:
    """Loops over a batch. Under vmap, every matrix would take every branch, as often as the slowest one."""

    @functools.wraps(function)
    def mapped(a: Array, **fields: Any) -> tuple[Array, ...]:
        each = functools.partial(function, **fields)
        batch = a.shape[:-2]
        if not batch:
            return each(a)
        results = lax.map(each, a.reshape(math.prod(batch), *a.shape[-2:]))
        return tuple(x.reshape(*batch, *x.shape[1:]) for x in results)

    return mapped


def _of_known_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Declines a matrix whose own size, as opposed to its batch's, is symbolic."""

    @functools.wraps(function)
    def checked(a: Array, **fields: Any) -> Any:
        return function(a, **fields) if is_static(*a.shape[-2:]) else NotImplemented

    return checked


DECOMPOSITIONS: Table = {
    "cholesky": batched(elimination.cholesky),
    "cholesky_update": batched(elimination.cholesky_update),
    "lu": batched(elimination.lu),
    "lu_pivots_to_permutation": batched(elimination.lu_pivots_to_permutation, rank=1),
    "triangular_solve": batched(elimination.triangular_solve),
    "tridiagonal_solve": batched(elimination.tridiagonal_solve, rank=1),
    "geqrf": batched(householder.geqrf),
    "geqp3": batched(householder.geqp3),
    "householder_product": batched(householder.householder_product),
    "ormqr": batched(householder.ormqr),
    "qr": batched(householder.qr),
    "hessenberg": batched(householder.hessenberg),
    "tridiagonal": _of_known_size(batched(householder.tridiagonal)),
    "eigh": _of_known_size(batched(jacobi.eigh)),
    "svd": _of_known_size(batched(jacobi.svd)),
    "eig": _of_known_size(_one_by_one(schur.eig)),
    "schur": _of_known_size(_one_by_one(schur.schur)),
}

"""`jacobian` and `hessian`: JAX's own derivatives, along one direction for each colour."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.ad_checkpoint import checkpoint_name

from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend import version
from jaxtrans.frontend.marks import UNSIGNED_ZEROS
from jaxtrans.frontend.rules.primitives import RULES
from jaxtrans.frontend.tracing import trace
from jaxtrans.ir import Pattern
from jaxtrans.ir.moves import Array
from jaxtrans.sparse.colouring import colours, long_rows, symmetric_colours
from jaxtrans.sparse.graph import Matrix
from jaxtrans.sparse.interpreting import equations
from jaxtrans.sparse.problem import Problem
from jaxtrans.sparse.rewriting import linear_and_rest, run

MOST_COMPRESSED = 1 << 28
"""Elements of the seeds, or of the products with them."""
_REVERSE_COST = 1.5
# What JAX takes for the derivative of these need not be the true one. The last two assume a symmetric tangent.
_OWN_DERIVATIVES = frozenset(
    "stop_gradient custom_jvp_call custom_vjp_call custom_linear_solve composite cholesky eigh".split()
)


@dataclass(frozen=True)
class _Product:
    """One pass of forward or reverse mode, and the entries that it gives."""

    is_forward: bool
    colours: Array
    places: Array
    """Of each entry in the flattened products; negative if it comes from another pass."""

    @property
    def count(self) -> int:
        return int(self.colours.max(initial=-1)) + 1

    @property
    def cost(self) -> float:
        return self.count * (1 if self.is_forward else _REVERSE_COST)


class SparseDerivative:
    """A JAX function of the original's arguments. It gives the entries at `rows` and `columns` of a matrix."""

    def __init__(
        self,
        problem: Problem,
        kind: str,
        pattern: Pattern,
        products: Sequence[_Product],
        constants: Array | None = None,
    ) -> None:
        """`constants` are added to the entries."""
        self.rows, self.columns, self.shape = pattern
        self.__name__ = self.__qualname__ = f"{kind}_{problem.traced.name}"
        self.__signature__ = problem.traced.arguments.signature
        self.__jaxtrans_pattern__ = pattern
        self._problem, self._products = problem, [each for each in products if (each.places >= 0).any()]
        self._constants = np.zeros(len(self.rows)) if constants is None else constants
        if (count := sum(each.count for each in self._products)) * max(self.shape) > MOST_COMPRESSED:
            raise UnsupportedError(
                f"the {kind} of {problem.traced.name} needs {count} colours of {max(self.shape)} elements, which is "
                f"beyond the limit of {MOST_COMPRESSED:,} elements"
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        problem = self._problem
        arrays = problem.convert(problem.traced.arguments.flatten(args, kwargs))
        entries = self._entries([problem.compressed(arrays, each.is_forward, each.colours) for each in self._products])
        return checkpoint_name(entries, UNSIGNED_ZEROS)

    def _entries(self, parts: Sequence[Any]) -> Any:
        """Picks them from the results of the passes, and from a table of those that are only a constant."""
        dtype, places, start = self._problem.dtype, np.full(len(self.rows), -1), 0
        for product, part in zip(self._products, parts):
            places = np.where(product.places < 0, places, product.places + start)
            start += part.size
        computed, is_computed = jnp.concatenate([jnp.zeros(0, dtype), *parts]), places >= 0
        if (has_both := is_computed & (self._constants != 0)).any():
            # Added before the entries are picked, the constants are the same in all lanes. Adding -0.0 changes nothing.
            added = np.full(len(computed), -0.0, dtype)
            added[places[has_both]] = self._constants[has_both]
            computed += added
        table, places_in_table = np.unique(self._constants[~is_computed], return_inverse=True)
        places[~is_computed] = len(computed) + places_in_table
        return jnp.concatenate([computed, table.astype(dtype)])[places.astype(np.int32)]

    def __repr__(self) -> str:
        passes = " and ".join(f"{each.count} {'forward' if each.is_forward else 'reverse'}" for each in self._products)
        height, width = self.shape
        return f"<{self.__name__}: {len(self.rows)} entries of {height} x {width}, in {passes or 'no'} colours>"


def jacobian(f: Any, /, *examples: Any, argnums: int | Sequence[int] = 0) -> SparseDerivative:
    """The entries of `f`'s Jacobian that can ever be nonzero, sorted by column and then by row.

    Rows count the elements of the result's leaves, and columns those of the arguments `argnums`. The examples give
    types only.
    """
    traced = trace(f, examples)
    linear, rest = (Problem(traced, argnums, part) for part in linear_and_rest(traced.jaxpr))
    fixed, varying = linear.pattern(), rest.pattern()
    pattern = _sorted(fixed + varying)
    with traced.settings.applied(), jax.core.eval_context():
        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in traced.jaxpr.in_avals]
        args, kwargs = traced.arguments.unflatten(zeros)
        constants = SparseDerivative(linear, "jacobian", pattern, _products(linear, fixed, pattern))(*args, **kwargs)
    return SparseDerivative(rest, "jacobian", pattern, _products(rest, varying, pattern), np.asarray(constants))


def hessian(f: Any, /, *examples: Any, argnums: int | Sequence[int] = 0, lower: bool = False) -> SparseDerivative:
    """As `jacobian`, for the Hessian of a scalar. With `lower`, only the entries on and below the diagonal."""
    traced = trace(f, examples)
    problem = Problem(traced, argnums, functools.partial(run, traced.jaxpr)).gradient()
    matrix = problem.pattern()
    is_symmetric = _has_true_derivatives(traced.jaxpr)
    if is_symmetric:
        matrix = matrix + matrix.T
    pattern = _sorted(scipy.sparse.tril(matrix) if lower else matrix)
    products = [_symmetric_product(problem, matrix, pattern)] if is_symmetric else _products(problem, matrix, pattern)
    return SparseDerivative(problem, "hessian", pattern, products)


def _has_true_derivatives(jaxpr: version.Jaxpr) -> bool:
    """Only then is a Hessian sure to be symmetric. A primitive of another library has rules of its own, too."""
    names = {eqn.primitive.name for eqn in equations(jaxpr)}
    return names <= RULES.keys() and names.isdisjoint(_OWN_DERIVATIVES)


def _symmetric_product(problem: Problem, matrix: Matrix, pattern: Pattern) -> _Product:
    """One pass, in which each of the pattern's entries is read either in its own place or in its mirror image."""
    rows, columns, (size, _) = pattern
    own, ranks = symmetric_colours(matrix)
    seeded, read = np.where(ranks[columns] <= ranks[rows], [columns, rows], [rows, columns])
    return _Product(problem.has_mode(is_forward=True), own, own[seeded] * size + read)


def _products(problem: Problem, matrix: Matrix, pattern: Pattern) -> list[_Product]:
    """The cheapest passes that give those of the pattern's entries which `matrix` has too."""
    rows, columns, (height, width) = pattern
    matrix.sort_indices()
    is_entry = np.asarray(matrix[rows, columns]) if matrix.nnz and len(rows) else np.zeros(len(rows), bool)

    def product(is_forward: bool, are_rows_chosen: Array) -> _Product:
        part = scipy.sparse.diags_array(are_rows_chosen, dtype=bool, format="csr") @ matrix
        own = colours(part if is_forward else part.T)
        places = own[columns] * height + rows if is_forward else own[rows] * width + columns
        return _Product(is_forward, own, np.where(is_entry & are_rows_chosen[rows], places, -1))

    every_row, is_long = np.ones(height, bool), long_rows(matrix)
    if not problem.has_mode(is_forward=True):
        return [product(False, every_row)]
    if is_long.any() and problem.has_mode(is_forward=False):
        best = [product(True, ~is_long), product(False, is_long)]
    else:
        best = [product(True, every_row)]
    cost, longest_column = sum(each.cost for each in best), np.bincount(matrix.indices, minlength=1).max()
    if _REVERSE_COST * longest_column < cost and problem.has_mode(is_forward=False):
        reverse = product(False, every_row)
        return [reverse] if reverse.cost < cost else best
    return best


def _sorted(matrix: Matrix) -> Pattern:
    by_columns = matrix.tocsc()
    by_columns.sort_indices()
    columns = np.repeat(np.arange(matrix.shape[1], dtype=np.int32), np.diff(by_columns.indptr))
    return Pattern(by_columns.indices.astype(np.int32), columns, matrix.shape)

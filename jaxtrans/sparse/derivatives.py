"""`jacobian` and `hessian`: JAX's own derivatives, along one direction for each colour."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.extend.core import subjaxprs

from jaxtrans.backend import Backend, Output
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend import version
from jaxtrans.frontend.names.source import SPARSE_SCOPE
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.frontend.translate import translate
from jaxtrans.frontend.user_errors import explain
from jaxtrans.frontend.values import type_of
from jaxtrans.ir import Module, Op, Pattern
from jaxtrans.ir.moves import Array
from jaxtrans.legalize.legalizer import legalize
from jaxtrans.progress import stage
from jaxtrans.runtime.leaves import Converter
from jaxtrans.sparse.colouring import colours, long_rows, symmetric_colours
from jaxtrans.sparse.dependence import FOLLOWED, dependences
from jaxtrans.sparse.rewriting import linear_and_rest, run

Vectors: TypeAlias = Callable[..., list[Any]]
"""From all flat arguments to a list of float arrays."""

MOST_COMPRESSED = 1 << 28
"""Elements of the seeds, or of the products with them."""
_REVERSE_COST = 1.5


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


class SparseDerivative:
    """A JAX function of the original's arguments. It gives the entries at `rows` and `columns` of a matrix."""

    def __init__(
        self,
        problem: "_Problem",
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
        problem, places = self._problem, np.full(len(self.rows), -1)
        arrays = problem.convert(problem.traced.arguments.flatten(args, kwargs))
        with jax.named_scope(SPARSE_SCOPE):
            parts = [problem.compressed(arrays, each.is_forward, each.colours) for each in self._products]
            for each, start in zip(self._products, itertools.accumulate((part.size for part in parts), initial=0)):
                places = np.where(each.places < 0, places, each.places + start)
            is_fixed = places < 0
            fixed, places[is_fixed] = np.unique(self._constants[is_fixed], return_inverse=True)
            whole = jnp.concatenate([jnp.zeros(0, problem.dtype), *parts])
            if self._constants[~is_fixed].any():
                # Added before the entries are picked, the constants are the same in all lanes.
                added = np.full(len(whole), -0.0, problem.dtype)
                added[places[~is_fixed]] = np.where(self._constants, self._constants, -0.0)[~is_fixed]
                whole += added
            return jnp.concatenate([whole, fixed.astype(problem.dtype)])[
                (places + is_fixed * len(whole)).astype(np.int32)
            ]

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
    linear, rest = (_Problem(traced, argnums, part) for part in linear_and_rest(traced.jaxpr))
    fixed, varying = linear.pattern(), rest.pattern()
    pattern = _sorted(fixed + varying)
    with traced.settings.applied(), jax.core.eval_context():
        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in traced.jaxpr.in_avals]
        args, kwargs = traced.arguments.unflatten(zeros)
        constants = SparseDerivative(linear, "jacobian", pattern, _products(linear, fixed, pattern))(*args, **kwargs)
    return SparseDerivative(rest, "jacobian", pattern, _products(rest, varying, pattern), np.asarray(constants))


def _products(problem: "_Problem", matrix: Any, pattern: Pattern) -> list[_Product]:
    """The cheapest passes that give the entries of `matrix`, which are some of the pattern's."""
    rows, columns, (height, width) = pattern
    is_entry = np.asarray(matrix[rows, columns]) if matrix.nnz else np.zeros(len(rows), bool)

    def product(is_forward: bool, is_chosen: Array) -> _Product:
        is_own = is_entry & is_chosen[rows]
        part = scipy.sparse.coo_array((is_own[is_own], (rows[is_own], columns[is_own])), pattern.shape)
        own = colours(part if is_forward else part.T)
        places = own[columns] * height + rows if is_forward else own[rows] * width + columns
        return _Product(is_forward, own, np.where(is_own, places, -1))

    def cost(products: Sequence[_Product]) -> float:
        return sum(each.count * (1 if each.is_forward else _REVERSE_COST) for each in products)

    every, is_long = np.ones(height, bool), long_rows(matrix)
    if problem.product(True) is None:
        return [product(False, every)]
    is_split = is_long.any() and problem.product(False)
    options = [[product(True, ~is_long), product(False, is_long)] if is_split else [product(True, every)]]
    if _REVERSE_COST * np.bincount(columns[is_entry], minlength=1).max() < cost(options[0]) and problem.product(False):
        options.append([product(False, every)])
    return min(options, key=cost)


def hessian(f: Any, /, *examples: Any, argnums: int | Sequence[int] = 0, lower: bool = False) -> SparseDerivative:
    """As `jacobian`, for the Hessian of a scalar. With `lower`, only the entries on and below the diagonal."""
    traced = trace(f, examples)
    problem = _Problem(traced, argnums, functools.partial(run, traced.jaxpr))
    problem.take_gradient()
    matrix = problem.pattern()
    matrix = matrix + matrix.T
    own, ranks = symmetric_colours(matrix)
    rows, columns, shape = _sorted(matrix)
    rows, columns = (axis[(rows >= columns) | (not lower)] for axis in (rows, columns))
    seeded, read = np.where(ranks[columns] <= ranks[rows], [columns, rows], [rows, columns])
    product = _Product(problem.product(True) is not None, own, own[seeded] * shape[0] + read)
    return SparseDerivative(problem, "hessian", Pattern(rows, columns, shape), [product])


def _has_reverse_rule_only(jaxpr: Any) -> bool:
    """Forward mode through a `custom_vjp` can be traced, but not run."""
    inner = version.opened(jaxpr)
    return any(eqn.primitive.name == "custom_lin" for eqn in inner.eqns) or any(
        map(_has_reverse_rule_only, subjaxprs(inner))
    )


def _sorted(matrix: Any) -> Pattern:
    by_columns = matrix.tocsc()
    by_columns.sort_indices()
    columns = np.repeat(np.arange(matrix.shape[1], dtype=np.int32), np.diff(by_columns.indptr))
    return Pattern(by_columns.indices.astype(np.int32), columns, matrix.shape)


class _Follower(Backend):
    """Has `legalize` decompose the ops that `dependences` has no rule for."""

    def supports(self, op: Op[Any]) -> bool:
        return op.name in FOLLOWED

    def emit(self, module: Module) -> Output:
        raise NotImplementedError

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        raise NotImplementedError


class _Problem:
    """A function from flat arguments to float arrays, and the arguments that vary."""

    def __init__(self, traced: Trace, argnums: int | Sequence[int], function: Vectors) -> None:
        self.traced, self._function = traced, function
        self._avals, layouts = list(traced.jaxpr.in_avals), traced.arguments.layouts
        numbers = [argnums] if isinstance(argnums, int) else list(argnums)
        if (
            not numbers
            or any(not -len(layouts) <= k < len(layouts) for k in numbers)
            or len({k % len(layouts) for k in numbers}) < len(numbers)
        ):
            raise TranspileError(f"argnums={argnums} must name some of the {len(layouts)} arguments, each once")
        ends = list(itertools.accumulate((len(layout.labels) for layout in layouts), initial=0))
        self._varied = [
            k for number in numbers for k in range(ends[number % len(layouts)], ends[number % len(layouts) + 1])
        ]
        types = list(map(type_of, self._avals))
        for label, type_ in zip(traced.arguments.labels, types):
            if not type_.is_static:
                raise UnsupportedError(f"{label} is {type_}, but a pattern needs fixed sizes")
        floats = [(traced.arguments.labels[k], types[k]) for k in self._varied]
        floats += zip(traced.result.labels, map(type_of, traced.jaxpr.out_avals))
        for label, type_ in floats:
            if type_.dtype.kind != "float":
                raise TranspileError(
                    f"{label} is {type_}, but a sparse derivative is one of real floats by real floats"
                )
        if not (self._varied and traced.result.labels):
            raise TranspileError(f"{traced.name} has no array to differentiate, or none to differentiate by")
        self.dtype = jnp.result_type(*(type_.dtype.numpy for _, type_ in floats))
        self.convert = Converter(types, traced.arguments.labels, for_jax=True)
        self._results = list(traced.jaxpr.out_avals)
        self._error: Exception | None = None
        self.product = functools.cache(self._product)

    def take_gradient(self) -> None:
        if [result.shape for result in self._results] != [()]:
            found = ", ".join(str(type_of(result)) for result in self._results)
            raise TranspileError(f"a Hessian is that of one scalar, but {self.traced.name} returns {found}")
        scalar = self._function
        gradient = jax.grad(lambda *arrays: scalar(*arrays)[0], tuple(self._varied))
        self._function, self._results = lambda *arrays: list(gradient(*arrays)), [self._avals[k] for k in self._varied]

    def _linear(self, arrays: Sequence[Any], is_forward: bool) -> Vectors:
        def restricted(*varied: Any) -> list[Any]:
            return self._function(*(dict(enumerate(arrays)) | dict(zip(self._varied, varied))).values())

        point = [jnp.asarray(arrays[k]) for k in self._varied]
        if is_forward:
            return lambda *tangents: list(jax.jvp(restricted, point, list(tangents))[1])
        return lambda *cotangents: list(jax.vjp(restricted, *point)[1](list(cotangents)))

    def _seed_types(self, is_forward: bool) -> list[Any]:
        return [self._avals[k] for k in self._varied] if is_forward else self._results

    def _product(self, is_forward: bool) -> Any:
        """The trace of a product with one vector; None if JAX lacks this mode for the function."""
        count = len(self._avals)
        try:
            with self.traced.settings.applied():
                traced = trace(
                    lambda *x: self._linear(x[:count], is_forward)(*x[count:]),
                    [*self._avals, *self._seed_types(is_forward)],
                )
        except TranspileError as error:
            self._error = error
            return None
        return None if _has_reverse_rule_only(traced.jaxpr) else traced

    def pattern(self) -> Any:
        """That of the derivative's own program, so that it holds for custom rules too."""
        with stage(f"Finding the pattern of {self.traced.name}"), self.traced.settings.applied():
            product = self.product(True) or self.product(False)
            if product is None:
                raise TranspileError(f"JAX cannot differentiate {self.traced.name}: {explain(self._error.__cause__)}")  # type: ignore[union-attr, arg-type]
            module = legalize(translate(product.jaxpr, product.name, product.signature), _Follower())
            matrix = dependences(module, len(self._avals))
        return matrix if self.product(True) else matrix.T.tocsr()

    def compressed(self, arrays: Sequence[Any], is_forward: bool, own: Array) -> Any:
        """The products with the seeds of all colours, flattened."""
        count, types = int(own.max()) + 1, self._seed_types(is_forward)
        parts = np.split(own.astype(np.int32), np.cumsum([math.prod(x.shape) for x in types[:-1]], dtype=int))
        seeds = [
            (jnp.arange(count, dtype=np.int32)[:, None] == part).astype(x.dtype).reshape(count, *x.shape)
            for part, x in zip(parts, types)
        ]
        products = jax.vmap(self._linear(arrays, is_forward))(*seeds)
        return jnp.concatenate([y.reshape(count, -1).astype(self.dtype) for y in products], 1).ravel()

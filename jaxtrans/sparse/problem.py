"""The function that is differentiated: its products with vectors, and the pattern that these have."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.backend import Backend, Output
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.frontend.translate import translate
from jaxtrans.frontend.user_errors import explain
from jaxtrans.frontend.values import type_of
from jaxtrans.ir import Module, Op
from jaxtrans.ir.moves import Array
from jaxtrans.legalize.legalizer import legalize
from jaxtrans.progress import stage
from jaxtrans.runtime.leaves import Converter
from jaxtrans.sparse.dependence import dependences, is_followed
from jaxtrans.sparse.graph import Matrix
from jaxtrans.sparse.interpreting import equations
from jaxtrans.sparse.masks import masked_product

Vectors: TypeAlias = Callable[..., list[Any]]
"""From all flat arguments to a list of float arrays."""

_COLOURS = "jaxtrans.sparse.colours"


class Problem:
    """A function from flat arguments to float arrays, and the arguments that vary."""

    def __init__(
        self, traced: Trace, argnums: int | Sequence[int], function: Vectors, results: Sequence[Any] | None = None
    ) -> None:
        """`results` are the types that `function` gives, if they are not those of the traced one."""
        self.traced, self._argnums, self._function = traced, argnums, function
        self._avals, self._varied = list(traced.jaxpr.in_avals), _varied_leaves(traced, argnums)
        self._results = list(traced.jaxpr.out_avals if results is None else results)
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
        self._product = functools.cache(self._trace_product)

    def gradient(self) -> Problem:
        """The problem whose Jacobian is the Hessian of this one."""
        if [result.shape for result in self._results] != [()]:
            found = ", ".join(str(type_of(result)) for result in self._results)
            raise TranspileError(f"a Hessian is that of one scalar, but {self.traced.name} returns {found}")
        pullback, one = self._required_product(is_forward=False).jaxpr, np.ones((), self._results[0].dtype)

        def gradient(*arrays: Any) -> list[Any]:
            return masked_product(pullback, arrays, [one], [np.True_])

        return Problem(self.traced, self._argnums, gradient, self._seed_types(is_forward=True))

    def has_mode(self, is_forward: bool) -> bool:
        """Whether JAX has forward mode, or else reverse mode, for the function."""
        return isinstance(self._product(is_forward), Trace)

    def pattern(self) -> Matrix:
        """That of the derivative's own program, so that it holds for custom rules too."""
        with stage(f"Finding the pattern of {self.traced.name}"), self.traced.settings.applied():
            is_forward = self.has_mode(is_forward=True)
            product = self._required_product(is_forward)
            module = legalize(translate(product.jaxpr, product.name, product.signature), _Follower())
            matrix = dependences(module, len(self._avals))
        return matrix if is_forward else matrix.T.tocsr()

    def compressed(self, arrays: Sequence[Any], is_forward: bool, colours: Array) -> Any:
        """The products with the seeds of all colours, flattened."""
        count, types = int(colours.max()) + 1, self._seed_types(is_forward)
        parts = np.split(colours.astype(np.int32), np.cumsum([math.prod(x.shape) for x in types[:-1]], dtype=int))
        masks = [
            (jnp.arange(count, dtype=np.int32)[:, None] == part).reshape(count, *x.shape)
            for part, x in zip(parts, types)
        ]
        jaxpr, primals = self._required_product(is_forward).jaxpr, list(map(jnp.asarray, arrays))

        def product(masks: list[Any]) -> list[Any]:
            seeds = [mask.astype(x.dtype) for mask, x in zip(masks, types)]
            return masked_product(jaxpr, primals, seeds, masks, vmapped=(_COLOURS,))

        products = jax.vmap(product, axis_name=_COLOURS)(masks)
        return jnp.concatenate([y.reshape(count, -1).astype(self.dtype) for y in products], 1).ravel()

    def _seed_types(self, is_forward: bool) -> list[Any]:
        return [self._avals[k] for k in self._varied] if is_forward else self._results

    def _required_product(self, is_forward: bool) -> Trace:
        product = self._product(is_forward)
        if not isinstance(product, Trace):
            raise TranspileError(f"JAX cannot differentiate {self.traced.name}: {product}")
        return product

    def _trace_product(self, is_forward: bool) -> Trace | str:
        """From all arguments and one seed to the product; or the reason why JAX lacks this mode for the function."""
        count = len(self._avals)

        def product(*operands: Any) -> list[Any]:
            arrays, seeds = list(operands[:count]), list(operands[count:])

            def restricted(*varied: Any) -> list[Any]:
                replaced = dict(zip(self._varied, varied))
                return self._function(*(replaced.get(k, array) for k, array in enumerate(arrays)))

            point = [arrays[k] for k in self._varied]
            return list(jax.jvp(restricted, point, seeds)[1] if is_forward else jax.vjp(restricted, *point)[1](seeds))

        try:
            with self.traced.settings.applied():
                traced = trace(product, [*self._avals, *self._seed_types(is_forward)])
        except TranspileError as error:
            return explain(error.__cause__ or error)
        if any(eqn.primitive.name == "custom_lin" for eqn in equations(traced.jaxpr)):
            return "forward mode through a custom_vjp can be traced, but not run"
        return traced


def _varied_leaves(traced: Trace, argnums: int | Sequence[int]) -> list[int]:
    """The positions among the flat arguments of the leaves of the arguments `argnums`."""
    layouts = traced.arguments.layouts
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    chosen = [number % len(layouts) for number in numbers if -len(layouts) <= number < len(layouts)]
    if not numbers or len(set(chosen)) < len(numbers):
        raise TranspileError(f"argnums={argnums} must name some of the {len(layouts)} arguments, each once")
    starts = list(itertools.accumulate((len(layout.labels) for layout in layouts), initial=0))
    return [leaf for number in chosen for leaf in range(starts[number], starts[number + 1])]


class _Follower(Backend):
    """Has `legalize` decompose the ops that `dependences` has no rule for."""

    def supports(self, op: Op[Any]) -> bool:
        return is_followed(op)

    def emit(self, module: Module) -> Output:
        raise NotImplementedError

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        raise NotImplementedError

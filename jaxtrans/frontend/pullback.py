"""Traces a function together with its backward pass."""

from typing import Any

import jax
import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.frontend.arguments import identifiers, plain_signature
from jaxtrans.frontend.tracing import Trace, trace
from jaxtrans.ir import leaf_paths, map_tree


def trace_pullback(traced: Trace) -> Trace:
    """`(*arguments, d_result) -> (result, cotangents of the arguments)`, on the plain trees of the emitted function.

    What is not a float has None for its cotangent.
    """
    signature, jaxpr = traced.signature, traced.jaxpr
    varied, moved = (
        [k for k, x in enumerate(avals) if jax.numpy.issubdtype(x.dtype, np.inexact)]
        for avals in (jaxpr.in_avals, jaxpr.out_avals)
    )
    if not (varied and moved):
        raise TranspileError(
            f"custom_vjp needs floats among the arguments and the results, and {traced.name} lacks them"
        )

    def pullback(*trees: Any) -> Any:
        arrays, seeds = _leaves(trees[:-1], signature.arguments), _leaves(trees[-1], signature.result)

        def function(*floats: Any) -> tuple[list[Any], Any]:
            results = traced.flat_function(*(arrays | dict(zip(varied, floats))).values())
            return [results[k] for k in moved], results

        _, backward, results = jax.vjp(function, *(arrays[k] for k in varied), has_aux=True)
        cotangents = dict(zip(varied, backward([seeds[k] for k in moved])))
        return map_tree(results.__getitem__, signature.result), map_tree(cotangents.get, signature.arguments)

    names = identifiers([*(parameter.name for parameter in signature.parameters), "d_result"])
    pullback.__signature__ = plain_signature(names)  # type: ignore[attr-defined]
    examples = [aval if example is None else example for aval, example in zip(jaxpr.in_avals, traced.examples)]
    seeds = {k: _example_cotangent(jaxpr.out_avals[k]) for k in moved}
    arguments = *map_tree(examples.__getitem__, signature.arguments), map_tree(seeds.get, signature.result)
    return trace(pullback, arguments, name=traced.name)


def _example_cotangent(aval: Any) -> Any:
    """With values, since `widen` judges by the examples. Equal ones would often cancel."""
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return np.random.default_rng(0).uniform(0.5, 1.5, aval.shape).astype(aval.dtype)


def _leaves(value: Any, tree: Any) -> dict[int, Any]:
    """By position, in order."""
    found = {}
    for position, path in sorted(leaf_paths(tree), key=lambda pair: pair[0]):
        found[position] = value
        for key in path:
            found[position] = found[position][key]
    return found

"""Runs the user's jaxpr in forms whose derivatives compress better."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.primitives import REFUSED, RULES
from jaxtrans.sparse.interpreting import Step, equations, interpret

_LINEAR = frozenset(
    "reshape slice squeeze transpose rev concatenate stack split unstack broadcast_in_dim copy add sub neg".split()
)
# Under a vmap, these give other results than in a loop, as may any primitive that JAX itself does not define.
_CHANGED_BY_VMAP = frozenset(["rng_bit_generator", "custom_vmap_call", *" ".join(REFUSED.values()).split()])
# All steps at once may take an array of this many elements, or else this many times those of all operands and results.
_LARGEST_MAPPED_ARRAY = 1 << 22
_MOST_GROWTH = 64


def run(jaxpr: version.Jaxpr, *arrays: Any, step: Step | None = None) -> list[Any]:
    """Evaluates a jaxpr, with `step` for each equation if one is given."""
    return [jnp.asarray(result) for result in interpret(jaxpr, arrays, step or _apply)]


def _apply(eqn: version.Equation, operands: list[Any]) -> Sequence[Any]:
    """Runs all steps of a `lax.map` at once where that is safe, since the seeds of one step would not be known."""
    name = eqn.primitive.name
    if name == "scan" and _means_the_same_under_vmap(eqn):
        constant_count, _ = version.scan_counts(eqn.params)

        def all_steps(*operands: Any) -> list[Any]:
            step = functools.partial(run, eqn.params["jaxpr"], *operands[:constant_count])
            return jax.vmap(step)(*operands[constant_count:])

        mapped = jax.make_jaxpr(all_steps)(*operands)
        largest = max((_size(y) for each in equations(mapped) for y in each.outvars), default=0)
        if largest <= max(_LARGEST_MAPPED_ARRAY, _MOST_GROWTH * sum(map(_size, [*eqn.invars, *eqn.outvars]))):
            return interpret(mapped, operands, lambda eqn, operands: version.bind(eqn, *operands))
    if name == "jit" and any(each.primitive.name == "scan" for each in version.opened(eqn.params["jaxpr"]).eqns):
        return run(eqn.params["jaxpr"], *operands)
    return version.bind(eqn, *operands)


def _means_the_same_under_vmap(scan: version.Equation) -> bool:
    constant_count, carry_count = version.scan_counts(scan.params)
    if carry_count or constant_count == len(scan.invars) or scan.effects:
        return False
    inside = list(equations(scan.params["jaxpr"]))
    names = {eqn.primitive.name for eqn in inside}
    # A vmap runs both sides of a branch, and on the side that is not taken a loop may never end.
    if names & _CHANGED_BY_VMAP or not names <= RULES.keys() or names >= {"cond", "while"}:
        return False
    return not any(_is_key_that_vmap_changes(atom) for eqn in inside for atom in (*eqn.invars, *eqn.outvars))


def _is_key_that_vmap_changes(atom: Any) -> bool:
    """Under a vmap, an `rbg` generator takes all its bits from the first key."""
    is_key = isinstance(atom.aval, jax.core.ShapedArray) and jnp.issubdtype(atom.aval.dtype, jax.dtypes.prng_key)
    return is_key and version.key_implementation(atom.aval.dtype).name != "threefry2x32"


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _is_linear(eqn: version.Equation) -> bool:
    is_call = eqn.primitive.name == "jit"
    return all(map(_is_linear, version.opened(eqn.params["jaxpr"]).eqns)) if is_call else eqn.primitive.name in _LINEAR


def _variables(atoms: Iterable[Any]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def linear_and_rest(jaxpr: Any) -> tuple[Callable[..., list[Any]], Callable[..., list[Any]]]:
    """Two functions whose Jacobians add up to that of `jaxpr`. The first one's is constant.

    In `step(z[:-1]) - z[1:]`, only the plain term ties a stage to the next. Without it, stages share their colours.
    """
    inner = version.opened(jaxpr)
    plain = _variables([*inner.invars, *inner.constvars])
    for eqn in inner.eqns:
        if _is_linear(eqn) and plain >= _variables(eqn.invars):
            plain.update(eqn.outvars)
    # The last equations, which only add up and arrange the results, and what they compute.
    tail, used_earlier = set[Var](), set[Var]()
    for eqn in reversed(inner.eqns):
        if _is_linear(eqn) and used_earlier.isdisjoint(eqn.outvars):
            tail.update(eqn.outvars)
        else:
            used_earlier |= _variables(eqn.invars)

    def linear_step(eqn: version.Equation, operands: list[Any]) -> Sequence[Any]:
        if any(y in plain or y in tail for y in eqn.outvars):
            return version.bind(eqn, *operands)
        return [
            jnp.zeros(y.aval.shape, y.aval.dtype) if type(y.aval) is jax.core.ShapedArray else None for y in eqn.outvars
        ]

    def rest_step(eqn: version.Equation, operands: list[Any]) -> Sequence[Any]:
        if not tail.isdisjoint(eqn.outvars):
            operands = [
                jax.lax.stop_gradient(x) if _variables([atom]) & plain else x for atom, x in zip(eqn.invars, operands)
            ]
        return _apply(eqn, operands)

    def rest(*arrays: Any) -> list[Any]:
        results = run(jaxpr, *arrays, step=rest_step)
        return [
            jax.lax.stop_gradient(y) if _variables([atom]) & plain else y for atom, y in zip(inner.outvars, results)
        ]

    return functools.partial(run, jaxpr, step=linear_step), rest

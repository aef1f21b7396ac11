"""Runs the user's jaxpr in forms whose derivatives compress better."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Var

from jaxtrans.frontend import version

_LINEAR = frozenset(
    "reshape slice squeeze transpose rev concatenate stack split unstack broadcast_in_dim copy add sub neg".split()
)


def run(
    jaxpr: Any, *arrays: Any, step: Callable[[version.Equation, list[Any]], Sequence[Any]] | None = None
) -> list[Any]:
    """With all steps of a `lax.map` at once, since the seeds of one step would not be known."""
    inner = version.opened(jaxpr)
    values = dict(zip([*inner.constvars, *inner.invars], [*getattr(jaxpr, "consts", ()), *arrays]))

    def read(atom: Any) -> Any:
        return values[atom] if isinstance(atom, Var) else atom.val

    for eqn in inner.eqns:
        with source_info_util.user_context(eqn.source_info.traceback):
            values.update(zip(eqn.outvars, (step or _apply)(eqn, list(map(read, eqn.invars)))))
    return [jnp.asarray(read(atom)) for atom in inner.outvars]


def _apply(eqn: version.Equation, operands: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    fixed, carries = version.scan_counts(eqn.params) if name == "scan" else (0, 1)
    if not carries and operands[fixed:] and not eqn.effects:
        return jax.vmap(functools.partial(run, eqn.params["jaxpr"], *operands[:fixed]))(*operands[fixed:])
    if name == "jit" and any(each.primitive.name == "scan" for each in version.opened(eqn.params["jaxpr"]).eqns):
        return run(eqn.params["jaxpr"], *operands)
    return version.bind(eqn, *operands)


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
        plain.update(eqn.outvars if _is_linear(eqn) and plain >= _variables(eqn.invars) else ())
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

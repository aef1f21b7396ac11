"""Measures jaxprs. Each answer is kept in `memo`, since calls share their jaxprs."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params, subjaxprs


def equation_count(memo: dict[Hashable, Any], jaxpr: Any) -> int:
    """The number of equations, those of nested jaxprs too."""
    if (key := ("size", id(jaxpr.eqns))) not in memo:
        memo[key] = jaxpr, len(jaxpr.eqns) + sum(equation_count(memo, inner) for inner in subjaxprs(jaxpr))
    size: int = memo[key][1]
    return size


def inlined_size(memo: dict[Hashable, Any], jaxpr: Any, traces_jax: bool) -> int:
    """The least number of equations that translating `jaxpr` takes. A call that may stay a function counts as one."""
    if (key := ("inlined size", id(jaxpr.eqns))) not in memo:
        size = len(jaxpr.eqns)
        for eqn in jaxpr.eqns:
            may_stay = eqn.primitive.name == "jit" or (traces_jax and eqn.primitive.name == "remat2")
            for inner in jaxprs_in_params(eqn.params):
                size += 0 if may_stay and has_fixed_sizes(memo, inner) else inlined_size(memo, inner, traces_jax)
        memo[key] = jaxpr, size
    return int(memo[key][1])


def has_fixed_sizes(memo: dict[Hashable, Any], jaxpr: Any) -> bool:
    """Symbolic sizes are known in the main function only."""
    if (key := ("static", id(jaxpr.eqns))) not in memo:
        variables = [*jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        is_static = not any(
            jax.export.is_symbolic_dim(n) for variable in variables for n in getattr(variable.aval, "shape", ())
        )
        is_static &= not any(eqn.primitive.name == "dim_as_value" for eqn in jaxpr.eqns)
        memo[key] = jaxpr, is_static and all(has_fixed_sizes(memo, inner) for inner in subjaxprs(jaxpr))
    return bool(memo[key][1])

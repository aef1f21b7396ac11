"""Takes the float64 form of a special function that JAX has written anew for each dtype.

Its `ndtr` for float32 has fewer coefficients, and stops at 16. Wider arithmetic would not make that any truer.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxtrans.frontend import version


def in_float64(body: version.Jaxpr) -> version.Jaxpr | None:
    """For the body of one of JAX's custom rules. It has float32 at its ends. None if all dtypes share a formula."""
    inner = version.opened(body)
    module = inspect.getmodule(None, inner.debug_info.func_filename)
    function = getattr(module, inner.debug_info.func_name, None)
    avals = [x.aval for x in inner.invars]
    if not isinstance(function, jax.custom_jvp) or any(
        x.aval.dtype != np.float32 for x in (*inner.invars, *inner.outvars)
    ):
        return None
    if function.nondiff_argnums or len(inspect.signature(function.fun).parameters) != len(avals):
        return None
    with jax.enable_x64(True):
        wide = jax.make_jaxpr(function.fun)(*(x.update(dtype=np.dtype(np.float64)) for x in avals))
        # JAX may have removed a result that nothing uses, and then it is not known which.
        if len(wide.out_avals) != len(inner.outvars) or list(_formula(version.opened(wide))) == list(_formula(inner)):
            return None
        return jax.make_jaxpr(_with_float32_ends(function))(*avals)


def _with_float32_ends(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *xs: jax.tree.map(lambda y: y.astype(np.float32), function(*(x.astype(np.float64) for x in xs)))


def _formula(jaxpr: Any) -> Iterator[object]:
    """Its primitives and numbers, as far as they do not tell its dtype."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name != "convert_element_type":
            yield eqn.primitive.name
            with np.errstate(all="ignore"):
                yield [
                    np.asarray(x.val).real.astype(np.float32).tobytes() for x in eqn.invars if isinstance(x, Literal)
                ]
        for inner in jaxprs_in_params(eqn.params):
            yield from _formula(inner)

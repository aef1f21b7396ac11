"""Lowers a marked call: each of its parts becomes a call of emitted code."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jax_core
from jax.interpreters import mlir

from jaxtrans.backend import Backend
from jaxtrans.driver.registry import backend_class
from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend import version
from jaxtrans.frontend.marks import Mark
from jaxtrans.jitting.callbacks import called_back, stored_type
from jaxtrans.jitting.parts import Cutter, Part
from jaxtrans.jitting.translations import load_part

_part_p = jax_core.Primitive("jaxtrans_part")
_part_p.multiple_results = True


@functools.cache
def install() -> None:
    """From now on a marked call is lowered here. JAX lowers every other `jit` as before."""
    mlir.register_lowering(_part_p, _lower_part)
    version.wrap_jit_lowering(_lower_jit)


def _lower_jit(lower: Callable[..., Any], context: Any, *operands: Any, **params: Any) -> Any:
    if isinstance(mark := params["name"], Mark):
        # A function that is called many times is cut once, and JAX then lowers the result once.
        done, key = context.module_context.cached_primitive_lowerings, (_part_p, params["jaxpr"])
        if key not in done:
            cutter = Cutter(functools.partial(_call_of, mark))
            done[key] = cutter.cut(params["jaxpr"], params["donated_invars"])
        params.update(jaxpr=done[key], name=str(mark))
    return lower(context, *operands, **params)


def _call_of(mark: Mark, part: Part) -> version.Equation:
    inner = version.opened(part.jaxpr)
    params = {"part": part, "mark": mark}
    return inner.eqns[0].replace(invars=inner.invars, outvars=inner.outvars, primitive=_part_p, params=params)


def _lower_part(context: Any, *operands: Any, part: Part, mark: Mark) -> Any:
    backend = backend_class(mark.request.target)(mark.request.options)
    avals = [*context.avals_in, *context.avals_out]
    if not backend.traces_jax and any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
        raise UnsupportedError(f"jax.export cannot hold {mark}, which runs outside JAX; use the python target")
    is_native = type(backend).as_jax is not Backend.as_jax and list(context.module_context.platforms) == ["cpu"]
    # The lowering may come from inside another transformation, whose trace must not take in this work.
    with jax.core.eval_context():
        module, loaded, settings = load_part(part if is_native else Part(part.jaxpr, ()), mark, backend)
    # Emitted code knows nothing of the meshes around it, so it gets plain types.
    if backend.traces_jax:
        function: Callable[..., Any] = functools.partial(_flat_call, loaded)
        types = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    else:
        function = backend.as_jax(module, loaded) if is_native else called_back(module, loaded)
        types = [stored_type(value.type) for value in module.main.body.params]
        context.module_context.add_keepalive(function)
    with settings.applied(), jax.disable_jit(False), version.outside_meshes():
        return mlir.lower_fun(function, multiple_results=True)(context.replace(avals_in=types), *operands)


def _flat_call(loaded: Callable[..., Any], *arrays: Any) -> list[Any]:
    return jax.tree.leaves(loaded(*arrays))

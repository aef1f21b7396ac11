"""All that differs between versions of JAX, and every use of its private modules."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import config, core, pmap, shard_map
from jax._src.interpreters import ad, mlir
from jax._src.random import prng
from jax._src.state import discharge
from jax._src.state.types import AbstractRef

Jaxpr = Any
"""A jaxpr with its constants: a `ClosedJaxpr` in JAX 0.10, a `Jaxpr` later."""

Equation = Any

PMAP_AXIS = "_internal_pmap_axis_name"
"""What `pmap` calls its axis if the user does not name it."""

# For primitives whose lowering hides the traceable function that it ends in: module, function, and its extra
# arguments.
_HIDDEN_DEFINITIONS: dict[str, tuple[str, str, Mapping[str, object]]] = {
    "random_gamma": ("_src.random.core", "_gamma_impl_local", {"use_vmap": True}),
    "random_gamma_grad": ("_src.random.core", "_gamma_grad_one_shard", {"use_map": False}),
    "random_poisson": ("_src.random.core", "_poisson_impl_local", {}),
    "ragged_dot_general": ("_src.lax.lax", "_ragged_dot_general_impl", {}),
    "bcsr_dot_general": ("experimental.sparse.bcsr", "_bcsr_dot_general_impl", {}),
}
_WRAPPING_LOWERINGS = ("_trig_unary_lowering", "_trig_binary_lowering", "_exp_log_unary_lowering")


def closed(jaxpr: Any, consts: Sequence[Any] = ()) -> Jaxpr:
    """A jaxpr that may lack its constants, as one that has them."""
    return jaxpr if hasattr(jaxpr, "consts") and not consts else core.ClosedJaxpr(jaxpr, consts)


def opened(jaxpr: Any) -> Any:
    """The part of a jaxpr that has its variables and equations."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def is_pmap(jaxpr: Any) -> bool:
    """Whether `jaxpr` is that of the `jit` or of the `shard_map` which `pmap` puts around the user's function."""
    return bool(jaxpr.debug_info.func_filename == pmap.__file__)


@contextlib.contextmanager
def inside_map(mesh: Any, axes: Any, check_vma: bool) -> Iterator[None]:
    """What is traced in this block may use the values and the axes of a `shard_map`'s body."""
    inner = shard_map._as_manual_mesh(mesh, axes)
    with shard_map._extend_axis_env(mesh, axes), jax.sharding.use_abstract_mesh(inner), config._check_vma(check_vma):
        yield


def is_ref(aval: object) -> bool:
    """Whether `aval` is the type of a mutable array."""
    return isinstance(aval, AbstractRef)


def is_token(aval: object) -> bool:
    """Whether `aval` is the type of a token, which only orders effects."""
    return isinstance(aval, core.AbstractToken)


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with the mutable arrays that it creates threaded through as values."""
    return discharge.discharge_state(jaxpr)


def bind(eqn: Equation, *arguments: Any) -> list[Any]:
    """Applies an equation's primitive to other arguments."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def has_derivative_rule(primitive: Any) -> bool:
    """Whether JAX can differentiate `primitive`."""
    return primitive in ad.primitive_jvps or primitive in ad.primitive_linearizations


def has_own_transpose(primitive: Any) -> bool:
    """Whether `primitive` is a linear solve, or another library's linear primitive."""
    rule = ad.primitive_transposes.get(primitive)
    while isinstance(rule, functools.partial):
        rule = rule.func
    return primitive.name == "custom_linear_solve" or (rule is not None and not rule.__module__.startswith("jax."))


def forget_forward_rule(eqn: Equation) -> None:
    """Clears a `custom_vjp`'s memo, which holds many traces but the residuals' structure of the last one only.

    Otherwise our traces would spoil each other, and the user's later ones.
    """
    thunk = eqn.params.get("fwd_jaxpr_thunk")
    if thunk is not None:
        inspect.getclosurevars(thunk.f).nonlocals.get("cells", {}).clear()


def definitions(primitive: Any) -> list[Callable[..., Any]]:
    """Functions of (*inputs, **params) that may compute `primitive` from other primitives, the likeliest first."""
    found = [_hidden_definition(primitive.name), _lowered_function(primitive)]
    if "to_lojax" in vars(primitive):
        found.append(primitive.to_lojax)
    return [function for function in (*found, vars(primitive).get("impl")) if function]


def _hidden_definition(name: str) -> Callable[..., Any] | None:
    if name not in _HIDDEN_DEFINITIONS:
        return None
    module, attribute, extra = _HIDDEN_DEFINITIONS[name]
    function = getattr(importlib.import_module(f"jax.{module}"), attribute, None)
    if function is None:
        return None
    accepted = inspect.signature(function).parameters
    return lambda *inputs, **params: function(
        *inputs, **extra, **{key: value for key, value in params.items() if key in accepted or value is not None}
    )


def _lowered_function(primitive: Any) -> Callable[..., Any] | None:
    entry = mlir._platform_specific_lowerings["cpu"].get(primitive) or mlir._lowerings.get(primitive)
    rule: Any = entry and entry.rule
    if isinstance(rule, functools.partial) and getattr(rule.func, "__name__", "") in _WRAPPING_LOWERINGS:
        return functools.partial(_in_float32, rule.args[0])
    if getattr(rule, "__qualname__", "").startswith("lower_fun."):
        function: Callable[..., Any] = inspect.getclosurevars(rule).nonlocals["fun"]
        return function
    return None


def _in_float32(function: Callable[..., Any], *inputs: Any, **params: Any) -> Any:
    dtype, operands = inputs[0].dtype, jax.numpy.broadcast_arrays(*inputs)
    return function(*(x.astype("float32") if dtype.itemsize < 4 else x for x in operands)).astype(dtype)


def key_implementation(dtype: Any) -> Any:
    """The PRNG behind a key dtype. It has a `name` and a `key_shape`."""
    return dtype._impl


def key_dtype_named(name: str) -> Any:
    """JAX's dtype for keys of the named PRNG."""
    return prng.KeyTy(prng.prngs[name])


def on_key_data(name: str, impl: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    """What a `random_*` or `raw_bits` primitive computes, with uint32 data in place of keys."""
    params = {key: value for key, value in params.items() if key not in ("out_sharding", "impl")}

    def shape_of(data: Any) -> Any:
        return data.shape[: data.ndim - len(impl.key_shape)]

    if name == "random_seed":
        return lambda seeds: prng.random_seed_impl_base(seeds, impl=impl)
    if name == "random_fold_in":
        return lambda data, messages: prng.random_fold_in_impl_base(impl, data, messages, shape_of(data))
    base = getattr(prng, f"{name}_impl_base")
    return lambda data: base(impl, data, len(shape_of(data)), **params)


def has_default_random_bits() -> bool:
    """Whether `jax.random` is configured as it will be where the emitted code runs."""
    values = jax.config.values
    return bool(values.get("jax_threefry_partitionable", True)) and not values.get("jax_random_seed_offset")


def jit_static_arguments(function: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names of the arguments that are static in `function`, if `jax.jit` made it."""
    info = getattr(function, "_jit_info", None)
    return tuple(getattr(info, "static_argnums", ())), tuple(getattr(info, "static_argnames", ()))


def size_constraints(size: Any) -> list[tuple[str, str, bool]]:
    """The constraints in a symbolic size's scope: the user's text, its left side less its right, and if it is `==`."""
    return [(each.debug_str, str(each.diff), each.cmp.name == "EQ") for each in size.scope._explicit_constraints]

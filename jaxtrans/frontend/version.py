"""All that differs between versions of JAX, and every use of its private names.

A private name is looked up when it is needed, so a JAX without it loses that one feature.
"""

import contextlib
import dataclasses
import functools
import inspect
import operator
import os
import pkgutil
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as core
from jax.extend import linear_util
from jax.interpreters import ad

from jaxtrans.errors import UnsupportedError

TESTED = ("0.10.2", "0.12.2")

Jaxpr = Any
"""A jaxpr with its constants: a `ClosedJaxpr` in JAX 0.10, a `Jaxpr` later."""

Equation = Any

PMAP_AXIS = "_internal_pmap_axis_name"
"""What `pmap` calls its axis if the user does not name it."""
_PMAP_FILE = os.path.join(os.path.dirname(jax.__file__), "_src", "pmap.py")
_NO_CHANGE = contextlib.nullcontext()
_partitionable: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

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


class MissingInternalError(UnsupportedError):
    """The installed JAX lacks a private name."""

    def __init__(self, feature: str, name: str) -> None:
        super().__init__(
            f"{feature}, for which jaxtrans needs {name}; JAX {jax.__version__} does not have it, "
            f"unlike the tested versions, {' and '.join(TESTED)}"
        )


def _private(path: str, feature: str) -> Any:
    """`module:attribute` inside `jax._src`."""
    try:
        return pkgutil.resolve_name(f"jax._src.{path}")
    except (ImportError, AttributeError):
        raise MissingInternalError(feature, f"jax._src.{path.replace(':', '.')}") from None


def _attribute(owner: object, path: str, feature: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise MissingInternalError(feature, f"{type(owner).__name__}.{path}") from None


def closed(jaxpr: Any, consts: Sequence[Any] = ()) -> Jaxpr:
    """A jaxpr that may lack its constants, as one that has them."""
    return jaxpr if hasattr(jaxpr, "consts") and not consts else core.ClosedJaxpr(jaxpr, consts)


def opened(jaxpr: Any) -> Any:
    """The part of a jaxpr that has its variables and equations."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def is_jaxpr(value: object) -> bool:
    """With or without its constants."""
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def with_equations(jaxpr: Any, equations: Sequence[Equation]) -> Any:
    """`jaxpr` with another body. It keeps its constants, if it has them."""
    inner = opened(jaxpr).replace(eqns=list(equations))
    return inner if isinstance(jaxpr, core.Jaxpr) else core.ClosedJaxpr(inner, jaxpr.consts)


def excerpt(
    jaxpr: Any,
    constants: Mapping[Any, Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    equations: Sequence[Equation],
) -> Jaxpr:
    """Some equations of `jaxpr` that have no effects, as a jaxpr of their own. `constants` are by variable."""
    info = jaxpr.debug_info.with_unknown_names()
    inner = core.Jaxpr(list(constants), list(inputs), list(outputs), list(equations), debug_info=info)
    return core.ClosedJaxpr(inner, list(constants.values()))


def wrap_jit_lowering(wrapper: Callable[..., Any]) -> None:
    """Has JAX lower each nested `jit` by `wrapper(its own rule, context, *operands, **params)`."""
    rules = _private("interpreters.mlir:_lowerings", "jaxtrans.jit")
    own = rules[core.primitives.jit_p]
    rules[core.primitives.jit_p] = dataclasses.replace(own, rule=functools.partial(wrapper, own.rule))


def outside_meshes() -> contextlib.AbstractContextManager[object]:
    """What is traced in this block has plain types, even under `jax.set_mesh` or inside a `shard_map`."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def is_pmap(jaxpr: Any) -> bool:
    """Whether `jaxpr` is that of the `jit` or of the `shard_map` which `pmap` puts around the user's function."""
    return bool(jaxpr.debug_info.func_filename == _PMAP_FILE)


@contextlib.contextmanager
def inside_map(mesh: Any, axes: Any, check_vma: bool) -> Iterator[None]:
    """What is traced in this block may use the values and the axes of a `shard_map`'s body."""
    names = ("shard_map:_as_manual_mesh", "shard_map:_extend_axis_env", "config:_check_vma")
    as_manual, with_axes, checking = (_private(name, "pmap or shard_map") for name in names)
    with with_axes(mesh, axes), jax.sharding.use_abstract_mesh(as_manual(mesh, axes)), checking(check_vma):
        yield


def is_ref(aval: object) -> bool:
    """Whether `aval` is the type of a mutable array."""
    return isinstance(aval, jax.ref.AbstractRef)


def is_token(aval: object) -> bool:
    """Whether `aval` is the type of a token, which only orders effects."""
    return isinstance(aval, core.AbstractToken)


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with the mutable arrays that it creates threaded through as values."""
    return _private("state.discharge:discharge_state", "a mutable array (jax.Ref)")(jaxpr)


def context_of(eqn: Equation) -> contextlib.AbstractContextManager[object]:
    """Sets what JAX consults when it lowers `eqn`, and recorded beside it: only the way of making random bits."""
    if eqn.ctx not in _partitionable:
        with eqn.ctx.manager:
            _partitionable[eqn.ctx] = jax.threefry_partitionable.value
    wanted = _partitionable[eqn.ctx]
    return _NO_CHANGE if wanted == jax.threefry_partitionable.value else jax.threefry_partitionable(wanted)


def bind(eqn: Equation, *arguments: Any) -> list[Any]:
    """Applies an equation's primitive to other arguments."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def has_derivative_rule(primitive: Any) -> bool:
    """Whether JAX can differentiate `primitive`."""
    return primitive in ad.primitive_jvps or primitive in _private(
        "interpreters.ad:primitive_linearizations", f"the derivative of {primitive.name}"
    )


def has_own_transpose(primitive: Any) -> bool:
    """Whether `primitive` is a linear solve, or another library's linear primitive."""
    rule = ad.primitive_transposes.get(primitive)
    while isinstance(rule, functools.partial):
        rule = rule.func
    return primitive.name == "custom_linear_solve" or (rule is not None and not rule.__module__.startswith("jax."))


@contextlib.contextmanager
def with_own_forward_rule(eqn: Equation) -> Iterator[Equation]:
    """`eqn`, for differentiating it once, without the memo that a `custom_vjp` shares with the user's own traces.

    JAX 0.10 remembers many traces of a forward rule but the residuals' structure of the last one only. So ours bypass
    the memo, and the user's last one is then made again.
    """
    thunk = eqn.params.get("fwd_jaxpr_thunk")
    memo = inspect.getclosurevars(thunk.f).nonlocals if thunk and inspect.isfunction(thunk.f) else {}
    if not memo.keys() >= {"fn", "cells", "sentinel"}:
        yield eqn
        return

    def forward(*perturbed: bool) -> Any:
        with core.set_current_trace(None):
            return memo["fn"](*perturbed)

    try:
        yield eqn.replace(
            params={**eqn.params, "fwd_jaxpr_thunk": linear_util.wrap_init(forward, debug_info=thunk.debug_info)}
        )
    finally:
        for perturbed in list(memo["cells"])[-1:]:
            forward(*perturbed)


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
    try:
        function = pkgutil.resolve_name(f"jax.{module}:{attribute}")
    except (ImportError, AttributeError):  # Some versions need none.
        return None
    accepted = inspect.signature(function).parameters
    return lambda *inputs, **params: function(
        *inputs, **extra, **{key: value for key, value in params.items() if key in accepted or value is not None}
    )


def _lowered_function(primitive: Any) -> Callable[..., Any] | None:
    names = ("_platform_specific_lowerings", "_lowerings")
    by_platform, general = (_private(f"interpreters.mlir:{name}", f"the primitive {primitive.name}") for name in names)
    entry = by_platform["cpu"].get(primitive) or general.get(primitive)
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
    return _attribute(dtype, "_impl", "a PRNG key")


def key_dtype_named(name: str) -> Any:
    """JAX's dtype for keys of the named PRNG."""
    return jax.random.key_dtype(name)


def on_key_data(name: str, impl: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
    """What a `random_*` or `raw_bits` primitive computes, with uint32 data in place of keys."""
    params = {key: value for key, value in params.items() if key not in ("out_sharding", "impl")}

    def shape_of(data: Any) -> Any:
        return data.shape[: data.ndim - len(impl.key_shape)]

    base = _private(f"random.prng:{name}_impl_base", f"the primitive {name}")
    if name == "random_seed":
        return lambda seeds: base(seeds, impl=impl)
    if name == "random_fold_in":
        return lambda data, messages: base(impl, data, messages, shape_of(data))
    return lambda data: base(impl, data, len(shape_of(data)), **params)


def jit_static_arguments(function: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and names of the arguments that are static in `function`, if `jax.jit` made it."""
    info = getattr(function, "_jit_info", None)
    return tuple(getattr(info, "static_argnums", ())), tuple(getattr(info, "static_argnames", ()))


def size_constraints(size: Any) -> list[tuple[str, str, bool]]:
    """The constraints in a symbolic size's scope: the user's text, its left side less its right, and if it is `==`."""
    constraints = _attribute(size.scope, "_explicit_constraints", "a symbolic size")
    return [(each.debug_str, str(each.diff), each.cmp.name == "EQ") for each in constraints]

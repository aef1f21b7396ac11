"""Recognizes calls of public JAX functions, so that they can be printed as such.

A name only suggests a candidate. It counts once the public function traces to the very same equation.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.rule import Step
from jaxtrans.frontend.settings import has_default_random_bits
from jaxtrans.frontend.values import trace, type_of
from jaxtrans.ir import Value
from jaxtrans.ir import attrs as a

_Keywords = dict[str, object]


@dataclass(frozen=True)
class _Idiom:
    path: str
    guesses: Callable[[Step], list[_Keywords]] = lambda step: [{}]
    """The static arguments that the call may have had."""
    input_keywords: tuple[str, ...] = ()


def _like_result(step: Step) -> list[_Keywords]:
    return [{"shape": step.type.shape, "dtype": step.type.dtype}]


def _shape(step: Step) -> list[_Keywords]:
    return [{"shape": step.type.shape}]


def _any_axis(step: Step) -> list[_Keywords]:
    return [{}, *(_Keywords(axis=axis) for axis in range(len(step.inputs[0].shape)))]


def _reduced_axes(step: Step) -> list[_Keywords]:
    axes = [{}, *({"axis": axis} for axis in range(-1, len(step.inputs[0].shape)))]
    return [{**axis, **kept} for axis in axes for kept in ({}, {"keepdims": True})]


def _differences(step: Step) -> list[_Keywords]:
    orders = [
        (axis, old - new) for axis, (old, new) in enumerate(zip(step.inputs[0].shape, step.type.shape)) if old != new
    ]
    return [{"n": n} if axis == len(step.type.shape) - 1 else {"n": n, "axis": axis} for axis, n in orders]


def _any_side(step: Step) -> list[_Keywords]:
    return [{}, {"side": "right"}]


def _each(module: str, names: str, *details: Any, prefix: str = "") -> dict[str, _Idiom]:
    return {prefix + name: _Idiom(f"{module}.{name}", *details) for name in names.split()}


# By the name that the function has in a jaxpr.
_IDIOMS: dict[str, _Idiom] = {
    **_each("jax.nn", "relu relu6 softplus silu elu selu celu leaky_relu log_sigmoid soft_sign mish hard_tanh"),
    **_each("jax.nn", "log_softmax", _any_axis),
    **_each("jax.nn", "softmax", _any_axis, prefix="_"),
    **_each("jax.numpy", "logaddexp logaddexp2 hypot floor_divide remainder sinc cross kron trunc outer tril triu"),
    **_each("jax.numpy", "argsort", _any_axis),
    **_each("jax.numpy", "median", _reduced_axes),
    **_each("jax.numpy", "var std", _reduced_axes, ("ddof",), prefix="_"),
    **_each("jax.numpy", "cov corrcoef trace"),
    **_each("jax.numpy", "interp", prefix="_"),
    **_each("jax.numpy", "diff", _differences),
    **_each("jax.numpy", "quantile percentile", _reduced_axes),
    **_each("jax.numpy", "searchsorted", _any_side),
    **_each("jax.numpy.linalg", "solve inv"),
    **_each("jax.scipy.special", "logit xlogy xlog1py log_ndtr"),
    **_each("jax.random", "normal exponential cauchy laplace logistic", _like_result, prefix="_"),
    **_each("jax.random", "uniform randint", _like_result, ("minval", "maxval"), prefix="_"),
    **_each("jax.random", "bernoulli", _shape, prefix="_"),
    **_each("jax.random", "gamma truncated_normal poisson", _like_result, prefix="_"),
    "_det": _Idiom("jax.numpy.linalg.det"),
    "_logaddexp": _Idiom("jax.numpy.logaddexp"),
}

# Other libraries agree with JAX on these only for arrays of one usual dtype that are not empty.
_ON_PLAIN_NUMBERS = {f"jax.numpy.{name}" for name in "median var std cov diff searchsorted interp".split()}
_ON_PLAIN_NUMBERS |= {
    "jax.numpy.logaddexp",
    *(f"jax.nn.{name}" for name in "relu silu softplus softmax log_softmax".split()),
}
_USUAL_DTYPES = ("float32", "float64", "int32", "int64")


def recognize(step: Step, name: str) -> Sequence[Value] | None:
    """The results of a `library` op for this call, if the backend wants one and the call is a public function's."""
    idiom = _IDIOMS.get(name)
    if idiom is None or not step.translator.wants(idiom.path) or not step.inputs:
        return None
    if not step.translator.traces_jax and idiom.path in _ON_PLAIN_NUMBERS and not _has_plain_numbers(step, idiom):
        return None
    if idiom.path.startswith("jax.random") and not has_default_random_bits():
        return None
    if not all(value.type.is_static for value in step.inputs) and idiom.guesses in (_like_result, _shape):
        return None
    callee = _callee(step.eqn)
    key = ("idiom", id(callee.eqns))
    if key not in step.translator.memo:
        found = next((guess for guess in idiom.guesses(step) if _is_same_call(step, idiom, guess)), None)
        step.translator.memo[key] = callee, found
    keywords = step.translator.memo[key][1]
    if keywords is None:
        return None
    inputs, input_keywords = _without_defaults(step, idiom)
    return step.emit("library", a.Library(idiom.path, tuple(keywords.items()), input_keywords), inputs)


def _has_plain_numbers(step: Step, idiom: _Idiom) -> bool:
    arrays = step.inputs[: len(step.inputs) - len(idiom.input_keywords)]
    return all(x.dtype is arrays[0].dtype and x.dtype.name in _USUAL_DTYPES and 0 not in x.shape for x in arrays)


def _callee(eqn: version.Equation) -> Any:
    return version.opened(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])


def _is_same_call(step: Step, idiom: _Idiom, keywords: _Keywords) -> bool:
    def call(*inputs: Any, **keywords: Any) -> Any:
        count = len(inputs) - len(idiom.input_keywords)
        return pkgutil.resolve_name(idiom.path)(
            *inputs[:count], **dict(zip(idiom.input_keywords, inputs[count:])), **keywords
        )

    static = {key: getattr(value, "numpy", value) for key, value in keywords.items()}
    try:
        again = version.opened(step.retrace(functools.partial(call, **static)))
        # Emitted code has no weak types, and must get the same types without them.
        strong = trace(call, [value.type for value in step.inputs], keywords, x64=jax.config.read("jax_enable_x64"))
    except (TypeError, ValueError, IndexError):
        return False
    if strong is None or [type_of(aval) for aval in strong.out_avals] != step.types or len(again.eqns) != 1:
        return False
    (eqn,) = again.eqns
    if eqn.primitive is not step.eqn.primitive or list(eqn.invars) != list(again.invars):
        return False
    ours, theirs = _callee(eqn), _callee(step.eqn)
    same_source = ours.debug_info.func_src_info == theirs.debug_info.func_src_info
    return list(eqn.outvars) == list(again.outvars) and (ours is theirs or (same_source and str(ours) == str(theirs)))


def _without_defaults(step: Step, idiom: _Idiom) -> tuple[list[Value], tuple[str, ...]]:
    parameters = inspect.signature(pkgutil.resolve_name(idiom.path)).parameters
    count = len(step.inputs) - len(idiom.input_keywords)
    given = {
        keyword: value
        for keyword, value in zip(idiom.input_keywords, step.inputs[count:])
        if value.shape or not step.builder.is_all(value, parameters[keyword].default)
    }
    return [*step.inputs[:count], *given.values()], tuple(given)

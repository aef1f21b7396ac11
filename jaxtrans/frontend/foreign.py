"""Primitives without a rule, JAX's or another library's, are traced down to ones that have a rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive, jaxprs_in_params

from jaxtrans.errors import TranspileError
from jaxtrans.frontend import derivatives, version
from jaxtrans.frontend.names.stacks import Owner, owner_of
from jaxtrans.frontend.rules.rule import CannotTranslateError, Step
from jaxtrans.frontend.values import retrace, type_of
from jaxtrans.ir import Value

_LONGEST_REASON = 160
_REGISTERED: dict[str, Callable[..., Any]] = {}

# JAX's own primitives whose derivative is not that of their definition.
_OWN_DERIVATIVE = ("random_gamma", "call_hi_primitive", "linear_call", "remat_opt")


class _Definition(NamedTuple):
    function: Callable[..., Any]
    jaxpr: version.Jaxpr


class _BadDecompositionError(Exception):
    """What is wrong with one that the user registered."""


def register_decomposition(primitive: Any, function: Callable[..., Any]) -> None:
    """Says how to translate a primitive, given as itself or by name, in all later programs.

    `function(*inputs, **params)` is written in jax.numpy, and returns what the primitive returns.
    """
    name = primitive.name if isinstance(primitive, Primitive) else primitive
    if not isinstance(name, str) or not callable(function):
        raise TranspileError("register_decomposition takes a primitive or its name, and a function")
    _REGISTERED[name] = function


def is_registered(name: str) -> bool:
    """Whether the user has given a decomposition for the primitive."""
    return name in _REGISTERED


def translate(step: Step) -> Sequence[Value]:
    """Adds the ops of the first definition of the equation's primitive that traces to the right types."""
    primitive = step.eqn.primitive
    name = primitive.name
    if step.eqn.effects and name not in _REGISTERED and name != "call_hi_primitive":
        raise CannotTranslateError(f"the primitive {name}, which has side effects")
    reasons: list[str] = []
    try:
        definition = _first_definition(step.eqn, reasons)
    except _BadDecompositionError as error:
        raise TranspileError(f"{step.builder.span}: the decomposition of {name} {error}") from error.__cause__
    if definition is None:
        if reasons and not all(value.type.is_static for value in step.inputs):
            raise CannotTranslateError(f"the primitive {name} on symbolic sizes ({reasons[0]})")
        raise CannotTranslateError(f"the primitive {name}; jaxtrans.register_decomposition can define it")
    if _has_own_derivative(primitive, definition.function):
        kept = derivatives.call_with_rule(step, name, definition.jaxpr, _is_reverse_only(step))
        if kept is not None:
            return kept
    return step.translator.inline(definition.jaxpr, step.inputs, fixed_span=True)


def traced_definition(eqn: version.Equation) -> version.Jaxpr | None:
    """The jaxpr that `translate` would put in the equation's place, if there is one."""
    try:
        definition = _first_definition(eqn, [])
    except (_BadDecompositionError, version.MissingInternalError):
        return None
    return definition and definition.jaxpr


def _first_definition(eqn: version.Equation, reasons: list[str]) -> _Definition | None:
    """Adds to `reasons` why each definition before it did not trace."""
    name = eqn.primitive.name
    wanted = [type_of(variable.aval) for variable in eqn.outvars]
    for function in [_REGISTERED[name]] if name in _REGISTERED else version.definitions(eqn.primitive):
        try:
            jaxpr = retrace(functools.partial(_apply, function, eqn.params), [atom.aval for atom in eqn.invars])
        except Exception as error:  # A definition that needs concrete values may raise anything.
            if name in _REGISTERED:
                raise _BadDecompositionError(f"failed: {error}") from error
            reasons.append(str(error).partition("\n")[0][:_LONGEST_REASON])
            continue
        types = [type_of(aval) for aval in jaxpr.out_avals]
        if types != wanted and name in _REGISTERED:
            raise _BadDecompositionError(f"gives {types}, not {wanted}")
        if types == wanted and not _repeats(eqn, jaxpr):
            return _Definition(function, jaxpr)
    return None


def _apply(definition: Callable[..., Any], params: dict[str, Any], *inputs: Any) -> Any:
    return definition(*inputs, **params)


def _repeats(original: version.Equation, jaxpr: version.Jaxpr) -> bool:
    """Whether the definition only binds the primitive again. Real nesting, such as a solve inside a solve, is more."""
    eqns = version.opened(jaxpr).eqns
    if len(eqns) != 1:
        return False
    if eqns[0].primitive is original.primitive:
        return bool(str(eqns[0].params) == str(original.params))
    return any(_repeats(original, inner) for inner in jaxprs_in_params(eqns[0].params))


def _has_own_derivative(primitive: Any, definition: Callable[..., Any]) -> bool:
    if not version.has_derivative_rule(primitive):
        return False
    while isinstance(definition, functools.partial):
        definition = definition.func
    code = getattr(definition, "__code__", None)
    return primitive.name in _OWN_DERIVATIVE or code is None or owner_of(code.co_filename) is not Owner.MACHINERY


def _is_reverse_only(step: Step) -> bool:
    return step.eqn.primitive.name in ("call_hi_primitive", "remat_opt")

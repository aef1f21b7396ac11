"""Keeps custom derivative rules, for targets whose output is differentiated again.

A rule is recovered by letting JAX differentiate the one equation, which works the same for every way to define one.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxtrans.frontend import version
from jaxtrans.frontend.names.stacks import Owner, owner_of
from jaxtrans.frontend.rules.rule import Step
from jaxtrans.frontend.values import retrace
from jaxtrans.ir import OPS, CustomJvp, CustomVjp, Function, Global, NoDerivative, Region, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.equality import fingerprint

# Rules may bring in new rules without end. Those nested deeper only matter to derivatives of a higher order.
_DEEPEST_RULE = 2
_DEPTH = "rule depth"

# Equinox's bookkeeping, whose derivative is that of its definition wherever it has one.
_PLAIN = ("select_if_vmap", "maybe_set", "nonbatchable", "_nondifferentiable", "nondifferentiable_backward")


def _holds(jaxpr: version.Jaxpr, test: Callable[[Any], bool]) -> bool:
    eqns = version.opened(jaxpr).eqns
    return any(
        test(eqn.primitive) or any(_holds(inner, test) for inner in jaxprs_in_params(eqn.params)) for eqn in eqns
    )


def _cannot_be_transposed(body: version.Jaxpr, rule: version.Jaxpr) -> bool:
    """A solver is linear by its own transpose rule. Once it is expanded into loops and checks, JAX cannot see that."""
    solves = _holds(rule, lambda primitive: primitive.name not in _PLAIN and version.has_own_transpose(primitive))
    return solves and _holds(body, lambda primitive: primitive.name in ("while", "cond"))


def call_with_rule(step: Step, name: str, body: version.Jaxpr, reverse_only: bool) -> Sequence[Value] | None:
    """A call of `body` as a function with the equation's own derivative; None if the plain body is to be used."""
    translator = step.translator
    if not translator.keeps_rules or name in _PLAIN or not any(each.dtype.is_inexact for each in step.types):
        return None
    if reverse_only and translator.traces_jax and translator.is_in_while_loop:
        return None  # JAX cannot reverse the loop, so nothing can ask for the rule.
    places = [place for place, value in enumerate(step.inputs) if _can_vary(step, value)]
    if not places:
        return None
    depth, reverse_only = translator.memo.get(_DEPTH, 0), reverse_only or not translator.traces_jax
    try:
        rules, allowed = _trace_rules(step, places, reverse_only)
        if not reverse_only and _cannot_be_transposed(body, rules[0]):
            reverse_only = True
            rules, allowed = _trace_rules(step, places, reverse_only)
    except Exception as error:  # The user's rule may raise anything.
        return _call_without_derivative(step, name, body, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    region = translator.body(body, translator.parameters(body))
    identity = ("rule", name, fingerprint(region, translator.functions, {}), *map(_fingerprint, rules))
    if identity not in translator.memo:
        if depth >= _DEEPEST_RULE:
            return _call_without_derivative(step, name, body, "rules keep bringing in new rules")
        key = translator.memo[identity] = translator.reserve(name)
        derivative: CustomJvp | CustomVjp
        if reverse_only:
            derivative = CustomVjp(translator.reserve(f"{name}_fwd"), translator.reserve(f"{name}_bwd"))
        else:
            derivative = CustomJvp(translator.reserve(f"{name}_jvp"))
        translator.functions[key] = Function(name, region, derivative, _is_users(body))
        primals = region.params
        translator.memo[_DEPTH] = depth + 1
        for rule_key, rule in zip(derivative.functions, rules):
            params = [Value(param.type) for param in translator.parameters(rule)]
            if rule is rules[0]:
                tangents = [primal.name and f"{primal.name}_dot" for primal in primals if primal.dtype.is_inexact]
                for param, hint in zip(params, [*(primal.name for primal in primals), *tangents]):
                    param.name = hint
            rule_body = translator.function_body(params, partial(_inline_rule, step, rule))
            translator.functions[rule_key] = Function(rule_key.partition(".")[0], rule_body)
        translator.memo[_DEPTH] = depth
    if set(places) <= set(allowed) and _only_hands_on(
        translator.functions[translator.memo[identity]], translator.functions
    ):
        return None
    inputs = [_refusing(step, name, x) if k in places and k not in allowed else x for k, x in enumerate(step.inputs)]
    return step.builder.emit("call", inputs, step.types, a.Call(translator.memo[identity]))


def _only_hands_on(function: Function, functions: Mapping[str, Function]) -> bool:
    """Whether it returns some of its arguments, and its rule their tangents, as JAX would without one."""
    rule = functions.get(function.derivative.functions[0]) if isinstance(function.derivative, CustomJvp) else None
    params, results = function.body.params, function.body.results
    if rule is None or function.body.ops:
        return False
    tangents = dict(zip((x for x in params if x.dtype.is_inexact), rule.body.params[len(params) :]))
    expected = [tangents.get(x) for x in results if x.dtype.is_inexact]
    primals = dict(zip(params, rule.body.params))
    expected = [*(primals.get(x) for x in results), *expected]
    has_effect = any(OPS[op.name].has_effect for op in rule.body.walk())
    return not has_effect and expected == _origins(rule.body, functions)


def _origins(region: Region, functions: Mapping[str, Function]) -> list[Value]:
    """Its results, traced back through calls that only hand on arguments, such as a rule's call of its function."""
    given: dict[Value, Value] = {}
    for op in (op for op in region.ops if op.name == "call" and op.attrs.function in functions):
        callee = functions[op.attrs.function].body
        arguments = {param: given.get(x, x) for param, x in zip(callee.params, op.inputs)}
        given |= {y: arguments[result] for y, result in zip(op.outputs, callee.results) if result in arguments}
    return [given.get(y, y) for y in region.results]


def _is_users(body: version.Jaxpr) -> bool:
    return owner_of(version.opened(body).debug_info.func_filename or jax.__file__) is Owner.USER


def _can_vary(step: Step, value: Value) -> bool:
    source = step.builder.unbroadcast(value)
    return value.dtype.is_inexact and not (isinstance(source, Global) or step.builder.match(source, "stop_gradient"))


def _inline_rule(step: Step, rule: version.Jaxpr, *params: Value) -> list[Value]:
    return step.translator.inline(rule, params)


def _call_without_derivative(step: Step, name: str, body: version.Jaxpr, reason: str) -> Sequence[Value]:
    translator, depth = step.translator, step.translator.memo.get(_DEPTH, 0)
    order = f" of order {depth + 1} and above" if depth else ""
    message = f"{name} has no derivative{order} here, since its rule could not be translated ({reason})"
    region = translator.body(body, translator.parameters(body))
    identity = ("no rule", message, fingerprint(region, translator.functions, {}))
    if identity not in translator.memo:
        translator.memo[identity] = translator.define(Function(name, region, NoDerivative(message)))
    return step.emit("call", a.Call(translator.memo[identity]))


def _refusing(step: Step, name: str, x: Value) -> Value:
    """`x`, as an input by which the original cannot be differentiated either."""
    translator, identity = step.translator, ("refused input", name, x.type)
    if identity not in translator.memo:
        param, message = Value(x.type, "x"), f"{name} has no derivative by one of the values that it depends on"
        function = Function(f"fixed_for_{name}", Region((param,), (), (param,)), NoDerivative(message))
        translator.memo[identity] = translator.define(function)
    return step.builder.op("call", [x], x.type, a.Call(translator.memo[identity]))


def _fingerprint(jaxpr: version.Jaxpr) -> Hashable:
    def constants(each: Any) -> list[bytes]:
        found = [*getattr(each, "consts", ())]
        for eqn in version.opened(each).eqns:
            found += [atom.val for atom in eqn.invars if hasattr(atom, "val") and np.ndim(atom.val)]
            found += [data for param in eqn.params.values() if hasattr(param, "eqns") for data in constants(param)]
        return [item if isinstance(item, bytes) else _bytes(item) for item in found]

    return str(jaxpr), *constants(jaxpr)


def _bytes(array: Any) -> bytes:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _inexact(avals: Sequence[Any]) -> list[int]:
    return [place for place, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, np.inexact)]


def _trace_rules(step: Step, places: Sequence[int], reverse_only: bool) -> tuple[list[version.Jaxpr], Sequence[int]]:
    """The rules, and the inputs that they are for: those at `places` by which the original can be differentiated."""
    tracer = _trace_vjp if reverse_only else _trace_jvp
    try:
        return tracer(step, places), places
    except Exception:
        allowed = [place for place in places if len(places) > 1 and _traces(tracer, step, place)]
        if not allowed or len(allowed) == len(places):
            raise
    return tracer(step, allowed), allowed


def _traces(tracer: Callable[..., object], step: Step, place: int) -> bool:
    try:
        tracer(step, [place])
    except Exception:
        return False
    return True


def _function_of(eqn: version.Equation, primals: Sequence[Any], places: Sequence[int]) -> Callable[..., Any]:
    """The equation as a function of the inputs at `places`, giving (inexact outputs, all outputs)."""

    def function(*varied: Any) -> tuple[list[Any], list[Any]]:
        given = dict(zip(places, varied))
        outputs = version.bind(eqn, *(given.get(place, primal) for place, primal in enumerate(primals)))
        return [outputs[place] for place in _inexact([out.aval for out in eqn.outvars])], outputs

    return function


def _trace_jvp(step: Step, places: Sequence[int]) -> list[version.Jaxpr]:
    avals = [atom.aval for atom in step.eqn.invars]

    def rule(*arguments: Any) -> list[Any]:
        primals, given = arguments[: len(avals)], dict(zip(_inexact(avals), arguments[len(avals) :]))
        varied = [primals[place] for place in places], [given[place] for place in places]
        _, tangents, outputs = jax.jvp(_function_of(step.eqn, primals, places), *varied, has_aux=True)
        return [*outputs, *tangents]

    return [_checked(retrace(rule, avals + [avals[place] for place in _inexact(avals)]))]


def _trace_vjp(step: Step, places: Sequence[int]) -> list[version.Jaxpr]:
    avals = [atom.aval for atom in step.eqn.invars]
    structures: list[Any] = []

    def forward(*primals: Any) -> list[Any]:
        varied = [primals[place] for place in places]
        _, pullback, outputs = jax.vjp(_function_of(eqn, primals, places), *varied, has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return [*outputs, *residuals]

    def backward(*arguments: Any) -> list[Any]:
        count = structures[0].num_leaves
        given = dict(zip(places, jax.tree.unflatten(structures[0], arguments[:count])(list(arguments[count:]))))
        return [given[k] if k in given else jnp.zeros(avals[k].shape, avals[k].dtype) for k in _inexact(avals)]

    with version.with_own_forward_rule(step.eqn) as eqn:
        first = _checked(retrace(forward, avals))
        outputs, residuals = first.out_avals[: len(step.types)], first.out_avals[len(step.types) :]
        return [first, _checked(retrace(backward, [*residuals, *(outputs[place] for place in _inexact(outputs))]))]


def _checked(rule: version.Jaxpr) -> version.Jaxpr:
    if any(isinstance(const, jax.core.Tracer) for const in rule.consts):
        raise ValueError("it closes over a traced value")
    return rule

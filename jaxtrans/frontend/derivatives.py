"""Keeps custom derivative rules, for targets whose output is differentiated again.

A rule is recovered by letting JAX differentiate the one equation, which works the same for every way to define one.
"""

import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxtrans.frontend import version
from jaxtrans.frontend.rules import Step
from jaxtrans.frontend.values import retrace
from jaxtrans.ir import Constant, CustomJvp, CustomVjp, Function, Region, Value
from jaxtrans.ir import attrs as a

# Rules may bring in new rules without end. Those nested deeper only matter to derivatives of a higher order.
_DEEPEST_RULE = 2
_DEPTH = "rule depth"


def has_while(jaxpr: version.Jaxpr) -> bool:
    """Whether it holds a loop that JAX cannot run backwards, so that a forward rule would not give gradients."""
    return any(
        eqn.primitive.name == "while" or any(map(has_while, jaxprs_in_params(eqn.params)))
        for eqn in version.opened(jaxpr).eqns
    )


def call_with_rule(step: Step, name: str, body: version.Jaxpr, reverse_only: bool) -> Sequence[Value] | None:
    """A call of `body` as a function with the equation's own derivative; None if the plain body is to be used."""
    translator = step.translator
    varies = any(x.dtype.is_inexact and not isinstance(x, Constant) for x in step.inputs)
    if not (translator.traces_jax and varies and any(each.dtype.is_inexact for each in step.types)):
        return None
    depth = translator.memo.get(_DEPTH, 0)
    try:
        rules = _trace_vjp(step) if reverse_only else _trace_jvp(step)
    except Exception as error:  # The user's rule may raise anything.
        _warn(step, name, depth, f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        return None
    region = translator.body(body, translator.parameters(body))
    identity = ("rule", name, _structure(region, translator.functions, {}), *map(_fingerprint, rules))
    if identity not in translator.memo:
        if depth >= _DEEPEST_RULE:
            _warn(step, name, depth, "rules keep bringing in new rules")
            return None
        key = translator.memo[identity] = translator.reserve(name)
        derivative: CustomJvp | CustomVjp
        if reverse_only:
            derivative = CustomVjp(translator.reserve(f"{name}_fwd"), translator.reserve(f"{name}_bwd"))
        else:
            derivative = CustomJvp(translator.reserve(f"{name}_jvp"))
        translator.functions[key] = Function(name, region, derivative)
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
    return step.emit("call", a.Call(translator.memo[identity]))


def _inline_rule(step: Step, rule: version.Jaxpr, *params: Value) -> list[Value]:
    return step.translator.inline(rule, params)


def _structure(region: Region, functions: Mapping[str, Function], numbers: dict[Value, int]) -> Hashable:
    """Equal for regions that compute the same. A jaxpr's text would hide what a callback closes over."""

    def define(values: Sequence[Value]) -> Hashable:
        numbers.update(zip(values, itertools.count(len(numbers))))
        return tuple(value.type for value in values)

    def use(values: Sequence[Value]) -> Hashable:
        return tuple((x.type, x.array.tobytes()) if isinstance(x, Constant) else numbers[x] for x in values)

    parts = [define(region.params)]
    for op in region.ops:
        callee = functions[op.attrs.function] if op.name == "call" else None
        attrs = _structure(callee.body, functions, {}) if callee and not callee.derivative else repr(op.attrs)
        nested = tuple(_structure(inner, functions, numbers) for inner in op.regions)
        parts.append((op.name, attrs, use(op.inputs), nested, define(op.outputs)))
    return *parts, use(region.results)


def _warn(step: Step, name: str, depth: int, reason: str) -> None:
    order = f" of order {depth + 1} and above" if depth else ""
    warnings.warn(
        f"{step.builder.span}: the derivative rule of {name} cannot be kept ({reason}). "
        f"The emitted function gives the same values, but its derivatives{order} may differ.",
        stacklevel=2,
    )


def _fingerprint(jaxpr: version.Jaxpr) -> Hashable:
    def constants(each: Any) -> list[bytes]:
        found = [*getattr(each, "consts", ())]
        for eqn in version.opened(each).eqns:
            found += [atom.val for atom in eqn.invars if hasattr(atom, "val") and np.ndim(atom.val)]
            found += [data for param in eqn.params.values() if hasattr(param, "eqns") for data in constants(param)]
        return [item if isinstance(item, bytes) else _bytes(item) for item in found]

    return str(jaxpr), *constants(jaxpr)


def _bytes(array: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _inexact(avals: Sequence[Any]) -> list[int]:
    return [place for place, aval in enumerate(avals) if jax.dtypes.issubdtype(aval.dtype, np.inexact)]


def _of_inexact(step: Step, primals: Sequence[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The equation as a function of its inexact inputs, giving (inexact outputs, all outputs); and those inputs."""
    places = _inexact(primals)

    def function(*inexact: Any) -> tuple[list[Any], list[Any]]:
        given = dict(zip(places, inexact))
        outputs = version.bind(step.eqn, *(given.get(place, primal) for place, primal in enumerate(primals)))
        return [outputs[place] for place in _inexact([out.aval for out in step.eqn.outvars])], outputs

    return function, [primals[place] for place in places]


def _trace_jvp(step: Step) -> list[version.Jaxpr]:
    avals = [atom.aval for atom in step.eqn.invars]

    def rule(*arguments: Any) -> list[Any]:
        function, primals = _of_inexact(step, arguments[: len(avals)])
        _, tangents, outputs = jax.jvp(function, primals, list(arguments[len(avals) :]), has_aux=True)
        return [*outputs, *tangents]

    return [_checked(retrace(rule, avals + [avals[place] for place in _inexact(avals)]))]


def _trace_vjp(step: Step) -> list[version.Jaxpr]:
    structures = []

    def forward(*arguments: Any) -> list[Any]:
        function, primals = _of_inexact(step, arguments)
        _, pullback, outputs = jax.vjp(function, *primals, has_aux=True)
        residuals, structure = jax.tree.flatten(pullback)
        structures.append(structure)
        return [*outputs, *residuals]

    def backward(*arguments: Any) -> Any:
        count = structures[0].num_leaves
        return jax.tree.unflatten(structures[0], arguments[:count])(list(arguments[count:]))

    first = _checked(retrace(forward, [atom.aval for atom in step.eqn.invars]))
    outputs, residuals = first.out_avals[: len(step.types)], first.out_avals[len(step.types) :]
    return [first, _checked(retrace(backward, [*residuals, *(outputs[place] for place in _inexact(outputs))]))]


def _checked(rule: version.Jaxpr) -> version.Jaxpr:
    if any(isinstance(const, jax.core.Tracer) for const in rule.consts):
        raise ValueError("it closes over a traced value")
    return rule

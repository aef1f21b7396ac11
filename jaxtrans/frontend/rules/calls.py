"""Rules for primitives that call a jaxpr. They decide what stays a function."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxtrans.frontend import approximations, derivatives, idioms, version
from jaxtrans.frontend.jaxprs import equation_count, has_fixed_sizes
from jaxtrans.frontend.marks import Mark
from jaxtrans.frontend.names.stacks import Owner, owner_of
from jaxtrans.frontend.rules.rule import Results, Rule, Step
from jaxtrans.ir import Checkpoint, Function, Value
from jaxtrans.ir import attrs as a
from jaxtrans.simplify.simplifier import MaskKeeper, Verbatim

# A library's function with more equations stays a function.
_LARGEST_INLINED = 60


def _is_one_expression(step: Step, jaxpr: Any) -> bool:
    """JAX traces its own functions once, so their equations point at the first call, which may be another one."""
    spans = {step.translator.sources.span(eqn) for eqn in jaxpr.eqns[:1] + jaxpr.eqns[-1:]}
    return _owner(jaxpr) is Owner.MACHINERY and len(spans) <= 1


def _owner(jaxpr: Any) -> Owner:
    filename = jaxpr.debug_info.func_filename
    return owner_of(filename) if filename else Owner.MACHINERY


def _inline(step: Step, jaxpr: version.Jaxpr, inputs: Sequence[Value] | None = None) -> list[Value]:
    fixed_span = _is_one_expression(step, version.opened(jaxpr))
    return step.translator.inline(jaxpr, step.inputs if inputs is None else inputs, fixed_span=fixed_span)


def _call(step: Step, jaxpr: version.Jaxpr, name: str, checkpoint: Checkpoint | None = None) -> Results:
    translator, inner = step.translator, version.opened(jaxpr)
    key = ("function", id(inner.eqns), checkpoint)
    if key not in translator.memo:
        span = step.builder.span if _is_one_expression(step, inner) else None
        body = translator.body(jaxpr, translator.parameters(jaxpr), span=span)
        is_backward = bool(step.builder.span and step.builder.span.backward)
        own_name = f"{name}_backward" if is_backward else name
        defined = translator.define(Function(own_name, body, checkpoint, is_users=_owner(inner) is Owner.USER))
        is_differentiated = "jvp" in str(step.eqn.source_info.name_stack)
        if is_differentiated or not name.isidentifier() or _owner(inner) is Owner.LIBRARY:
            translator.incidental.add(defined)
        translator.memo[key] = jaxpr, defined
    return step.emit("call", a.Call(translator.memo[key][1]))


def _jit(step: Step, jaxpr: version.Jaxpr, name: str, **placement: object) -> Results:
    if isinstance(name, Mark):
        # The `jax.jit` around this call has the same name, and is the one that may stay a function.
        return step.translator.inline(jaxpr, step.inputs)
    if (known := idioms.recognize(step, name)) is not None:
        return known
    inner = version.opened(jaxpr)
    if version.is_pmap(inner):
        return step.translator.inline(jaxpr, step.inputs)
    is_worth_a_name = equation_count(step.translator.memo, inner) > (
        0 if _owner(inner) is Owner.USER else _LARGEST_INLINED
    )
    is_worth_a_name |= isinstance(step.builder, Verbatim)
    is_self_contained = not any(type(effect).__name__ == "NamedAxisEffect" for effect in inner.effects)
    if is_worth_a_name and is_self_contained and has_fixed_sizes(step.translator.memo, inner):
        return _call(step, jaxpr, name)
    return _inline(step, jaxpr)


def _checkpoint(step: Step, jaxpr: Any, prevent_cse: Any, differentiated: bool, policy: Any = None) -> Results:
    if not step.translator.traces_jax or not has_fixed_sizes(step.translator.memo, jaxpr):
        return _inline(step, jaxpr)
    if differentiated:
        # The barrier is what makes XLA recompute rather than keep the forward values.
        inputs, types = step.inputs, [value.type for value in step.inputs]
        return _inline(step, jaxpr, step.builder.emit("optimization_barrier", inputs, types) if prevent_cse else inputs)
    policies = jax.checkpoint_policies
    named = [name for name in dir(policies) if policy is not None and getattr(policies, name) is policy]
    return _call(step, jaxpr, jaxpr.debug_info.func_name, Checkpoint(named[-1] if named else None, bool(prevent_cse)))


def _custom_derivative(reverse_only: bool) -> Rule:
    def rule(step: Step, call_jaxpr: version.Jaxpr, **rules: object) -> Results:
        name = version.opened(call_jaxpr).debug_info.func_name
        is_jaxs = _owner(version.opened(call_jaxpr)) is Owner.MACHINERY
        if is_jaxs and step.translator.widens_approximations and (wide := approximations.in_float64(call_jaxpr)):
            return step.translator.inline(wide, step.inputs, fixed_span=True)
        if is_jaxs and name == "_softmax" and isinstance(step.builder, MaskKeeper):
            # Mending has to see its exponentials, and its rule only saves work.
            return _inline(step, call_jaxpr)
        if (known := idioms.recognize(step, name)) is not None:
            return known
        kept = derivatives.call_with_rule(step, name, call_jaxpr, reverse_only)
        return _inline(step, call_jaxpr) if kept is None else kept

    return rule


def _linear_solve(step: Step, const_lengths: Any, jaxprs: Any) -> Results:
    first = const_lengths.matvec + const_lengths.vecmat
    used = [*range(first, first + const_lengths.solve), *range(sum(const_lengths), len(step.inputs))]
    if step.translator.keeps_rules:
        solve = jaxpr_as_fun(jaxprs.solve)
        whole = step.retrace(lambda *inputs: solve(*(inputs[place] for place in used)))
        if (kept := derivatives.call_with_rule(step, "linear_solve", whole, reverse_only=False)) is not None:
            return kept
    return _inline(step, jaxprs.solve, [step.inputs[place] for place in used])


def _sparse_solve(step: Step, tol: float, reorder: int) -> Results:
    """JAX leaves this to SciPy, on which no target depends."""

    def solve_densely(data: Any, columns: Any, row_starts: Any, b: Any) -> Any:
        rows = jnp.searchsorted(row_starts, jnp.arange(len(data)), side="right") - 1
        return jnp.linalg.solve(jnp.zeros((len(b), len(b)), data.dtype).at[rows, columns].add(data), b)

    return step.expand(solve_densely, step.inputs)


def _plain_call(step: Step, **params: Any) -> Results:
    return _inline(step, params.get("call_jaxpr") or params["jaxpr"])


RULES: dict[str, Rule] = {
    "jit": _jit,
    "remat2": _checkpoint,
    "custom_jvp_call": _custom_derivative(reverse_only=False),
    "custom_vjp_call": _custom_derivative(reverse_only=True),
    "custom_linear_solve": _linear_solve,
    "spsolve": _sparse_solve,
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr", "composite"), _plain_call),
}

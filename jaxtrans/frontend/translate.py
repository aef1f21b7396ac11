"""Translates a jaxpr to the IR, equation by equation."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend import foreign, version
from jaxtrans.frontend.lifting import LiftedWeights
from jaxtrans.frontend.names.carries import name_loop_values, name_results
from jaxtrans.frontend.names.closures import ClosedOver
from jaxtrans.frontend.names.programs import leaf_name
from jaxtrans.frontend.rules.mpi import with_own_rank
from jaxtrans.frontend.rules.primitives import RULES
from jaxtrans.frontend.rules.rule import CannotTranslateError, Step, apply_rule
from jaxtrans.frontend.translator import Translator
from jaxtrans.frontend.values import type_of
from jaxtrans.frontend.weights import StoredArrays
from jaxtrans.ir import Builder, Function, Module, Op, Signature, Value, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.signature import leaf_paths
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import Simplifier, Verbatim


def translate(
    jaxpr: version.Jaxpr,
    name: str,
    signature: Signature,
    *,
    traces_jax: bool = False,
    has_autograd: bool = False,
    lifts_weights: bool = False,
    widens_approximations: bool = False,
    idioms: frozenset[str] = frozenset(),
    closed_over: ClosedOver | None = None,
    stored: StoredArrays | None = None,
    builder: type[Simplifier] = Simplifier,
) -> Module:
    """The simplified IR of `jaxpr`. What has no translation stays in it as an op that `legalize` reports."""
    translator = Translator(translate_equation, builder, traces_jax, idioms)
    translator.keeps_rules |= has_autograd
    translator.lifted = LiftedWeights(closed_over) if lifts_weights and closed_over else None
    translator.stored = stored
    translator.widens_approximations = widens_approximations
    translator.closed_over = None if lifts_weights else closed_over
    names: dict[int, str] = {}
    for parameter in signature.parameters:
        names |= {position: leaf_name(parameter.name, path) for position, path in leaf_paths(parameter.tree)}
    avals = [variable.aval for variable in version.opened(jaxpr).invars]
    if any(map(version.is_ref, avals)):
        raise UnsupportedError("a mutable array (jax.Ref) cannot be an argument; create it inside the function")
    params = [Value(type_of(aval), names[position]) for position, aval in enumerate(avals)]
    translator.names_in(version.opened(jaxpr), [param.name for param in params])
    main = Function(name, translator.body(jaxpr, params))
    name_loop_values(module := Module(main, signature, translator.functions))
    module = remove_dead_code(translator.lifted.lifted(module) if translator.lifted else module)
    ops = list(module.walk())
    if any(op.name == "guard" for op in ops):
        module = rewrite(module, _guard_to_check)
    calls = Counter(op.attrs.function for op in ops if op.name == "call")
    once = {
        module.functions[key]
        for key, count in calls.items()
        if count == 1
        and builder is not Verbatim
        and (key in translator.incidental or name.endswith(module.functions[key].name))
    }
    name_results(module := inline_calls(module, once.__contains__, builder))
    return with_own_rank(module)


def _guard_to_check(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    if op.name != "guard":
        return None
    b.emit("check", op.inputs[:2], [], op.attrs)
    return op.inputs[2:]


def translate_equation(translator: Translator, eqn: version.Equation, inputs: list[Value]) -> Sequence[Value]:
    """Adds the ops for one equation, by its rule if it has one."""
    step = Step(translator, translator.builder, eqn, inputs, [type_of(out.aval) for out in eqn.outvars])
    name = eqn.primitive.name
    try:
        is_known = name in RULES and not foreign.is_registered(name)
        with version.context_of(eqn):
            results = apply_rule(RULES[name], step) if is_known else foreign.translate(step)
    except (CannotTranslateError, version.MissingInternalError) as error:
        has_effect = bool(eqn.effects) or not step.types
        return step.emit("unsupported_effect" if has_effect else "unsupported", a.Refusal(str(error)))
    return [results] if isinstance(results, Value) else results

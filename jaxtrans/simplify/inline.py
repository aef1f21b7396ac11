"""Replaces calls by the bodies of their functions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Function, Module, Op, Span, Value
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier


def inline_calls(
    module: Module, should_inline: Callable[[Function], bool], builder: type[Simplifier] = Simplifier
) -> Module:
    """`module` with every call of the chosen functions inlined and simplified.

    `should_inline` is asked once for each function of `module`. A function with a derivative rule is never inlined.
    """
    chosen = {key for key, f in module.functions.items() if f.derivative is None and should_inline(f)}
    if not chosen:
        return module

    def rule(b: Builder, op: Op[Any], caller: Span | None = None) -> Sequence[Value] | None:
        if caller and op.span:
            b.span = op.span = op.span.as_called_from(caller)
        if op.name == "call" and op.attrs.function in chosen:
            return b.inline(module.callee(op).body, op.inputs, functools.partial(rule, caller=op.span))
        return None

    def expanded(function: Function) -> Function:
        return replace(function, body=builder().copy(function.body, rule))

    is_rule = {key for f in module.functions.values() if f.derivative for key in f.derivative.functions}
    functions = {key: expanded(f) for key, f in module.functions.items() if key not in chosen or key in is_rule}
    return remove_dead_code(replace(module, main=expanded(module.main), functions=functions))

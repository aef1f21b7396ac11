"""Gives a flat program the functions and the loops of the user's source again.

    a = tanh(x @ w0); b = tanh(a @ w1); c = tanh(b @ w2)      ->      for w in (w0, w1, w2): x = layer(w, x)

Call stacks only suggest where to look. Two pieces are merged if they have the same ops, wired in the same way, so the
program computes just what it did.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Function, Module, Op
from jaxtrans.passes.structure.functions import Outliner, without_small_functions
from jaxtrans.passes.structure.loops import Roller
from jaxtrans.passes.structure.patterns import Capabilities, Patterns
from jaxtrans.spmd.meshes import is_parallel

__all__ = ["Capabilities", "recover_structure"]

# The regions of other ops hold scalar functions.
_CONTROL_FLOW = ("cond", "for", "repeat", "scan", "while")


def recover_structure(module: Module, capabilities: Capabilities) -> Module:
    """`module` with calls and `repeat` ops. A program for several devices or ranks stays as it is."""
    if module.ranks or any(map(is_parallel, module.walk())):
        return module
    patterns = Patterns(module, capabilities)
    outliner, roller = Outliner(patterns), Roller(patterns)
    for step in (roller.over_leaves, outliner.repeated, roller.over_steps, outliner.large):
        module = _everywhere(module, patterns, step)
    return without_small_functions(module, patterns)


def _everywhere(module: Module, patterns: Patterns, step: Callable[[Any], Any]) -> Module:
    """Applies `step` to each region, the inner ones first. The functions that it makes go before their callers."""

    def visit(region: Any) -> Any:
        return step(replace(region, ops=tuple(map(nested, region.ops))))

    def nested(op: Op[Any]) -> Op[Any]:
        is_open = op.name in _CONTROL_FLOW and not getattr(op.attrs, "any_shape", False)
        if not is_open:
            return op
        with patterns.inside(op):
            return replace(op, regions=tuple(map(visit, op.regions)))

    functions: dict[str, Function] = {}

    def changed(function: Function) -> Function:
        known = len(patterns.functions)
        body = visit(function.body)
        functions.update(list(patterns.functions.items())[known:])
        return replace(function, body=body)

    for key, function in module.functions.items():
        functions[key] = patterns.functions[key] = changed(function)
    return replace(module, main=changed(module.main), functions=functions)

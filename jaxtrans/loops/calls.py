"""Decides which functions of a module become procedures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Function, Module, Op, Region, Value, Weight
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import typical
from jaxtrans.legalize.repeats import stack_lists
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.target import Target
from jaxtrans.loops.updates import Lineage, is_large
from jaxtrans.loops.write_backs import with_write_backs
from jaxtrans.simplify.inline import inline_calls

# A list is copied into one array only if it has at most this many pieces, as when a first step is peeled.
_MOST_STACKED_PIECES = 2


def with_procedures(module: Module, target: Target) -> Module:
    """`module` in which each `repeat` is a `for`, or else has one call as its region. Most other calls are gone."""
    # Before calls and loops are taken apart: a loop over the rows of an array shows best that they return to it.
    module = with_write_backs(module) if target.in_place else module
    has_state = target.in_place and _has_state(module)

    def keeps(loop: Op[a.Repeat], pieces: int) -> bool:
        has_weights = any(isinstance(item, Weight) for item in loop.inputs[loop.attrs.carries :])
        return target.choices and (
            has_weights or pieces > _MOST_STACKED_PIECES or (has_state and _may_update_items(loop))
        )

    module = stack_lists(module, float64=target.float64, keeps=keeps)
    if any(op.name == "repeat" for op in module.walk()):
        module = _with_steps_as_calls(module)
    calls = Counter(module.callee(op) for op in module.walk() if op.name == "call")
    kept = {module.callee(op.regions[0].ops[0]) for op in module.walk() if op.name == "repeat"}
    sizes: dict[Function, int] = {}
    for function in module.functions.values():
        ops = list(function.body.walk())
        callees = [module.callee(op) for op in ops if op.name == "call"]
        sizes[function] = len(ops) + sum(sizes[callee] for callee in callees if callee not in kept)
        values = (*function.body.params, *function.body.results)
        is_large = any(typical(value.type.size) > current_machine().large_array for value in values)
        least = current_machine().shared_array_function_ops if is_large else current_machine().shared_function_ops
        if calls[function] > 1 and sizes[function] >= least:
            kept.add(function)
    return inline_calls(module, lambda function: function not in kept)


def _has_state(module: Module) -> bool:
    """Whether a loop may update the items of a list in place, which it cannot do in a stacked copy."""
    loops = [op for op in module.walk() if op.name == "repeat"]
    if module.aliases or not loops:
        return bool(module.aliases)
    lineage = Lineage.of(module)
    return any(any(lineage.updated_items(loop)) for loop in loops)


def _may_update_items(loop: Op[a.Repeat]) -> bool:
    given = {item.type for item in loop.inputs[loop.attrs.carries :] if is_large(item)}
    return any(item.type in given for item in loop.outputs[loop.attrs.carries :])


def _with_steps_as_calls(module: Module) -> Module:
    functions: dict[str, Function] = {}

    def rule(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        if op.name != "repeat":
            return None
        (body,), key = op.regions, f"step/{len(functions)}"
        callees = [module.callee(inner).name for inner in body.ops if inner.name == "call"]
        name = callees[0] if len(callees) == 1 else "step_backward" if op.attrs.reverse else "step"
        functions[key] = Function(name, Builder().copy(Region((*body.params, *body.captures), body.ops, body.results)))
        outputs = tuple(Value(result.type, result.name) for result in body.results)
        call = Op("call", (*body.params, *body.captures), outputs, a.Call(key), (), op.span)
        return b.add(replace(op, regions=(Region(body.params, (call,), outputs),)))

    for key, function in module.functions.items():
        functions[key] = replace(function, body=Builder().copy(function.body, rule))
    return replace(module, main=replace(module.main, body=Builder().copy(module.main.body, rule)), functions=functions)

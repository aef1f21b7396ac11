"""Rules for branches and loops. They find `fori_loop` again in the scan or while that JAX makes of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Literal

from jaxtrans.frontend import version
from jaxtrans.frontend.rules.effects import error_messages
from jaxtrans.frontend.rules.rule import CannotTranslateError, Results, Rule, Step
from jaxtrans.frontend.values import dim_of
from jaxtrans.ir import Constant, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, I32


def _cpu_branch(platforms: Sequence[Sequence[str] | None]) -> int:
    named = [index for index, names in enumerate(platforms) if names and "cpu" in names]
    usable = named or [index for index, names in enumerate(platforms) if names is None]
    if not usable:
        raise CannotTranslateError("platform_dependent without a branch for the CPU")
    return usable[0]


def _cond(step: Step, branches: Sequence[Any], branches_platforms: Any = None) -> Results:
    b, translator, (index, *operands) = step.builder, step.translator, step.inputs
    if branches_platforms is not None:
        index = Constant(_cpu_branch(branches_platforms), I32)
    if isinstance(index, Constant):
        return translator.inline(branches[min(max(int(index.array), 0), len(branches) - 1)], operands)
    if (clamp := b.match(index, "clamp")) and b.is_all(clamp.inputs[0], 0):
        index = clamp.inputs[1] if b.is_all(clamp.inputs[2], len(branches) - 1) else index
    if (converted := b.match(index, "convert")) and converted.inputs[0].dtype is BOOL and len(branches) == 2:
        index = converted.inputs[0]
    if len(branches) == 2 and (error := error_messages(branches[1])):
        messages, which = error
        passed = translator.inline(branches[0], operands)
        failed = index if index.dtype is BOOL else b.elementwise("gt", index, 0)
        position = Constant(which.val, I32) if isinstance(which, Literal) else operands[which]
        return step.emit("guard", a.Messages(messages), [failed, position, *passed])
    return step.emit("cond", None, [index], [translator.region(branch, operands) for branch in branches])


def _increment(body: Any, variable: Any, result: Any) -> int | None:
    """The constant by which an integer carry grows in each step."""
    if variable.aval.shape or variable.aval.dtype not in ("int32", "int64"):
        return None
    for eqn in body.eqns:
        if eqn.primitive.name == "add" and eqn.outvars[0] is result and eqn.invars[0] is variable:
            return int(eqn.invars[1].val) if isinstance(eqn.invars[1], Literal) else None
    return None


def _counted_loop(
    step: Step, body: Region, position: int, initial: Sequence[Value], stop: Value, last: Value
) -> Results:
    """A `for` op from a loop whose carry at `position` counts up to `stop`, and ends as `last`."""

    def others(values: Sequence[Value]) -> tuple[Value, ...]:
        return (*values[:position], *values[position + 1 :])

    region = replace(body, params=(body.params[position], *others(body.params)), results=others(body.results))
    carries = others(initial)
    inputs = [initial[position], stop, *carries]
    outputs = step.builder.emit("for", inputs, [carry.type for carry in carries], a.For(), [region])
    return (*outputs[:position], last, *outputs[position:])


def _scan(
    step: Step,
    jaxpr: Any,
    length: Any,
    reverse: bool,
    unroll: int,
    num_consts: Any = None,
    num_carry: Any = None,
    ft_in: Any = None,
    ft_out: Any = None,
    linear: Any = None,
) -> Results:
    b, inner, steps = step.builder, version.opened(jaxpr), dim_of(length)
    constants, carries = version.scan_counts(step.eqn.params)
    captured, inputs = step.inputs[:constants], step.inputs[constants:]
    params = step.translator.parameters(jaxpr)[constants:]
    counters = []
    for position, (start, param) in enumerate(zip(inputs, params)):
        if position >= carries:
            b.note_range(param, b.range_of(start))
        elif isinstance(start, Constant) and isinstance(steps, int):
            by = _increment(inner, inner.invars[constants + position], inner.outvars[position])
            if by is not None and steps:
                ends = int(start.array), int(start.array) + by * (steps - 1)
                b.note_range(param, (min(ends), max(ends)))
                if by == 1 and param in b.ranges and ends[1] < 2 ** (param.dtype.bits - 1) - 1:
                    counters.append((position, Constant(ends[1] + 1, param.dtype)))
    body = b.region(params, lambda *params: step.translator.inline(jaxpr, [*captured, *params]))
    if counters and len(inputs) == len(step.types) == carries and unroll == 1:
        position, stop = counters[0]
        return _counted_loop(step, body, position, inputs, stop, stop)
    return step.emit("scan", a.Scan(steps, carries, bool(reverse), int(unroll)), inputs, [body])


def _while(step: Step, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> Results:
    b, translator, split = step.builder, step.translator, cond_nconsts + body_nconsts
    test = translator.region(cond_jaxpr, step.inputs[:cond_nconsts])
    was_in_loop, translator.is_in_while_loop = translator.is_in_while_loop, True
    body = translator.region(body_jaxpr, step.inputs[cond_nconsts:split])
    translator.is_in_while_loop = was_in_loop
    initial = step.inputs[split:]
    if test.results[0].shape:
        return _batched_while(step, test, body, initial)
    if len(test.ops) == 1 and (below := b.match(test.results[0], "lt")) and below.inputs[0] in test.params:
        position, stop, inner = test.params.index(below.inputs[0]), below.inputs[1], version.opened(body_jaxpr)
        if stop in test.params and body.results[test.params.index(stop)] is body.params[test.params.index(stop)]:
            stop = initial[test.params.index(stop)]
        counts = _increment(inner, inner.invars[body_nconsts + position], inner.outvars[position]) == 1
        if counts and stop not in test.params:
            return _counted_loop(step, body, position, initial, stop, b.elementwise("max", initial[position], stop))
    return step.emit("while", None, initial, [test, body])


def _batched_while(step: Step, test: Region, body: Region, initial: Sequence[Value]) -> Results:
    """Under vmap, a loop runs while any element goes on, and the finished elements keep their values."""
    b = step.builder

    def any_running(*carries: Value) -> list[Value]:
        (running,) = b.inline(test, carries)
        return [b.op("reduce_or", [running], Type((), BOOL), a.Axes(tuple(range(len(running.shape)))))]

    def advance(*carries: Value) -> list[Value]:
        (running,) = b.inline(test, carries)
        running.name = running.name or "running"
        masks = [b.reshape(running, running.shape + (1,) * (len(x.shape) - len(running.shape))) for x in carries]
        return [b.elementwise("where", *choice) for choice in zip(masks, b.inline(body, carries), carries)]

    regions = [b.region([Value(x.type, x.name) for x in body.params], build) for build in (any_running, advance)]
    return step.emit("while", None, initial, regions)


RULES: dict[str, Rule] = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "platform_index": lambda step, platforms: Constant(_cpu_branch(platforms), I32),
}

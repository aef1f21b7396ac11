"""Carries the user's names to values that JAX leaves without one: a loop's state, its saved rows, and results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Constant, Module, Op, Region, Span, Value, leaf_paths
from jaxtrans.naming import leaf_name

_LOOPS = ("for", "while", "scan")


def name_loop_values(module: Module) -> None:
    """Needs the loops as JAX made them, before dead carries are removed."""
    rows: dict[Value, str] = {}
    forward: dict[Span, list[Value]] = {}
    for op in module.walk():
        if op.name not in _LOOPS:
            continue
        body, carries = op.regions[-1], _carries(op)
        for param, result in zip(carries, body.results):
            if param.name is None and result.name and result in _descendants(body, param):
                param.name = result.name
        if op.span and op.span.backward:
            _name_cotangents(body, carries, forward.get(replace(op.span, backward=False), []))
        elif op.span:
            forward[op.span] = [param for param in carries if param.dtype.is_inexact]
        if op.name == "scan":
            _name_rows(op, rows)


def _carries(op: Op[Any]) -> Sequence[Value]:
    params = op.regions[-1].params
    return params[: op.attrs.carries] if op.name == "scan" else params[op.name == "for" :]


def _descendants(body: Region, param: Value) -> set[Value]:
    found = {param}
    for op in body.ops:
        if not found.isdisjoint(op.uses):
            found.update(op.outputs)
    return found


def _name_cotangents(body: Region, carries: Sequence[Value], primals: Sequence[Value]) -> None:
    """A transposed loop carries sums for its constants, and then a cotangent for each carry that was differentiated."""
    extra = len(carries) - len(primals)
    if extra < 0 or [value.type for value in carries[extra:]] != [value.type for value in primals]:
        return
    uses = Counter(value for op in body.ops for value in op.uses)
    added = {(value, op.outputs[0]) for op in body.ops if op.name in ("add", "sub") for value in op.inputs}
    are_sums = [uses[param] == 1 and (param, result) in added for param, result in zip(carries, body.results)]
    if all(are_sums[:extra]) and not any(are_sums[extra : extra + 1]):
        for cotangent, primal in zip(carries[extra:], primals):
            cotangent.name = cotangent.name or (primal.name and f"d_{primal.name}")


def _name_rows(op: Op[Any], rows: dict[Value, str]) -> None:
    (body,), count = op.regions, op.attrs.carries
    for stack, row in zip(op.inputs[count:], body.params[count:]):
        row.name = row.name or rows.get(stack)
    for stack, row in zip(op.outputs[count:], body.results[count:]):
        if row.name and not isinstance(row, Constant):
            rows[stack] = row.name
            stack.name = stack.name or f"{row.name}_rows"


def name_results(module: Module) -> None:
    """A result that needs a variable anyway is called after its key in the returned tree."""
    body = module.main.body
    params = {param.name: param.type for param in body.params}
    producers = {output: op for op in body.ops for output in op.outputs}
    used = {value for op in body.ops for value in op.uses}
    for position, path in leaf_paths(module.signature.result):
        value, has_key = body.results[position], any(isinstance(key, str) and key.isidentifier() for key in path)
        op = producers.get(value)
        if op and has_key and value.name is None and (op.regions or value in used):
            words = [key for key in path if isinstance(key, str)]
            is_like = (name := leaf_name("result", tuple(words))) in params and params[name] == value.type
            value.name = f"{'d' if op.span and op.span.backward else 'new'}_{name}" if is_like else name
            for param, output in zip(_carries(op) if op.name in _LOOPS else (), op.outputs):
                param.name = param.name or (value.name if output is value else None)

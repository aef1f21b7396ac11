"""Carries the user's names to values that JAX leaves without one: a loop's state, its saved rows, and results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.frontend.names.programs import leaf_name
from jaxtrans.ir import Global, Module, Op, Region, Span, Type, Value, leaf_paths
from jaxtrans.ir.roles import role_name

_Primals = list[tuple[str | None, Type]]

_LOOPS = ("for", "while", "scan")


def name_loop_values(module: Module) -> None:
    """Needs the loops as JAX made them, before dead carries are removed."""
    rows: dict[Value, str] = {}
    forward: dict[Span, _Primals] = {}
    residuals = {x for op in module.walk() if op.name == "scan" and op.span and op.span.backward for x in op.inputs}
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
            primals = [(param.name, param.type) for param in carries if param.dtype.is_inexact]
            # One helper may make several different loops.
            forward[op.span] = primals if forward.get(op.span, primals) == primals else []
        if op.name == "scan":
            _name_rows(op, rows, residuals)


def _carries(op: Op[Any]) -> Sequence[Value]:
    params = op.regions[-1].params
    if op.name == "scan":
        return params[: op.attrs.carries]
    return params[1:] if op.name == "for" else params


def _descendants(body: Region, param: Value) -> set[Value]:
    found = {param}
    for op in body.ops:
        if not found.isdisjoint(op.uses):
            found.update(op.outputs)
    return found


def _name_cotangents(body: Region, carries: Sequence[Value], primals: _Primals) -> None:
    """A transposed loop carries sums for its constants, and then a cotangent for each carry that was differentiated."""
    extra = len(carries) - len(primals)
    if extra < 0 or [value.type for value in carries[extra:]] != [type_ for _, type_ in primals]:
        return
    are_sums = [_is_sum(body, param, result) for param, result in zip(carries[: extra + 1], body.results)]
    if all(are_sums[:extra]) and not any(are_sums[extra:]):
        for cotangent, (name, _) in zip(carries[extra:], primals):
            cotangent.name = cotangent.name or (name and f"d_{name}")


def _is_sum(body: Region, param: Value, result: Value) -> bool:
    """Whether the carry is only ever added to."""
    reached = _descendants(body, param)
    users = (op for op in body.ops if not reached.isdisjoint(op.uses))
    return all(op.name in ("add", "sub") for op in users) and reached.intersection(body.results) == {result}


def _name_rows(op: Op[Any], rows: dict[Value, str], residuals: set[Value]) -> None:
    (body,), count = op.regions, op.attrs.carries
    producers = {output: inner for inner in body.ops for output in inner.outputs}
    for stack, row in zip(op.inputs[count:], body.params[count:]):
        row.name = row.name or rows.get(stack)
    for stack, row in zip(op.outputs[count:], body.results[count:]):
        if stack in residuals and row in producers:
            row.name = row.name or role_name(producers[row])
        if row.name and not isinstance(row, Global):
            rows[stack] = row.name
            stack.name = stack.name or f"{row.name}_rows"


def name_results(module: Module) -> None:
    """A result that needs a variable anyway is called after its key in the returned tree, or after its gradient."""
    body = module.main.body
    params = {param.name: param.type for param in body.params}
    producers = {output: op for op in body.ops for output in op.outputs}
    used = {value for op in body.ops for value in op.uses}
    keys = {
        position: tuple(key for key in path if isinstance(key, str) and key.isidentifier())
        for position, path in leaf_paths(module.signature.result)
    }
    counts = Counter(leaf_name("", words) for words in keys.values())
    for position, words in keys.items():
        value, name = body.results[position], leaf_name("", words)
        op = producers.get(value)
        if op and name and counts[name] == 1 and value.name is None and (op.regions or value in used):
            is_like = params.get(name) == value.type
            value.name = f"{'d' if op.span and op.span.backward else 'new'}_{name}" if is_like else name
            _name_carry_of(value, op)
    for position, name in module.signature.result_names.items():
        value = body.results[position]
        if (op := producers.get(value)) and op.name in _LOOPS and value.name is None:
            value.name = name
            _name_carry_of(value, op)


def _name_carry_of(value: Value, op: Op[Any]) -> None:
    for param, output in zip(_carries(op) if op.name in _LOOPS else (), op.outputs):
        param.name = param.name or (value.name if output is value else None)

"""Decides which `parallel_for` loops are worth threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtrans.ir import OPS, Builder, Function, Module, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import VIEWS
from jaxtrans.ir.work import regions_run, runs, work
from jaxtrans.legalize.expansions import EXPANSIONS
from jaxtrans.spmd.meshes import reaches


@dataclass(frozen=True)
class Cost:
    """Roughly what a region takes."""

    ops: int = 0
    work: int = 0
    """In simple operations on one element, such as additions."""


def plan_threads(module: Module, is_worth_threads: Callable[[Cost], bool]) -> Module:
    """`module` in which each `parallel_for` is done without threads, or else has a single `call` as its region.

    `is_worth_threads` is asked about one shard. Shards that print are never run at the same time.
    """
    if not any(op.name == "parallel_for" for op in module.walk()):
        return module
    functions: dict[str, Function] = {}
    known: dict[str, Function] = dict(module.functions)
    current = replace(module, functions=known)

    def rule(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        if op.name != "parallel_for":
            return None
        (body,) = op.regions
        prints = reaches(current, op, lambda inner: inner.name == "print")
        if op.attrs.length == 1 or prints or not is_worth_threads(_cost(current, body)):
            is_plain = all(OPS[inner.name].elementwise or inner.name == "reshape" for inner in body.ops)
            return _all_at_once(b, op) if is_plain else EXPANSIONS["scan"](b, op)
        key = f"per_shard/{len(known)}"
        closed = Region((*body.params, *body.captures), body.ops, body.results)
        functions[key] = known[key] = Function("per_shard", Builder().copy(closed))
        types = [result.type for result in body.results]
        region = b.region(body.params, lambda *rows: b.emit("call", [*rows, *body.captures], types, a.Call(key)))
        return b.add(replace(op, regions=(region,)))

    for key, function in module.functions.items():
        functions[key] = replace(function, body=Builder().copy(function.body, rule))
    return replace(module, main=replace(module.main, body=Builder().copy(module.main.body, rule)), functions=functions)


def _all_at_once(b: Builder, op: Op[a.Scan]) -> list[Value]:
    """Elementwise ops and reshapes need no loop: they work on the whole stacks."""
    (body,), count = op.regions, op.attrs.length
    stacks = dict(zip(body.params, op.inputs))

    def aligned(x: Value, rank: int) -> Value:
        return b.reshape(stacks[x], (count, *(1,) * (rank - len(x.shape)), *x.shape)) if x in stacks else x

    for inner in body.ops:
        if stacks.keys().isdisjoint(inner.inputs):
            b.add(inner)
            continue
        outputs = tuple(Value(Type((count, *x.shape), x.dtype), x.name) for x in inner.outputs)
        rank = 0 if inner.name == "reshape" else len(inner.outputs[0].shape)
        inputs = tuple(aligned(x, rank) for x in inner.inputs)
        stacks.update(zip(inner.outputs, b.add(replace(inner, inputs=inputs, outputs=outputs))))
    return [b.broadcast(stacks.get(x, x), output.shape) for x, output in zip(body.results, op.outputs)]


def _cost(module: Module, region: Region) -> Cost:
    return Cost(_op_count(module, region), round(sum(work(op, module) for op in region.ops)))


def _op_count(module: Module, region: Region) -> int:
    """How many ops run that do more than make a view."""
    count = 0
    for op in region.ops:
        if inside := regions_run(op, module):
            count += runs(op) * sum(_op_count(module, inner) for inner in inside)
        elif op.name not in VIEWS:
            count += 1
    return count

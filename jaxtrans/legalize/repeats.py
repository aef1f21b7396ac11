"""Turns a loop over lists into one over the rows of arrays."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.ir import Builder, Constant, Module, Op, Type, Value, dtype_of, rewrite
from jaxtrans.ir import attrs as a
from jaxtrans.ir.progressions import progression
from jaxtrans.ir.roles import role_name
from jaxtrans.ir.types import I32
from jaxtrans.legalize.expansions import EXPANSIONS
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier

_LARGEST_TABLE_ROW = 16


def stack_lists(
    module: Module, *, float64: bool, keeps: Callable[[Op[Any], int], bool] = lambda loop, pieces: False
) -> Module:
    """`module` with a `for` in place of each `repeat`. Without `float64`, floats that vary come from a table.

    `keeps` is given a loop and the number of pieces in which its most scattered list lies, and may keep it as it is.
    """
    if not any(op.name == "repeat" for op in module.walk()):
        return module

    def rule(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        if op.name == "concatenate" and len(op.inputs) == op.output.shape[axis := op.attrs.axis]:
            shape = op.output.shape[:axis] + op.output.shape[axis + 1 :]
            items = [b.reshape(part, shape) for part in op.inputs]
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
            return [b.transpose(_stacked(b, items), order)] if 2 * len(_runs(b, items)) < len(items) else None
        if op.name != "repeat":
            return None
        (body,), count, length, lists = op.regions, op.attrs.carries, op.attrs.length, op.attrs.lists(op.inputs)
        _name_items(b, op)
        arrays = [items for items in lists if items[0].shape and not _is_table(items)]
        if keeps(op, max((len(_runs(b, items)) for items in arrays), default=0)):
            return None
        formulas = [progression(items) if float64 or items[0].dtype.is_integer else None for items in lists]
        kept = [
            (param, _stacked(b, items))
            for param, items, formula in zip(body.params[count:], lists, formulas)
            if not formula
        ]
        counter = Value(Type((), I32))

        def step(*_: Value) -> list[Value]:
            items = [
                _computed(b, counter, *formula, param) if formula else param
                for param, formula in zip(body.params[count:], formulas)
            ]
            return b.inline(body, [*body.params[:count], *items])

        region = b.region([*body.params[:count], counter, *(param for param, _ in kept)], step)
        stacks = [Value(Type((length, *y.shape), y.dtype), y.name and f"{y.name}_rows") for y in body.results[count:]]
        inputs = (*op.inputs[:count], b.op("iota", [], Type((length,), I32)), *(stack for _, stack in kept))
        scan = replace(op, inputs=inputs, outputs=(*op.outputs[:count], *stacks), regions=(region,))
        outputs = list(EXPANSIONS["scan"](b, replace(scan, attrs=a.Scan(length, count, op.attrs.reverse))) or ())
        rows = (b.reshape(b.slice_axis(ys, 0, k, k + 1), ys.shape[1:]) for ys in outputs[count:] for k in range(length))
        return [*outputs[:count], *rows]

    return remove_dead_code(rewrite(module, rule, Simplifier))


def _computed(b: Builder, counter: Value, step: float, start: float, like: Value) -> Value:
    wide = b.convert(counter, like.dtype if like.dtype.is_integer else dtype_of(np.float64))
    scaled = b.elementwise("mul", step, wide)
    value = b.convert(b.elementwise("add", scaled, start) if start else scaled, like.dtype)
    value.name = value.name or (like.name if value is not counter else None)
    return value


def _row(b: Builder, item: Value) -> tuple[Value, int] | None:
    """The array that `item` is a row of, and which row."""
    shaped = b.match(item, "reshape")
    window = shaped and b.match(shaped.inputs[0], "slice")
    if window and window.inputs[0].shape[1:] == item.shape and window.output.shape == (1, *item.shape):
        return (window.inputs[0], start) if isinstance(start := window.attrs.starts[0], int) else None
    return None


def _runs(b: Builder, items: Sequence[Value]) -> list[list[Value]]:
    """The items, in groups that lie one after the other in an array."""

    def key(entry: tuple[int, Value]) -> object:
        return (row[0], row[1] - entry[0]) if (row := _row(b, entry[1])) else entry[0]

    return [[item for _, item in run] for _, run in itertools.groupby(enumerate(items), key)]


def _stacked(b: Builder, items: Sequence[Value]) -> Value:
    if len(arrays := [item.array for item in items if isinstance(item, Constant)]) == len(items):
        return Constant(np.stack(arrays), name=items[0].name)
    parts = [
        b.slice_axis(row[0], 0, row[1], row[1] + len(run))
        if (row := _row(b, run[0]))
        else b.reshape(run[0], (1, *run[0].shape))
        for run in _runs(b, items)
    ]
    return b.concatenate(parts, 0)


def _is_table(items: Sequence[Value]) -> bool:
    """Weights are not copied into a table, as the backward pass would want another."""
    return all(isinstance(item, Constant) and item.array.size <= _LARGEST_TABLE_ROW for item in items)


def _name_items(b: Builder, op: Op[a.Repeat]) -> None:
    """What one loop saves for another has one name in both."""
    (body,), count = op.regions, op.attrs.carries
    for param, items in zip(body.params[count:], op.attrs.lists(op.inputs)):
        param.name = param.name or items[0].name
    for result, items in zip(body.results[count:], op.attrs.lists(op.outputs)):
        result.name = result.name or (role_name(maker) if (maker := b.producer(result)) else None)
        for item in items:
            item.name = item.name or result.name

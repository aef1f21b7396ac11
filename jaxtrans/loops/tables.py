"""Computes index tables while translating, where a call would otherwise build them from constants each time.

rows, columns = nonzero(tri(4))      ->      rows = [0, 1, 1, 2, ...]; columns = [0, 0, 1, 0, ...]
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.ir import OPS, Constant, Module, Op, Value
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.folding import fold_constants
from jaxtrans.ir.moves import RUN_IN_NUMPY, moved, places, static_shape
from jaxtrans.ir.ops import VIEWS, combiner, fill_value
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.preparation import bodies_of, in_order, substituted
from jaxtrans.simplify.dead_code import remove_dead_code

_LARGEST_STEP = 1 << 20


def with_tables(module: Module) -> Module:
    """The tables stay few and small enough to be written into the source."""
    ops = [op for body in bodies_of(module) for op in in_order(body)]
    known: dict[Value, Constant] = {}
    # What is not simply an expression of its position.
    costly: set[Value] = set()
    for op in ops:
        if all(isinstance(x, Constant) or x in known for x in op.inputs) and (result := _evaluated(op, known)):
            known[op.output] = result
            if not costly.isdisjoint(op.inputs) or not (OPS[op.name].elementwise or op.name in (*VIEWS, "iota")):
                costly.add(op.output)
    makers = {y: op for op in ops for y in op.outputs}
    wanted = [x for op in ops if known.keys().isdisjoint(op.outputs) for x in op.uses]
    room = current_machine().table_elements - sum(x.array.size for x in set(wanted) if isinstance(x, Constant))
    tables: dict[Value, Value] = {}
    for x in wanted:
        if x not in costly or x in tables:
            continue
        if x.dtype.is_inexact or makers[x].name == "broadcast" or known[x].array.size > room:
            costly.remove(x)
            wanted += makers[x].inputs
        else:
            tables[x], room = Constant(known[x].array, name=x.name), room - known[x].array.size
    return remove_dead_code(module.with_bodies(functools.partial(substituted, stand_ins=tables))) if tables else module


def _evaluated(op: Op[Any], known: dict[Value, Constant]) -> Constant | None:
    if op.regions or len(op.outputs) != 1 or not op.output.type.is_static or fixed(op.output.type.size) > _LARGEST_STEP:
        return None
    inputs = tuple(known.get(x, x) for x in op.inputs)
    if op.name in RUN_IN_NUMPY | _RULES.keys() and op.output.dtype.kind in ("bool", "int", "uint", "float"):
        arrays = [x.array for x in inputs if isinstance(x, Constant)]
        if op.name in RUN_IN_NUMPY and combiner(op) == "set" and all(0 not in x.shape for x in op.inputs):
            return Constant(moved(op, arrays, fill_value(op) or 0), op.output.dtype)
        if op.name in _RULES and op.output.dtype.is_integer and (result := _RULES[op.name](op, *arrays)) is not None:
            return Constant(result, op.output.dtype)
    return fold_constants(replace(op, inputs=inputs), _LARGEST_STEP)


def _counted(op: Op[Any], x: Any, updates: Any, *indices: Any) -> Any:
    if op.attrs.combine != "add" or not x.size:
        return None
    positions, totals = places(op, indices), x.flatten()
    np.add.at(totals, positions[positions >= 0], np.broadcast_to(updates, positions.shape)[positions >= 0])
    return totals.reshape(x.shape)


def _running_sum(op: Op[Any], x: Any) -> Any:
    return None if op.attrs.reverse else np.cumsum(x, op.attrs.axis, x.dtype)


# For integers.
_RULES: dict[str, Callable[..., Any]] = {
    "iota": lambda op: np.arange(*static_shape(op.output)).astype(op.output.dtype.numpy),
    "cumsum": _running_sum,
    "put": _counted,
    "reduce_sum": lambda op, x: np.sum(x, op.attrs.axes, x.dtype),
    "clamp": lambda op, low, x, high: np.minimum(np.maximum(x, low), high),
}

"""Chooses for each donated argument the result that may take its memory.

A result is paired with the argument that it is an update of, since only then can it be computed in place:

    m, w = f(w, m)      # m = 0.9 * m + gradient(w); w = w - m      gives {0: 1, 1: 0}

What is left is paired by type, in order.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from jaxtrans.ir import OPS, Module, Op, Region, Type, Value
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.ops import MOVES

Origins: TypeAlias = dict[int, int]
"""The arguments whose elements a value is made from one for one, each with the number of ops on the way."""

# Keeps the work linear where one value is made from a thousand arguments.
_MOST_ORIGINS = 4
_UPDATES = ("put", "update_slice", "scatter")
_PASSED_THROUGH = ("optimization_barrier", "sharding_constraint", "guard")


def with_aliases(module: Module, donated: Iterable[int]) -> Module:
    """`module` with `aliases` for the flat arguments at these positions. A scalar has no memory worth taking."""
    body = module.main.body
    free = {position: body.params[position].type for position in sorted(donated)}
    free = {position: type_ for position, type_ in free.items() if _has_memory(type_)}
    if not free:
        return module
    arguments = [{position: 0} if position in free else {} for position in range(len(body.params))]
    results = _Flow(module).through(body, arguments)
    candidates = [(steps, result, x) for result, origins in enumerate(results) for x, steps in origins.items()]
    aliases: dict[int, int] = {}
    for _, result, argument in sorted(candidates):
        if result not in aliases and free.get(argument) == body.results[result].type:
            aliases[result] = argument
            del free[argument]
    left: dict[Type, deque[int]] = defaultdict(deque)
    for argument, type_ in free.items():
        left[type_].append(argument)
    for result, value in enumerate(body.results):
        if result not in aliases and left[value.type]:
            aliases[result] = left[value.type].popleft()
    return replace(module, aliases=dict(sorted(aliases.items())))


def _has_memory(type_: Type) -> bool:
    return bool(type_.shape) and type_.size != 0 and type_.dtype.kind not in ("key", "float0")


def _nearest(sources: Iterable[Origins], further: int = 0) -> Origins:
    merged: Origins = {}
    for origins in sources:
        for argument, steps in origins.items():
            merged[argument] = min(steps + further, merged.get(argument, steps + further))
    return dict(heapq.nsmallest(_MOST_ORIGINS, merged.items(), key=lambda item: item[1]))


class _Flow:
    """Follows the donated arguments through a module."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._origins: dict[Value, Origins] = {}

    def through(self, region: Region, arguments: Sequence[Origins]) -> list[Origins]:
        """The origins of a region's results."""
        self._origins.update(zip(region.params, arguments))
        for op in region.ops:
            self._origins.update(zip(op.outputs, self._outputs(op)))
        return self._of(region.results)

    def _of(self, values: Iterable[Value]) -> list[Origins]:
        return [self._origins.get(value, {}) for value in values]

    def _outputs(self, op: Op[Any]) -> list[Origins]:
        inputs = self._of(op.inputs)
        if op.name in _UPDATES:
            return [_nearest(inputs[:1], 1)]
        if op.name in _PASSED_THROUGH:
            return inputs[len(inputs) - len(op.outputs) :]
        if op.name in MOVES:
            return [_nearest(inputs, 1)]
        if OPS[op.name].elementwise:
            whole = [x for x in op.inputs if x.type.size == op.outputs[0].type.size]
            return [_nearest(self._of(whole), 1)] * len(op.outputs)
        if op.name == "call":
            return self.through(self._module.callee(op).body, inputs)
        if op.name == "cond":
            return [_nearest(choices) for choices in zip(*(self.through(branch, []) for branch in op.regions))]
        if op.name == "shard_map":
            return self.through(op.regions[0], inputs)
        if loop := as_loop(op):
            # A loop keeps each carry in one place.
            stacked = self.through(loop.body, inputs)[loop.carry_count :] if loop.is_scan else []
            return [*loop.operands(inputs).carries, *stacked]
        return []

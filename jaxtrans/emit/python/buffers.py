"""Decides which arrays can be updated in place, and where a copy keeps that safe.

A buffer is owned if this function made it and may write to it. An update is in place if its operand's buffer is owned
and nothing that may share memory with it is read later. A loop that updates a carry owns that carry throughout.

The loop layer's `coalesce` cannot serve here: it works on the flat buffers that fusion leaves, which have no views.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtrans.ir import Dim, Function, Module, Op, Region, Value
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import VIEWS

_UPDATES = ("put", "update_slice")
_WHOLE_VIEWS = VIEWS - {"slice", "broadcast"}
_LOOPS = ("for", "while", "repeat", "scan")
_SMALL = 256


@dataclass(frozen=True)
class Memory:
    """How a library's arrays share memory."""

    is_fresh: Callable[[Op[Any]], bool]
    """Whether the op's results can be written to, and share memory with nothing."""
    has_scalar_views: bool = False
    """Whether a scalar is an array like any other, and not an immutable number."""
    updates_in_place: bool = True


@dataclass
class Plan:
    module: Module
    memory: Memory
    in_place: set[Op[Any]] = field(default_factory=set)
    overlapping: set[Op[Any]] = field(default_factory=set)
    """Updates in place whose new elements may lie in the same buffer."""
    copied_views: set[Value] = field(default_factory=set)
    """Small views that outlive an update of their base."""
    views: set[Value] = field(default_factory=set)
    """Values that are another value's whole buffer, seen in another way."""
    copied_inputs: set[tuple[Op[Any], int]] = field(default_factory=set)
    copied_results: set[tuple[Region, int]] = field(default_factory=set)


@dataclass(eq=False)
class _Buffer:
    is_owned: bool
    size: Dim = 0
    last_use: int = -1
    parts: list[tuple[Value, _Buffer]] = field(default_factory=list)
    """Views of a part of it, each with the lifetime of its own aliases."""
    bases: tuple[_Buffer, ...] = ()

    def lives_after(self, time: int) -> bool:
        return self.last_use > time or any(part.lives_after(time) for _, part in self.parts)

    def roots(self) -> set[_Buffer]:
        return {root for base in self.bases for root in base.roots()} or {self}


def plan_buffers(module: Module, function: Function, memory: Memory) -> Plan:
    """A result of the main function shares memory with no constant, no other result, and only a donated argument."""
    plan, body = Plan(module, memory), function.body
    if function is module.main:
        donated = [body.params[position] for position in module.aliases.values()]
        _RegionPlanner(plan, body, donated).run(range(len(body.results)), views_suffice=True)
    else:
        _RegionPlanner(plan, body, ()).run(())
    return plan


@functools.lru_cache(maxsize=64)
def _fresh_results(module: Module, region: Region, memory: Memory) -> list[bool]:
    """Which results of a function's or a step's body share memory with nothing else."""
    planner = _RegionPlanner(Plan(module, memory), region, ())
    planner.run(())
    return planner.fresh_results()


def updates_large_parameter(function: Function) -> bool:
    """Whether the function returns a changed copy of a large argument."""
    return any(param.type.size not in range(_SMALL) for param in _updated(function.body) & set(function.body.params))


def _carried(op: Op[Any]) -> list[tuple[int, Value]]:
    """Each carry's position among the loop's inputs, and its parameter in the body."""
    count, params = len(op.outputs), op.regions[-1].params
    if op.name in ("repeat", "scan"):
        return list(enumerate(params[: op.attrs.carries]))
    return list(zip(range(len(op.inputs) - count, len(op.inputs)), params[len(params) - count :]))


def _updated_lists(op: Op[Any]) -> dict[Value, Sequence[Value]]:
    """Of a loop of the user's: each list whose items its steps update, by the parameter that takes them."""
    if op.name != "repeat":
        return {}
    (body,) = op.regions
    lists = zip(body.params[op.attrs.carries :], op.attrs.lists(op.inputs))
    return {param: items for param, items in lists if param in _updated(body)}


@functools.lru_cache(maxsize=4096)
def _updated(region: Region) -> set[Value]:
    """The values that `region` would update in place if it owned them."""
    wanted: set[Value] = set()
    for op in reversed(region.ops):
        if op.name in _UPDATES or (op.name in _WHOLE_VIEWS and op.output in wanted):
            wanted.add(op.inputs[0])
        elif op.name in _LOOPS:
            wanted.update(op.inputs[place] for place, param in _carried(op) if param in _updated(op.regions[-1]))
            wanted.update(item for items in _updated_lists(op).values() for item in items)
        elif op.name == "cond":
            for branch in op.regions:
                wanted |= _updated(branch).intersection(branch.captures)
                wanted.update(result for result, output in zip(branch.results, op.outputs) if output in wanted)
    return wanted


def _is_partial_view(op: Op[Any]) -> bool:
    if op.name == "take":
        return op.attrs.bounds != "drop" and not any(index.shape for index in op.inputs[1:])
    return op.name in ("slice", "dynamic_slice")


class _RegionPlanner:
    def __init__(self, plan: Plan, region: Region, owned: Iterable[Value]) -> None:
        self._plan = plan
        self._region = region
        self._last_uses = {value: time for time, op in enumerate(region.ops) for value in op.uses}
        self._last_uses.update(dict.fromkeys(region.results, len(region.ops)))
        self._buffers: dict[Value, tuple[_Buffer, ...]] = {}
        self._writable: set[Value] = set()
        # These are owned too, but lie in a container, where they have no variable to be updated through.
        self._fresh: set[Value] = set()
        self._foreign = _Buffer(is_owned=False)
        for value in owned:
            self._own(value)

    def run(self, must_own: Iterable[int], views_suffice: bool = False) -> None:
        """Plans the region so that the results at the positions `must_own` are buffers of their own."""
        for time, op in enumerate(self._region.ops):
            self._visit(time, op)
        results, wanted = self._region.results, set(must_own)
        claimed: set[_Buffer] = set()
        # Of results that share a buffer the largest keeps it, and the others are copied.
        for place in sorted(wanted, key=lambda place: self._is_part(results[place])):
            roots = self._roots(results[place])
            is_own = results[place] in self._writable or (views_suffice and self._is_returnable(results[place]))
            if is_own and all(root.is_owned for root in roots) and claimed.isdisjoint(roots):
                claimed |= roots
            elif self._has_memory(results[place]):
                self._plan.copied_results.add((self._region, place))
        for place, result in enumerate(results):
            if place not in wanted and not claimed.isdisjoint(self._roots(result)):
                self._plan.copied_results.add((self._region, place))

    def fresh_results(self) -> list[bool]:
        results = self._region.results
        counts = Counter(root for result in results for root in self._roots(result))
        return [
            (y in self._writable or self._is_returnable(y))
            and all(x.is_owned and counts[x] == 1 for x in self._roots(y))
            for y in results
        ]

    def _is_returnable(self, value: Value) -> bool:
        return value in self._fresh or self._is_large_part(value)

    def _receive(self, outputs: Iterable[Value], are_fresh: Iterable[bool]) -> None:
        for output in itertools.compress(outputs, are_fresh):
            self._alias(output, [_Buffer(is_owned=True, size=output.type.size)])
            self._fresh.add(output)

    def _is_part(self, value: Value) -> bool:
        return any(buffer.bases for buffer in self._of(value))

    def _is_large_part(self, value: Value) -> bool:
        """A view keeps all of its base alive, so a small one is better copied."""
        wholes = [root.size for root in self._roots(value)]
        return self._is_part(value) and all(2 * typical(value.type.size) >= typical(size) for size in wholes)

    def _has_memory(self, value: Value) -> bool:
        return bool(value.shape) or self._plan.memory.has_scalar_views

    def _updated(self, region: Region) -> set[Value]:
        return _updated(region) if self._plan.memory.updates_in_place else set()

    def _of(self, value: Value) -> tuple[_Buffer, ...]:
        return self._buffers.get(value, (self._foreign,)) if self._has_memory(value) else ()

    def _roots(self, value: Value) -> set[_Buffer]:
        return {root for buffer in self._of(value) for root in buffer.roots()}

    def _alias(self, value: Value, buffers: Iterable[_Buffer]) -> None:
        self._buffers[value] = tuple(dict.fromkeys(buffers))
        for buffer in self._buffers[value]:
            buffer.last_use = max(buffer.last_use, self._last_uses.get(value, -1))

    def _own(self, value: Value) -> None:
        self._alias(value, [_Buffer(is_owned=True, size=value.type.size)])
        self._writable.add(value)

    def _consume(self, value: Value, time: int, others: Sequence[Value] = ()) -> bool:
        """Takes over `value`'s buffer, if it is free after `time` and is not also read as one of `others`."""
        if value not in self._writable or not value.shape or not self._plan.memory.updates_in_place:
            return False
        (buffer,) = self._of(value)
        if buffer.last_use > time or any(buffer in self._roots(other) for other in others):
            return False
        self._plan.copied_views.update(view for view, part in buffer.parts if part.lives_after(time))
        return True

    def _visit(self, time: int, op: Op[Any]) -> None:
        if op.name in _LOOPS:
            self._visit_loop(time, op)
        elif op.name == "cond":
            self._visit_cond(time, op)
        elif op.name in _UPDATES:
            if self._consume(op.inputs[0], time):
                self._plan.in_place.add(op)
                if not self._roots(op.inputs[0]).isdisjoint(self._roots(op.inputs[1])):
                    self._plan.overlapping.add(op)
            self._own(op.output)
        elif _is_partial_view(op):
            part = _Buffer(is_owned=False, bases=self._of(op.inputs[0]))
            for base in part.bases:
                base.parts.append((op.output, part))
            self._alias(op.output, [part])
        elif self._plan.memory.is_fresh(op):
            for output in op.outputs:
                self._own(output)
        elif op.name in _WHOLE_VIEWS and self._has_memory(op.inputs[0]):
            self._plan.views.add(op.output)
            self._alias(op.output, self._of(op.inputs[0]))
            if op.inputs[0] in self._writable:
                self._writable.add(op.output)
            if op.inputs[0] in self._fresh:
                self._fresh.add(op.output)
        else:
            for region in op.regions:
                _RegionPlanner(self._plan, region, ()).run(())
            self._alias_all(op.outputs, op.uses)
            if op.name == "call":
                self._receive(op.outputs, self._fresh_results(self._plan.module.callee(op).body))

    def _fresh_results(self, region: Region) -> list[bool]:
        return _fresh_results(self._plan.module, region, self._plan.memory)

    def _alias_all(self, outputs: Iterable[Value], sources: Iterable[Value]) -> None:
        buffers = [self._foreign, *(buffer for value in sources for buffer in self._of(value) if _matters(buffer))]
        for output in outputs:
            self._alias(output, buffers)

    def _visit_loop(self, time: int, op: Op[Any]) -> None:
        body, carries = op.regions[-1], _carried(op)
        owned = [slot for slot, (_, param) in enumerate(carries) if param.shape and param in self._updated(body)]
        consumed = set()
        for place, _ in (carries[slot] for slot in owned):
            if self._consume(op.inputs[place], time, op.uses[:place] + op.uses[place + 1 :]):
                consumed.add(op.inputs[place])
            else:
                self._plan.copied_inputs.add((op, place))
        if op.name == "while":
            _RegionPlanner(self._plan, op.regions[0], ()).run(())
        lists = {param: items for param, items in _updated_lists(op).items() if self._consume_all(op, items, time)}
        consumed.update(item for items in lists.values() for item in items)
        step = _RegionPlanner(self._plan, body, [*(carries[slot][1] for slot in owned), *lists])
        step.run(owned)
        self._finish_outputs(op, owned, consumed)
        rows = op.outputs[len(carries) :]
        if op.name == "scan":
            self._receive(rows, itertools.repeat(True))
        elif rows:
            are_fresh = step.fresh_results()[len(carries) :]
            self._receive(rows, (is_fresh for is_fresh in are_fresh for _ in range(op.attrs.length)))

    def _consume_all(self, op: Op[Any], items: Sequence[Value], time: int) -> bool:
        """Takes over the buffers of a list, unless a view of one lives on: no step could copy it in time."""
        readers = Counter(root for value in op.uses for root in self._roots(value))
        return self._plan.memory.updates_in_place and all(
            item in self._writable
            and all(readers[buffer] == 1 and not buffer.lives_after(time) for buffer in self._of(item))
            for item in items
        )

    def _visit_cond(self, time: int, op: Op[Any]) -> None:
        captured = list(dict.fromkeys(op.uses))
        wanted = set().union(*map(self._updated, op.regions))
        moved = [x for x in captured if x in wanted and self._consume(x, time, [y for y in captured if y is not x])]
        owned = [
            slot
            for slot, output in enumerate(op.outputs)
            if output.shape
            and (output in self._updated(self._region) or any(r.results[slot] in moved for r in op.regions))
        ]
        for branch in op.regions:
            _RegionPlanner(self._plan, branch, moved).run(owned)
        self._finish_outputs(op, owned, set(moved))

    def _finish_outputs(self, op: Op[Any], owned: Sequence[int], consumed: set[Value]) -> None:
        shared = [output for slot, output in enumerate(op.outputs) if slot not in owned]
        self._alias_all(shared, (value for value in op.uses if value not in consumed))
        for slot in owned:
            self._own(op.outputs[slot])


def _matters(buffer: _Buffer) -> bool:
    return buffer.is_owned or bool(buffer.bases)

"""Decides which arrays can be updated in place, and where a copy keeps that safe.

A buffer is owned if this function made it and may write to it. An update is in place if its operand's buffer is owned
and nothing that may share memory with it is read later. A loop that updates a carry owns that carry throughout.

The loop layer's `coalesce` cannot serve here: it works on the flat buffers that fusion leaves, and NumPy has views.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtrans.ir import MPI_OPS, OPS, Dim, Function, Module, Op, Region, Value
from jaxtrans.loops import typical

_UPDATES = ("put", "update_slice")
_WHOLE_VIEWS = ("reshape", "transpose", "rev")
_FRESH = {
    *(name for name, kind in OPS.items() if kind.elementwise and name not in ("real", "imag", "conj")),
    *(name for name in OPS if name.startswith(("reduce_", "cum", "arg"))),
    *("parallel_for", *MPI_OPS),
    *("iota", "eye", "empty", "concatenate", "stack", "pad", "dot", "sort", "take", "library"),
}
_LOOPS = ("for", "while", "repeat")
_SMALL = 256


@dataclass
class Plan:
    module: Module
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


def plan_buffers(module: Module, function: Function) -> Plan:
    """No result of the main function shares memory with an argument, a constant or another result."""
    plan, body = Plan(module), function.body
    _RegionPlanner(plan, body, ()).run(range(len(body.results)) if function is module.main else (), views_suffice=True)
    return plan


@functools.lru_cache(maxsize=64)
def _fresh_results(module: Module, region: Region) -> list[bool]:
    """Which results of a function's or a step's body share memory with nothing else."""
    planner = _RegionPlanner(Plan(module), region, ())
    planner.run(())
    return planner.fresh_results()


def updates_large_parameter(function: Function) -> bool:
    """Whether the function returns a changed copy of a large argument."""
    return any(param.type.size not in range(_SMALL) for param in _updated(function.body) & set(function.body.params))


def _carried(op: Op[Any]) -> list[tuple[int, Value]]:
    """Each carry's position among the loop's inputs, and its parameter in the body."""
    count, params = len(op.outputs), op.regions[-1].params
    if op.name == "repeat":
        return list(enumerate(params[: op.attrs.carries]))
    return list(zip(range(len(op.inputs) - count, len(op.inputs)), params[len(params) - count :]))


@functools.lru_cache(maxsize=4096)
def _updated(region: Region) -> set[Value]:
    """The values that `region` would update in place if it owned them."""
    wanted: set[Value] = set()
    for op in reversed(region.ops):
        if op.name in _UPDATES or (op.name in _WHOLE_VIEWS and op.output in wanted):
            wanted.add(op.inputs[0])
        elif op.name in _LOOPS:
            wanted.update(op.inputs[place] for place, param in _carried(op) if param in _updated(op.regions[-1]))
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
            elif results[place].shape:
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

    def _of(self, value: Value) -> tuple[_Buffer, ...]:
        return self._buffers.get(value, (self._foreign,)) if value.shape else ()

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
        if value not in self._writable or not value.shape:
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
        elif op.name in _FRESH or (op.name == "broadcast" and not op.inputs[0].shape):
            for output in op.outputs:
                self._own(output)
        elif op.name in _WHOLE_VIEWS and op.inputs[0].shape:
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
                self._receive(op.outputs, _fresh_results(self._plan.module, self._plan.module.callee(op).body))

    def _alias_all(self, outputs: Iterable[Value], sources: Iterable[Value]) -> None:
        buffers = [self._foreign, *(buffer for value in sources for buffer in self._of(value) if _matters(buffer))]
        for output in outputs:
            self._alias(output, buffers)

    def _visit_loop(self, time: int, op: Op[Any]) -> None:
        body, carries = op.regions[-1], _carried(op)
        owned = [slot for slot, (_, param) in enumerate(carries) if param.shape and param in _updated(body)]
        consumed = set()
        for place, _ in (carries[slot] for slot in owned):
            if self._consume(op.inputs[place], time, op.uses[:place] + op.uses[place + 1 :]):
                consumed.add(op.inputs[place])
            else:
                self._plan.copied_inputs.add((op, place))
        if op.name == "while":
            _RegionPlanner(self._plan, op.regions[0], ()).run(())
        _RegionPlanner(self._plan, body, [carries[slot][1] for slot in owned]).run(owned)
        self._finish_outputs(op, owned, consumed)
        if op.name == "repeat" and op.attrs.lists(op.outputs):
            are_fresh = _fresh_results(self._plan.module, body)[len(carries) :]
            self._receive(
                op.outputs[len(carries) :], (is_fresh for is_fresh in are_fresh for _ in range(op.attrs.length))
            )

    def _visit_cond(self, time: int, op: Op[Any]) -> None:
        captured = list(dict.fromkeys(op.uses))
        wanted = set().union(*map(_updated, op.regions))
        moved = [x for x in captured if x in wanted and self._consume(x, time, [y for y in captured if y is not x])]
        owned = [
            slot
            for slot, output in enumerate(op.outputs)
            if output.shape and (output in _updated(self._region) or any(r.results[slot] in moved for r in op.regions))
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

"""Decides which outputs of each procedure are made in the memory of an input.

In the main procedure these are the module's aliases. Any other procedure updates a parameter of which it changes only
a few elements, or whose successor its callers want in that same memory. Its callers pass it a copy, which `coalesce`
removes where the original is not needed again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jaxtrans.ir import Module, Op, Region, Value
from jaxtrans.loops.updates import LOOPS, UPDATES, Lineage, carries, is_large

Updates: TypeAlias = Mapping[int, int]
"""From the position of a result to that of a parameter."""


@dataclass(frozen=True)
class InPlace:
    """What lowering has to know. The defaults leave every input as it is."""

    updates: Mapping[Region, Updates] = field(default_factory=dict)
    """By a function's body."""
    sparse_updates: frozenset[Op[Any]] = frozenset()
    """The ops that change a few elements of an array which stays in its place."""
    parts: frozenset[Value] = frozenset()
    """The views that are updated and then written back."""
    wholes: frozenset[Value] = frozenset()
    """The origins of the arrays that those are views of."""
    write_backs: frozenset[Op[Any]] = frozenset()
    changed_in_branches: frozenset[Value] = frozenset()
    """The values that a `cond` gives an update of."""


def plan_in_place(module: Module) -> InPlace:
    """For a module in which each `repeat` and `parallel_for` has one call as its region."""
    ops = list(module.walk())
    if not module.aliases and not any(op.name in UPDATES and is_large(op.output) for op in ops):
        return InPlace()
    lineage = Lineage.of(module)
    updates, write_backs = _updates(module, lineage), lineage.write_backs(ops)
    state = {body.params[given] for body, pairs in updates.items() for given in pairs.values()}
    state.update(carry.parameter for op in ops if op.name in LOOPS for carry in carries(op))
    state.update(write_backs.values())
    changed = {
        op: {x.value for x in map(lineage.origin, op.outputs) if x.is_updated and is_large(x.value)} for op in ops
    }
    return InPlace(
        updates,
        frozenset(op for op in ops if op.name != "reshape" and not state.isdisjoint(changed[op])),
        frozenset(write_backs.values()),
        frozenset(lineage.origin(op.output).value for op in write_backs),
        frozenset(write_backs),
        frozenset(x for op in ops if op.name == "cond" for x in op.uses if lineage.origin(x).value in changed[op]),
    )


def _updates(module: Module, lineage: Lineage) -> dict[Region, Updates]:
    updates: dict[Region, Updates] = {}
    sites: dict[Region, list[_Site]] = defaultdict(list)
    for function in (module.main, *reversed(list(module.functions.values()))):
        body = function.body
        if function is module.main:
            updates[body] = module.aliases
        else:
            asked = sorted(set.intersection(*(site.asks for site in sites[body]))) if sites[body] else []
            pairs = [*lineage.updated_parameters(body).items(), *asked]
            updates[body] = _one_to_one([pair for pair in pairs if all(site.allows(*pair) for site in sites[body])])
        predecessors = {body.results[k]: body.params[given] for k, given in updates[body].items()}
        for call, around in _calls(body):
            sites[module.callee(call).body].append(_Site(call, around, predecessors))
    return updates


def _one_to_one(pairs: list[tuple[int, int]]) -> dict[int, int]:
    chosen: dict[int, int] = {}
    for result, given in pairs:
        if result not in chosen and given not in chosen.values():
            chosen[result] = given
    return chosen


def _calls(region: Region, around: Op[Any] | None = None) -> Iterator[tuple[Op[Any], Op[Any] | None]]:
    """Each call, with the op whose region it lies in."""
    for op in region.ops:
        if op.name == "call":
            yield op, around
        for inner in op.regions:
            yield from _calls(inner, op)


class _Site:
    """A call, which may be the step of a `repeat` or a `parallel_for`."""

    def __init__(self, call: Op[Any], around: Op[Any] | None, predecessors: Mapping[Value, Value]) -> None:
        """`predecessors` has, for each result of the caller, the parameter in whose memory it has to end up."""
        self._call = call
        self._loop = around if around and around.name in ("repeat", "parallel_for") else None
        self.asks = set(self._wanted_in_place(predecessors))

    def allows(self, result: int, given: int) -> bool:
        """A step updates a carry for a carry, or an item for an item."""
        if self._loop is None:
            return True
        params, count = self._loop.regions[0].params, self._loop.attrs.carries
        kin = params[:count] if result < count else params[count:]
        return self._loop.name == "repeat" and self._call.inputs[given] in kin

    def _wanted_in_place(self, predecessors: Mapping[Value, Value]) -> Iterator[tuple[int, int]]:
        # What each input and output stands for in the caller: itself, or the items of a list.
        inputs: list[tuple[Value, ...]] = [(x,) for x in self._call.inputs]
        outputs: list[tuple[Value, ...]] = [(y,) for y in self._call.outputs]
        if self._loop and self._loop.name == "repeat":
            attrs, params = self._loop.attrs, self._loop.regions[0].params
            lists = dict(zip(params[attrs.carries :], map(tuple, attrs.lists(self._loop.inputs))))
            inputs = [lists.get(x, (x,)) for x in self._call.inputs]
            outputs[attrs.carries :] = map(tuple, attrs.lists(self._loop.outputs))
        positions: dict[tuple[Value | None, ...], int] = {values: k for k, values in enumerate(inputs)}
        for result, values in enumerate(outputs):
            if (given := positions.get(tuple(map(predecessors.get, values)))) is not None and is_large(values[0]):
                yield result, given

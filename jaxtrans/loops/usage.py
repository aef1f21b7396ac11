"""How the values of one region are used, which decides whether they are stored or worked out on demand."""

from collections import defaultdict
from typing import Any

from jaxtrans.ir import OPS, Op, Region, Value
from jaxtrans.ir.ops import VIEWS
from jaxtrans.ir.shapes import factors

_REARRANGES = VIEWS - {"slice"}


def with_late_updates(region: Region) -> Region:
    """Moves each update behind the other readers of its operand, as far as it can, so that it may work in place."""
    last_reader = {value: op for op in region.ops for value in op.uses}
    waiting: list[Op[Any]] = []
    ops: list[Op[Any]] = []
    for op in region.ops:
        due = [update for update in waiting if update.output in op.uses]
        ops += due
        waits = op.name in ("put", "update_slice") and last_reader[op.inputs[0]] is not op
        (waiting if waits else ops).append(op)
        free = [update for update in waiting if last_reader[update.inputs[0]] is op and update not in due]
        ops += free
        waiting = [update for update in waiting if update not in due and update not in free]
    return Region(region.params, (*ops, *waiting), region.results)


class Usage:
    """The uses of a region's values."""

    def __init__(self, region: Region) -> None:
        # None stands for the region's results.
        self.users: dict[Value, list[Op[Any] | None]] = defaultdict(list)
        self.last_use: dict[Value, int] = {}
        # Values whose elements are each wanted many times by one user.
        self.repeated: set[Value] = set()
        # Values whose elements are wanted in more than one place.
        self.shared: set[Value] = set()
        for step, op in enumerate(region.ops):
            for value in dict.fromkeys(op.uses):
                self.users[value].append(op)
                self.last_use[value] = step
        for value in region.results:
            self.users[value].append(None)
            self.last_use[value] = len(region.ops)
        self._classify(region)

    def _classify(self, region: Region) -> None:
        # The op in whose loop an elementwise op's result is worked out, at that loop's own index.
        hosts: dict[Op[Any] | None, Op[Any] | None] = {}
        for op in reversed(region.ops):
            for value in op.outputs:
                places = {hosts.get(user, user) for user in self.users[value]}
                if len(places) > 1 or self.users[value].count(None) > 1:
                    self.shared.add(value)
                elif places and OPS[op.name].elementwise and value not in self.repeated:
                    hosts[op] = places.pop()
            if op.name in _REARRANGES and op.output in self.repeated:
                self.repeated.add(op.inputs[0])
            self.repeated.update(_repeated_inputs(op))


def _repeated_inputs(op: Op[Any]) -> list[Value]:
    if op.regions:
        return list(op.uses[len(op.inputs) :]) if op.name != "cond" else []
    if OPS[op.name].elementwise or op.name == "broadcast":
        return [value for value in op.inputs if value.type.size != op.outputs[0].type.size]
    if op.name in ("dot", "widening_dot"):
        lhs, rhs = factors(op)
        return [own.value for own, other in ((lhs, rhs), (rhs, lhs)) if other.free]
    if op.name == "take":
        return list(op.inputs[:1]) if any(index.shape for index in op.inputs[1:]) else []
    return list(op.inputs) if op.name in ("argmax", "argmin") else []

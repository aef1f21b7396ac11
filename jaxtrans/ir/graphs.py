"""Follows facts along the edges between a program's values, for analyses that need no order and no arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from jaxtrans.ir.control import flows, is_control_flow
from jaxtrans.ir.nodes import Module, Op, Value

Node = TypeVar("Node", bound=Hashable)


class Graph(Generic[Node]):
    def __init__(self, edges: Iterable[tuple[Node, Node]]) -> None:
        self._targets = defaultdict[Node, list[Node]](list)
        for source, target in edges:
            self._targets[source].append(target)

    def reversed(self) -> "Graph[Node]":
        return Graph((target, source) for source, targets in self._targets.items() for target in targets)

    def reached(self, starts: Iterable[Node]) -> set[Node]:
        """They, and all that some path leads to from them."""
        reached, pending = set[Node](), list(starts)
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += self._targets.get(node, ())
        return reached

    def spread(self, seeds: Mapping[Node, int]) -> defaultdict[Node, int]:
        """For each node, the bits of all seeds that reach it."""
        bits, pending = defaultdict(int, seeds), list(seeds)
        while pending:
            source = pending.pop()
            for target in self._targets.get(source, ()):
                if bits[source] & ~bits[target]:
                    bits[target] |= bits[source]
                    pending.append(target)
        return bits


def value_graph(module: Module, handed_on: Callable[[Op[Any]], Iterable[Value]]) -> Graph[Value]:
    """Its edges lead through branches and loops, and from what any other op has `handed_on` to its outputs."""
    edges: list[tuple[Value, Value]] = []
    for op in module.walk():
        edges += flows(op) if is_control_flow(op) else [(x, y) for x in handed_on(op) for y in op.outputs]
    return Graph(edges)

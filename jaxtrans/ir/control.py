"""One view of the loops `for`, `while`, `scan` and `parallel_for`, so that no pass slices their inputs by hand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtrans.ir.nodes import Constant, Op, Region, Value

T = TypeVar("T")

_BOUNDS = 2


class Carry(NamedTuple):
    """The four values that stand for one variable of a loop."""

    initial: Value
    parameter: Value
    next: Value
    result: Value


@dataclass(frozen=True)
class Operands(Generic[T]):
    """Something for each input of a loop."""

    bounds: Sequence[T]
    """The start and the stop of a `for`."""
    carries: Sequence[T]
    stacks: Sequence[T]
    """The arrays of which each step of a scan gets a row."""


@dataclass(frozen=True)
class Loop:
    """Its body maps `(*counter, *carries, *rows)` to `(*carries, *new_rows)`."""

    op: Op[Any]
    carry_count: int
    has_counter: bool = False
    test: Region | None = None
    """That of a `while`. It maps the carries to a bool."""

    @property
    def body(self) -> Region:
        return self.op.regions[-1]

    @property
    def is_scan(self) -> bool:
        return not self.has_counter and self.test is None

    @property
    def is_reversed(self) -> bool:
        return self.test is None and bool(self.op.attrs.reverse)

    @property
    def carries(self) -> list[Carry]:
        parameters = self.body.params[1:] if self.has_counter else self.body.params
        return list(map(Carry, self.operands(self.op.inputs).carries, parameters, self.body.results, self.op.outputs))

    @property
    def aliases(self) -> list[tuple[Value, Value]]:
        """Each carry's parameter in the body, with its result, and with its parameter in the test."""
        parameters = [carry.parameter for carry in self.carries]
        return [*zip(parameters, self.op.outputs), *zip(parameters, self.test.params if self.test else ())]

    @property
    def trips(self) -> int | None:
        """The number of steps, if it is fixed."""
        if self.is_scan:
            length = self.op.attrs.length
            return length if isinstance(length, int) else None
        bounds = [int(x.array) for x in self.operands(self.op.inputs).bounds if isinstance(x, Constant)]
        return len(range(*bounds)) if len(bounds) == _BOUNDS else None

    def operands(self, inputs: Sequence[T]) -> Operands[T]:
        """Sorts what stands for the op's inputs."""
        first = _BOUNDS if self.has_counter else 0
        end = first + self.carry_count
        return Operands(inputs[:first], inputs[first:end], inputs[end:])


def as_loop(op: Op[Any]) -> Loop | None:
    """None for any other op."""
    if op.name == "for":
        return Loop(op, len(op.outputs), has_counter=True)
    if op.name == "while":
        return Loop(op, len(op.outputs), test=op.regions[0])
    if op.name in ("scan", "parallel_for"):
        return Loop(op, op.attrs.carries)
    return None


def chosen_branch(op: Op[None], index: int) -> Region:
    """The region that a `cond` runs."""
    return op.regions[min(max(index, 0), len(op.regions) - 1)]


def is_control_flow(op: Op[Any]) -> bool:
    """Whether it is a branch or a loop."""
    return op.name == "cond" or as_loop(op) is not None


class Destinations(NamedTuple):
    """The value that each becomes, or None if it only steers."""

    of_inputs: Sequence[Value | None]
    of_results: Sequence[Sequence[Value | None]]
    """For each region."""


def destinations(op: Op[Any]) -> Destinations:
    """Those of a branch or a loop. A stack becomes a row, and a row a stack."""
    if (loop := as_loop(op)) is None:
        return Destinations([None], [op.outputs] * len(op.regions))
    carries, bounds = [carry.parameter for carry in loop.carries], loop.operands(op.inputs).bounds
    rows = loop.body.params[loop.carry_count :] if loop.is_scan else ()
    of_body = [*carries, *op.outputs[loop.carry_count :]]
    return Destinations([*(None for _ in bounds), *carries, *rows], [[None], of_body] if loop.test else [of_body])


def flows(op: Op[Any]) -> list[tuple[Value, Value]]:
    """Each value whose elements a branch or a loop hands on, with one that gets them."""
    of_inputs, of_results = destinations(op)
    pairs = [*zip(op.inputs, of_inputs), *(loop.aliases if (loop := as_loop(op)) else ())]
    pairs += [pair for region, targets in zip(op.regions, of_results) for pair in zip(region.results, targets)]
    return [(source, target) for source, target in pairs if target is not None]

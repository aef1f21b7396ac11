"""Runs a module on something other than numbers: intervals, dependences, tagged arrays, or the values of a new program.

A subclass is a domain. It says what an op does to its abstract values, and how branches and steps combine.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jaxtrans.ir.control import Loop, Operands, as_loop
from jaxtrans.ir.nodes import Global, Module, Op, Region, Value

T = TypeVar("T")


class Step(NamedTuple, Generic[T]):
    """What one run of a loop's body gives."""

    carries: list[T]
    rows: list[T]


class AbstractInterpreter(ABC, Generic[T]):
    def __init__(self, module: Module) -> None:
        self.module = module
        self.values: dict[Value, T] = {}
        """As of the latest run of each region. A value is defined once, so inner regions find outer ones here."""

    @abstractmethod
    def of_global(self, value: Global) -> T:
        """What stands for a constant or a weight."""

    @abstractmethod
    def plain(self, op: Op[Any], inputs: Sequence[T]) -> Sequence[T]:
        """The outputs of an op that is no call, branch or loop. It may have regions of scalars, as `reduce` has."""

    @abstractmethod
    def cond(self, op: Op[None], index: T) -> Sequence[T]:
        """The outputs of a branch. `region` runs one side."""

    @abstractmethod
    def loop(self, loop: Loop, operands: Operands[T]) -> Sequence[T]:
        """The outputs of a loop. `step` runs its body once."""

    def call(self, op: Op[Any], inputs: Sequence[T]) -> Sequence[T]:
        return self.region(self.module.callee(op).body, inputs)

    def read(self, value: Value) -> T:
        return self.of_global(value) if isinstance(value, Global) else self.values[value]

    def bind(self, values: Sequence[Value], abstract: Sequence[T]) -> None:
        self.values.update(zip(values, abstract, strict=True))

    def region(self, region: Region, arguments: Sequence[T]) -> list[T]:
        """Runs it, and gives its results."""
        self.bind(region.params, arguments)
        for op in region.ops:
            self.run_op(op)
        return list(map(self.read, region.results))

    def run_op(self, op: Op[Any]) -> None:
        inputs = list(map(self.read, op.inputs))
        if op.name == "call":
            outputs = self.call(op, inputs)
        elif op.name == "cond":
            outputs = self.cond(op, inputs[0])
        elif loop := as_loop(op):
            outputs = self.loop(loop, loop.operands(inputs))
        else:
            outputs = self.plain(op, inputs)
        self.bind(op.outputs, outputs)

    def step(self, loop: Loop, counter: T, carries: Sequence[T], rows: Sequence[T] = ()) -> Step[T]:
        """Runs the body once. A loop without a counter ignores that one."""
        arguments = [counter, *carries] if loop.has_counter else [*carries, *rows]
        results = self.region(loop.body, arguments)
        return Step(results[: loop.carry_count], results[loop.carry_count :])

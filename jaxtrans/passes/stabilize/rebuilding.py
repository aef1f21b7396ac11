"""Rebuilds a program while following an abstract value for each of its values, across loops and branches too.

An abstract value, such as a mask, is made of arrays that the new program computes. Where a value leaves a region, those
become further results:

    ys = scan(lambda x: f(x))           ys, masks = scan(lambda x: (f(x), mask(x)))
    scan(lambda y: g(y), ys)      ->    scan(lambda y, mask: g(y), ys, masks)

They are built eagerly. What no rewrite uses is dead code afterwards.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from jaxtrans.ir import Constant, Function, Global, Module, Op, Region, Type, Value, Weight
from jaxtrans.ir.control import Loop, Operands
from jaxtrans.ir.interpretation import AbstractInterpreter
from jaxtrans.passes.stabilize.intervals import Interval, Intervals
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import MaskKeeper

Change: TypeAlias = Callable[[Value, float], Value]
"""Gets one of an abstract value's arrays, and its neutral element: the number with which it claims nothing."""


class AbstractValue(Protocol):
    def mapped(self, change: Change) -> Self:
        """The same, on other arrays. They broadcast to the shape of the value that it describes."""


A = TypeVar("A", bound=AbstractValue)


@dataclass(frozen=True)
class Item(Generic[A]):
    """A value of the new program, with what is known of it."""

    value: Value
    abstract: A | None
    interval: Interval


class _Part(NamedTuple):
    """One of an abstract value's arrays."""

    array: Value
    neutral: float


def padded(b: MaskKeeper, value: Value, rank: int) -> Value:
    """`value` with leading axes of length 1."""
    return b.reshape(value, (1,) * (rank - len(value.shape)) + value.shape)


class Rebuilder(AbstractInterpreter[Item[A]]):
    """A subclass says what the abstract values are, and rewrites the ops that have no regions."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.intervals, self.b = Intervals(module), MaskKeeper()
        self._of_constant = functools.cache(self.of_constant)

    @abstractmethod
    def visit(self, op: Op[Any], items: Sequence[Item[A]]) -> tuple[Value, A | None]:
        """The new value for the only output of `op`, which is of the old program, and its abstract value."""

    @abstractmethod
    def crossing(self, item: Item[A]) -> A | None:
        """The abstract value of what leaves a branch, or starts a loop's carry."""

    @abstractmethod
    def merged(self, abstracts: Sequence[A]) -> A | None:
        """That of a cond's result. Those of the branches that did not run are neutral."""

    def of_constant(self, constant: Constant) -> A | None:
        return None

    def of_weight(self, weight: Weight) -> A | None:
        """It must be true of any elements that the weight may get."""
        return None

    def carried(self, old: A | None, new: A | None) -> A | None:
        """One whose only array is a new parameter, for a carry that had the `old` one; `old` if that covers `new`."""
        return None

    def run(self) -> Module:
        def rebuilt(function: Function) -> Function:
            return replace(function, body=self._plain_region(function.body))

        functions = {key: rebuilt(function) for key, function in self.module.functions.items()}
        return remove_dead_code(replace(self.module, main=rebuilt(self.module.main), functions=functions))

    def again(self, op: Op[Any], inputs: Iterable[Value]) -> Value:
        """`op` on other inputs."""
        return self.b.op(op.name, inputs, op.output.type, op.attrs)

    def items(self, old: Sequence[Value], new: Sequence[Value], abstracts: Sequence[A | None] = ()) -> list[Item[A]]:
        """The `new` values that stand for the `old` ones. Without `abstracts`, nothing is known of any."""
        triples = zip(old, new, abstracts or [None] * len(old), strict=True)
        return [Item(twin, abstract, self.intervals[value]) for value, twin, abstract in triples]

    def of_global(self, value: Global) -> Item[A]:
        # What is known of a weight may be computed, and so holds only in the open region.
        abstract = self.of_weight(value) if isinstance(value, Weight) else self._of_constant(value)
        return Item(value, abstract, self.intervals[value])

    def run_op(self, op: Op[Any]) -> None:
        outer, self.b.span = self.b.span, op.span or self.b.span
        super().run_op(op)
        self.b.span = outer
        for old in op.outputs:
            twin = self.values[old].value
            if twin.name is None and self.b.producer(twin):
                twin.name = old.name

    def _plain_region(self, region: Region) -> Region:
        params = [Value(param.type, param.name) for param in region.params]
        return self.b.region(
            params, lambda *_: [y.value for y in self.region(region, self.items(region.params, params))]
        )

    def plain(self, op: Op[Any], inputs: Sequence[Item[A]]) -> list[Item[A]]:
        if len(op.outputs) == 1 and op.output.dtype.is_inexact and not op.regions:
            value, abstract = self.visit(op, inputs)
            return self.items(op.outputs, [value], [abstract])
        regions = [self._plain_region(region) for region in op.regions]
        outputs = self.b.emit(op.name, [x.value for x in inputs], [y.type for y in op.outputs], op.attrs, regions)
        return self.items(
            op.outputs, outputs, [x.abstract for x in inputs] if op.name == "optimization_barrier" else ()
        )

    def call(self, op: Op[Any], inputs: Sequence[Item[A]]) -> list[Item[A]]:
        """A function that is left has a derivative rule, which fixes its parameters."""
        return self.plain(op, inputs)

    def cond(self, op: Op[None], index: Item[A]) -> list[Item[A]]:
        b = self.b
        by_output: list[list[A]] = [[] for _ in op.outputs]
        # For each part that leaves a branch, by the branch's number: the further output that stands for it.
        extras: dict[tuple[int, _Part], Value] = {}

        def build(number: int) -> list[Value]:
            def leave(array: Value, neutral: float) -> Value:
                return extras.setdefault((number, _Part(array, neutral)), Value(array.type))

            results = self.region(op.regions[number], ())
            for abstracts, result in zip(by_output, results):
                if abstract := self.crossing(result):
                    abstracts.append(abstract.mapped(leave))
            return [result.value for result in results]

        def extra_results(number: int) -> list[Value]:
            return [part.array if owner == number else b.full(part.array.type, part.neutral) for owner, part in extras]

        branches = [b.region((), functools.partial(build, number)) for number in range(len(op.regions))]
        for number, branch in enumerate(branches):
            rest = b.region((), functools.partial(extra_results, number))
            branches[number] = Region((), branch.ops + rest.ops, branch.results + rest.results)
        outputs = [Value(y.type) for y in op.outputs]
        b.keep(Op("cond", (index.value,), (*outputs, *extras.values()), None, tuple(branches), b.span))
        return self.items(op.outputs, outputs, [self.merged(each) if each else None for each in by_output])

    def loop(self, loop: Loop, operands: Operands[Item[A]]) -> list[Item[A]]:
        initial = list(map(self.crossing, operands.carries))
        carried = [self.carried(None, abstract) for abstract in initial]
        while True:
            attempt = _LoopAttempt(self, loop, operands, carried)
            if attempt.is_stable:
                return attempt.add(initial)
            carried = list(map(self.carried, carried, attempt.after_a_step))

    def loop_without_carried(self, loop: Loop, operands: Operands[Item[A]]) -> list[Item[A]]:
        """As `loop`, with nothing known of the carries."""
        nothing: list[A | None] = [None] * loop.carry_count
        return _LoopAttempt(self, loop, operands, nothing, is_final=True).add(nothing)


def _parts(abstract: AbstractValue | None) -> list[_Part]:
    found: list[_Part] = []

    def record(array: Value, neutral: float) -> Value:
        found.append(_Part(array, neutral))
        return array

    if abstract:
        abstract.mapped(record)
    return found


def _on_new_arrays(abstracts: Sequence[A | None]) -> list[A | None]:
    return [abstract and abstract.mapped(lambda array, _: Value(array.type)) for abstract in abstracts]


def _arrays_of(abstracts: Sequence[AbstractValue | None]) -> list[Value]:
    return [part.array for abstract in abstracts for part in _parts(abstract)]


class _LoopAttempt(Generic[A]):
    """A loop that is rebuilt on the guess that its carries have abstract values like `carried`.

    Their arrays are further carries, after the loop's own. Those of the stacks are further stacks.
    """

    def __init__(
        self,
        rebuilder: Rebuilder[A],
        loop: Loop,
        operands: Operands[Item[A]],
        carried: Sequence[A | None],
        *,
        is_final: bool = False,
    ) -> None:
        """If it `is_final`, the guess claims so little that it needs no test."""
        self._is_final = is_final
        self._rebuilder, self._b, self._loop = rebuilder, rebuilder.b, loop
        self._operands, self._carried = operands, carried
        self._row_of_stack: dict[Value, Value] = {}
        self._stack_of_row: dict[Value, Value] = {}
        self._of_rows = list(map(self._of_row, operands.stacks))
        self._of_new_stacks: list[A | None] = []
        self.after_a_step: list[A | None] = []
        """The abstract values that the body gives the carries."""
        self._regions = tuple(map(self._region, loop.op.regions))

    @property
    def is_stable(self) -> bool:
        """Whether the guess holds after a step too."""
        return self._is_final or all(
            self._rebuilder.carried(old, new) is old for old, new in zip(self._carried, self.after_a_step)
        )

    def _of_row(self, stack: Item[A]) -> A | None:
        def row(array: Value, _: float) -> Value:
            if len(array.shape) < len(stack.value.shape):
                return array
            if array.shape[0] != stack.value.shape[0]:
                return self._b.reshape(array, array.shape[1:])
            return self._row_of_stack.setdefault(array, Value(Type(array.shape[1:], array.dtype)))

        return stack.abstract and stack.abstract.mapped(row)

    def _of_stack(self, row: Item[A]) -> A | None:
        def stack(array: Value, _: float) -> Value:
            if isinstance(array, Global):
                return array
            own = padded(self._b, array, len(row.value.shape))
            return self._stack_of_row.setdefault(own, Value(Type((self._loop.op.attrs.length, *own.shape), own.dtype)))

        return row.abstract and row.abstract.mapped(stack)

    def _further_carries(self, abstracts: Sequence[A | None]) -> list[Value]:
        """The arrays of these abstract values, or neutral ones, in the types that the loop carries."""
        return [
            self._b.broadcast(_parts(given)[0].array, part.array.shape)
            if given
            else self._b.full(part.array.type, part.neutral)
            for carried, given in zip(self._carried, abstracts)
            for part in _parts(carried)
        ]

    def _region(self, region: Region) -> Region:
        rebuilder, count = self._rebuilder, self._loop.carry_count
        params, of_carries = [Value(x.type, x.name) for x in region.params], _on_new_arrays(self._carried)
        of_counter: list[A | None] = [None] if self._loop.has_counter else []

        def build(*_: Value) -> list[Value]:
            arguments = rebuilder.items(region.params, params, [*of_counter, *of_carries, *self._of_rows])
            results = rebuilder.region(region, arguments)
            values = [y.value for y in results]
            if region is self._loop.test:
                return values
            self.after_a_step = list(map(rebuilder.crossing, results[:count]))
            if not self.is_stable:
                return values
            self._of_new_stacks = list(map(self._of_stack, results[count:]))
            return [*values[:count], *self._further_carries(self.after_a_step), *values[count:], *self._stack_of_row]

        first_row = len(of_counter) + count
        all_params = [*params[:first_row], *_arrays_of(of_carries), *params[first_row:], *self._row_of_stack.values()]
        return self._b.region(all_params, build)

    def add(self, initial: Sequence[A | None]) -> list[Item[A]]:
        """Adds the loop, whose carries start with these abstract values, and gives its outputs."""
        op, count, operands = self._loop.op, self._loop.carry_count, self._operands
        inputs = (
            *(x.value for x in (*operands.bounds, *operands.carries)),
            *self._further_carries(initial),
            *(x.value for x in operands.stacks),
            *self._row_of_stack,
        )
        own, of_results = [Value(y.type) for y in op.outputs], _on_new_arrays(self._carried)
        further = _arrays_of(of_results)
        outputs = (*own[:count], *further, *own[count:], *self._stack_of_row.values())
        attrs = replace(op.attrs, carries=count + len(further)) if self._loop.is_scan else op.attrs
        self._b.keep(Op(op.name, inputs, outputs, attrs, self._regions, op.span))
        return self._rebuilder.items(op.outputs, own, [*of_results, *self._of_new_stacks])

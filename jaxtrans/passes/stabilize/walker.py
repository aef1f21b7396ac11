"""Rebuilds a program while following a note on each value, across loops and branches too.

A note is made of arrays of its own. Where a value leaves a region, they become further results:

    ys = scan(lambda x: f(x))           ys, notes = scan(lambda x: (f(x), note(x)))
    scan(lambda y: g(y), ys)      ->    scan(lambda y, note: g(y), ys, notes)

Notes are built eagerly. What no rewrite uses is dead code afterwards.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from jaxtrans.ir import Constant, Function, Global, Module, Op, Region, Type, Value, Weight
from jaxtrans.passes.stabilize.hazards import Hazard, Hazards
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import MaskKeeper

Change: TypeAlias = Callable[[Value, float], Value]
"""Gets one of a note's arrays, and the number that it holds where the note is to say nothing."""


class Note(Protocol):
    def mapped(self, change: Change) -> Self:
        """The same note, on other arrays. They broadcast to the shape of its value."""


N = TypeVar("N", bound=Note)


@dataclass(frozen=True)
class Item(Generic[N]):
    """A value of the new program."""

    value: Value
    note: N | None
    hazard: Hazard


def padded(b: MaskKeeper, value: Value, rank: int) -> Value:
    """`value` with leading axes of length 1."""
    return b.reshape(value, (1,) * (rank - len(value.shape)) + value.shape)


class Walker(ABC, Generic[N]):
    """A subclass says what the notes are, and rewrites the ops that have no regions."""

    def __init__(self, module: Module) -> None:
        self._module, self.hazards, self.b = module, Hazards(module), MaskKeeper()
        self._items: dict[Value, Item[N]] = {}

    @abstractmethod
    def visit(self, op: Op[Any], items: Sequence[Item[N]]) -> tuple[Value, N | None]:
        """The new value for the only output of `op`, which is of the old program, and its note."""

    @abstractmethod
    def crossing(self, item: Item[N]) -> N | None:
        """The note of a value that leaves a branch, or starts a loop's carry."""

    @abstractmethod
    def merged(self, notes: Sequence[N]) -> N | None:
        """The note of a cond's result. Those of the branches that did not run say nothing."""

    def of_constant(self, constant: Constant) -> N | None:
        return None

    def of_weight(self, weight: Weight) -> N | None:
        """It must be true of any elements that the weight may get."""
        return None

    def carried(self, old: N | None, new: N | None) -> N | None:
        """A note whose one array is a new parameter, for a carry that had the `old` one; `old` if that will do."""
        return None

    def run(self) -> Module:
        def rebuilt(function: Function) -> Function:
            return replace(function, body=self._plain_region(function.body))

        functions = {key: rebuilt(function) for key, function in self._module.functions.items()}
        return remove_dead_code(replace(self._module, main=rebuilt(self._module.main), functions=functions))

    def again(self, op: Op[Any], inputs: Iterable[Value]) -> Value:
        """`op` on other inputs."""
        return self.b.op(op.name, inputs, op.output.type, op.attrs)

    def _item(self, value: Value) -> Item[N]:
        if isinstance(value, Weight):
            # Its note may be computed, and so holds only in the open region.
            return Item(value, self.of_weight(value), self.hazards[value])
        if isinstance(value, Constant) and value not in self._items:
            self._items[value] = Item(value, self.of_constant(value), self.hazards[value])
        return self._items[value]

    def _bind(self, old: Sequence[Value], new: Iterable[tuple[Value, N | None]]) -> None:
        for value, (twin, note) in zip(old, new, strict=True):
            self._items[value] = Item(twin, note, self.hazards[value])
            if twin.name is None and self.b.producer(twin):
                twin.name = value.name

    def _body(self, region: Region, given: Iterable[tuple[Value, N | None]]) -> list[Item[N]]:
        self._bind(region.params, given)
        outer = self.b.span
        for op in region.ops:
            self.b.span = op.span or outer
            self._bind(op.outputs, self._op(op, list(map(self._item, op.inputs))))
        return list(map(self._item, region.results))

    def _plain_region(self, region: Region) -> Region:
        params = [Value(param.type, param.name) for param in region.params]
        return self.b.region(params, lambda *_: [y.value for y in self._body(region, [(x, None) for x in params])])

    def _op(self, op: Op[Any], items: list[Item[N]]) -> Sequence[tuple[Value, N | None]]:
        if op.name == "cond":
            return self._cond(op, items[0].value)
        if op.name in ("for", "while", "scan"):
            return self._loop(op, items)
        if len(op.outputs) == 1 and op.output.dtype.is_inexact and not op.regions:
            return [self.visit(op, items)]
        regions = [self._plain_region(region) for region in op.regions]
        outputs = self.b.emit(op.name, [x.value for x in items], [y.type for y in op.outputs], op.attrs, regions)
        passes_on = op.name == "optimization_barrier"
        return [(output, items[k].note if passes_on else None) for k, output in enumerate(outputs)]

    def _cond(self, op: Op[Any], index: Value) -> list[tuple[Value, N | None]]:
        b, columns = self.b, list[list[N]]([] for _ in op.outputs)
        # By the branch that makes it, an array and its neutral number: the output that stands for it.
        extras: dict[tuple[int, Value, float], Value] = {}

        def build(number: int, branch: Region) -> list[Value]:
            def leave(part: Value, neutral: float) -> Value:
                return extras.setdefault((number, part, neutral), Value(part.type))

            results = self._body(branch, ())
            for column, result in zip(columns, results):
                column += [note.mapped(leave)] if (note := self.crossing(result)) else []
            return [result.value for result in results]

        def extended(number: int, branch: Region) -> Region:
            rest = b.region((), lambda: [x if owner == number else b.full(x.type, fill) for owner, x, fill in extras])
            return Region((), branch.ops + rest.ops, branch.results + rest.results)

        branches = [b.region((), lambda k=k, branch=branch: build(k, branch)) for k, branch in enumerate(op.regions)]
        outputs = (*(Value(y.type) for y in op.outputs), *extras.values())
        b.keep(Op("cond", (index,), outputs, None, tuple(extended(*pair) for pair in enumerate(branches)), b.span))
        return [(output, self.merged(column) if column else None) for output, column in zip(outputs, columns)]

    def _loop(self, op: Op[Any], items: list[Item[N]]) -> list[tuple[Value, N | None]]:
        first = 2 * (op.name == "for")
        count = op.attrs.carries if op.name == "scan" else len(op.outputs)
        starts = [self.crossing(item) for item in items[first : first + count]]
        notes = [self.carried(None, start) for start in starts]
        while True:
            loop = _Loop(self, op, items[first + count :], notes)
            widened = list(map(self.carried, notes, loop.ends))
            if all(new is old for new, old in zip(widened, notes)):
                return loop.add([item.value for item in items[: first + count]], starts)
            notes = widened


def _parts(note: Note | None) -> list[tuple[Value, float]]:
    found: list[tuple[Value, float]] = []

    def record(part: Value, neutral: float) -> Value:
        found.append((part, neutral))
        return part

    if note:
        note.mapped(record)
    return found


class _Loop(Generic[N]):
    """One attempt at a loop whose carries have these `notes`. The carries of the notes follow those of the values."""

    def __init__(self, walker: Walker[N], op: Op[Any], stacks: Sequence[Item[N]], notes: Sequence[N | None]) -> None:
        self._walker, self._op, self._notes, self._b = walker, op, notes, walker.b
        self._stacks = [x.value for x in stacks]
        # The arrays of notes that have a row for each step: those that come in, and those that go out.
        self._rows: dict[Value, Value] = {}
        self._stacked: dict[Value, Value] = {}
        self._row_notes = [x.note and x.note.mapped(lambda part, _, x=x: self._row(part, x.value)) for x in stacks]  # type: ignore[misc]
        self._stack_notes: list[N | None] = []
        self.ends: list[N | None] = []
        """The notes of the carries after a step."""
        self._regions = tuple(self._region(region, region is op.regions[-1]) for region in op.regions)

    def _row(self, part: Value, stack: Value) -> Value:
        if len(part.shape) < len(stack.shape):
            return part
        if part.shape[0] != stack.shape[0]:
            return self._b.reshape(part, part.shape[1:])
        return self._rows.setdefault(part, Value(Type(part.shape[1:], part.dtype)))

    def _stack(self, part: Value, rank: int) -> Value:
        if isinstance(part, Global):
            return part
        row = padded(self._b, part, rank)
        return self._stacked.setdefault(row, Value(Type((self._op.attrs.length, *row.shape), row.dtype)))

    def _filled(self, notes: Sequence[N | None]) -> list[Value]:
        """The arrays of these notes, in the types of the loop's carries."""
        return [
            self._b.broadcast(_parts(note)[0][0], part.shape) if note else self._b.full(part.type, neutral)
            for own, note in zip(self._notes, notes)
            for part, neutral in _parts(own)
        ]

    def _region(self, region: Region, is_body: bool) -> Region:
        params, count = [Value(x.type, x.name) for x in region.params], len(self._notes)
        notes = [note and note.mapped(lambda part, _: Value(part.type)) for note in self._notes]
        split = len(params) - len(self._stacks)

        def build(*_: Value) -> list[Value]:
            results = self._walker._body(region, zip(params, [*[None] * (split - count), *notes, *self._row_notes]))
            values = [y.value for y in results]
            if not is_body:
                return values
            self.ends = [self._walker.crossing(y) for y in results[:count]]
            if any(self._walker.carried(old, new) is not old for old, new in zip(self._notes, self.ends)):
                return values
            self._stack_notes = [
                y.note and y.note.mapped(lambda part, _, y=y: self._stack(part, len(y.value.shape)))  # type: ignore[misc]
                for y in results[count:]
            ]
            return [*values[:count], *self._filled(self.ends), *values[count:], *self._stacked]

        extra = [part for note in notes for part, _ in _parts(note)]
        return self._b.region([*params[:split], *extra, *params[split:], *self._rows.values()], build)

    def add(self, inputs: Sequence[Value], starts: Sequence[N | None]) -> list[tuple[Value, N | None]]:
        """Adds the loop, with these bounds and first values."""
        op, count = self._op, len(self._notes)
        outputs = [Value(y.type) for y in op.outputs]
        notes = [note and note.mapped(lambda part, _: Value(part.type)) for note in self._notes]
        extra = [part for note in notes for part, _ in _parts(note)]
        self._b.keep(
            Op(
                op.name,
                (*inputs, *self._filled(starts), *self._stacks, *self._rows),
                (*outputs[:count], *extra, *outputs[count:], *self._stacked.values()),
                replace(op.attrs, carries=count + len(extra)) if op.name == "scan" else op.attrs,
                self._regions,
                op.span,
            )
        )
        return list(zip(outputs, [*notes, *self._stack_notes], strict=True))

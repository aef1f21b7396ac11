"""How values flow into, between and out of the steps of a loop that is being recovered.

An operand is the same in all steps, or comes from an earlier step and is carried, or else is an item of a list.
A *column* has what each step has in one role, in the order in which the steps run.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxtrans.ir import Constant, Global, Op, Shape, Value
from jaxtrans.passes.structure.patterns import Pattern, common_name
from jaxtrans.simplify.simplifier import identity

_LONGEST_LAG = 4
"""Steps. A value from further back is not carried."""


class Carry:
    def __init__(self, first: Value, next_value: Value, name: str | None) -> None:
        self.first, self.next = first, next_value
        self.param, self.last = Value(first.type, name), Value(first.type, name)


class _Origin(NamedTuple):
    step: int
    place: int
    """Among the values that the step defines."""


class Dataflow:
    """The carries and the lists of one loop, whose body is the step with the number `model`."""

    def __init__(self, steps: Sequence[Pattern], model: int, reverse: bool) -> None:
        self._steps, self._model, self.reverse = steps, model, reverse
        self._origins = {x: _Origin(k, place) for k, step in enumerate(steps) for place, x in enumerate(step.defined)}
        self._invariants: list[Value] = []
        self.carries: dict[Hashable, Carry] = {}
        self.lists: dict[Hashable, tuple[Value, Sequence[Value]]] = {}
        """Those that it reads: the body's parameter, and its column."""
        self.made: list[Sequence[Value]] = []
        """The lists that it gives."""
        self.final: dict[Value, Value] = {}
        """The last item of a list that it gives, and the carry that ends as the same."""
        self.setup: list[Op[Any]] = []

    def in_order(self, column: Sequence[Value]) -> Sequence[Value]:
        return column[::-1] if self.reverse else column

    def operand(self, column: Sequence[Value]) -> Value | None:
        """What stands in the body for a column of operands; None if the loop cannot provide it."""
        if any(value in self._origins for value in column):
            return self._carried(column)
        key = tuple(map(identity, column))
        if len(set(key)) == 1:
            self._invariants.append(column[0])
            return column[0]
        item, _ = self.lists.setdefault(key, (Value(column[self._model].type, common_name(column)), column))
        return item

    def _carried(self, column: Sequence[Value]) -> Value | None:
        """In `x[n] = x[n - 1] + x[n - 2]` the second operand has a lag of 2, and goes through a chain of two carries.

        The first `lag` steps take it from outside, and those values start the carries.
        """
        origins = [self._origins.get(value) for value in column]
        lag, last = origins.count(None), origins[-1]
        if last is None or not 0 < lag <= _LONGEST_LAG:
            return None
        if origins[lag:] != [_Origin(step, last.place) for step in range(len(column) - lag)]:
            return None
        source = self._steps[self._model].defined[last.place]
        for age in range(1, lag + 1):
            starts = column[lag - age : lag]
            name = source.name if age == 1 else None
            carry = Carry(starts[0], source, name or (None if isinstance(starts[0], Global) else starts[0].name))
            source = self.carries.setdefault((last.place, *map(identity, starts)), carry).param
        return source

    def deliver(self, place: int, column: Sequence[Value], are_used: Sequence[bool]) -> None:
        """Makes what is used of a column after the loop an output: a carry if that is its last value, else a list."""
        if not any(are_used):
            return
        source = column[self._model]
        carry = next((carry for carry in self.carries.values() if carry.next is source), None)
        can_start_as_zeros = source.dtype.kind not in ("key", "float0") and all(x.type == source.type for x in column)
        if any(are_used[:-1]) or not (carry or can_start_as_zeros):
            self.made.append(column)
            if carry:
                self.final[column[-1]] = carry.last
            return
        if carry is None:
            carry = self.carries[place] = Carry(self._zeros_like(source), source, source.name)
        carry.last = column[-1]

    def _zeros_like(self, x: Value) -> Value:
        zero = Constant(0, x.dtype)
        if not x.shape:
            return zero
        self.setup.append(Op("broadcast", (zero,), (Value(x.type),), None))
        return self.setup[-1].output

    def suits_any_shape(self) -> bool:
        """Whether each step has a shape of its own, not all of them the same, and the steps share scalars alone."""
        shapes = set(map(self._array_shape, self._steps))
        shared = [*self._invariants, *(carry.first for carry in self.carries.values())]
        return None not in shapes and len(shapes) > 1 and not any(x.shape for x in shared)

    def _array_shape(self, step: Pattern) -> Shape | None:
        """The one shape that a step has wherever the model has an array, if it has scalars everywhere else."""
        model, shapes = self._steps[self._model], set()
        for in_model, own in zip(model.operands + model.defined, step.operands + step.defined):
            if in_model.shape:
                shapes.add(own.shape)
            elif own.shape:
                return None
        return shapes.pop() if len(shapes) == 1 else None

"""Writes statements: names each scalar result once, and splits loops where their bodies change."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import Dim, DType, Span, Weight, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.ops import COMPARISONS
from jaxtrans.ir.types import BOOL
from jaxtrans.loops import nodes as n
from jaxtrans.loops.folding import as_index, fold, literal, position
from jaxtrans.loops.indices import Index, at_most, is_below, limits, linear_form
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import INDEX, Block, Buffer, Expression, Statement, Variable
from jaxtrans.loops.target import Target

# An inner list is a gap that is filled later.
Draft: TypeAlias = list["Statement | list[Statement]"]

# No array is this long, so a farther index can be moved here, where sums of indices cannot overflow.
_FAR = 1 << 48


class Writer:
    """Appends statements to the innermost open block."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._blocks: list[Draft] = []
        self._known: dict[Hashable, Expression] = {}
        self._integers: dict[Dim, Expression] = {}
        self._cuts: dict[Variable, set[Dim]] = {}
        self._constants: dict[tuple[DType, bytes], Buffer] = {}
        self._weights: dict[Weight, Buffer] = {}
        self._variables = itertools.count()
        self._written = 0
        # The longest inner loop that is unrolled, in the procedure that is being written.
        self.short_loop = current_machine().short_loop
        # What a variable's role is, unless it is given.
        self.role = "value"
        # Of the op that is being lowered.
        self.spans: tuple[Span, ...] = ()

    def variable(self, dtype: DType, role: str | None = None, name: str | None = None) -> Variable:
        """A new variable. Keys sort in the order of creation, so an offset names outer counters first."""
        variable = Variable(f"#{next(self._variables):08}")
        variable.dtype, variable.role, variable.name = dtype, role or self.role, name
        return variable

    def add(self, statement: Statement) -> None:
        self._written += 1
        self._blocks[-1].append(statement)

    def open_block(self) -> Block:
        """What it holds so far, without its gaps."""
        return tuple(entry for entry in self._blocks[-1] if not isinstance(entry, list))

    def gap(self) -> list[Statement]:
        """A place in the open block to which statements can be added for as long as the block is open."""
        gap: list[Statement] = []
        self._blocks[-1].append(gap)
        return gap

    @contextmanager
    def scope(self) -> Iterator[list[Statement]]:
        """Opens a block. The list that it gives holds the block's statements afterwards."""
        statements: list[Statement] = []
        known = len(self._known)
        self._blocks.append([])
        yield statements
        for entry in self._blocks.pop():
            statements.extend(entry if isinstance(entry, list) else [entry])
        while len(self._known) > known:
            self._known.popitem()

    def block(self, write: Callable[[], object]) -> Block:
        """The statements that `write` adds."""
        with self.scope() as statements:
            write()
        return tuple(statements)

    def remember(self, key: Hashable, compute: Callable[[], Expression]) -> Expression:
        """The result of `compute`, which is not called again for this key while the result is in scope."""
        if (known := self._known.get(key)) is None:
            known = self._known[key] = compute()
        return known

    def let(self, value: Expression, role: str | None = None) -> Variable:
        """A new variable that holds what `value` is now."""
        variable = self.variable(value.dtype, role)
        self.add(n.Let(variable, value))
        return variable

    def declare(self, value: Expression, name: str | None = None, role: str | None = None) -> Variable:
        """A new variable that may change."""
        variable = self.variable(value.dtype, role, name)
        self.add(n.Declare(variable, value))
        return variable

    def apply(self, op: str, *operands: Expression, dtype: DType | None = None, attrs: object = None) -> Expression:
        """The result of a scalar op. Without `dtype`, it is a bool or has the last operand's type."""
        value = n.Apply(op, operands, dtype or (BOOL if op in COMPARISONS else operands[-1].dtype), attrs)
        return fold(value, self.target.drop_zeros) or self.remember(value, lambda: self.let(value))

    def combine(self, op: str, values: Iterable[Expression]) -> Expression:
        """One or more values, joined from left to right."""
        return functools.reduce(functools.partial(self.apply, op), values)

    def convert(self, value: Expression, dtype: DType) -> Expression:
        return self.apply("convert", value, dtype=dtype)

    def load(self, buffer: Buffer, offset: Dim) -> Expression:
        """An element of a buffer that has been written in full."""
        if buffer.data is not None and isinstance(offset, int) and 0 <= offset < buffer.data.size:
            return literal(buffer.data[offset], buffer.dtype)

        def read() -> Variable:
            variable = self.let(n.Load(buffer, offset), f"{buffer.name}_{offset if isinstance(offset, int) else 'i'}")
            if buffer.data is not None and buffer.dtype.is_integer:
                variable.limits = int(buffer.data.min()), int(buffer.data.max())
            return variable

        return self.remember((buffer, offset), read)

    def allocate(self, name: str, dtype: DType, size: Dim) -> Buffer:
        """With room for the longest tile, if the size has a tile's extent."""
        buffer = Buffer(name, dtype, dims.at_its_most(size))
        self.add(n.Allocate(buffer))
        return buffer

    def constant(self, name: str, dtype: DType, data: NDArray[Any]) -> Buffer:
        """The one buffer with these elements."""
        key = dtype, data.tobytes()
        if key not in self._constants:
            self._constants[key] = Buffer(name, dtype, data.size, np.frombuffer(key[1], dtype.numpy))
        return self._constants[key]

    def weight(self, weight: Weight) -> Buffer:
        """The one buffer for it."""
        name = weight.name or "weight"
        return self._weights.setdefault(weight, Buffer(name, weight.dtype, weight.array.size, weight=weight))

    def index(self, value: Expression, within: tuple[Dim, Dim] | None = None) -> Dim:
        """An integer scalar as an index. The caller vouches that it lies `within` these limits."""
        if (known := as_index(value)) is not None:
            return known
        if within is None:
            within = value.limits if isinstance(value, Variable) and value.limits else value.dtype.limits
            if typical(within[1]) > _FAR or typical(within[0]) < -_FAR:
                within = -_FAR if value.dtype.kind == "int" else 0, _FAR
                value = self.apply("clamp", literal(within[0], value.dtype), value, literal(_FAR, value.dtype))

        def define() -> Expression:
            variable = self.let(value if value.dtype is INDEX else n.Apply("convert", (value,), INDEX), "index")
            variable.limits, self._integers[dims.variable(variable)] = within, value
            return n.Position(dims.variable(variable), INDEX)

        defined = self.remember(("index", value, within), define)
        assert isinstance(defined, n.Position)
        return defined.index

    def integer(self, index: Dim, dtype: DType) -> Expression:
        """An index that fits `dtype` as a scalar: the one that it was made from, if that has this type."""
        source = self._integers.get(index)
        return source if source is not None and source.dtype is dtype else position(index, dtype)

    def clamp(self, index: Dim, last: Dim) -> Dim:
        """`index`, moved into [0, last]."""
        return self.index(self.apply("clamp", *(position(i, INDEX) for i in (0, index, last))), (0, last))

    def is_below(self, index: Dim, bound: Dim) -> Expression:
        """index < bound. If that depends on one counter alone, its loop is cut at the place where the answer turns."""
        coefficients, rest = linear_form(index - bound)
        if len(coefficients) == 1 and is_below(index, bound) is None:
            ((counter, step),) = coefficients.items()
            if counter in self._cuts and isinstance(step, int):
                self._cuts[counter].add((step - 1 - rest) // step if step > 0 else rest // -step + 1)
        return self.apply("lt", position(index, INDEX), position(bound, INDEX))

    def when(self, condition: Expression, write: Callable[[], object]) -> None:
        """Statements that run only if `condition` holds."""
        if not isinstance(condition, n.Literal):
            self.add(n.If(condition, self.block(write)))
        elif condition.value:
            write()

    def counter(self, start: Dim, stop: Dim, name: str | None = None) -> Variable:
        """The counter of a new loop."""
        counter = self.variable(INDEX, "counter", name)
        first, last = limits(start), limits(stop - 1)
        counter.limits = first and last and (first[0], last[1])
        return counter

    def loop(
        self, start: Dim, stop: Dim, body: Callable[[Dim], object], independent: bool = True, name: str | None = None
    ) -> None:
        """A loop, or several that cover the range together. `body` may be called more than once for each."""
        if stop - start == 1:
            body(start)
            return
        if at_most(stop, start):
            return
        counter, before = self.counter(start, stop, name), self._written
        self._cuts[counter] = set()
        statements = self.block(lambda: body(dims.variable(counter)))
        edges = [start, *sorted(self._cuts.pop(counter), key=lambda cut: (typical(cut), str(cut))), stop]
        pieces = list(itertools.pairwise(edges))
        is_affordable = len(pieces) * (self._written - before) <= current_machine().most_split_statements
        if len(pieces) > 1 and is_affordable and all(at_most(a + 1, b) for a, b in pieces):
            self._written = before
            for first, end in pieces:
                self.loop(first, end, body, independent, name)
        else:
            self.add(n.For(counter, start, stop, statements, independent=independent, spans=self.spans))

    def nest(self, shape: Sequence[Dim], body: Callable[[Index], object], independent: bool = True) -> None:
        """Loops over every index of `shape`."""
        if not shape:
            body(())
        else:
            self.loop(
                0, shape[0], lambda i: self.nest(shape[1:], lambda rest: body((i, *rest)), independent), independent
            )

"""Turns an array of structures, such as 100 points of 3 coordinates, into a structure of arrays.

    for i: y[i] = p[3*i] * p[3*i + 1]      ->      for i: y[i] = p[i] * p[i + 100]

A loop over the points then reads whole vectors, where it would otherwise pick every third element.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from jaxtrans.ir import Dim, Region, dims
from jaxtrans.ir.dims import typical
from jaxtrans.loops import nodes as n
from jaxtrans.loops.costs import trips
from jaxtrans.loops.indices import at_most, linear_form
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Buffer, Statement
from jaxtrans.loops.passes.nests import as_loop
from jaxtrans.loops.traverse import Rewriter, Substitution, bodies, operands, parts, walk
from jaxtrans.loops.writer import Writer


@dataclass(frozen=True)
class _Access:
    buffer: Buffer
    offset: Dim
    loop: n.For | None
    """The innermost loop around it that is too long to be written out."""
    runs: int

    @property
    def step(self) -> Dim:
        return linear_form(self.offset)[0].get(self.loop.counter, 0) if self.loop else 0


def _split(offset: Dim, width: int) -> tuple[Dim, Dim] | None:
    """The row and the column, if each is a polynomial."""
    steps, rest = linear_form(offset)
    if not isinstance(rest, int) or not all(isinstance(step, int) for step in steps.values()):
        return None
    row = rest // width + sum(step // width * dims.variable(v) for v, step in steps.items() if step % width == 0)
    column = offset - width * row
    return (row, column) if at_most(0, column) and at_most(column, width - 1) else None


def _statements(
    block: Block, loop: n.For | None, runs: int, short: int
) -> Iterator[tuple[Statement, n.For | None, int]]:
    for statement in block:
        yield statement, loop, runs
        count = typical(trips(statement)) if isinstance(statement, n.For) else 1
        inner = statement if isinstance(statement, n.For) and count > short else loop
        for body in bodies(statement):
            yield from _statements(body, inner, runs * count, short)


class _Survey:
    """How each buffer is used."""

    def __init__(self, block: Block, outputs: Iterable[Buffer], short_loop: int) -> None:
        self.accesses: dict[Buffer, list[_Access]] = defaultdict(list)
        self.copies: list[tuple[n.Copy, int]] = []
        self.own = {s.buffer for s in walk(block) if isinstance(s, n.Allocate)}
        self._fixed = set(outputs)
        self._in_loop: dict[n.Variable, list[_Access]] = defaultdict(list)
        for statement, loop, runs in _statements(block, None, 1, short_loop):
            if isinstance(statement, n.Copy):
                self.copies.append((statement, runs))
                continue
            for part in parts(operands(statement)):
                if isinstance(part, n.Load) or (isinstance(part, n.Pointer) and isinstance(statement, n.Store)):
                    self.accesses[part.buffer].append(access := _Access(part.buffer, part.offset, loop, runs))
                    if loop:
                        self._in_loop[loop.counter].append(access)
                elif isinstance(part, n.Pointer):
                    self._fixed.add(part.buffer)

    def can_change(self, buffer: Buffer, width: int) -> bool:
        size = buffer.size
        if (
            buffer in self._fixed
            or not isinstance(size, int)
            or size % width
            or size < width * current_machine().vector_lanes
        ):
            return False
        return all(_split(a.offset, width) or self._is_flat(a, width) for a in self.accesses[buffer])

    def _is_flat(self, access: _Access, width: int) -> bool:
        """Whether its loop runs over whole rows, so that it can become one over rows and one over columns."""
        loop = access.loop
        if not (loop and loop.independent and access.step == 1 and not any(map(bodies, loop.body))):
            return False
        base = _split(access.offset - dims.variable(loop.counter), width)
        return loop.start % width == 0 and loop.stop % width == 0 and base is not None and base[1] == 0

    def is_profitable(self, group: set[Buffer], chosen: set[Buffer], width: int) -> bool:
        accesses = [access for buffer in group for access in self.accesses[buffer]]
        saved = sum(a.runs for a in accesses if a.step in (width, -width) and a.loop and a.loop.independent)
        added = sum(typical(buffer.size) for buffer in group - self.own)
        for copy, runs in self.copies:
            added += runs * typical(copy.target.size) * (len(group & {copy.target, copy.source}) == 1)
        for access in accesses:
            if access.loop and access.step == 1:
                others = self._in_loop[access.loop.counter]
                added += access.runs if any(a.buffer not in chosen and a.step == 1 for a in others) else 0
        return saved > current_machine().layout_gain * added


def _choose(survey: _Survey, width: int) -> set[Buffer]:
    """Buffers that are copied to each other, or that one flat loop walks, change together or not at all."""
    named = {*survey.accesses, *(buffer for copy, _ in survey.copies for buffer in (copy.target, copy.source))}
    chosen = {buffer for buffer in named if survey.can_change(buffer, width)}
    flat: dict[tuple[n.Variable, Dim], set[Buffer]] = defaultdict(set)
    for access in (access for buffer in chosen for access in survey.accesses[buffer]):
        if access.loop and not _split(access.offset, width):
            flat[access.loop.counter, access.buffer.size].add(access.buffer)
    groups = {buffer: {buffer} for buffer in chosen}
    for linked in (*flat.values(), *({copy.target, copy.source} for copy, _ in survey.copies)):
        joint = set[Buffer]().union(*(groups[buffer] for buffer in linked & chosen & survey.own))
        groups.update(dict.fromkeys(joint, joint))
    distinct = {id(group): group for group in groups.values()}.values()
    while losers := [group for group in distinct if group <= chosen and not survey.is_profitable(group, chosen, width)]:
        chosen.difference_update(*losers)
    return chosen


class _ByColumns(Rewriter):
    def __init__(self, widths: dict[Buffer, int], stand_ins: dict[Buffer, Buffer], writer: Writer) -> None:
        self._widths, self._stand_ins, self._writer = widths, stand_ins, writer
        self._keeps_offsets = False

    def buffer(self, buffer: Buffer) -> Buffer:
        return self._stand_ins.get(buffer, buffer)

    def address(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        if buffer not in self._widths or self._keeps_offsets:
            return self.buffer(buffer), offset
        width = self._widths[buffer]
        place = _split(offset, width)
        assert place is not None
        return self.buffer(buffer), place[0] + buffer.size // width * place[1]

    def statement(self, s: Statement) -> Statement:
        if isinstance(s, n.Copy) and self._widths.get(s.target) != self._widths.get(s.source):
            return self.statement(as_loop(s, self._writer))
        if not isinstance(s, n.For) or any(map(bodies, s.body)):
            return super().statement(s)
        touched = [part for x in s.body for part in parts(operands(x)) if isinstance(part, n.Load | n.Pointer)]
        flat = {
            width for part in touched if (width := self._widths.get(part.buffer)) and not _split(part.offset, width)
        }
        if not flat:
            return super().statement(s)
        (width,) = flat
        if not self._ignores_order(s, width):
            return super().statement(_by_rows(s, width, self._writer))
        self._keeps_offsets = True
        result = super().statement(s)
        self._keeps_offsets = False
        return result

    def _ignores_order(self, loop: n.For, width: int) -> bool:
        """Whether it treats every element of arrays of one layout alike."""
        return loop.start == 0 and all(
            isinstance(part, n.Load | n.Pointer)
            and (part.offset, part.buffer.size) == (dims.variable(loop.counter), loop.stop)
            and self._widths.get(part.buffer) == width
            for statement in loop.body
            for part in parts(operands(statement))
            if isinstance(part, n.Load | n.Pointer | n.Position)
        )


def _by_rows(loop: n.For, width: int, writer: Writer) -> n.For:
    start, stop = loop.start // width, loop.stop // width
    row, column = writer.counter(start, stop), writer.counter(0, width)
    body = Substitution({loop.counter: width * dims.variable(row) + dims.variable(column)}).block(loop.body)
    return n.For(
        row, start, stop, (n.For(column, 0, width, body, independent=True),), independent=True, spans=loop.spans
    )


def short_loop(region: Region) -> int:
    """The length up to which rows count as structures. For wide ones, only a loop's many steps repay the new layout."""
    carries = [y for op in region.walk() if op.name in ("for", "while") for y in op.outputs if y.shape]
    largest = max(carries, key=lambda y: typical(y.type.size), default=None)
    *rows, width = largest.shape if largest else (0,)
    is_many = typical(dims.product(rows)) >= current_machine().least_structs
    is_wide = (
        width in range(current_machine().short_loop, current_machine().widest_struct + 1)
        and width != current_machine().vector_lanes
    )
    return typical(width) if is_many and is_wide else current_machine().short_loop


def store_by_columns(block: Block, outputs: Iterable[Buffer], writer: Writer) -> Block:
    """`block` with the new layout wherever it is profitable. An input gets a copy in that layout."""
    survey = _Survey(block, outputs, writer.short_loop)
    steps: Counter[Dim] = Counter()
    for access in itertools.chain.from_iterable(survey.accesses.values()):
        steps[access.step] += access.runs
    width = max(range(2, writer.short_loop + 1), key=steps.__getitem__)
    chosen = _choose(survey, width) if steps[width] else set()
    if not chosen:
        return block
    inputs = [buffer for buffer in survey.accesses if buffer in chosen - survey.own]
    stand_ins = {buffer: replace(buffer, name=f"{buffer.name}_columns", data=None, weight=None) for buffer in inputs}
    filling = _ByColumns(dict.fromkeys(stand_ins.values(), width), {}, writer)
    start = [s for old, new in stand_ins.items() for s in (n.Allocate(new), filling.statement(n.Copy(new, old)))]
    return (*start, *_ByColumns(dict.fromkeys(chosen, width), stand_ins, writer).block(block))

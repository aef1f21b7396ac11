"""Memory planning: gives each buffer a scope, and a place on the stack, in an unwritten output or in the workspace.

allocate a, b, c                       allocate a at 0; a = f(x)
a = f(x); b = g(a)             ->      allocate b at 4096; b = g(a)
c = h(b)                               allocate c at 0; c = h(b)
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace

from jaxtrans.ir import Dim, DType
from jaxtrans.ir.dims import typical
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import at_most
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Buffer, Statement
from jaxtrans.loops.traverse import bodies, buffers_of, map_bodies, walk

# The positions of a statement and of those around it, each with the number of the block that it is in.
_Path = tuple[tuple[int, int], ...]


@dataclass
class _LiveRange:
    """The statements from `first` to `last` of one block, which run from time `start` to `end`."""

    first: _Path
    last: _Path
    buffers: list[Buffer] = field(default_factory=list)
    start: int = 0
    end: int = 0


@dataclass(frozen=True)
class Placed:
    body: Block
    workspace_bytes: Dim
    stack_bytes: int


class _Placer:
    def __init__(self, block: Block, own: set[Buffer], outputs: Iterable[Buffer]) -> None:
        self._own, self._outputs = own, set(outputs)
        self._lives: dict[Buffer, _LiveRange] = {}
        # The outermost statement that first names each output.
        self._first_use: dict[Buffer, tuple[int, int]] = {}
        self._lenders: dict[Buffer, Buffer] = {}
        self._times: dict[tuple[int, int], tuple[int, int]] = {}
        self._threaded: set[int] = set()
        self._clock, self._blocks = itertools.count(), itertools.count()
        self._record(block, (), False)
        self._swapped: set[Buffer] = set()
        for swap in (s for s in walk(block) if isinstance(s, n.Swap) and s.target in self._own):
            self._join(swap.target, swap.source)
        self._starting: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        for buffer, life in self._lives.items():
            depth = sum(1 for _ in itertools.takewhile(lambda p: p[0][0] == p[1][0], zip(life.first, life.last))) - 1
            life.start, life.end = self._times[life.first[depth]][0], self._times[life.last[depth]][1]
            self._starting[life.first[depth]].append(buffer)
        self.offsets: dict[Buffer, Dim] = {}
        self._in_workspace: list[Buffer] = []

    def _record(self, block: Block, path: _Path, is_threaded: bool) -> None:
        number = next(self._blocks)
        if is_threaded:
            self._threaded.add(number)
        for position, statement in enumerate(block):
            here, start = (*path, (number, position)), next(self._clock)
            for buffer in buffers_of(statement):
                if buffer in self._own:
                    self._lives.setdefault(buffer, _LiveRange(here, here, [buffer])).last = here
                elif buffer in self._outputs:
                    self._first_use.setdefault(buffer, here[0])
            for body in bodies(statement):
                self._record(
                    body, here, is_threaded or (isinstance(statement, n.For) and statement.threads is not None)
                )
            self._times[here[-1]] = start, next(self._clock)

    def _join(self, a: Buffer, b: Buffer) -> None:
        """Either may end up with the other's memory, so the two live equally long."""
        one, other = self._lives[a], self._lives[b]
        self._swapped |= {a, b}
        if one is not other:
            joint = _LiveRange(min(one.first, other.first), max(one.last, other.last), one.buffers + other.buffers)
            self._lives.update(dict.fromkeys(joint.buffers, joint))

    def choose_stack(self, block: Block, room: int) -> int:
        """Returns the most that the stack holds at once."""
        number, used, peak = next(self._blocks), 0, 0
        # A buffer stays on the stack to the end of its block, so it must leave room for the threaded loops to come.
        reserved = list(itertools.accumulate(map(_private_bytes, reversed(block)), max))[::-1]
        for position, statement in enumerate(block):
            for buffer in self._starting.get((number, position), ()):
                size = buffer.bytes
                fits = isinstance(size, int) and size <= min(
                    current_machine().largest_stack_buffer, room - used - reserved[position]
                )
                if isinstance(size, int) and (number in self._threaded or (fits and buffer not in self._swapped)):
                    used += size
                else:
                    self._in_workspace.append(buffer)
            peak = max(peak, used, *(used + self.choose_stack(body, room - used) for body in bodies(statement)))
        return peak

    def lay_out(self) -> Dim:
        """Each element type has a part of its own: a compiler may reorder accesses of different types."""
        classes: dict[tuple[DType, Dim | None], list[Buffer]] = defaultdict(list)
        self._borrow_outputs()
        for buffer in (buffer for buffer in self._in_workspace if buffer not in self._lenders):
            classes[buffer.dtype, None if isinstance(buffer.size, int) else buffer.size].append(buffer)
        total: Dim = 0
        for (_, size), buffers in sorted(classes.items(), key=lambda entry: entry[0][1] is not None):
            # Buffers of one symbolic size are counted in units of that size.
            unit = 1 if size is None else aligned(buffers[0].bytes)
            places, end = self._pack({b: _padded(b.bytes) if isinstance(b.bytes, int) else 1 for b in buffers})
            self.offsets.update({buffer: total + place * unit for buffer, place in places.items()})
            total += end * unit
        return total

    def _borrow_outputs(self) -> None:
        """A large buffer whose life ends before a large output is first written can lie in that output."""
        large = [b for b in self._in_workspace if isinstance(b.bytes, int) and b.bytes >= current_machine().l1_cache]
        for output, statement in reversed(self._first_use.items()):
            if not isinstance(room := output.bytes, int) or room < current_machine().l1_cache:
                continue
            start = self._times[statement][0]
            sizes = {b: typical(aligned(b.bytes)) for b in large if b.dtype is output.dtype and b not in self._lenders}
            sizes = {b: size for b, size in sizes.items() if size <= room and self._lives[b].end < start}
            for buffer, place in self._pack(sizes)[0].items():
                if place + sizes[buffer] <= room:
                    self.offsets[buffer], self._lenders[buffer] = place, output

    def _pack(self, sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
        """Largest first, each in the lowest gap that is free all its life."""
        taken: list[tuple[int, int, _LiveRange]] = []
        places = {}
        for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
            life, place = self._lives[buffer], 0
            for low, high in sorted(
                (low, high) for low, high, o in taken if o.start <= life.end and life.start <= o.end
            ):
                if low >= place + sizes[buffer]:
                    break
                place = max(place, high)
            places[buffer] = place
            taken.append((place, place + sizes[buffer], life))
        return places, max((high for _, high, _ in taken), default=0)

    def restart(self) -> None:
        self._blocks = itertools.count()

    def rewrite(self, block: Block, placed: set[Buffer]) -> Block:
        number = next(self._blocks)
        result: list[Statement] = []
        for position, statement in enumerate(block):
            result += [
                n.Allocate(b, self.offsets.get(b), self._lenders.get(b))
                for b in self._starting.get((number, position), ())
            ]
            if not isinstance(statement, n.Allocate) or statement.buffer in placed:
                result.append(map_bodies(statement, lambda body: self.rewrite(body, placed)))
        return tuple(result)


def _allocated(block: Block) -> set[Buffer]:
    return {s.buffer for s in walk(block) if isinstance(s, n.Allocate)}


def _mentions(block: Block) -> Counter[Buffer]:
    return Counter(buffer for s in walk(block) for buffer in buffers_of(s))


def _private_bytes(statement: Statement) -> int:
    """The most that a threaded loop in the statement puts on each thread's stack."""
    if isinstance(statement, n.For) and statement.threads is not None:
        return 0 if statement.scratch else sum(typical(buffer.bytes) for buffer in _allocated(statement.body))
    return max((_private_bytes(inner) for body in bodies(statement) for inner in body), default=0)


def aligned(size: Dim) -> Dim:
    """Bytes, rounded up to whole cache lines."""
    line = current_machine().cache_line
    return (size + line - 1) // line * line


def _padded(size: int) -> int:
    """A whole number of pages gets an odd number of lines more, so that the next buffer falls on other cache sets."""
    machine = current_machine()
    is_whole_pages = size > machine.page and size % machine.page == 0
    return typical(aligned(size)) + (5 * machine.cache_line if is_whole_pages else 0)


def place(
    block: Block, outputs: Iterable[Buffer], stack_bytes: int, private_bytes: int, updated: Container[Buffer] = ()
) -> Placed:
    """`block` with exactly one `Allocate` for each of its own buffers. The outputs that are `updated` lend no memory.

    A threaded loop whose buffers take more than `private_bytes` is planned by itself, and gets them as its scratch.
    """
    outputs = tuple(outputs)
    mentions = functools.cache(lambda: _mentions(block) + Counter(outputs))
    placed: set[Buffer] = set()

    def with_scratch(block: Block, stacks: list[int]) -> Block:
        """`stacks` gets what each loop with scratch takes of the stack."""
        return tuple(s for statement in block for s in planned(statement, stacks))

    def planned(statement: Statement, stacks: list[int]) -> Block:
        if not isinstance(statement, n.For) or statement.threads is None:
            return (map_bodies(statement, lambda body: with_scratch(body, stacks)),)
        if fits_the_stack(statement.body, private_bytes):
            return (statement,)
        # Coalescing may have given the name of an outer buffer to a copy that is only read.
        shared = {buffer for buffer, count in _mentions(statement.body).items() if count != mentions()[buffer]}
        nested = [0]
        body = with_scratch(statement.body, nested)
        private = _allocated(body) - shared - placed
        inner = _place(body, private, (), placed, min(private_bytes, stack_bytes) // 2 - max(nested))
        if inner.workspace_bytes == 0:
            return (statement,)
        scratch = Buffer("own", n.SCRATCH, inner.workspace_bytes)
        stacks.append(inner.stack_bytes + max(nested))
        placed.update(private)
        return n.Allocate(scratch), replace(statement, body=_within(inner.body, scratch), scratch=scratch)

    stacks = [0]
    body = with_scratch(block, stacks)
    lenders = [output for output in outputs if output not in updated]
    outer = _place(body, _allocated(body) - placed - set(outputs), lenders, placed, stack_bytes - max(stacks))
    return replace(outer, stack_bytes=outer.stack_bytes + max(stacks))


def fits_the_stack(block: Block, room: int) -> bool:
    """Whether a thread can have all the block's buffers on its stack, where none can be swapped."""
    is_small = at_most(sum(buffer.bytes for buffer in _allocated(block)), max(room, 0))
    return is_small and not any(isinstance(s, n.Swap) for s in walk(block))


def _within(block: Block, scratch: Buffer) -> Block:
    return tuple(
        replace(s, within=scratch)
        if isinstance(s, n.Allocate) and s.offset is not None and s.within is None
        else map_bodies(s, lambda body: _within(body, scratch))
        for s in block
    )


def _place(block: Block, own: set[Buffer], outputs: Iterable[Buffer], placed: set[Buffer], stack_bytes: int) -> Placed:
    placer = _Placer(block, own, outputs)
    placer.restart()
    stack = placer.choose_stack(block, stack_bytes)
    workspace = placer.lay_out()
    placer.restart()
    return Placed(placer.rewrite(block, placed), workspace, stack)

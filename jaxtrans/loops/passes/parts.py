"""Leaves a part of a buffer where it lies, if it is copied out, changed, and copied back.

    copy_part(&row[0], &cache[64*i], 64)
    row[k] = 0                                  ->      cache[64*i + k] = 0
    copy_part(&cache[64*i], &row[0], 64)

It runs after `coalesce`, which has made one buffer of each version of the part, and one of each version of the whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from jaxtrans.ir import Dim
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import at_most
from jaxtrans.loops.nodes import Block, Buffer, Statement
from jaxtrans.loops.traverse import Rewriter, bodies, buffers_of, map_bodies, operands, parts, walk
from jaxtrans.loops.writer import Writer

# Until this pass, the others take it for a routine of the library. No backend sees it.
COPY_PART = "copy_part"


def copy_part(target: n.Pointer, source: n.Pointer, size: Dim) -> n.Call:
    """Copies `size` elements from one buffer to another."""
    return n.Call(COPY_PART, (replace(target, is_written=True), source, n.Position(size, n.INDEX)), work=size)


def is_copy_part(statement: Statement) -> bool:
    return isinstance(statement, n.Call) and statement.callee == COPY_PART


@dataclass(frozen=True)
class _Access:
    """Some elements of a buffer, in the statement at `position` of a block. A `size` of None is unknown."""

    position: int
    offset: Dim
    size: Dim | None
    is_written: bool
    partner: n.Pointer | None = None
    """The other side of a `copy_part` that is that statement itself."""

    def may_overlap(self, offset: Dim, size: Dim) -> bool:
        is_before = self.size is not None and at_most(self.offset + self.size, offset)
        return not (is_before or at_most(offset + size, self.offset))


def _copied(call: Statement) -> tuple[n.Pointer, n.Pointer, Dim]:
    """The arguments of `copy_part`."""
    target, source, size = operands(call)
    assert isinstance(target, n.Pointer) and isinstance(source, n.Pointer) and isinstance(size, n.Position)
    return target, source, size.index


def _accesses(block: Block) -> dict[Buffer, list[_Access]]:
    found: dict[Buffer, list[_Access]] = defaultdict(list)
    for position, outer in enumerate(block):
        if is_copy_part(outer):
            target, source, size = _copied(outer)
            for one, other in ((target, source), (source, target)):
                found[one.buffer].append(_Access(position, one.offset, size, one.is_written, other))
            continue
        for s in walk([outer]):
            for x in parts(operands(s)):
                if isinstance(x, n.Load):
                    found[x.buffer].append(_Access(position, x.offset, 1, False))
                elif isinstance(x, n.Pointer):
                    extent = 1 if isinstance(s, n.Store) else None
                    found[x.buffer].append(_Access(position, x.offset, extent, x.is_written))
    return found


def _home(part: Buffer, accesses: Mapping[Buffer, list[_Access]]) -> n.Pointer | None:
    """Where the part comes from and returns to, if nothing can tell that it stays there."""
    first, *later = accesses[part]
    home = first.partner
    if home is None or not first.is_written or first.size != part.size:
        return None
    back = next((x for x in later if x.partner == replace(home, is_written=True) and x.size == part.size), None)
    if back is None or any(x.is_written for x in later if x.position > back.position):
        return None
    for other in accesses[home.buffer]:
        is_away = first.position < other.position < back.position
        # What is copied out may be another part that stays in place, and then changes.
        is_changed_under = back.position < other.position <= later[-1].position and (other.is_written or other.partner)
        if (is_away or is_changed_under) and other.may_overlap(home.offset, part.size):
            return None
    return home


def _blocks(block: Block) -> Iterator[Block]:
    yield block
    yield from (body for s in walk(block) for body in bodies(s))


def _homes(procedure: Block, outputs: tuple[Buffer, ...]) -> dict[Buffer, n.Pointer]:
    statements = [s for s in walk(procedure) if not isinstance(s, n.Allocate)]
    mentions = Counter(buffer for s in statements for buffer in buffers_of(s))
    fixed = {*outputs, *(buffer for s in statements if isinstance(s, n.Swap) for buffer in buffers_of(s))}
    homes = {}
    for block in _blocks(procedure):
        if targets := dict.fromkeys(_copied(s)[0].buffer for s in block if is_copy_part(s)):
            accesses = _accesses(block)
            for part in targets:
                if part not in fixed and len(accesses[part]) == mentions[part] and (home := _home(part, accesses)):
                    homes[part] = home
    # A part of a part goes first, since it may outlive the one around it.
    outer = {home.buffer for home in homes.values()}
    return {part: home for part, home in homes.items() if part not in outer}


class _AtHome(Rewriter):
    def __init__(self, homes: Mapping[Buffer, n.Pointer]) -> None:
        self._homes = homes

    def address(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        home = self._homes.get(buffer)
        return (home.buffer, home.offset + offset) if home else (buffer, offset)

    def block(self, block: Block) -> Block:
        return tuple(s for s in super().block(block) if not self._is_idle(s))

    def statement(self, s: Statement) -> Statement:
        if isinstance(s, n.Copy) and (s.target in self._homes or s.source in self._homes):
            s = copy_part(n.Pointer(s.target), n.Pointer(s.source), s.target.size)
        return super().statement(s)

    def _is_idle(self, s: Statement) -> bool:
        if is_copy_part(s):
            target, source, _ = _copied(s)
            return target == replace(source, is_written=True)
        return isinstance(s, n.Allocate) and s.buffer in self._homes


def leave_parts(block: Block, outputs: tuple[Buffer, ...], writer: Writer) -> Block:
    """`block` without `copy_part`. Those that are needed become loops."""
    if not any(map(is_copy_part, walk(block))):
        return block
    while homes := _homes(block, outputs):
        block = _AtHome(homes).block(block)
    return _with_loops(block, writer)


def _with_loops(block: Block, writer: Writer) -> Block:
    def as_loop(call: Statement) -> Block:
        target, source, size = _copied(call)

        def copy(i: Dim) -> None:
            writer.add(n.Store(target.buffer, target.offset + i, n.Load(source.buffer, source.offset + i)))

        return writer.block(lambda: writer.loop(0, size, copy))

    result: list[Statement] = []
    for s in block:
        result += as_loop(s) if is_copy_part(s) else [map_bodies(s, lambda body: _with_loops(body, writer))]
    return tuple(result)

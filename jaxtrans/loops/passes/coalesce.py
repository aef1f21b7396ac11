"""Coalesces the two buffers of a copy where liveness allows it, which makes updates and loop carries work in place.

    copy t <- x; t[k] = 0                  x[k] = 0
    copy x <- t                    ->

A carry that cannot share its successor's memory swaps with it. The numpy target plans its updates on the IR instead
(its `buffers.py`): there the library chooses what is a view, while here fusion has decided which buffers exist.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxtrans.ir.dims import typical
from jaxtrans.loops import nodes as n
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Buffer, Statement
from jaxtrans.loops.passes.parts import is_copy_part
from jaxtrans.loops.traverse import Rewriter, bodies, buffers_of, operands, parts, reads, walk, writes


@dataclass
class _Site:
    copy: n.Copy
    depth: int
    live_after: frozenset[Buffer]


class _Liveness:
    """Finds the buffers that cannot share memory: one is written while the other is still to be read."""

    def __init__(self, tracked: set[Buffer]) -> None:
        self._tracked = tracked
        self._exposed: dict[int, frozenset[Buffer]] = {}
        self.clashes: dict[Buffer, set[Buffer]] = defaultdict(set)
        """For each buffer, those that are live while it is written."""
        self.sites: list[_Site] = []

    def before(self, block: Block, live: frozenset[Buffer], depth: int | None) -> frozenset[Buffer]:
        """What is live before a block. Without a `depth` of loops, nothing is recorded."""
        for statement in reversed(block):
            if isinstance(statement, n.If):
                live = self.before(statement.then, live, depth) | self.before(statement.otherwise, live, depth)
            elif isinstance(statement, n.For | n.While):
                live = self._before_loop(statement, live, depth)
            else:
                live = self._before_simple(statement, live, depth)
            if not (read := self._among(reads(statement))) <= live:
                live = live | read
        return live

    def _among(self, resources: Sequence[object]) -> frozenset[Buffer]:
        return frozenset(self._tracked.intersection(resources))

    def _before_loop(self, loop: n.For | n.While, live: frozenset[Buffer], depth: int | None) -> frozenset[Buffer]:
        body = sum(bodies(loop), ())
        if id(loop) not in self._exposed:
            self._exposed[id(loop)] = self.before(body, frozenset(), None)
        after, live = live, live | self._exposed[id(loop)] | self._among(reads(loop))
        if depth is None:
            return live
        if isinstance(loop, n.While):
            self.before(loop.prelude, self.before(loop.body, live, depth + 1) | live, depth + 1)
        elif loop.independent and not any(map(self._has_own_lifetimes, walk(body))):
            for written in self._among([s.buffer for s in walk(body) if isinstance(s, n.Store)]):
                self._clash(written, after | {b for b in live - after if not _is_overwritten_in_step(loop, b, written)})
        else:
            self.before(body, live, depth + 1)
        return live

    def _has_own_lifetimes(self, statement: Statement) -> bool:
        is_tracked = isinstance(statement, n.Allocate) and statement.buffer in self._tracked
        return is_tracked or isinstance(statement, n.Copy | n.Call)

    def _before_simple(self, statement: Statement, live: frozenset[Buffer], depth: int | None) -> frozenset[Buffer]:
        if isinstance(statement, n.Allocate):
            return live - {statement.buffer}
        if isinstance(statement, n.Copy):
            if depth is not None:
                self.sites.append(_Site(statement, depth, live))
                self._clash(statement.target, live - {statement.source})
            return live - {statement.target}
        if depth is not None:
            written = self._among(writes(statement))
            beside = written | self._among(reads(statement)) if isinstance(statement, n.Call) else frozenset()
            for buffer in written:
                self._clash(buffer, live | beside)
        return live

    def _clash(self, written: Buffer, others: frozenset[Buffer]) -> None:
        self.clashes[written] |= others - {written}


def _is_overwritten_in_step(loop: n.For, old: Buffer, new: Buffer) -> bool:
    """Whether the nest reads `old` only at the element of `new` that it is about to write, each element once."""
    holders = [s for s in loop.body if any({old, new}.intersection(buffers_of(inner)) for inner in walk([s]))]
    if len(holders) == 1 and isinstance(holders[0], n.For) and holders[0].independent:
        return _is_overwritten_in_step(holders[0], old, new)
    stores = [(place, s) for place, s in enumerate(loop.body) if isinstance(s, n.Store) and s.buffer is new]
    if len(stores) != 1 or any(map(bodies, holders)):
        return False
    ((store_place, store),) = stores
    return all(
        place <= store_place and part.offset == store.offset
        for place, statement in enumerate(loop.body)
        for part in parts(operands(statement))
        if isinstance(part, n.Load | n.Pointer) and part.buffer is old and (isinstance(part, n.Load) or old is not new)
    )


class _Groups(Rewriter):
    """Sets of buffers that share memory. Each is known by its oldest member, or by its output."""

    def __init__(self, ages: dict[Buffer, int], outputs: set[Buffer], clashes: dict[Buffer, set[Buffer]]) -> None:
        self._ages, self._outputs, self._clashes = ages, outputs, clashes
        self._members = {buffer: {buffer} for buffer in ages}
        self._leaders = {buffer: buffer for buffer in ages}
        self._swapped: set[Buffer] = set()
        self.swaps: set[int] = set()

    def buffer(self, buffer: Buffer) -> Buffer:
        return self._leaders.get(buffer, buffer)

    def merge(self, target: Buffer, source: Buffer) -> None:
        if source not in self._ages or target not in self._ages:
            return
        first, second = sorted((self.buffer(target), self.buffer(source)), key=self._ages.__getitem__)
        both = self._members[first] | self._members[second]
        if first is second or second in self._outputs or (first in self._outputs and both & self._swapped):
            return
        clashes, members = self._clashes, self._members
        if clashes[first].isdisjoint(members[second]) and clashes[second].isdisjoint(members[first]):
            self._clashes[first] |= self._clashes[second]
            self._leaders.update(dict.fromkeys(self._members[second], first))
            self._members[first] = both

    def can_swap(self, site: _Site) -> bool:
        target, source = self.buffer(site.copy.target), self.buffer(site.copy.source)
        if source not in self._ages or target is source or {target, source} & self._outputs:
            return False
        is_large = typical(target.bytes) >= current_machine().least_swapped
        return site.depth > 0 and is_large and self._members[source].isdisjoint(site.live_after)

    def is_swapped(self, buffer: Buffer) -> bool:
        return not self._swapped.isdisjoint(self._members.get(self.buffer(buffer), ()))

    def keep_from_outputs(self, copy: n.Copy) -> None:
        self._swapped |= {copy.target, copy.source}

    def block(self, block: Block) -> Block:
        return tuple(s for s in map(self.statement, block) if not (isinstance(s, n.Copy) and s.target is s.source))

    def statement(self, s: Statement) -> Statement:
        return super().statement(n.Swap(s.target, s.source) if isinstance(s, n.Copy) and id(s) in self.swaps else s)


def _overwrites(block: Block) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs of large buffers of one type, of which a loop writes the first and reads the second."""
    for loop in block:
        yield from (pair for body in bodies(loop) for pair in _overwrites(body))
        if not isinstance(loop, n.For) or not loop.independent:
            continue
        # Each thread has the buffers of the loop's body for itself, so they cannot share with any other.
        private = {s.buffer for s in walk(loop.body) if isinstance(s, n.Allocate)}
        read = dict.fromkeys(b for s in walk(loop.body) for b in reads(s) if isinstance(b, Buffer) and b not in private)
        for new in dict.fromkeys(s.buffer for s in walk(loop.body) if isinstance(s, n.Store)):
            if typical(new.bytes) >= current_machine().l1_cache and new not in private:
                yield from ((new, old) for old in read if (old.dtype, old.size) == (new.dtype, new.size))


def coalesce(block: Block, outputs: Sequence[Buffer]) -> Block:
    """`block` with as few copies as possible. Any buffer, even an output, may now have several `Allocate`s."""
    statements = list(walk(block))
    # A part that is written back has to keep its elements, or it could not stay where it lies.
    written_back = {buffer for s in statements if is_copy_part(s) for buffer in buffers_of(s)}
    overwrites = [pair for pair in _overwrites(block) if written_back.isdisjoint(pair)]
    copied = {buffer for s in statements if isinstance(s, n.Copy) for buffer in (s.target, s.source)}
    copied.update(*overwrites)
    allocated = [s.buffer for s in statements if isinstance(s, n.Allocate)]
    ages = {buffer: age for age, buffer in enumerate([*outputs, *allocated]) if buffer in copied}
    liveness = _Liveness(set(ages))
    liveness.before(block, frozenset(outputs).intersection(ages), 0)
    groups = _Groups(ages, set(outputs), liveness.clashes)
    # A copy in a deeper loop runs more often, so it has the first choice.
    sites = sorted(liveness.sites, key=lambda site: site.depth)[::-1]
    for _, level in itertools.groupby(sites, key=lambda site: site.depth):
        level_sites = list(level)
        for site in level_sites:
            groups.merge(site.copy.target, site.copy.source)
        for site in filter(groups.can_swap, level_sites):
            groups.keep_from_outputs(site.copy)
    for new, old in overwrites:
        if not groups.is_swapped(new) and not groups.is_swapped(old):
            groups.merge(new, old)
    groups.swaps = {id(site.copy) for site in sites if groups.can_swap(site)}
    return groups.block(block)

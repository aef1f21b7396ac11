"""Fuses loops over the same range, and contracts a buffer that then lives for one iteration.

allocate t[n]                          for i:
for i: t[i] = exp(x[i])        ->          allocate t[1]
for i: y[i] = t[i] + 1                     t[0] = exp(x[i]); y[i] = t[0] + 1
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from jaxtrans.ir import Dim, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST
from jaxtrans.loops import nodes as n
from jaxtrans.loops.costs import trips, work
from jaxtrans.loops.indices import at_most, limits, linear_form
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Buffer, Statement
from jaxtrans.loops.traverse import (
    Effects,
    Rewriter,
    Substitution,
    accumulations,
    bodies,
    buffers_of,
    map_bodies,
    operands,
    parts,
    walk,
)


def fuse(block: Block) -> Block:
    """`block` with its loops merged, at every depth."""
    return _fuse(block, set(), set())


@dataclass(frozen=True)
class _Row:
    """The part of a buffer that one iteration touches: `size` elements from `start`. No two iterations overlap."""

    start: Dim
    size: Dim


def _offsets(loop: n.For) -> dict[Buffer, set[Dim | None]]:
    """Where a loop touches each buffer. None stands for anywhere."""
    found: dict[Buffer, set[Dim | None]] = defaultdict(set)
    for statement in walk(loop.body):
        for part in parts(operands(statement)):
            if isinstance(part, n.Load | n.Pointer):
                is_element = isinstance(part, n.Load) or isinstance(statement, n.Store)
                found[part.buffer].add(part.offset if is_element else None)
    return found


def _row(offsets: Iterable[Dim | None], counter: n.Variable, inner: set[n.Variable | Buffer]) -> _Row | None:
    bases, ranges, stride = set(), [], None
    for offset in offsets:
        if offset is None:
            return None
        coefficients, _ = linear_form(offset)
        base = sum(k * dims.variable(v) for v, k in coefficients.items() if v == counter or v not in inner)
        known, stride = limits(offset - base), coefficients.get(counter)
        if known is None or stride is None:
            return None
        bases.add(base)
        ranges.append(known)
    low = next((a for a, _ in ranges if all(at_most(a, b) for b, _ in ranges)), None)
    high = next((a for _, a in ranges if all(at_most(b, a) for _, b in ranges)), None)
    if len(bases) != 1 or low is None or high is None or stride is None or not at_most(high - low + 1, stride):
        return None
    return _Row(bases.pop() + low, high - low + 1)


def _merge_all(block: Block) -> list[Statement]:
    if sum(isinstance(statement, n.For) for statement in block) < 2:
        return list(block)
    done: list[tuple[Statement, Effects]] = []
    for statement in block:
        effects = Effects.of([statement])
        if isinstance(statement, n.Copy):
            # The copy may take over its source's memory, so what reads the source must stay before it.
            effects.writes.add(statement.source)
        may_merge = isinstance(statement, n.For) and (statement.independent or _is_flat(statement))
        if not (isinstance(statement, n.For) and may_merge and _merge_back(done, statement, effects)):
            done.append((statement, effects))
    return [statement for statement, _ in done]


def _merge_back(done: list[tuple[Statement, Effects]], loop: n.For, effects: Effects) -> bool:
    """Moves `loop` up into an earlier one. What it needs from in between moves up before them both."""
    needed = Effects(set(), set())
    moved: list[int] = []
    for place in range(len(done) - 1, max(len(done) - current_machine().fusion_window, 0) - 1, -1):
        earlier, its_effects = done[place]
        blocks_needed = bool(its_effects.conflicts(needed))
        if isinstance(earlier, n.For) and not blocks_needed and (merged := _merge(earlier, its_effects, loop, effects)):
            its_effects.include(effects)
            later = [done[k] for k in range(place + 1, len(done)) if k not in moved]
            done[place:] = [*(done[k] for k in reversed(moved)), (merged, its_effects), *later]
            return True
        if blocks_needed or its_effects.conflicts(effects):
            needed.include(its_effects)
            moved.append(place)
    return False


def _merge(first: n.For, first_effects: Effects, second: n.For, second_effects: Effects) -> n.For | None:
    if any(getattr(first, key) != getattr(second, key) for key in ("start", "stop", "reverse", "independent")):
        return None
    # Two loops that run in order, such as two scatters, hide each other's latency if they have only reads in common.
    if not first.independent and (first_effects.conflicts(second_effects) or not _is_flat(first)):
        return None
    shared = (first_effects.reads | first_effects.writes) & second_effects.reads
    if not any(isinstance(resource, Buffer) for resource in shared) or not _is_profitable(first, second):
        return None
    body = Substitution({second.counter: dims.variable(first.counter)}).block(second.body)
    merged = replace(first, body=first.body + body, spans=tuple(dict.fromkeys(first.spans + second.spans)))
    offsets, inner = _offsets(merged), first_effects.writes | second_effects.writes
    conflicts = first_effects.conflicts(second_effects)
    is_safe = all(isinstance(c, Buffer) and _row(offsets[c], first.counter, inner) for c in conflicts)
    return merged if is_safe else None


def _is_profitable(first: n.For, second: n.For) -> bool:
    statements = [*walk(first.body), *walk(second.body)]
    if len(statements) > current_machine().most_fused_statements or any(
        isinstance(s, n.Call | n.While | n.If) for s in statements
    ):
        return False
    # A loop that accumulates runs on one thread.
    free = [loop for loop in (first, second) if not accumulations(loop)]
    if len(free) == 1 and any(map(bodies, free[0].body)) and not at_most(work(free), current_machine().thread_work):
        return False
    # Beside a long inner loop, an expensive scalar body would lose its vector lanes.
    flat = list(filter(_is_flat, (first, second)))
    if len(flat) != 1:
        return True
    own, other = (typical(work(loop.body)) for loop in (flat[0], second if flat[0] is first else first))
    return own < FUNCTION_COST // 3 or current_machine().scalar_share * own <= other


def _is_flat(loop: n.For) -> bool:
    return not any(map(_is_long_loop, walk(loop.body)))


def _is_long_loop(statement: Statement) -> bool:
    return isinstance(statement, n.For) and (
        not statement.independent or typical(trips(statement)) > current_machine().short_loop
    )


class _Contraction(Rewriter):
    def __init__(self, rows: dict[Buffer, _Row]) -> None:
        self.smaller = {buffer: replace(buffer, size=row.size) for buffer, row in rows.items()}
        self._rows = rows

    def address(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        return (self.smaller[buffer], offset - self._rows[buffer].start) if buffer in self._rows else (buffer, offset)


def _fuse(block: Block, inherited: set[Buffer], contracted: set[Buffer]) -> Block:
    """`inherited` are outer buffers of which each run of this block has a part to itself, too large for the stack."""
    merged = _merge_all(block)
    own = inherited | {statement.buffer for statement in merged if isinstance(statement, n.Allocate)}
    users: Counter[Buffer] = Counter()
    if own and any(isinstance(statement, n.For) and statement.independent for statement in merged):
        for statement in merged:
            if not isinstance(statement, n.Allocate):
                users.update(own.intersection(buffer for s in walk([statement]) for buffer in buffers_of(s)))
    private = {buffer for buffer, count in users.items() if count == 1}

    def visit(statement: Statement) -> Statement:
        if private and isinstance(statement, n.For) and statement.independent:
            return _contract(statement, private, contracted)
        return map_bodies(statement, lambda body: _fuse(body, set(), contracted))

    return tuple(s for s in [*map(visit, merged)] if not (isinstance(s, n.Allocate) and s.buffer in contracted))


def _contract(loop: n.For, private: set[Buffer], contracted: set[Buffer]) -> n.For:
    inner, room = Effects.of(loop.body).writes, current_machine().row_bytes
    rows, large = {}, set()
    for buffer, offsets in _offsets(loop).items():
        if buffer not in private or (row := _row(offsets, loop.counter, inner)) is None:
            continue
        size = row.size * buffer.dtype.numpy.itemsize
        if isinstance(size, int) and size <= room:
            rows[buffer], room = row, room - size
        else:
            large.add(buffer)
    contracted.update(rows)
    contraction = _Contraction(rows)
    body = (*map(n.Allocate, contraction.smaller.values()), *contraction.block(loop.body)) if rows else loop.body
    return replace(loop, body=_fuse(body, large, contracted))

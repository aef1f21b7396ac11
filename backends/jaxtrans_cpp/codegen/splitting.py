"""Cuts very long blocks into parts that are compiled one by one, since a compiler's time grows faster than linearly."""

from collections import Counter
from dataclasses import dataclass

from jaxtrans import loops
from jaxtrans.loops import Block, Buffer, Statement, Variable

# In reads of variables and buffers. A loop counts for more, as the compiler makes several versions of it.
_LONGEST_WHOLE = 4000
_LONGEST_PART = 1000
_LOOP_WEIGHT = 30


@dataclass(frozen=True)
class Part:
    statements: Block
    is_separate: bool = False
    exported: frozenset[Variable | Buffer] = frozenset()
    """What it defines for later parts."""


def _weight(statement: Statement) -> int:
    return sum(_LOOP_WEIGHT if isinstance(s, loops.For) else len(loops.reads(s)) for s in loops.walk([statement]))


def split(block: Block, after: Block) -> list[Part]:
    """A statement that is long by itself stays where it is; its own blocks are cut in turn. `after` may read all."""
    weights = list(map(_weight, block))
    if sum(weights) <= _LONGEST_WHOLE:
        return [Part(block)]
    groups: list[list[Statement]] = []
    totals: list[int] = []
    for statement, weight in zip(block, weights):
        if not groups or totals[-1] + weight > _LONGEST_PART:
            groups.append([])
            totals.append(0)
        groups[-1].append(statement)
        totals[-1] += weight
    mentions = [
        {r for s in loops.walk(group) for r in (*loops.reads(s), *loops.writes(s))} for group in (*groups, after)
    ]
    counts = Counter(resource for mentioned in mentions for resource in mentioned)
    shared = frozenset(resource for resource, count in counts.items() if count > 1)
    return [
        Part(tuple(group), True, shared) if _LONGEST_PART // 10 < total <= _LONGEST_WHOLE else Part(tuple(group))
        for group, total in zip(groups, totals)
    ]

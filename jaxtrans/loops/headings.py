"""Says where each function of the source starts in long straight code, into which they have all been inlined."""

import itertools
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from jaxtrans.ir import Op, Span
from jaxtrans.loops import nodes as n
from jaxtrans.loops.traverse import map_bodies

BACKWARD_PASS = "Backward pass"
# In ops.
_SHORTEST_WITH_HEADINGS = 100
_SHORTEST_SECTION = 25


def headings(ops: Sequence[Op[Any]]) -> dict[int, str]:
    """For the place of each op that starts a section, the innermost function that is long enough to be one."""
    if len(ops) < _SHORTEST_WITH_HEADINGS:
        return {}
    titles = [""] * len(ops)
    pending = [(range(len(ops)), 0)]
    while pending:
        places, depth = pending.pop()
        own_titles = {place: _title(ops[place], depth) for place in places}
        for title, run in itertools.groupby(places, own_titles.__getitem__):
            own = list(run)
            if title is not None and len(own) >= _SHORTEST_SECTION:
                titles[own[0] : own[-1] + 1] = [title or titles[own[0]]] * len(own)
                pending.append((range(own[0], own[-1] + 1), depth + 1))
    starts = {place: title for place, title in enumerate(titles) if title and (not place or titles[place - 1] != title)}
    return starts if len(set(starts.values())) > 1 else {}


def without_empty_sections(block: n.Block) -> n.Block:
    """Fusion and inlining can leave nothing under a heading, or nothing in front of the backward pass."""
    kept: list[n.Statement] = []
    for statement in block:
        if isinstance(statement, n.Comment) and kept and _is_heading(kept[-1]):
            kept.pop()
        if kept or statement != n.Comment(BACKWARD_PASS):
            kept.append(map_bodies(statement, without_empty_sections))
    while kept and isinstance(kept[-1], n.Comment):
        kept.pop()
    return tuple(kept)


def _is_heading(statement: n.Statement) -> bool:
    return isinstance(statement, n.Comment) and statement.text != BACKWARD_PASS


def _title(op: Op[Any], depth: int) -> str | None:
    """That of the op's function at this depth of calls; empty if its name says nothing, and None if it has none."""
    if op.span is None or depth >= len(op.span.frames):
        return None
    calls = [site.span or site.library_span for site in op.span.frames[: depth + 1]]
    if not (innermost := calls[-1]) or not _has_telling_name(innermost):
        return ""
    # A local function, such as `step`, is known by the one around it.
    names = [call.function for call in calls if call and call.file == innermost.file and _has_telling_name(call)]
    title = f"{PurePath(innermost.file).name}: {' > '.join(names[-2:])}"
    return f"{title}, backward" if op.span.backward else title


def _has_telling_name(call: Span) -> bool:
    return call.function.isidentifier() and "wrap" not in call.function

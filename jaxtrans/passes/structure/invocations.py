"""Tells which run of a Python function each op belongs to.

A stack has no identity, so two calls from one line look alike. A new one has begun where the position in the callee
moves back, and none of its own loops explains that. The backward pass runs through the positions the other way.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxtrans.ir import Op, Span, Value
from jaxtrans.ir.nodes import CallSite, Routine


@dataclass(eq=False)
class Invocation:
    """One run of a routine, or the backward pass of one."""

    routine: Routine
    callers: tuple[CallSite, ...]
    backward: bool
    start: int = 0
    stop: int = 0
    """It has the ops from `start` up to here."""
    children: list[Invocation] = field(default_factory=list)

    @property
    def places(self) -> range:
        return range(self.start, self.stop)

    @property
    def span(self) -> Span | None:
        """The span of the call."""
        span = next((site.span for site in reversed(self.callers) if site.span), None)
        return replace(span or Span("", 0), backward=self.backward, stack=self.callers)

    def walk(self) -> Iterator[Invocation]:
        """The invocations inside it, children before their parents."""
        for child in self.children:
            yield from child.walk()
            yield child


_Path = tuple[Invocation, ...]


def invocations(ops: Sequence[Op[Any]], may_reorder: bool) -> tuple[list[Op[Any]], Invocation]:
    """The ops, perhaps in another order, and a root that holds the invocations of named routines."""
    paths = _paths(ops)
    if may_reorder:
        ops, paths = _with_shared_ops_outside(ops, paths)
    root = Invocation(Routine(None), (), False, 0, len(ops))
    for place, path in enumerate(paths):
        parent = root
        for each in (each for each in path if each.routine.name):
            if not each.stop:
                each.start = place
                parent.children.append(each)
            each.stop, parent = place + 1, each
    _merge_wrappers(root)
    return list(ops), root


def _merge_wrappers(parent: Invocation) -> None:
    """Of the invocations that have the very same ops, one stays, under the innermost one's name.

    The outer name wins over one of JAX's. It also wins where a helper of the user's does nothing but call a library.
    """
    for place, child in enumerate(parent.children):
        while len(child.children) == 1 and child.children[0].places == child.places:
            (inner,) = child.children
            user_calls_library = (child.routine.owner, inner.routine.owner) == ("user", "library")
            is_helper = parent.routine.name is not None
            keeps_outer_name = inner.routine.owner == "jax" or (is_helper and user_calls_library)
            child = replace(inner, callers=child.callers, routine=(child if keeps_outer_name else inner).routine)
        parent.children[place] = child
        _merge_wrappers(child)


def _paths(ops: Sequence[Op[Any]]) -> list[_Path]:
    """For each op, the invocations that it is part of, from the outermost."""
    paths: list[_Path] = []
    path: _Path = ()
    before = Span("", 0)
    for op in ops:
        span = op.span or before
        if span is not before:
            kept = _continued(before, span) if span.backward == before.backward else 0
            new = (
                Invocation(site.routine, span.stack[:k], span.backward)
                for k, site in enumerate(span.stack)
                if k >= kept
            )
            path, before = (*path[:kept], *new), span
        paths.append(path)
    return paths


def _continued(before: Span, now: Span) -> int:
    """How many of the invocations on the stack go on."""
    for depth, (old, new) in enumerate(zip(before.stack, now.stack)):
        if old is not new:
            advances = (new.offset > old.offset) != now.backward or (new.loop is not None and new.loop == old.loop)
            return depth + 1 if old.routine is new.routine and advances else depth
    return min(len(before.stack), len(now.stack))


def _role(op: Op[Any]) -> Hashable:
    """Equal for the ops that one instruction makes in several calls."""
    return op.name, op.span and (op.span.stack[-2:], op.span.backward)


def _own_depths(ops: Sequence[Op[Any]], paths: Sequence[_Path]) -> list[int]:
    """For each op, how many of the invocations on its path it really belongs to.

    Where every call of `layer` makes the same mask, the simplifier has left one, inside the first call. That shows in
    the counts: the mask's role occurs once, and its user's once for each call. It belongs outside `layer`.
    """
    counts, users = Counter(map(_role, ops)), defaultdict[Value, list[int]](list)
    for place, op in enumerate(ops):
        for value in op.uses:
            users[value].append(place)
    depths = list(map(len, paths))
    for place, op in reversed(list(enumerate(ops))):
        path, first_with_role = paths[place], dict[Hashable, int]()
        for user in (user for value in op.outputs for user in users[value]):
            depth, other = depths[user], paths[user]
            if depth < min(len(other), len(path)) and other[depth] is path[depth]:
                # What a shared op needs is shared too.
                depths[place] = min(depths[place], depth)
            first = first_with_role.setdefault(_role(ops[user]), user)
            if first != user and counts[_role(op)] < counts[_role(ops[user])]:
                depths[place] = min(depths[place], _parting_depth(path, paths[first], other))
    return depths


def _parting_depth(own: _Path, first_user: _Path, second_user: _Path) -> int:
    """Where two users are in different invocations of a routine that the op is in too; else its own depth."""
    for depth, (each, first, second) in enumerate(zip(own, first_user, second_user)):
        if not each.routine is first.routine is second.routine:
            break
        if first is not second:
            return depth
    return len(own)


def _with_shared_ops_outside(ops: Sequence[Op[Any]], paths: list[_Path]) -> tuple[list[Op[Any]], list[_Path]]:
    """What every call computes alike is left only in the first, as a common subexpression. It moves in front of it."""
    depths = _own_depths(ops, paths)
    starts: dict[Invocation, int] = {}
    for place, path in reversed(list(enumerate(paths))):
        starts.update(dict.fromkeys(path, place))

    def position(place: int) -> tuple[int, int, int]:
        is_moved = depths[place] < len(paths[place])
        return starts[paths[place][depths[place]]] if is_moved else place, depths[place], place

    def moved(place: int) -> Op[Any]:
        op, depth = ops[place], depths[place]
        return (
            replace(op, span=replace(op.span, stack=op.span.stack[:depth]))
            if op.span and depth < len(paths[place])
            else op
        )

    order = sorted(range(len(ops)), key=position)
    return list(map(moved, order)), [paths[place][: depths[place]] for place in order]

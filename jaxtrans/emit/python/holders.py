"""Python variables that hold several values in containers, and where each value lies in them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from jaxtrans.ir import Value

Path: TypeAlias = tuple[Any, ...]


class Bundle(tuple[Any, ...]):
    """The residuals of one call, or of one step."""

    name: str

    def __new__(cls, parts: Iterable[Any], name: str) -> Bundle:
        bundle = super().__new__(cls, parts)
        bundle.name = name
        return bundle


@dataclass(eq=False)
class Holder:
    """A variable. None in its `tree` stands for a part that is not read."""

    name: str
    tree: Any
    is_residual: bool = False
    is_exact: bool = True
    """Whether it holds nothing beyond its tree."""


class Place(NamedTuple):
    holder: Holder
    path: Path
    root: int = 0
    """How much of the path leads to the node that is passed on as a whole."""


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    """The keys and the parts of a container."""
    if isinstance(tree, dict):
        return list(tree.items())
    return list(enumerate(tree)) if isinstance(tree, list | tuple) else None


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each with its path."""
    if (parts := children(tree)) is not None:
        for key, part in parts:
            yield from leaves(part, (*path, key))
    elif tree is not None:
        yield path, tree


def mapped(function: Callable[[Any], Any], tree: Any, prune: bool = False) -> Any:
    """The same containers around other leaves. With `prune`, a part without leaves is dropped, or else None."""
    if (parts := children(tree)) is None:
        return None if tree is None else function(tree)
    new = {key: mapped(function, part, prune) for key, part in parts}
    if prune and all(part is None for part in new.values()):
        return None
    if isinstance(tree, dict):
        return {key: part for key, part in new.items() if part is not None or not prune}
    return Bundle(new.values(), tree.name) if isinstance(tree, Bundle) else type(tree)(new.values())


def containers(tree: Any) -> Iterator[Any]:
    """All in the tree, each after those within it."""
    for _, part in (parts := children(tree)) or ():
        yield from containers(part)
    yield from [tree] if parts else []


def numbered(tree: Any) -> Any:
    """With each leaf's position in its place."""
    positions = itertools.count()
    return mapped(lambda _: next(positions), tree)


def part_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


class Places:
    """Where values lie."""

    def __init__(self) -> None:
        self._places: dict[Value, Place] = {}
        self._sizes: Counter[tuple[Holder, Path]] = Counter()
        self.used_whole: set[tuple[Holder, Path]] = set()
        """The containers that are passed on as they are."""

    def add(self, *holders: Holder, replace: bool = True) -> None:
        for holder in holders:
            for path, value in leaves(holder.tree):
                if path and (replace or value not in self._places):
                    self._places[value] = Place(holder, path)
                    self._sizes.update((holder, path[:length]) for length in range(len(path)))

    def has(self, value: Value) -> bool:
        return value in self._places

    def of(self, values: Sequence[Value]) -> list[Place | None]:
        """Residuals have a place only within a container that is mostly among `values`."""
        places = [self._places.get(value) for value in values]
        counts = Counter(
            (p.holder, p.path[:k]) for p in places if p and p.holder.is_residual for k in range(len(p.path))
        )

        def rooted(place: Place | None) -> Place | None:
            if not (place and place.holder.is_residual and len(values) > 1):
                return place
            nodes = ((place.holder, place.path[:length]) for length in range(len(place.path)))
            return next(
                (place._replace(root=len(node[1])) for node in nodes if 2 * counts[node] > self._sizes[node]), None
            )

        return list(map(rooted, places))

    def whole_tree(self, values: Sequence[Value]) -> Any:
        """If `values` are all the leaves of a container, in order: that, with the position of each in its place."""
        first, last = self._places.get(values[0]), self._places.get(values[-1])
        if not (first and last and first.holder is last.holder and first.holder.is_exact):
            return None
        length = next((k for k, (a, b) in enumerate(zip(first.path, last.path)) if a != b), 0)
        tree = part_at(first.holder.tree, first.path[:length])
        return numbered(tree) if [leaf for _, leaf in leaves(tree)] == list(values) else None

    def locate(self, tree: Any, exact: bool) -> Place | None:
        """A container that has this tree; unless `exact`, perhaps with more in it."""
        path, value = next(leaves(tree), ((), None))
        place = self._places.get(value) if isinstance(value, Value) else None
        if not (path and place and place.path[len(place.path) - len(path) :] == path and len(place.path) >= len(path)):
            return None
        node = place.path[: len(place.path) - len(path)]
        fits = _holds(part_at(place.holder.tree, node), tree, exact) and (place.holder.is_exact or not exact)
        return Place(place.holder, node) if fits else None

    def note_use(self, tree: Any) -> None:
        if place := self.locate(tree, exact=False):
            self.used_whole.add(place[:2])
            return
        for _, part in children(tree) or ():
            self.note_use(part)


def _holds(whole: Any, tree: Any, exact: bool) -> bool:
    if (parts := children(tree)) is None:
        return whole is tree or (tree is None and not exact)
    if not isinstance(whole, dict if isinstance(tree, dict) else list if isinstance(tree, list) else tuple):
        return False
    if isinstance(tree, dict):
        has_keys = list(tree) == list(whole) if exact else tree.keys() <= set(whole)
        return has_keys and all(_holds(whole[key], part, exact) for key, part in parts)
    return len(whole) == len(tree) and all(_holds(whole[key], part, exact) for key, part in parts)

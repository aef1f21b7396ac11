"""Puts values into containers, and takes them out, in one function's text."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

from jaxtrans.emit.python import displays
from jaxtrans.emit.python.displays import Display, Node, Part
from jaxtrans.emit.python.expressions import Expr, sequence
from jaxtrans.emit.python.holders import Bundle, Holder, Path, Places, children, leaves
from jaxtrans.ir import Value

_LONGEST_UNPACKED = 8
_COUNTERS = ("i", "j", "k", "m", "n", "index", "position")


class Packer:
    """Knows the variable of each container in scope."""

    def __init__(
        self,
        places: Places,
        exprs: dict[Value, Expr],
        read: Callable[[Value], Expr],
        is_taken: Callable[[str], bool],
        copy_method: str,
    ) -> None:
        self._copy = f".{copy_method}()"
        self._places, self._exprs, self._read, self._is_taken = places, exprs, read, is_taken
        self._variables: dict[tuple[Holder, Path], str] = {}
        self._parts: dict[Value, Part] = {}

    @property
    def counters(self) -> list[str]:
        """Names that a comprehension can take without hiding a variable."""
        return [name for name in _COUNTERS if not self._is_taken(name)]

    def bind(self, holder: Holder, variable: str, path: Path = (), tree: Any = None) -> str:
        """From now on, `variable` holds the `tree` at `path`; by default the holder's whole."""
        self._variables[holder, path] = variable
        for keys, value in leaves(holder.tree if tree is None else tree):
            self._parts[value] = Part(variable, keys)
            self._exprs[value] = Expr(displays.text(self._parts[value], ()), reads=frozenset([variable]))
        return variable

    def is_unpacked(self, holder: Holder, path: Path, tree: Any) -> bool:
        """Whether the parts of a tuple get variables of their own."""
        is_short = isinstance(tree, Bundle) or (isinstance(tree, tuple) and len(tree) <= _LONGEST_UNPACKED)
        return is_short and (holder, path) not in self._places.used_whole

    def target(self, holder: Holder, name: Callable[[Value | str], str], path: Path = (), tree: Any = None) -> str:
        """The left side of an assignment. `name` gives a variable for a value, or for a container from a hint."""
        tree = tree if path else holder.tree
        if next(leaves(tree), None) is None:
            return "_"
        if isinstance(tree, Value):
            return name(tree)
        if not self.is_unpacked(holder, path, tree):
            hint = getattr(tree, "name", None) if path else holder.name
            return self.bind(
                holder, name(hint or _list_name(tree) or "_".join(map(str, [holder.name, *path]))), path, tree
            )
        return sequence([self.target(holder, name, (*path, key), part) for key, part in enumerate(tree)])

    def node(self, tree: Any, exact: bool, copied: Container[Value] = ()) -> Node:
        """An expression for a tree of values. Unless `exact`, it may hold more. The `copied` values are copies."""
        if tree is None:
            return Part("None")
        if isinstance(tree, Value):
            part = self._parts.get(tree) or Part(self._read(tree).atom if tree in copied else self._read(tree).text)
            return Part(part.base, part.keys, self._copy) if tree in copied else part
        place = None if copied and any(x in copied for _, x in leaves(tree)) else self._places.locate(tree, exact)
        for length in reversed(range(len(place.path) + 1)) if place else ():
            if place and (variable := self._variables.get((place.holder, place.path[:length]))):
                return Part(variable, place.path[length:])
        entries = tuple((key, self.node(part, exact, copied)) for key, part in children(tree) or ())
        return Display(tuple if isinstance(tree, tuple) else type(tree), entries)

    def text(self, tree: Any, exact: bool = False, copied: Container[Value] = ()) -> str:
        return displays.text(self.node(tree, exact, copied), self.counters)

    def listed(self, values: Sequence[Value]) -> str:
        """A list of these values."""
        return (
            self.text(list(values), exact=False)
            if len(values) > 2
            else f"[{', '.join(self._read(x).text for x in values)}]"
        )


def _list_name(tree: Any) -> str | None:
    """Of the list in which a loop has saved something."""
    first = tree[0] if isinstance(tree, list) else None
    return getattr(first, "name", None) and (first.name if isinstance(first, Bundle) else f"{first.name}_rows")  # type: ignore[union-attr]

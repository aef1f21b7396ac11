"""Makes unique identifiers from any text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

__all__ = ["Namer", "identifier"]

_LONGEST = 40


def identifier(text: str, ascii_only: bool = False) -> str:
    """`text` as an identifier of Python and C, with no double or outer underscores; empty if nothing is left."""
    text = unicodedata.normalize("NFKC", text)
    if ascii_only:
        text = "".join(char if char.isascii() else _spelled(char) for char in text)
    text = "".join(char if f"a{char}".isidentifier() else "_" for char in text)
    text = re.sub("_+", "_", text)[:_LONGEST].strip("_")
    return text if not text or text.isidentifier() else f"n{text}"


def _spelled(char: str) -> str:
    base = unicodedata.normalize("NFD", char)[0]
    if base.isascii():
        return base
    name = unicodedata.name(base, "")
    return f"_{name.split()[-1].lower()}_" if name.startswith("GREEK") else f"u{ord(char):x}"


class Namer:
    """Hands out identifiers that differ from each other, from `reserved`, and from those of enclosing scopes."""

    def __init__(self, reserved: Iterable[str] = (), ascii_only: bool = False) -> None:
        self._taken = set(reserved)
        self._ascii_only = ascii_only
        self._next_suffix: dict[str, int] = {}
        self._parent: Namer | None = None

    def child(self) -> Namer:
        """A namer for an inner scope. Sibling scopes may reuse each other's names."""
        inner = Namer(ascii_only=self._ascii_only)
        inner._parent = self
        return inner

    def is_taken(self, name: str) -> bool:
        """Whether `name` is reserved or handed out, here or further out."""
        return name in self._taken or (self._parent is not None and self._parent.is_taken(name))

    def reserve(self, name: str) -> str:
        """Takes `name` as it is."""
        self._taken.add(name)
        return name

    def fresh(self, hint: str | None) -> str:
        """A new identifier that is as close to `hint` as possible."""
        name = stem = identifier(hint or "", self._ascii_only) or "value"
        suffix = self._first_suffix(stem)
        while self.is_taken(name):
            # `d_x_2` would read as the cotangent of `x_2`.
            name, suffix = f"{stem}_{'v' if stem.startswith('d_') else ''}{suffix}", suffix + 1
        self._next_suffix[stem] = suffix
        return self.reserve(name)

    def _first_suffix(self, stem: str) -> int:
        return self._next_suffix.get(stem) or (self._parent._first_suffix(stem) if self._parent else 2)

"""The Python call stack behind an equation, without the frames of JAX and of jaxtrans."""

from __future__ import annotations

import enum
import functools
import os
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import jax

from jaxtrans.frontend.names.syntax import Position, SourceFile, Target

_PACKAGE = str(Path(__file__).parents[2])
# `linearize` computes its tangents apart from their values, so they are as hard to tell as those of two `jvp`s.
_TANGENTS = {"jvp": 1, "linearize": 2}


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    DECOMPOSITION = enum.auto()
    MACHINERY = enum.auto()


@functools.lru_cache(maxsize=4096)
def owner_of(filename: str) -> Owner:
    """Tells the user's files from installed libraries, and both from JAX, jaxtrans and Python itself."""

    def inside(*folder: str) -> bool:
        return filename.startswith(os.path.join(*folder, ""))

    if inside(_PACKAGE, "decompositions"):
        return Owner.DECOMPOSITION
    if inside(_PACKAGE) or inside(os.path.dirname(jax.__file__)) or filename.startswith("<frozen "):
        return Owner.MACHINERY
    if not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep)):
        return Owner.LIBRARY
    return Owner.MACHINERY if inside(sysconfig.get_path("stdlib")) else Owner.USER


@dataclass(eq=False, slots=True)
class Frame:
    """One instruction, reached through one chain of callers. Equal stacks end in the same `Frame`."""

    code: CodeType
    owner: Owner
    position: Position
    assigned: Target
    """What the instruction's expression is assigned to, if it is a whole right side."""
    unpacked: Target
    """The tuple that the instruction fills, if it unpacks."""
    takes_gradient: bool
    """Whether it calls a function made by `jax.grad` or `jax.value_and_grad`."""
    stack: tuple[Frame, ...] = ()
    """The callers from the outermost on, then the frame itself."""
    callees: dict[tuple[int, int], Frame] = field(default_factory=dict)


class Stacks:
    """Turns tracebacks into frames. Code objects are kept, and looked up by `id`, because their hash is slow."""

    def __init__(self) -> None:
        self.file = functools.cache(SourceFile)
        self._codes: dict[int, tuple[CodeType, Owner]] = {}
        self._positions: dict[int, list[Position]] = {}
        self._outermost: dict[tuple[int, int], Frame] = {}
        self._seen: dict[tuple[int, ...], tuple[Frame | None, int]] = {}

    def innermost(self, eqn: Any) -> tuple[Frame | None, int]:
        """The last frame of the stack that made `eqn`, and how many forward-mode derivatives are on the stack."""
        traceback = eqn.source_info.traceback
        if traceback is None:
            return None, 0
        codes, offsets = traceback.raw_frames()
        key = (*map(id, codes), *offsets)
        if key not in self._seen:
            self._seen[key] = self._read(codes, offsets)
        return self._seen[key]

    def _read(self, codes: list[CodeType], offsets: list[int]) -> tuple[Frame | None, int]:
        frame, tangents = None, 0
        for code, offset in zip(reversed(codes), reversed(offsets)):
            if id(code) not in self._codes:
                self._codes[id(code)] = code, owner_of(code.co_filename)
            owner = self._codes[id(code)][1]
            if owner is not Owner.MACHINERY:
                siblings: dict[tuple[int, int], Frame] = frame.callees if frame else self._outermost
                if (id(code), offset) not in siblings:
                    siblings[id(code), offset] = self._frame(code, offset, owner, frame)
                frame = siblings[id(code), offset]
            elif frame and code.co_name == "value_and_grad_f":
                frame.takes_gradient = True
            elif code.co_name in _TANGENTS and os.path.basename(code.co_filename) == "api.py":
                tangents += _TANGENTS[code.co_name]
        return frame, tangents

    def _frame(self, code: CodeType, offset: int, owner: Owner, caller: Frame | None) -> Frame:
        if id(code) not in self._positions:
            self._positions[id(code)] = list(code.co_positions())
        position, file = self._positions[id(code)][max(offset, 0) // 2], self.file(code.co_filename)
        frame = Frame(code, owner, position, file.assigned.get(position), file.unpacked.get(position), False)
        frame.stack = (*(caller.stack if caller else ()), frame)
        return frame

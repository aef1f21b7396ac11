"""The Python call stack behind an equation, without the frames of JAX and of jaxtrans."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import jax

from jaxtrans.frontend.names.routines import CallSites, is_public
from jaxtrans.frontend.names.syntax import Position, Target, source_file
from jaxtrans.ir.nodes import CallSite

_PACKAGE = str(Path(__file__).parents[2])
_PUBLIC_FOLDERS = frozenset(["numpy", "nn", "scipy", "random", "ops"])
# `linearize` computes its tangents apart from their values, so they are as hard to tell as those of two `jvp`s.
_TANGENTS = {"_jvp": 1, "linearize": 2}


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
    site: CallSite
    stack: tuple[Frame, ...] = ()
    """The callers from the outermost on, then the frame itself."""
    callees: dict[tuple[int, int], Frame] = field(default_factory=dict)


def _has_only_wrappers_below_the_user(frame: Frame) -> bool:
    below = list(itertools.takewhile(lambda each: each.owner is not Owner.USER, reversed(frame.stack)))
    return len(below) < len(frame.stack) and not any(each.site.routine.name for each in below)


class Stacks:
    """Turns tracebacks into frames. Code objects are kept, and looked up by `id`, because their hash is slow."""

    def __init__(self) -> None:
        self.file = functools.cache(source_file)
        self._codes: dict[int, tuple[CodeType, Owner]] = {}
        self._positions: dict[int, list[Position]] = {}
        self._outermost: dict[tuple[int, int], Frame] = {}
        self._seen: dict[tuple[int, ...], tuple[Frame | None, int, CallSite | None]] = {}
        self._sites = CallSites()

    def innermost(self, eqn: Any) -> tuple[Frame | None, int, CallSite | None]:
        """The last frame of the stack that made `eqn`, how many forward-mode derivatives are on the stack, and the
        public function of JAX that the frame calls."""
        traceback = eqn.source_info.traceback
        if traceback is None:
            return None, 0, None
        codes, offsets = traceback.raw_frames()
        key = (*map(id, codes), *offsets)
        if key not in self._seen:
            self._seen[key] = self._read(codes, offsets)
        frame, tangents, called = self._seen[key]
        if not called and eqn.primitive.name in ("jit", "custom_jvp_call"):
            callee = (eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]).debug_info
            if owner_of(callee.func_filename or "") is Owner.MACHINERY:
                called = self._sites.in_jax(callee.func_name, 0)
            elif frame and _has_only_wrappers_below_the_user(frame) and is_public(name := eqn.params.get("name", "")):
                called = self._sites.in_library(name) if owner_of(callee.func_filename or "") is Owner.LIBRARY else None
        return frame, tangents, called

    def _read(self, codes: list[CodeType], offsets: list[int]) -> tuple[Frame | None, int, CallSite | None]:
        frame, tangents, called = None, 0, None
        for code, offset in zip(reversed(codes), reversed(offsets)):
            if id(code) not in self._codes:
                self._codes[id(code)] = code, owner_of(code.co_filename)
            owner = self._codes[id(code)][1]
            if owner is not Owner.MACHINERY:
                siblings: dict[tuple[int, int], Frame] = frame.callees if frame else self._outermost
                if (id(code), offset) not in siblings:
                    siblings[id(code), offset] = self._frame(code, offset, owner, frame)
                frame, called = siblings[id(code), offset], None
            elif frame and code.co_name == "value_and_grad_f":
                frame.takes_gradient = True
            elif code.co_name in _TANGENTS and os.path.basename(code.co_filename) == "api.py":
                tangents += _TANGENTS[code.co_name]
            elif not called and not _PUBLIC_FOLDERS.isdisjoint(code.co_filename.rsplit(os.sep, 3)[1:3]):
                called = self._sites.in_jax(code.co_name, offset)
        return frame, tangents, called

    def _frame(self, code: CodeType, offset: int, owner: Owner, caller: Frame | None) -> Frame:
        if id(code) not in self._positions:
            self._positions[id(code)] = list(code.co_positions())
        position, file = self._positions[id(code)][max(offset, 0) // 2], self.file(code.co_filename)
        site = self._sites.at(
            code,
            offset,
            position,
            file.assigned.get(position),
            owner is Owner.USER,
            bool(caller and caller.owner is Owner.USER),
        )
        frame = Frame(code, owner, position, file.assigned.get(position), file.unpacked.get(position), False, site)
        frame.stack = (*(caller.stack if caller else ()), frame)
        return frame

"""Flattens a model once, not in each call: a library's own flattening can cost more than the program."""

import dataclasses
import enum
import itertools
import operator
import types
import weakref
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxtrans.frontend.pytrees import Layout
from jaxtrans.runtime.leaves import is_key

_IMMUTABLE = (int, float, complex, str, bytes, type(None), enum.Enum, type, types.FunctionType, np.number, np.bool_)


def _is_frozen(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen and hasattr(value, "__dict__")  # type: ignore[union-attr]


def _is_constant_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


class _Snapshot:
    """The leaves of a frozen dataclass, with all that could still change in it: its fields, and its static arrays."""

    def __init__(self, value: Any, leaves: list[Any]) -> None:
        self._fields, self._arrays = list[Iterable[Any]](), list[Any]()
        traced, parts, seen = set(map(id, leaves)), [value], set[int]()
        self._is_known = True
        for part in (part for part in parts if id(part) not in seen):
            seen.add(id(part))
            if isinstance(part, _IMMUTABLE) or _is_constant_array(part):
                continue
            if type(part) is np.ndarray and not part.dtype.hasobject and part.flags.c_contiguous:
                self._arrays += [] if id(part) in traced else [part.reshape(-1).view(np.uint8).data]
            elif isinstance(part, tuple):
                parts += part
            elif _is_frozen(part):
                self._fields.append(vars(part).values())
                parts += self._fields[-1]
            else:
                self._is_known = False
        self._is_known &= traced <= seen
        self._values, self._bytes = [*itertools.chain(*self._fields), None], b"".join(self._arrays)
        # A view of a JAX array takes ten times as long to get as one of NumPy's.
        self.leaves = [
            np.asarray(x) if _is_constant_array(x) and not is_key(x) and not x.weak_type else x for x in leaves
        ]

    def holds(self) -> bool:
        """Whether flattening would give the same again."""
        values = itertools.chain(*self._fields, [None])
        return self._is_known and all(map(operator.is_, values, self._values)) and b"".join(self._arrays) == self._bytes


class FrozenLayout:
    """Stands in for `layout` in calls of a target that takes NumPy arrays."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._latest: list[Any] = []
        """A weak reference to the latest value; and its snapshot, if it came twice. Emptied when the value goes."""

    def flatten(self, value: Any, name: str) -> list[Any]:
        """As `Layout.flatten`."""
        reference, snapshot = self._latest or (None, None)
        is_same = reference is not None and reference() is value
        if is_same and snapshot and snapshot.holds():
            return list(snapshot.leaves)
        leaves, latest = self._layout.flatten(value, name), list[Any]()
        if is_same and not snapshot:
            latest += weakref.ref(value, lambda _: latest.clear()), _Snapshot(value, leaves)
        elif not is_same and _is_frozen(value) and hasattr(value, "__weakref__"):
            latest += weakref.ref(value), None
        else:
            return leaves
        self._latest = latest
        return leaves

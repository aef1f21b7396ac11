"""Finds what the user calls the arrays that a function closes over."""

import contextlib
import functools
import inspect
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.frontend.names.programs import closure_of, leaf_name
from jaxtrans.frontend.names.stacks import Owner, owner_of
from jaxtrans.frontend.pytrees import children_of
from jaxtrans.ir import Constant

_Path = tuple[object, ...]

_MOST_OBJECTS = 20_000
_GLANCE = 4
# What counts as a tree of weights: `layers[0]["w"]` does.
_LEAST_NESTING = 3
_WEIGHT_DTYPES = ("float16", "float32", "float64")


class ClosedOver:
    """The arrays that can be reached from a function. They are looked for only when a name is wanted."""

    def __init__(self, function: object) -> None:
        self._function = function

    def label(self, constant: Constant) -> None:
        """JAX converts and copies constants, so they are known by their elements, unless several arrays share those."""
        paths = {path for path, candidate in self._by_size[constant.array.size] if _are_same(candidate, constant.array)}
        if len(names := {leaf_name(str(path[0]), path[1:]) for path in paths}) == 1:
            constant.name = names.pop()
        if len(paths) == 1 and len(path := paths.pop()) >= _LEAST_NESTING and constant.dtype.name in _WEIGHT_DTYPES:
            words = ["_".join(re.findall(r"\w+", str(key), re.ASCII)) or "key" for key in path]
            constant.path = tuple(int(word) if word.isdecimal() else word for word in words)

    def paths_of(self, array: NDArray[Any]) -> list[_Path]:
        """Of the array in this very memory, or else of all that have these elements."""
        alike = [(path, candidate) for path, candidate in self._by_size[array.size] if _are_same(candidate, array)]
        same = [path for path, candidate in alike if np.shares_memory(np.asarray(candidate), array)]
        return same[:1] or [path for path, _ in alike]

    @functools.cached_property
    def _by_size(self) -> dict[int, list[tuple[_Path, Any]]]:
        found = defaultdict(list)
        pending: deque[tuple[_Path, Any]] = deque([((), self._function)])
        seen: dict[int, object] = {}
        room = _MOST_OBJECTS
        while pending:
            path, value = pending.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            # Looking into an object runs the user's own code, and a name is not worth an error.
            with contextlib.suppress(Exception):
                if not isinstance(value, (np.ndarray, jax.Array)):
                    parts = list(itertools.islice(_parts(path, value), room // 2))
                    pending.extend(parts)
                    room -= len(parts)
                elif path:
                    found[value.size].append((path, value))
        return found


def _are_same(candidate: Any, ours: NDArray[Any]) -> bool:
    try:
        theirs = np.asarray(candidate)
    except (TypeError, RuntimeError):  # A key, a tracer, or an array that has been donated.
        return False
    if theirs.dtype.kind != ours.dtype.kind:
        return False
    with np.errstate(all="ignore"):
        pairs = ((theirs.flat[:_GLANCE], ours.flat[:_GLANCE]), (theirs, ours))
        return all(a.astype(ours.dtype).tobytes() == b.tobytes() for a, b in pairs)


def _parts(path: _Path, value: Any) -> Iterator[tuple[_Path, Any]]:
    """What `value` refers to directly, each with its path from the nearest variable."""
    if inspect.isfunction(value):
        yield from (((name,), part) for name, part in _variables(value))
    elif inspect.ismethod(value):
        yield from ((path, value.__self__), ((), value.__func__))
    elif isinstance(value, functools.partial):
        yield (), value.func
        yield from (((name,), part) for name, part in value.keywords.items())
        yield from (((name,), part) for name, part in zip(inspect.signature(value.func).parameters, value.args))
    elif isinstance(value, (dict, list)) or type(value) is tuple:
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        yield from (((*path, key), part) for key, part in entries)
    elif not inspect.ismodule(value) and not isinstance(value, type):
        # One level at a time, as objects may refer to each other.
        keyed = [(_key(entry), child) for entry, child in children_of(value) or ()] or vars(value).items()
        yield from (((*(path or ["weight"]), key), part) for key, part in keyed)


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    is_users = owner_of(function.__code__.co_filename) is Owner.USER
    yield from closure_of(function).items()
    if is_users:
        names = _global_names(function.__code__)
        yield from ((name, function.__globals__[name]) for name in names if name in function.__globals__)
        yield from ((name, parameter.default) for name, parameter in inspect.signature(function).parameters.items())


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), None)

"""Finds what the user calls the arrays that a function closes over."""

import contextlib
import functools
import inspect
from collections import defaultdict, deque
from collections.abc import Iterator
from types import CodeType
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.frontend.stacks import Owner, owner_of
from jaxtrans.naming import leaf_name

_MOST_OBJECTS = 5000
_GLANCE = 4


class ClosedOver:
    """The arrays that can be reached from a function. They are looked for only when a name is wanted."""

    def __init__(self, function: object) -> None:
        self._function = function

    def name_of(self, array: NDArray[Any]) -> str | None:
        """JAX converts and copies constants, so they are known by their elements."""
        for name, candidate in self._by_shape[array.shape]:
            with contextlib.suppress(TypeError, ValueError, RuntimeError), np.errstate(all="ignore"):
                theirs = np.asarray(candidate)
                if _are_same(theirs.flat[:_GLANCE], array.flat[:_GLANCE]) and _are_same(theirs, array):
                    return name
        return None

    @functools.cached_property
    def _by_shape(self) -> dict[tuple[int, ...], list[tuple[str, Any]]]:
        found = defaultdict(list)
        pending: deque[tuple[str | None, Any]] = deque([(None, self._function)])
        seen: dict[int, object] = {}
        while pending and len(seen) < _MOST_OBJECTS:
            name, value = pending.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if not isinstance(value, (np.ndarray, jax.Array)):
                # Flattening runs the user's own code, and a name is not worth an error.
                with contextlib.suppress(Exception):
                    pending.extend(_parts(name, value))
            elif name:
                found[value.shape].append((name, value))
        return found


def _are_same(theirs: Any, ours: Any) -> bool:
    can_convert = np.iscomplexobj(ours) or not np.iscomplexobj(theirs)
    return can_convert and bool(theirs.astype(ours.dtype).tobytes() == ours.tobytes())


def _parts(name: str | None, value: Any) -> Iterator[tuple[str | None, Any]]:
    """What `value` refers to, each under the name that it has there."""
    if inspect.isfunction(value):
        yield from _variables(value)
    elif inspect.ismethod(value):
        yield from ((name, value.__self__), (None, value.__func__))
    elif isinstance(value, functools.partial):
        yield None, value.func
        yield from value.keywords.items()
        yield from zip(inspect.signature(value.func).parameters, value.args)
    elif not inspect.ismodule(value) and not isinstance(value, type):
        for path, leaf in jax.tree.leaves_with_path(value):
            if path:
                yield leaf_name(name or "weight", tuple(map(_key, path))), leaf
            else:
                yield from getattr(value, "__dict__", {}).items()


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    is_users = owner_of(function.__code__.co_filename) is Owner.USER
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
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

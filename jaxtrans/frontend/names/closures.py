"""Finds what the user calls the arrays that a function closes over."""

import contextlib
import functools
import inspect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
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
_TIEABLE = (np.ndarray, jax.Array, dict, list, tuple)


@dataclass(frozen=True)
class Found:
    """The user's array behind a constant, which is that array reshaped or else transposed."""

    path: _Path
    shape: tuple[int, ...]
    is_tied: bool
    """Whether its tree has this very array in another place too."""
    is_transposed: bool = False


class ClosedOver:
    """The arrays that can be reached from a function. They are looked for only when a name is wanted."""

    def __init__(self, function: object) -> None:
        self._function = function
        self._tied: set[_Path] = set()
        self._converted: dict[int, tuple[object, NDArray[Any]]] = {}

    @functools.cached_property
    def arrays(self) -> list[Any]:
        """All of them."""
        return [array for alike in self._by_size.values() for _, array in alike]

    def find(self, constant: Any) -> Found | None:
        """By identity and by memory, never by elements."""
        if not isinstance(constant, np.ndarray | jax.Array):
            return None
        for path, array in self._by_size.get(constant.size, ()):
            if isinstance(constant, jax.Array):
                is_same, is_transposed = array is constant, False
            else:
                ours = self._as_jax_reads_it(array, constant.dtype)
                is_same = ours is not None and _is_view(constant, ours)
                is_transposed = ours is not None and not is_same and _is_view(constant.T, ours, may_reshape=False)
            if is_same or is_transposed:
                is_tied = any(path[:length] in self._tied for length in range(len(path) + 1))
                return Found(path, array.shape, is_tied, is_transposed)
        return None

    def _as_jax_reads_it(self, array: Any, dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """None unless it is a NumPy array that JAX reads as `dtype`. JAX narrows an array once, and keeps that."""
        if not isinstance(array, np.ndarray) or array.dtype == dtype:
            return array if isinstance(array, np.ndarray) else None
        if (
            array.dtype.kind not in "iufc"
            or not array.dtype.isnative
            or jax.dtypes.canonicalize_dtype(array.dtype) != dtype
        ):
            return None
        if id(array) not in self._converted:
            with contextlib.suppress(TypeError, ValueError, IndexError):  # A subclass that JAX does not take.
                traced = jax.make_jaxpr(lambda: array)()
                narrow = traced.consts[0] if traced.consts else traced.jaxpr.outvars[0].val
                self._converted[id(array)] = narrow, np.asarray(narrow)
        return self._converted[id(array)][1] if id(array) in self._converted else None

    def label(self, constant: Constant) -> None:
        """JAX converts and copies constants, so they are known by their elements, unless several arrays share those."""
        paths = {path for path, candidate in self._by_size[constant.array.size] if _are_same(candidate, constant.array)}
        if len(names := {leaf_name(str(path[0]), path[1:]) for path in paths}) == 1:
            constant.name = names.pop()

    def paths_of(self, array: NDArray[Any]) -> list[_Path]:
        """Of the array in this very memory, or else of all that have these elements."""
        alike = [(path, candidate) for path, candidate in self._by_size[array.size] if _are_same(candidate, array)]
        same = [path for path, candidate in alike if np.shares_memory(np.asarray(candidate), array)]
        return same[:1] or [path for path, _ in alike]

    @functools.cached_property
    def _by_size(self) -> dict[int, list[tuple[_Path, Any]]]:
        found = defaultdict(list)
        pending: deque[tuple[_Path, Any]] = deque([((), self._function)])
        seen: dict[int, tuple[object, _Path]] = {}
        room, namesakes = _MOST_OBJECTS, Counter[_Path]()
        while pending:
            path, value = pending.popleft()
            if id(value) in seen:
                first = seen[id(value)][1]
                if first and path[:1] == first[:1] and path[: len(first)] != first and isinstance(value, _TIEABLE):
                    self._tied.add(first)
                continue
            seen[id(value)] = value, path
            # Looking into an object runs the user's own code, and a name is not worth an error.
            with contextlib.suppress(Exception):
                if not isinstance(value, (np.ndarray, jax.Array)):
                    parts = list(itertools.islice(_parts(path, value), room // 2))
                    pending.extend(parts)
                    room -= len(parts)
                elif path:
                    found[value.size].append((_unique(path, namesakes), value))
        return found


def _unique(path: _Path, namesakes: Counter[_Path]) -> _Path:
    """The closures that one function makes all have the same variables. The second `weights` is `weights_2`."""
    own = path
    while namesakes[own]:
        namesakes[path] += 1
        own = (f"{path[0]}_{namesakes[path]}", *path[1:])
    namesakes[own] += 1
    return own


def _is_view(view: NDArray[Any], array: NDArray[Any], may_reshape: bool = True) -> bool:
    """Whether the two are the same elements of the same memory, in the same order."""
    if view.ctypes.data != array.ctypes.data:
        return False
    is_reshaped = may_reshape and view.flags.c_contiguous and array.flags.c_contiguous
    return is_reshaped or (view.shape, view.strides) == (array.shape, array.strides)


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
        names = list(_global_names(function.__code__))
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        yield from used.items()
        # As in `checkpoint.PARAMS`, or `Model.table`.
        for space in filter(_is_users_namespace, used.values()):
            yield from ((name, vars(space)[name]) for name in names if name in vars(space))
        yield from ((name, parameter.default) for name, parameter in inspect.signature(function).parameters.items())


def _is_users_namespace(value: object) -> bool:
    file = getattr(value, "__file__", None) if inspect.ismodule(value) else None
    return isinstance(value, type) or (isinstance(file, str) and owner_of(file) is Owner.USER)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _key(entry: Any) -> Any:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), None)

"""Splits a pytree into its arrays, its static leaves, and the plain containers that emitted code uses for it."""

import enum
import inspect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey

from jaxtrans.errors import ArgumentError
from jaxtrans.frontend.names.programs import closure_of
from jaxtrans.ir import Tree

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.core.ShapedArray)
_NUMBERS = frozenset([int, float, complex])
_PLAIN = (dict, list, tuple, type(None))


class Scalars(enum.Flag):
    """Which of Python's bools and numbers are static. `jax.jit` traces them all, and Equinox's transformations none."""

    TRACED = 0
    STATIC_BOOLS_IN_CLASSES = enum.auto()
    """The bools inside any container that is not one of Python's own."""
    STATIC_NUMBERS_IN_MODULES = enum.auto()
    """The numbers inside an Equinox module."""
    STATIC_EVERYWHERE = enum.auto()


@dataclass
class Layout:
    """The structure of one argument, or of the result."""

    treedef: Any
    """JAX's description of it."""
    tree: Tree = None
    """Plain containers around the positions of its arrays."""
    labels: list[str] = field(default_factory=list)
    """How the user would write each array, such as `params['w']`."""
    statics: dict[int, tuple[str, Any]] = field(default_factory=dict)
    """The labels and values of the other leaves, by their index among all leaves."""
    is_plain: bool = True
    """Whether it has the very containers of `tree`."""

    @property
    def is_static(self) -> bool:
        """Whether the whole of it is one static value."""
        return bool(self.statics) and self.treedef.num_nodes == 1

    def flatten(self, value: Any, name: str) -> list[Any]:
        """What stands in the arrays' places in `value`, which must have this structure and these static values."""
        try:
            leaves: list[Any] = self.treedef.flatten_up_to(value)
        except (ValueError, TypeError) as error:
            reason = _structure_difference(value, self.treedef, name)
            raise ArgumentError(reason or f"{name} has the wrong structure: {_brief(str(error))}") from None
        if not self.statics:
            return leaves
        for index, (label, expected) in self.statics.items():
            if not _same_static(leaves[index], expected):
                raise ArgumentError(
                    f"{label} is static: the program was made for {_brief(repr(expected))}, not "
                    f"{_brief(repr(leaves[index]))}. Transpile again for another value"
                )
        return [leaf for index, leaf in enumerate(leaves) if index not in self.statics]

    def unflatten(self, arrays: Iterator[Any]) -> Any:
        """The user's own pytree, around the next of `arrays`."""
        if not self.statics:
            return self.treedef.unflatten(itertools.islice(arrays, len(self.labels)))
        indices = range(self.treedef.num_leaves)
        return self.treedef.unflatten([self.statics[i][1] if i in self.statics else next(arrays) for i in indices])


def describe(
    value: Any, name: str, first_position: int = 0, scalars: Scalars = Scalars.TRACED
) -> tuple[Layout, list[Any]]:
    """The layout of `value` and its arrays, which `tree` numbers from `first_position`."""
    layout = Layout(jax.tree.structure(value))
    arrays: list[Any] = []

    def visit(node: Any, label: str, static_types: frozenset[type]) -> tuple[Tree, bool]:
        """The node's plain tree, and whether it is a static leaf."""
        children = children_of(node)
        if children is None:
            if type(node) not in static_types and _is_traced(node):
                arrays.append(node)
                layout.labels.append(label)
                return first_position + len(arrays) - 1, False
            layout.statics[len(arrays) + len(layout.statics)] = (label, node)
            layout.is_plain = False
            return None, True
        if node is None:
            return None, False
        if Scalars.STATIC_BOOLS_IN_CLASSES in scalars and not _is_standard_container(node):
            static_types |= {bool}
        if Scalars.STATIC_NUMBERS_IN_MODULES in scalars and is_from("equinox", type(node)):
            static_types |= _NUMBERS
        visited = [visit(child, _label(label, key), static_types) for key, child in children]
        keys = _plain_keys(node, [key for key, _ in children])
        layout.is_plain &= type(node) in _PLAIN and (keys is None or all(map(_is_plain_key, node)))
        if keys is None:
            return (list if type(node) is list else tuple)(tree for tree, _ in visited), False
        return {key: tree for key, (tree, is_static) in zip(keys, visited) if not is_static}, False

    layout.tree, _ = visit(value, name, _NUMBERS | {bool} if Scalars.STATIC_EVERYWHERE in scalars else frozenset())
    return layout, arrays


def static_layout(value: Any, name: str) -> Layout:
    """The layout of an argument that is static as a whole, whatever it holds."""
    return Layout(jax.tree.structure(0), statics={0: (name, value)}, is_plain=False)


def children_of(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and children of a container; None for a leaf."""
    calls = itertools.count()
    entries, _ = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(calls) > 0)
    return None if entries and not entries[0][0] else [(path[0], child) for path, child in entries]


def is_from(package: str, kind: type) -> bool:
    """Whether a class derives from one of `package`'s, which need not be installed."""
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in kind.__mro__)


def holds_tracer(value: Any, depth: int = 4) -> bool:
    """Whether a static leaf refers to a traced value, which would be meaningless after tracing."""
    if isinstance(value, jax.core.Tracer) or inspect.isgenerator(value):
        return True
    if depth == 0 or isinstance(value, type) or inspect.ismodule(value):
        return False
    held = [*getattr(value, "__dict__", {}).values()]
    held += [getattr(value, slot, None) for slot in getattr(type(value), "__slots__", ())]
    held += closure_of(value).values() if inspect.isfunction(value) else []
    held += [*value.values()] if isinstance(value, dict) else [*value] if isinstance(value, (list, tuple)) else []
    return any(holds_tracer(leaf, depth - 1) for leaf in jax.tree.leaves(held))


def _label(parent: str, key: Any) -> str:
    return f"{parent}[{key.key}]" if isinstance(key, FlattenedIndexKey) else f"{parent}{key}"


def _is_traced(leaf: Any) -> bool:
    if isinstance(leaf, (str, bytes, enum.Enum)):
        return False
    if isinstance(leaf, (*_ARRAYS, int, float, complex)):
        return True
    return hasattr(type(leaf), "__jax_array__") or hasattr(type(leaf), "__array__")


def _is_standard_container(node: Any) -> bool:
    return type(node) in (*_PLAIN, OrderedDict, defaultdict) or (isinstance(node, tuple) and hasattr(node, "_fields"))


def _plain_keys(node: Any, keys: Sequence[Any]) -> list[Any] | None:
    """The keys of the dict that stands for `node`; None if a sequence does."""
    if not keys:
        return [] if isinstance(node, dict) else None
    if not all(isinstance(key, (DictKey, GetAttrKey)) for key in keys):
        return None
    names = [_plain_key(key.name if isinstance(key, GetAttrKey) else key.key) for key in keys]
    return names if len(set(names)) == len(names) else None


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in (str, int, float, bool, type(None))


def _plain_key(key: Any) -> Any:
    if _is_plain_key(key):
        return key
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    if isinstance(key, np.generic):
        return _plain_key(key.item())
    return key.name if isinstance(key, enum.Enum) else str(key)


def _same_static(given: Any, expected: Any) -> bool:
    """Stricter than `==`, for which 1, 1.0 and True are the same, and so are 0.0 and -0.0."""
    if given is expected:
        return True
    if type(given) is not type(expected):
        return False
    if isinstance(given, (float, complex)):
        return repr(given) == repr(expected)
    if isinstance(given, tuple):
        return len(given) == len(expected) and all(map(_same_static, given, expected))
    try:
        return bool(given == expected)
    except (TypeError, ValueError):
        return False


def _structure_difference(value: Any, treedef: Any, label: str) -> str | None:
    """The first place where `value` departs from `treedef`, in words."""
    if treedef.node_data() is None:
        return None
    kind, data = treedef.node_data()
    if type(value) is not kind:
        return f"{label} is {_a(type(value))}, but the program takes {_a(kind)}"
    if kind is dict and (missing := [key for key in data if key not in value]):
        return f"{label} lacks the key {missing[0]!r}"
    if kind is dict and (extra := [key for key in value if key not in data]):
        return f"{label} has the unexpected key {extra[0]!r}"
    children, expected = children_of(value) or [], treedef.children()
    if len(children) != len(expected):
        return f"{label} has {len(children)} items, but the program takes {len(expected)}"
    reasons = (_structure_difference(child, part, _label(label, key)) for (key, child), part in zip(children, expected))
    return next(filter(None, reasons), None)


def _a(kind: type) -> str:
    if kind is type(None):
        return "None"
    return "an array" if issubclass(kind, (np.ndarray, jax.Array)) else f"of type {kind.__name__}"


def _brief(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else f"{text[:limit]}..."

"""How the flat parameters and results of a program's main function nest."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from jaxtrans.ir.sizes import Constraint

Tree: TypeAlias = "int | dict[Any, Tree] | list[Tree] | tuple[Tree, ...] | None"
"""Plain containers around leaves, each of which is a position among the flat values.

A dict's keys are strings, numbers, bools, None, or tuples of those.
"""


@dataclass(frozen=True)
class Parameter:
    """One parameter of the emitted function. `name` is a unique Python identifier."""

    name: str
    tree: Tree


@dataclass(frozen=True)
class Signature:
    """The emitted function's parameters, all of which may be given by position, and its result."""

    parameters: tuple[Parameter, ...]
    result: Tree
    constraints: tuple[Constraint, ...] = ()
    """What the program assumes of its symbolic sizes. Its source must refuse sizes that break one."""
    result_names: Mapping[int, str] = field(default_factory=dict)
    """What some of the flat results are, by position, for a language that has to name them."""

    @property
    def arguments(self) -> tuple[Tree, ...]:
        """The tree of the tuple of all arguments."""
        return tuple(parameter.tree for parameter in self.parameters)


def map_tree(function: Callable[[int], Any], tree: Tree) -> Any:
    """The same containers, with `function(position)` at each leaf."""
    if isinstance(tree, int):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tree(function, child) for key, child in tree.items()}
    return None if tree is None else type(tree)(map_tree(function, child) for child in tree)


def leaf_paths(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each leaf's position, with the keys and indices that lead to it."""
    if isinstance(tree, int):
        yield tree, path
    elif tree is not None:
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaf_paths(child, (*path, key))

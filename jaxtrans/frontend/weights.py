"""Decides which of a jaxpr's arrays are weights: data in a file, on whose elements no source may depend.

Each decision rests on what an array is, never on what it holds, so every checkpoint of a model gets the same ones.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from numpy.typing import NDArray

from jaxtrans.frontend import version
from jaxtrans.frontend.names.closures import ClosedOver, Found
from jaxtrans.frontend.names.programs import leaf_name
from jaxtrans.ir import Builder, Type, Value, Weight, dims
from jaxtrans.weights_file import aligned_bytes

# An array with no name that is larger than this is taken for a model's, and not for a literal in the function.
_LARGEST_LITERAL = 256
# Programs of one model call their large unnamed arrays alike, so as to share them. Small ones are each program's own.
_LARGEST_OWN_ARRAY = 1 << 14


class StoredArrays:
    """The weights of one program."""

    def __init__(self, closed_over: ClosedOver, program: str) -> None:
        self._closed_over, self._program = closed_over, program
        self._weights: dict[Hashable, tuple[object, Weight]] = {}
        self._paths: set[tuple[object, ...]] = set()
        self._parents: set[tuple[object, ...]] = set()

    def sizes_in(self, jaxpr: version.Jaxpr) -> list[int]:
        """How many elements each variable has that `jaxpr` closes over, be it an array or a tree."""
        sizes = Counter[Hashable]()
        for array in {id(array): array for array in _arrays_in(jaxpr, set())}.values():
            if found := self._closed_over.find(array):
                sizes[found.path[0]] += array.size
            elif isinstance(array, jax.Array) or not _is_regular(array):
                sizes[id(array)] += array.size
        return list(sizes.values())

    def value_for(self, b: Builder, array: Any, type_: Type, hint: str | None) -> Value | None:
        """What stands for `array`; None if it is part of the code."""
        if not (found := self._closed_over.find(array)):
            is_weight = isinstance(array, jax.Array) or (type_.shape and self._may_come_from_model(array))
            return self._weight((id(array), type_.dtype), array, array, type_, None, hint) if is_weight else None
        whole = np.transpose(array) if found.is_transposed else array
        stored = Type(found.shape, type_.dtype)
        weight = self._weight((found.path, type_.dtype), array, whole, stored, found, hint)
        return (
            b.transpose(weight, reversed(range(len(found.shape))))
            if found.is_transposed
            else b.reshape(weight, type_.shape)
        )

    def _may_come_from_model(self, array: Any) -> bool:
        """What NumPy computes from a weight, such as `np.sqrt(variance)`, reaches JAX as a new array."""
        if array.size > _LARGEST_LITERAL and not _is_regular(array):
            return True
        others = self._closed_over.arrays
        return not others or any(
            other.size == array.size
            or (isinstance(other, np.ndarray) and (_is_inexact(array) or not _is_inexact(other)))
            for other in others
        )

    def _weight(
        self, key: Hashable, given: object, whole: Any, type_: Type, found: Found | None, hint: str | None
    ) -> Weight:
        if key not in self._weights:
            name: str | None
            if found:
                path, name = tuple(map(_word, found.path)), leaf_name(str(found.path[0]), found.path[1:])
                # Where another checkpoint has separate arrays, its file must not pass for this program's.
                path = (*path[:-1], f"{path[-1]}.tied") if found.is_tied else path
            else:
                owner = self._program if whole.size <= _LARGEST_OWN_ARRAY else "unnamed"
                path, name = (owner, _word(hint or str(type_))), hint
            # The given object is kept, so that its id is not used again.
            self._weights[key] = given, Weight(_unchanging(whole, type_), self._unused(path), name)
        return self._weights[key][1]

    def _unused(self, path: tuple[str | int, ...]) -> tuple[str | int, ...]:
        """A path that is neither another weight's, nor leads to or through one."""
        if any(path[:length] in self._paths for length in range(1, len(path))):
            path = (".".join(map(str, path)),)
        unused, count = path, 1
        while unused in self._paths or unused in self._parents:
            count += 1
            unused = (*path[:-1], f"{path[-1]}.{count}")
        self._paths.add(unused)
        self._parents.update(unused[:length] for length in range(len(unused)))
        return unused


def _word(key: object) -> str | int:
    """A key as part of a name. It needs no quoting, in JSON or in source code."""
    word = "_".join(re.findall(r"[\w.-]+", str(key))) or "key"
    return int(word) if word.isdecimal() else word.replace("__metadata__", "metadata")


def _unchanging(array: Any, type_: Type) -> NDArray[Any]:
    """A JAX array never changes, so it is shared. Another is copied, to where JAX can read it in place."""
    shared = np.asarray(array).reshape(tuple(map(dims.fixed, type_.shape)))
    if isinstance(array, jax.Array) and shared.dtype == type_.dtype.numpy:
        return shared
    copy = aligned_bytes(shared.size * type_.dtype.numpy.itemsize).view(type_.dtype.numpy).reshape(shared.shape)
    copy[...] = shared
    return copy


def _is_inexact(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, np.inexact))


def _is_regular(array: Any) -> bool:
    """Whether it is one number repeated, or integers in even steps. Code makes those, and needs no file for them."""
    flat = np.asarray(array).reshape(-1)
    if flat.dtype.kind in "iu":
        flat = np.diff(flat)
    return not flat.size or bool(flat[0] == flat[-1] and (flat == flat[0]).all())


def _arrays_in(jaxpr: Any, seen: set[int]) -> Iterator[Any]:
    """The constants and literals of `jaxpr`, and of those inside it."""
    inner = version.opened(jaxpr)
    if id(jaxpr) in seen:
        return
    seen.add(id(jaxpr))
    atoms = [*(atom for eqn in inner.eqns for atom in eqn.invars), *inner.outvars]
    for array in [*getattr(jaxpr, "consts", ()), *(atom.val for atom in atoms if type(atom) is Literal)]:
        if isinstance(array, np.ndarray | jax.Array) and array.shape and array.dtype != jax.dtypes.float0:
            yield array
    for parameter in (each for eqn in inner.eqns for each in eqn.params.values()):
        for part in parameter if isinstance(parameter, tuple | list) else [parameter]:
            if hasattr(part, "eqns"):
                yield from _arrays_in(part, seen)

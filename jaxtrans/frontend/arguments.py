"""How the arguments of a call, given by position or by keyword, map to a flat list of arrays."""

import inspect
import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxtrans.errors import ArgumentError, TranspileError
from jaxtrans.frontend.pytrees import Layout, Scalars, describe, static_layout
from jaxtrans.ir import Parameter, leaf_paths

_Kind = inspect.Parameter


@dataclass(frozen=True)
class _Place:
    """The ways in which the function takes one argument."""

    name: str
    position: int | None
    keyword: str | None


@dataclass(frozen=True)
class Arguments:
    """The arguments that a function was traced with: first those given by position, then those given by keyword."""

    places: tuple[_Place, ...]
    layouts: tuple[Layout, ...]
    positional_count: int
    scalars: Scalars

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The emitted function's parameters."""
        pairs = zip(self.places, self.layouts)
        return tuple(Parameter(place.name, layout.tree) for place, layout in pairs if not layout.is_static)

    @property
    def labels(self) -> list[str]:
        """How the user would write each array."""
        return [label for layout in self.layouts for label in layout.labels]

    @property
    def signature(self) -> inspect.Signature:
        """A Python signature for calls."""
        kinds = [
            _Kind.POSITIONAL_OR_KEYWORD if place.position == index else _Kind.KEYWORD_ONLY
            for index, place in enumerate(self.places)
        ]
        return inspect.Signature([inspect.Parameter(place.name, kind) for place, kind in zip(self.places, kinds)])

    @property
    def is_plain(self) -> bool:
        """Whether a call by position is just what the emitted function takes."""
        in_order = all(place.position == index for index, place in enumerate(self.places))
        return in_order and all(layout.is_plain for layout in self.layouts)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any], layouts: Sequence[Any] = ()) -> list[Any]:
        """What a call has in the arrays' places. It must match in structure and in its static values.

        `layouts` stand in for the arguments' own.
        """
        if kwargs or not len(args) == self.positional_count == len(self.places):
            args = self._in_order(args, kwargs)
        if self._are_single_arrays:
            return list(args)
        leaves: list[Any] = []
        for place, layout, value in zip(self.places, layouts or self.layouts, args):
            leaves += layout.flatten(value, place.name)
        return leaves

    def unflatten(self, arrays: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The `args` and `kwargs` of a call with these arrays."""
        remaining = iter(arrays)
        values = [layout.unflatten(remaining) for layout in self.layouts]
        count = self.positional_count
        return values[:count], {str(place.keyword): value for place, value in zip(self.places[count:], values[count:])}

    def donated(self, numbers: int | Iterable[int], names: str | Iterable[str]) -> list[int]:
        """The flat positions of the arrays in the arguments that `donate_argnums` and `donate_argnames` choose."""
        chosen = [self._by_number(number) for number in ([numbers] if isinstance(numbers, int) else numbers or ())]
        chosen += [self._by_name(name) for name in ([names] if isinstance(names, str) else names or ())]
        for index in chosen:
            if self.layouts[index].is_static:
                raise TranspileError(f"{self.places[index].name} is static, so it has no memory to donate")
        return sorted({position for index in chosen for position, _ in leaf_paths(self.layouts[index].tree)})

    def _by_number(self, number: int) -> int:
        position = number + self.positional_count if isinstance(number, int) and number < 0 else number
        for index, place in enumerate(self.places):
            if isinstance(number, int) and place.position == position:
                return index
        raise TranspileError(f"donate_argnums has {number!r}, which is not the position of an example argument")

    def _by_name(self, name: str) -> int:
        for index, place in enumerate(self.places):
            if isinstance(name, str) and name in (place.keyword, place.name):
                return index
        known = ", ".join(place.name for place in self.places)
        raise TranspileError(f"donate_argnames has {name!r}, which is not among the example arguments ({known})")

    @cached_property
    def _are_single_arrays(self) -> bool:
        return all(layout.is_plain and isinstance(layout.tree, int) for layout in self.layouts)

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given: dict[int | str | None, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        takes = f"the program takes ({', '.join(place.name for place in self.places)})"
        values, missing = [], []
        for place in self.places:
            found = [given.pop(key) for key in (place.position, place.keyword) if key in given]
            if len(found) > 1:
                raise ArgumentError(f"{place.name} is given both by position and by keyword")
            values += found
            missing += [] if found else [place.name]
        for key in given:
            unexpected = repr(key) if isinstance(key, str) else f"at position {key}"
            raise ArgumentError(f"unexpected argument {unexpected}; {takes}")
        if missing:
            raise ArgumentError(f"missing argument {', '.join(missing)}; {takes}")
        return values


def describe_arguments(
    signature: inspect.Signature | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    static_argnums: Iterable[int] = (),
    static_argnames: Iterable[str] = (),
    scalars: Scalars = Scalars.TRACED,
) -> tuple[Arguments, list[Any]]:
    """The arguments of an example call, and its arrays."""
    places = _places(signature, len(args), list(kwargs))
    values = [*args, *(kwargs[str(place.keyword)] for place in places[len(args) :])]
    statics = _static_places(signature, places, len(args), static_argnums, static_argnames)
    layouts: list[Layout] = []
    arrays: list[Any] = []
    for place, value in zip(places, values):
        if place in statics:
            _require_hashable(value, place.name)
        layout, found = (
            (static_layout(value, place.name), [])
            if place in statics
            else describe(value, place.name, len(arrays), scalars)
        )
        layouts.append(layout)
        arrays += found
    return Arguments(tuple(places), tuple(layouts), len(args), scalars), arrays


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """The function's signature, if Python knows it."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def plain_signature(names: Iterable[str]) -> inspect.Signature:
    """With a parameter for each of `names`, which may be any text."""
    return inspect.Signature([inspect.Parameter(name, _Kind.POSITIONAL_OR_KEYWORD) for name in identifiers(names)])


def positional_parameters(signature: inspect.Signature | None) -> list[inspect.Parameter]:
    """The named parameters that may be given by position."""
    parameters = signature.parameters.values() if signature else ()
    return [each for each in parameters if each.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)]


def identifiers(texts: Iterable[str]) -> list[str]:
    """A different Python identifier for each text."""
    names: dict[str, None] = {}
    for text in texts:
        base = unicodedata.normalize("NFKC", text)
        if not base.isidentifier():
            base = "_".join(re.findall(r"[A-Za-z0-9]+", base))
            base = base if base.isidentifier() else f"arg{base}"
        name, count = f"{base}_" if keyword.iskeyword(base) else base, 1
        while name in names:
            count += 1
            name = f"{base}_{count}"
        names[name] = None
    return list(names)


def _places(signature: inspect.Signature | None, count: int, keywords: list[str]) -> list[_Place]:
    if not all(isinstance(key, str) for key in keywords):
        raise TranspileError("the keys of kwargs must be strings")
    try:
        if signature:
            signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        # A wrapper may take other arguments than the function whose signature it shows. If not, tracing reports it.
        signature = None
    positional = positional_parameters(signature)
    named = [_Place(p.name, i, p.name if p.kind is p.POSITIONAL_OR_KEYWORD else None) for i, p in enumerate(positional)]
    places = named[:count] + [_Place(f"arg{index}", index, None) for index in range(len(named), count)]
    places += [place for place in named[count:] if place.keyword in keywords]
    taken = {place.keyword for place in places}
    declared = [name for name in (signature.parameters if signature else ()) if name in keywords]
    places += [_Place(key, None, key) for key in dict.fromkeys(declared + keywords) if key not in taken]
    return [replace(place, name=name) for place, name in zip(places, identifiers(place.name for place in places))]


def _static_places(
    signature: inspect.Signature | None, places: list[_Place], count: int, numbers: Iterable[int], names: Iterable[str]
) -> set[_Place]:
    """A static parameter that is left to its default needs no place."""
    numbers = [number + count if number < 0 else number for number in numbers]
    names = list(names)
    for number in numbers:
        if not 0 <= number < max(count, len(positional_parameters(signature))):
            raise TranspileError(f"static_argnums is out of range: the example call has {count} positional arguments")
    for name in names:
        if name not in [*(place.keyword for place in places), *(signature.parameters if signature else ())]:
            raise TranspileError(f"static_argnames has {name!r}, which is not an argument of the function")
    return {place for place in places if place.position in numbers or place.keyword in names or place.name in names}


def _require_hashable(value: Any, name: str) -> None:
    """A mutable value could change after tracing and still pass for the same."""
    try:
        hash(value)
    except TypeError:
        raise TranspileError(f"the static argument {name} must be hashable, unlike a {type(value).__name__}") from None

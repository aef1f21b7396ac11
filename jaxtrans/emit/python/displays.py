"""Writes containers, with parts that follow a pattern as one comprehension, however many they are."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jaxtrans.emit.python.expressions import sequence

_SHORTEST_RUN = 3
_NUMBERED = re.compile(r"([\w./-]*?)(0|[1-9]\d*)([A-Za-z_./-]*)", re.ASCII)


@dataclass(frozen=True)
class Part:
    """`base[key][key]...` and then `suffix`. Without keys, any expression."""

    base: str
    keys: tuple[Any, ...] = ()
    suffix: str = ""


@dataclass(frozen=True)
class Display:
    kind: type
    entries: tuple[tuple[Any, Node], ...]


Node: TypeAlias = Part | Display


def key_text(key: Any) -> str:
    """A literal."""
    if isinstance(key, tuple):
        return sequence([key_text(part) for part in key])
    return f'float("{key}")' if isinstance(key, float) and repr(key)[-1].isalpha() else repr(key)


def text(node: Node, counters: Sequence[str]) -> str:
    """`counters` are names that are free for comprehensions."""
    return str(common_text([node], [0], "", counters))


def common_text(nodes: Sequence[Node], numbers: Sequence[int], counter: str, counters: Sequence[str]) -> str | None:
    """One expression that is each of `nodes` when `counter` is its number."""
    first = nodes[0]
    if isinstance(first, Part):
        parts = [
            x
            for x in nodes
            if isinstance(x, Part) and (x.base, x.suffix, len(x.keys)) == (first.base, first.suffix, len(first.keys))
        ]
        keys = (
            [_common_key(column, numbers, counter) for column in zip(*(part.keys for part in parts))]
            if len(parts) == len(nodes)
            else [None]
        )
        return None if None in keys else first.base + "".join(f"[{key}]" for key in keys) + first.suffix
    if all(node == first for node in nodes):
        return _enclosed(first.kind, list(_entries(first, counters)))
    displays = [
        x
        for x in nodes
        if isinstance(x, Display)
        and x.kind is first.kind
        and [k for k, _ in x.entries] == [k for k, _ in first.entries]
    ]
    if len(displays) < len(nodes):
        return None
    texts = [
        common_text([x.entries[k][1] for x in displays], numbers, counter, counters) for k in range(len(first.entries))
    ]
    labels = [f"{key_text(key)}: " if first.kind is dict else "" for key, _ in first.entries]
    return None if None in texts else _enclosed(first.kind, [f"{label}{each}" for label, each in zip(labels, texts)])


def varying_numbers(nodes: Sequence[Node]) -> list[int] | None:
    """Those in the first key that differs among `nodes`."""
    for column in zip(*map(_keys, nodes)):
        if len(set(column)) > 1:
            return _numbers(column)
    return None


def _keys(node: Node) -> Iterator[Any]:
    return iter(node.keys) if isinstance(node, Part) else (key for _, part in node.entries for key in _keys(part))


def _pattern(key: Any) -> tuple[object, int]:
    """What is around the number in a key, and that number."""
    if type(key) is int:
        return int, key
    found = _NUMBERED.fullmatch(key) if isinstance(key, str) else None
    return ((found[1], found[3]), int(found[2])) if found else (None, 0)


def _numbers(keys: Sequence[Any]) -> list[int] | None:
    patterns, numbers = zip(*map(_pattern, keys))
    return list(numbers) if len(set(patterns)) == 1 and patterns[0] else None


def _common_key(keys: Sequence[Any], numbers: Sequence[int], counter: str) -> str | None:
    if len(set(keys)) == 1:
        return key_text(keys[0])
    if (own := _numbers(keys)) is None:
        return None
    step = (own[1] - own[0]) // (numbers[1] - numbers[0])
    start = own[0] - step * numbers[0]
    if own != [step * number + start for number in numbers]:
        return None
    formula, around = linear(step, counter, start), _pattern(keys[0])[0]
    return f'f"{around[0]}{{{formula}}}{around[1]}"' if isinstance(around, tuple) else formula


def linear(step: float, counter: str, start: float) -> str:
    """`step * counter + start`, as one would write it."""
    term = counter if abs(step) == 1 and isinstance(step, int) else f"{abs(step)} * {counter}"
    if step < 0:
        return f"{start} - {term}" if start else f"-{term}"
    return f"{term} {'-' if start < 0 else '+'} {abs(start)}" if start else term


def counting(numbers: Sequence[int]) -> str | None:
    """An iterable of just these numbers. JAX sorts the keys `a_10` and `a_2` as text."""
    whole = range(min(numbers), max(numbers) + 1)
    plain = f"range({whole.start}, {whole.stop})" if whole.start else f"range({whole.stop})"
    if len(whole) != len(numbers):
        return None
    orders = {
        plain: list(whole),
        f"reversed({plain})": list(whole[::-1]),
        f"sorted({plain}, key=str)": sorted(whole, key=str),
    }
    return next((each for each, order in orders.items() if order == list(numbers)), None)


def _enclosed(kind: type, entries: list[str]) -> str:
    if len(entries) == 1 and entries[0].startswith("**" if kind is dict else "*"):
        whole = entries[0].lstrip("*")
        return f"{kind.__name__}({whole})" if kind is tuple or (whole.endswith("]") and whole[0] != "[") else whole
    return sequence(entries) if kind is tuple else ("{%s}" if kind is dict else "[%s]") % ", ".join(entries)


def _entries(display: Display, counters: Sequence[str]) -> Iterator[str]:
    def outline(entry: tuple[Any, Node]) -> object:
        return _pattern(entry[0])[0] or entry[0], _outline(entry[1])

    for _, group in itertools.groupby(display.entries, outline):
        run = list(group)
        if (
            len(run) >= (2 if display.kind is tuple and run[0][1] == run[-1][1] else 1) * _SHORTEST_RUN
            and counters
            and (whole := _comprehension(display.kind, run, counters))
        ):
            yield whole
            continue
        yield from ((f"{key_text(key)}: " if display.kind is dict else "") + text(node, counters) for key, node in run)


def _outline(node: Node) -> object:
    """Equal for nodes that differ in the numbers of their keys alone."""
    if isinstance(node, Part):
        return node.base, node.suffix, [_pattern(key)[0] or key for key in node.keys]
    return node.kind, [(key, _outline(part)) for key, part in node.entries]


def _comprehension(kind: type, run: list[tuple[Any, Node]], counters: Sequence[str]) -> str | None:
    (keys, nodes), (counter, *others) = zip(*run), counters
    numbers = _numbers(keys) if kind is dict else varying_numbers(nodes) or list(range(len(run)))
    steps = numbers and counting(numbers)
    each = common_text(nodes, numbers, counter, others) if numbers and steps else None
    if each is None or numbers is None:
        return None
    if (
        kind is not dict
        and isinstance(first := nodes[0], Part)
        and not first.suffix
        and numbers == sorted(numbers)
        and list(nodes) == [Part(first.base, (*first.keys[:-1], number)) for number in numbers]
    ):
        return f"*{text(Part(first.base, first.keys[:-1]), ())}[{numbers[0] or ''}:{numbers[-1] + 1}]"
    if kind is dict:
        return f"**{{{_common_key(keys, numbers, counter)}: {each} for {counter} in {steps}}}"
    return f"*[{each}] * {len(run)}" if len(set(nodes)) == 1 else f"*[{each} for {counter} in {steps}]"

"""The table by which Python output finds its arrays in a weights file, and checks them.

A model's layers share a line, so the source does not grow with their number:

    "layers/{0..11}/kernel": "F32[768, 768]"
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxtrans.weights_file import as_stored, description

_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]*)(?![0-9])")
_SHORTEST_RANGE = 3


class _Family(NamedTuple):
    """Arrays of one type whose names differ in one number."""

    prefix: str
    suffix: str
    type: str


def table_arguments(arrays: Mapping[str, NDArray[Any]]) -> str:
    """The arguments of `_read_weights` that follow the path."""
    types, dtypes = {}, {}
    for name, array in arrays.items():
        described = description(array)
        types[name] = f"{described['dtype']}{described['shape']}"
        dtypes[described["dtype"]] = _read_as(array)
    entries = "".join(f"{name!r}: {type_!r}, " for name, type_ in sorted(_with_ranges(types)))
    return f"{{{entries}}}, {{{', '.join(f'{code!r}: np.{dtype}' for code, dtype in sorted(dtypes.items()))}}}"


def _read_as(array: NDArray[Any]) -> str:
    """A dtype that NumPy lacks is read as its bits."""
    dtype = as_stored(array).dtype
    return dtype.name if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}").name


def _with_ranges(types: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    memberships = {
        name: {_Family(name[: n.start()], name[n.end() :], type_): int(n[0]) for n in _NUMBER.finditer(name)}
        for name, type_ in types.items()
    }
    sizes = Counter(family for numbers in memberships.values() for family in numbers)
    members: dict[_Family, list[int]] = defaultdict(list)
    for name, numbers in memberships.items():
        if numbers:
            largest = max(numbers, key=sizes.__getitem__)
            members[largest].append(numbers[largest])
        else:
            yield name, types[name]
    for family, member_numbers in members.items():
        for run in _consecutive_runs(member_numbers):
            for text in [f"{{{run[0]}..{run[-1]}}}"] if len(run) >= _SHORTEST_RANGE else map(str, run):
                yield family.prefix + text + family.suffix, family.type


def _consecutive_runs(numbers: list[int]) -> Iterator[list[int]]:
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        yield [number for _, number in pairs]

"""Lets the programs of one model share a weights file.

Each program has a weights file of its own name, so its source does not depend on its neighbours. That file either holds
exactly the program's arrays, or is a link: a safetensors file with no arrays, whose metadata names the shared file.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.weights_file import LINK, WeightsFile, as_stored, home_of

_Arrays: TypeAlias = Mapping[str, NDArray[Any]]
_Group: TypeAlias = Mapping[str, _Arrays]
"""The arrays that each of some programs reads, by the name of its weights file."""

_COMPARED_BYTES = 1 << 22


@dataclass(frozen=True)
class Arrangement:
    """The weights files that a save has to leave in the folder."""

    files: Mapping[str, WeightsFile]
    """If they are replaced in this order, every other program reads its own arrays at every moment."""
    homes: Mapping[str, str]
    """For the weights file of each program concerned: the file that holds its arrays."""


def arrange(
    folder: Path,
    own: Mapping[str, WeightsFile],
    given_up: Sequence[str],
    others: Mapping[str, Sequence[str]],
    may_write: Callable[[str, WeightsFile], bool],
) -> Arrangement:
    """Places a program's `own` file, if it has one, among the `others`, each given with the names of its arrays.

    The programs that read from a file that is replaced or `given_up` keep their arrays, in another file.
    """
    groups = dict(_groups(folder, others))
    taken = set(groups)
    joined = Arrangement(own, {name: name for name in own})
    for (name, file), (home, group) in itertools.product(own.items(), list(groups.items())):
        if PurePath(home).suffix == PurePath(name).suffix and _are_one_model(file.arrays, _union(group)):
            shared = _settled({**group, name: file.arrays}, home, taken)
            if all(may_write(other, shared.files[other]) for other in shared.files if other != name):
                joined = shared
                del groups[home]
                break
    moved = [_settled(group, None, taken) for home, group in groups.items() if home in (*own, *given_up)]
    return Arrangement(
        {name: file for each in (*moved, joined) for name, file in each.files.items()},
        {name: home for each in (*moved, joined) for name, home in each.homes.items()},
    )


def _groups(folder: Path, programs: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, _Group]]:
    """The programs that read each file. One whose arrays are not to be found is in no group, and is left alone."""
    groups = defaultdict[str, dict[str, _Arrays]](dict)
    for name, wanted in sorted(programs.items()):
        with contextlib.suppress(OSError, ValueError, KeyError):
            home = home_of(folder / name).name
            arrays = WeightsFile.read(folder / home).arrays
            groups[home][name] = {key: arrays[key] for key in wanted}
    yield from groups.items()


def _settled(group: _Group, home: str | None, taken: Container[str]) -> Arrangement:
    """One file for the group: that of a program which reads all the arrays, by preference the present `home`."""
    arrays = _union(group)
    if owners := [name for name in group if len(group[name]) == len(arrays)]:
        new_home = home if home in owners else owners[0]
    else:
        new_home = home if home and home not in group else _unused_name(PurePath(min(group)), taken)
    # Links may still lead to the old home, so it goes last.
    links = sorted((name for name in group if name != new_home), key=lambda name: name == home)
    files = {new_home: WeightsFile(arrays), **dict.fromkeys(links, WeightsFile({}, {LINK: new_home}))}
    return Arrangement(files, dict.fromkeys(group, new_home))


def _unused_name(like: PurePath, taken: Container[str]) -> str:
    names = (f"{like.stem}.shared{count or ''}{like.suffix}" for count in itertools.count())
    return next(name for name in names if name not in taken)


def _union(group: _Group) -> dict[str, NDArray[Any]]:
    return {name: array for arrays in group.values() for name, array in arrays.items()}


def _are_one_model(ours: _Arrays, theirs: _Arrays) -> bool:
    common = ours.keys() & theirs.keys()
    return bool(common) and all(_have_same_bits(as_stored(ours[name]), theirs[name]) for name in common)


def _have_same_bits(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    left, right = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (ours, theirs))
    parts = (slice(start, start + _COMPARED_BYTES) for start in range(0, left.size, _COMPARED_BYTES))
    return all(np.array_equal(left[part], right[part]) for part in parts)

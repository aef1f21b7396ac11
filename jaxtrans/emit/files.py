"""Writes a backend's files into a folder."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeAlias

from jaxtrans.errors import TranspileError
from jaxtrans.weights_file import WeightsFile

Contents: TypeAlias = str | bytes | WeightsFile
Files: TypeAlias = Mapping[str, Contents]

_NAME_DIGITS = 32


@dataclass(frozen=True)
class Staged:
    """A file that has been written in full, under a temporary name."""

    temporary: Path
    path: Path

    def put_in_place(self) -> None:
        os.replace(self.temporary, self.path)


def write_files(folder: Path, files: Files) -> None:
    """Writes all files under temporary names and then renames them, so that none is ever seen half written."""
    with staging(folder, files) as staged:
        for file in staged.values():
            file.put_in_place()


@contextlib.contextmanager
def staging(folder: Path, files: Files) -> Iterator[dict[str, Staged]]:
    """The files, each beside its place. Only one process at a time may stage files in a folder."""
    require_inside(files)
    staged: dict[str, Staged] = {}
    try:
        for name, contents in files.items():
            path = Path(os.path.realpath(folder / name))
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f".{digest(path.name)[:_NAME_DIGITS]}.tmp")
            staged[name] = Staged(temporary, path)
            temporary.unlink(missing_ok=True)
            with temporary.open("xb") as file:
                file.writelines(_parts(contents))
            if path.exists():
                shutil.copymode(path, temporary)
        yield staged
    finally:
        for each in staged.values():
            each.temporary.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Removes what a process had staged when it was killed."""
    for path in folder.glob(f".{'[0-9a-f]' * _NAME_DIGITS}.tmp"):
        path.unlink()


def digest(contents: Contents) -> str:
    """The SHA-256 hash of a file."""
    total = hashlib.sha256()
    for part in _parts(contents):
        total.update(part)
    return total.hexdigest()


def _parts(contents: Contents) -> Iterable[bytes | memoryview]:
    if isinstance(contents, WeightsFile):
        return contents.parts()
    return [contents.encode() if isinstance(contents, str) else contents]


def require_inside(names: Iterable[str]) -> None:
    """Raises unless each file stays inside its folder."""
    for name in names:
        if not is_inside(name):
            raise TranspileError(f"the backend's file {name!r} would lie outside the output folder")


def is_inside(name: str) -> bool:
    """Whether a relative path stays inside its folder."""
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts

"""Writes a backend's files into a folder."""

import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path, PurePath

from jaxtrans.errors import TranspileError

Files = Mapping[str, str | bytes]


def write_files(folder: Path, files: Files) -> None:
    """Writes all files under temporary names and then renames them, so that none is ever seen half written."""
    staged: dict[Path, Path] = {}
    try:
        for name, data in encoded(files).items():
            path = Path(os.path.realpath(folder / name))
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
            staged[temporary] = path
            temporary.write_bytes(data)
            if path.exists():
                shutil.copymode(path, temporary)
        for temporary, path in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged:
            temporary.unlink(missing_ok=True)


def encoded(files: Files) -> dict[str, bytes]:
    """The bytes of each file, which must stay inside its folder."""
    for name in files:
        if not is_inside(name):
            raise TranspileError(f"the backend's file {name!r} would lie outside the output folder")
    return {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}


def is_inside(name: str) -> bool:
    """Whether a relative path stays inside its folder."""
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts

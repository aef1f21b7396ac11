"""Writes emitted files, without ever replacing one that the user wrote or edited.

A hidden record beside the main file holds the hashes of what was written. A file may be replaced only if some record
in its folder has its hash.
"""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path, PurePath

from jaxtrans.errors import TranspileError

_RECORD_FORMAT = 1
_RECORD_SUFFIX = ".jaxtrans"

Files = Mapping[str, str | bytes]


def save_files(folder: Path, main: str, files: Files, *, overwrite: bool) -> None:
    """Saves `files` in `folder` and records them under the name of the `main` one. A refusal changes nothing."""
    contents = _encode(files)
    try:
        existing = {name: _read(folder / name) for name in contents}
        changed = {name: data for name, data in contents.items() if existing[name] != data}
        ours = _recorded(folder)
        theirs = [
            name
            for name in changed
            if (old := existing[name]) is not None and ours.isdisjoint((name, _hash(form)) for form in _forms(old))
        ]
        if theirs and not overwrite:
            raise TranspileError(
                f"not replacing {', '.join(str(folder / name) for name in theirs)}: edited, or not written by "
                "jaxtrans. Save elsewhere, or replace it with --force (overwrite=True in Python)"
            )
        record = {"format": _RECORD_FORMAT, "sha256": {name: _hash(data) for name, data in contents.items()}}
        changed[f".{main}{_RECORD_SUFFIX}"] = (json.dumps(record, indent=2, sort_keys=True) + "\n").encode()
        write_files(folder, changed)
    except OSError as error:
        raise TranspileError(f"cannot save in {folder}: {error.strerror or error} ({error.filename})") from error


def was_emitted(path: Path) -> bool:
    """Whether `path` was saved as a main file, even if it has been edited since."""
    return path.with_name(f".{path.name}{_RECORD_SUFFIX}").is_file()


def write_files(folder: Path, files: Files) -> None:
    """Writes all files under temporary names and then renames them, so that none is ever seen half written."""
    staged: dict[Path, Path] = {}
    try:
        for name, data in _encode(files).items():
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


def _encode(files: Files) -> dict[str, bytes]:
    for name in files:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise TranspileError(f"the backend's file {name!r} would lie outside the output folder")
    return {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}


def _read(path: Path) -> bytes | None:
    if path.exists() and not path.is_file():
        raise TranspileError(f"cannot save {path}: it exists and is not a regular file")
    return path.read_bytes() if path.exists() else None


def _forms(data: bytes) -> tuple[bytes, ...]:
    """A checkout may have changed the line endings, which is no edit."""
    return data, data.replace(b"\r\n", b"\n")


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _recorded(folder: Path) -> set[tuple[str, str]]:
    """The names and hashes in the folder's records. A damaged record, or one of a later format, vouches for nothing."""
    entries: set[tuple[str, str]] = set()
    for path in folder.glob(f".*{_RECORD_SUFFIX}"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            record = json.loads(path.read_bytes())
            if record["format"] == _RECORD_FORMAT:
                entries.update(record["sha256"].items())
    return entries

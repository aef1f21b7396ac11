"""Writes emitted files, without ever replacing one that the user wrote or edited, or that another program needs.

A hidden record beside the main file holds the hashes of what was written. A file may be replaced only if some record
in its folder has its hash.
"""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxtrans.emit.files import Files, encoded, write_files
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.names.programs import Origin
from jaxtrans.runtime.packaging import PROJECT_FILE, project_file
from jaxtrans.runtime.records import Record, read_records, record_name

_FORCE = "or replace it with --force (overwrite=True in Python)"

# The `Origin.variant` of each main file that this process has saved. Another process may run an edited function.
_variants: dict[Path, str] = {}


def save_files(
    folder: Path,
    main: str,
    files: Files,
    *,
    overwrite: bool,
    origin: Origin | None = None,
    is_whole: bool = False,
    program: Mapping[str, Any] | None = None,
) -> None:
    """Saves `files` in `folder` and records them under the name of the `main` one. A refusal changes nothing.

    With an `origin`, the main file is not taken from another function. With `is_whole`, the program has no other files,
    so those of an earlier save are removed unless they were edited. `program` is for `jaxtrans.load` and pip.
    """
    contents = encoded(files)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    try:
        others = read_records(folder)
        own = others.pop(main, Record())
        existing = {name: found for name in {*contents, *own.hashes} if (found := _hashes_of(folder / name))}
        changed = [name for name in contents if hashes[name] != existing.get(name, [None])[0]]
        replaced = {name: existing[name] for name in changed if name in existing}
        if not overwrite:
            _refuse_edited(folder, replaced, [own, *others.values()])
            _refuse_others(folder, main, list(replaced), others)
            if origin and main in replaced:
                _require_same_function(folder / main, own, origin)
        left = {name: old for name, old in own.hashes.items() if name not in contents and name in existing}
        record = Record(hashes if is_whole else left | hashes, origin.function if origin else None, program)
        written = {name: contents[name] for name in changed}
        if is_whole:
            present = {name: other for name, other in others.items() if (folder / name).exists()}
            # It is the whole folder's, and one that the user wrote or edited is simply left alone.
            old, text = _hashes_of(folder / PROJECT_FILE), project_file({**present, main: record})
            if text and (not old or any(r.hashes.get(PROJECT_FILE) in old for r in (own, *others.values()))):
                written[PROJECT_FILE] = text.encode()
                record = replace(record, hashes=hashes | {PROJECT_FILE: hashlib.sha256(text.encode()).hexdigest()})
            left.pop(PROJECT_FILE, None)
        write_files(folder, {**written, record_name(main): record.text()})
        for name in left if is_whole else ():
            if left[name] in existing[name] and not any(name in other.hashes for other in others.values()):
                (folder / name).unlink()
    except OSError as error:
        raise TranspileError(f"cannot save in {folder}: {error.strerror or error} ({error.filename})") from error
    if origin:
        _variants[(folder / main).resolve()] = origin.variant


def _refuse_edited(folder: Path, replaced: Mapping[str, list[str]], records: list[Record]) -> None:
    if edited := [name for name, old in replaced.items() if not any(r.hashes.get(name) in old for r in records)]:
        paths = ", ".join(str(folder / name) for name in edited)
        raise TranspileError(f"not replacing {paths}: edited, or not written by jaxtrans. Save elsewhere, {_FORCE}")


def _refuse_others(folder: Path, main: str, replaced: list[str], others: Mapping[str, Record]) -> None:
    """Programs share the build script and what is in subfolders. Weights, headers and examples are each one's own."""
    for other, record in others.items():
        for name in replaced if (folder / other).exists() else ():
            if name in record.hashes and name != "CMakeLists.txt" and "/" not in name:
                raise TranspileError(
                    f"not replacing {folder / name}: {other} needs it. Rename {main} or save it elsewhere, {_FORCE}"
                )


def _require_same_function(path: Path, record: Record, origin: Origin) -> None:
    advice = "Give each a name of its own with --name (name= in Python)"
    if record.function not in (None, origin.function):
        raise TranspileError(
            f"not replacing {path}: it holds {record.function}, and this is {origin.function}. {advice}, {_FORCE}"
        )
    if _variants.get(path.resolve(), origin.variant) != origin.variant:
        message = f"replacing {path}, which this process saved from another function or with other static values"
        warnings.warn(f"{message}. {advice}", stacklevel=4)


def _hashes_of(path: Path) -> list[str]:
    """Of the file as it is, and with the line endings that a checkout may have changed. Empty if there is no file."""
    if not path.exists():
        return []
    if not path.is_file():
        raise TranspileError(f"cannot save {path}: it exists and is not a regular file")
    data = path.read_bytes()
    forms = [data] if b"\0" in data else [data, data.replace(b"\r\n", b"\n")]
    return [hashlib.sha256(form).hexdigest() for form in forms]

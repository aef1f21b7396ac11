"""Writes emitted files, without ever replacing one that the user wrote or edited, or that another program needs.

A hidden record beside the main file holds the hashes of what was written. A file may be replaced only if some record
in its folder has its hash.
"""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from jaxtrans.emit.files import Files, encoded, is_inside, write_files
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.names.programs import Origin

_RECORD_FORMAT = 1
_RECORD_SUFFIX = ".jaxtrans"
_FORCE = "or replace it with --force (overwrite=True in Python)"

# The `Origin.variant` of each main file that this process has saved. Another process may run an edited function.
_variants: dict[Path, str] = {}


@dataclass(frozen=True)
class _Record:
    hashes: Mapping[str, str] = field(default_factory=dict)
    function: str | None = None


def save_files(
    folder: Path, main: str, files: Files, *, overwrite: bool, origin: Origin | None = None, is_whole: bool = False
) -> None:
    """Saves `files` in `folder` and records them under the name of the `main` one. A refusal changes nothing.

    With an `origin`, the main file is not taken from another function. With `is_whole`, the program has no other files,
    so those of an earlier save are removed unless they were edited.
    """
    contents = encoded(files)
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    try:
        others = _records(folder)
        own = others.pop(main, _Record())
        existing = {name: found for name in {*contents, *own.hashes} if (found := _hashes_of(folder / name))}
        changed = [name for name in contents if hashes[name] != existing.get(name, [None])[0]]
        replaced = {name: existing[name] for name in changed if name in existing}
        if not overwrite:
            _refuse_edited(folder, replaced, [own, *others.values()])
            _refuse_others(folder, main, list(replaced), others)
            if origin and main in replaced:
                _require_same_function(folder / main, own, origin)
        left = {name: old for name, old in own.hashes.items() if name not in contents and name in existing}
        record = {"format": _RECORD_FORMAT, "sha256": hashes if is_whole else left | hashes}
        record |= {"function": origin.function} if origin else {}
        record_text = json.dumps(record, indent=2, sort_keys=True) + "\n"
        write_files(folder, {**{name: contents[name] for name in changed}, f".{main}{_RECORD_SUFFIX}": record_text})
        for name in left if is_whole else ():
            if left[name] in existing[name] and not any(name in other.hashes for other in others.values()):
                (folder / name).unlink()
    except OSError as error:
        raise TranspileError(f"cannot save in {folder}: {error.strerror or error} ({error.filename})") from error
    if origin:
        _variants[(folder / main).resolve()] = origin.variant


def _refuse_edited(folder: Path, replaced: Mapping[str, list[str]], records: list[_Record]) -> None:
    if edited := [name for name, old in replaced.items() if not any(r.hashes.get(name) in old for r in records)]:
        paths = ", ".join(str(folder / name) for name in edited)
        raise TranspileError(f"not replacing {paths}: edited, or not written by jaxtrans. Save elsewhere, {_FORCE}")


def _refuse_others(folder: Path, main: str, replaced: list[str], others: Mapping[str, _Record]) -> None:
    """Programs share the build script and what is in subfolders. Weights, headers and examples are each one's own."""
    for other, record in others.items():
        for name in replaced if (folder / other).exists() else ():
            if name in record.hashes and name != "CMakeLists.txt" and "/" not in name:
                raise TranspileError(
                    f"not replacing {folder / name}: {other} needs it. Rename {main} or save it elsewhere, {_FORCE}"
                )


def _require_same_function(path: Path, record: _Record, origin: Origin) -> None:
    advice = "Give each a name of its own with --name (name= in Python)"
    if record.function not in (None, origin.function):
        raise TranspileError(
            f"not replacing {path}: it holds {record.function}, and this is {origin.function}. {advice}, {_FORCE}"
        )
    if _variants.get(path.resolve(), origin.variant) != origin.variant:
        message = f"replacing {path}, which this process saved from another function or with other static values"
        warnings.warn(f"{message}. {advice}", stacklevel=4)


def was_emitted(path: Path) -> bool:
    """Whether `path` was saved as a main file, even if it has been edited since."""
    return path.with_name(f".{path.name}{_RECORD_SUFFIX}").is_file()


def _hashes_of(path: Path) -> list[str]:
    """Of the file as it is, and with the line endings that a checkout may have changed. Empty if there is no file."""
    if not path.exists():
        return []
    if not path.is_file():
        raise TranspileError(f"cannot save {path}: it exists and is not a regular file")
    data = path.read_bytes()
    forms = [data] if b"\0" in data else [data, data.replace(b"\r\n", b"\n")]
    return [hashlib.sha256(form).hexdigest() for form in forms]


def _records(folder: Path) -> dict[str, _Record]:
    """By main file. A damaged record, or one of a later format, vouches for nothing."""
    records = {}
    for path in folder.glob(f".*{_RECORD_SUFFIX}"):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            record = json.loads(path.read_bytes())
            if record["format"] == _RECORD_FORMAT:
                hashes = {name: value for name, value in record["sha256"].items() if is_inside(name)}
                records[path.stem[1:]] = _Record(hashes, record.get("function"))
    return records

"""Writes emitted files, without ever replacing one that the user wrote or edited, or that another program needs.

A hidden record beside the main file holds the hashes of what was written. A file may be replaced only if some record
in its folder has its hash. A save can be killed at any point: the records get the new hashes first, and the main file
is absent while the others change, so nothing can run a mixture.
"""

import contextlib
import functools
import glob
import hashlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from jaxtrans.cache import cache_folder
from jaxtrans.emit.files import Contents, Files, digest, remove_abandoned, require_inside, staging, write_files
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.names.programs import Origin
from jaxtrans.runtime.packaging import PROJECT_FILE, project_file
from jaxtrans.runtime.records import Record, read_records, record_name
from jaxtrans.runtime.sharing import Arrangement, arrange
from jaxtrans.weights_file import WeightsFile, home_of

_FORCE = "or replace it with --force (overwrite=True in Python)"
_SNIFFED_BYTES = 8192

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
    require_inside(files)
    described = Record(function=origin.function if origin else None, program=program)
    try:
        with _one_at_a_time(folder):
            save = _Save(folder, main, files, described, is_whole)
            if not overwrite:
                save.refuse_edited()
                save.refuse_others()
                if origin and save.replaces(main):
                    _require_same_function(folder / main, save.old, origin)
            save.commit()
    except OSError as error:
        raise TranspileError(f"cannot save in {folder}: {error.strerror or error} ({error.filename})") from error
    if origin:
        _variants[(folder / main).resolve()] = origin.variant


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """The ranks of an MPI job may all save at once."""
    with contextlib.ExitStack() as stack:
        # Saving does not need a cache that can be written and locked.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(cache_folder() / f"saving-{digest(str(folder.resolve()))[:2]}.lock"))
        yield


class _Save:
    """What one save changes in a folder. Nothing is written before `commit`."""

    def __init__(self, folder: Path, main: str, files: Files, described: Record, is_whole: bool) -> None:
        self._folder, self._main = folder, main
        self._hashes_on_disk = functools.cache(lambda name: _hashes_of(folder / name))
        self._digest = functools.cache(digest)
        self._records = read_records(folder)
        self.old = self._records.get(main, Record())
        self._others = {name: r for name, r in self._records.items() if name != main and (folder / name).exists()}

        own_weights = {name: file for name, file in files.items() if isinstance(file, WeightsFile)}
        self._weights = self._arranged(own_weights)
        self._moved = self._weights.homes.keys() - own_weights.keys()
        self._files: dict[str, Contents] = dict(self._weights.files)
        self._files |= {name: contents for name, contents in files.items() if name not in own_weights}

        names = [*files, *(self._weights.homes[name] for name in own_weights)]
        kept = {} if is_whole else {name: old for name, old in self.old.hashes.items() if (folder / name).exists()}
        arrays = {name: sorted(file.arrays) for name, file in own_weights.items()}
        self._new_records = {name: self._with_weights(record) for name, record in self._others.items()}
        self._new_records[main] = replace(described, hashes=kept | self._hashes(names), weights=arrays or None)
        if is_whole:
            self._add_project_file()
        self._changed = [name for name, contents in self._files.items() if not self._holds(name, contents)]

    def replaces(self, name: str) -> bool:
        return name in self._changed and bool(self._hashes_on_disk(name))

    def refuse_edited(self) -> None:
        if edited := [name for name in self._changed if self._is_edited(name)]:
            paths = ", ".join(str(self._folder / name) for name in edited)
            raise TranspileError(f"not replacing {paths}: edited, or not written by jaxtrans. Save elsewhere, {_FORCE}")

    def refuse_others(self) -> None:
        """Programs share the build script and what is in subfolders. Headers and examples are each one's own."""
        for other, record in self._others.items():
            # An interrupted save may have moved its arrays already, and not yet have said so in the record.
            keeps_its_arrays = any(name in self._moved or self._is_untouched(name) for name in record.weights or ())
            shared = {"CMakeLists.txt", PROJECT_FILE, *(self._weights.files if keeps_its_arrays else ())}
            for name in filter(self.replaces, record.hashes):
                if name not in shared and "/" not in name:
                    advice = f"Rename {self._main} or save it elsewhere, {_FORCE}"
                    raise TranspileError(f"not replacing {self._folder / name}: {other} needs it. {advice}")

    def _is_untouched(self, weights: str) -> bool:
        """Whether this save leaves alone both that weights file and the one that it links to."""
        try:
            return self._weights.files.keys().isdisjoint([weights, home_of(self._folder / weights).name])
        except (OSError, ValueError):
            return False

    def commit(self) -> None:
        folder, main = self._folder, self._main
        records = {name: new for name, new in self._new_records.items() if new != self._records.get(name)}
        texts = {record_name(name): record.text() for name, record in records.items()}
        unused = self._unused_files()
        remove_abandoned(folder)
        if not self._changed and not unused:
            write_files(folder, texts)
            return
        with staging(folder, {name: self._files[name] for name in (*self._changed, main)}) as staged:
            write_files(folder, {record_name(name): self._expecting(name).text() for name in {*records, main}})
            main_file = staged[main]
            if main in self._changed:
                main_file.path.unlink(missing_ok=True)
            else:  # It keeps its time, so new weights need no build.
                main_file.path.replace(main_file.temporary)
            for name in self._changed:
                if name != main:
                    staged[name].put_in_place()
            # Python takes bytecode to be fresh if the source has the same size, and the same time to the second.
            for path in (*unused, *folder.glob(f"__pycache__/{glob.escape(Path(main).stem)}.*.pyc")):
                path.unlink(missing_ok=True)
            write_files(folder, {**texts, record_name(main): self._new_records[main].text()})
            main_file.put_in_place()

    def _arranged(self, own: Mapping[str, WeightsFile]) -> Arrangement:
        theirs = (entry for record in self._others.values() for entry in (record.weights or {}).items())
        others = {name: arrays for name, arrays in theirs if name not in own}

        def may_write(name: str, file: WeightsFile) -> bool:
            return not self._is_edited(name) or self._holds(name, file)

        return arrange(self._folder, own, list(self.old.weights or ()), others, may_write)

    def _with_weights(self, record: Record) -> Record:
        """Another program's record, once its arrays are where this save puts them."""
        for name in self._moved.intersection(record.weights or ()):
            hashes = {file: old for file, old in record.hashes.items() if Path(file).suffix != Path(name).suffix}
            return replace(record, hashes=hashes | self._hashes([name, self._weights.homes[name]]))
        return record

    def _add_project_file(self) -> None:
        """It is the whole folder's, and one that the user wrote or edited is simply left alone."""
        if (text := project_file(self._new_records)) and not self._is_edited(PROJECT_FILE):
            self._files[PROJECT_FILE] = text
            record = self._new_records[self._main]
            self._new_records[self._main] = replace(record, hashes={**record.hashes, PROJECT_FILE: digest(text)})

    def _unused_files(self) -> list[Path]:
        """What was written for a program, is unedited, and is now part of none."""
        absent = [record for name, record in self._records.items() if name not in self._new_records]
        needed = {PROJECT_FILE}.union(*(record.files for record in (*self._new_records.values(), *absent)))
        earlier = {file for name, record in self._records.items() if name in self._new_records for file in record.files}
        present = (name for name in sorted(earlier - needed) if self._hashes_on_disk(name))
        return [self._folder / name for name in present if not self._is_edited(name)]

    def _expecting(self, main: str) -> Record:
        """The present record of a program, which also vouches for the files that it is about to get."""
        old = self._records.get(main, Record())
        pending = dict(old.pending or {})
        for name, new in self._new_records[main].hashes.items():
            pending[name] = sorted({*pending.get(name, ()), new})
        return replace(old, pending=pending)

    def _hashes(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._digest(self._files[name]) for name in names}

    def _holds(self, name: str, contents: Contents) -> bool:
        return self._hashes_on_disk(name)[:1] == [self._digest(contents)]

    def _is_edited(self, name: str) -> bool:
        hashes = self._hashes_on_disk(name)
        return bool(hashes) and not any(record.vouches_for(name, hashes) for record in self._records.values())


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
    with path.open("rb") as file:
        is_text = b"\0" not in file.read(_SNIFFED_BYTES)
        file.seek(0)
        exact = hashlib.file_digest(file, "sha256").hexdigest()
    return [exact, digest(path.read_bytes().replace(b"\r\n", b"\n"))] if is_text else [exact]

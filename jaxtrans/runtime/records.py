"""The hidden record beside each saved main file.

Format 1 has the hashes of what was written. Format 2 adds `program`, which says how the source is called and packaged.
Format 3 adds `weights`, and `pending`, which is there only while a save is under way or after one was interrupted.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxtrans.emit.files import is_inside

_FORMAT = 3
_SUFFIX = ".jaxtrans"


@dataclass(frozen=True)
class Record:
    """What is known of one saved program."""

    hashes: Mapping[str, str] = field(default_factory=dict)
    function: str | None = None
    """What it was made from, if its name was derived from that."""
    program: Mapping[str, Any] | None = None
    weights: Mapping[str, Sequence[str]] | None = None
    """The name of the program's weights file, with those of the arrays that it reads."""
    pending: Mapping[str, Sequence[str]] | None = None
    """The hashes of the files that unfinished saves were about to write."""

    def vouches_for(self, name: str, hashes: Sequence[str]) -> bool:
        """Whether jaxtrans wrote the file, if it has one of these hashes."""
        return any(known in hashes for known in (self.hashes.get(name), *(self.pending or {}).get(name, ())))

    @property
    def files(self) -> set[str]:
        """All that may have been written for the program."""
        return {*self.hashes, *(self.pending or ())}

    def text(self) -> str:
        fields = {"format": _FORMAT, "sha256": self.hashes, "function": self.function, "program": self.program}
        fields |= {"weights": self.weights, "pending": self.pending}
        return json.dumps({key: x for key, x in fields.items() if x is not None}, indent=2, sort_keys=True) + "\n"


def record_name(main: str) -> str:
    """That of the record of the main file of this name."""
    return f".{main}{_SUFFIX}"


def was_emitted(path: Path) -> bool:
    """Whether `path` was saved as a main file, even if it has been edited since."""
    return path.with_name(record_name(path.name)).is_file()


def read_records(folder: Path) -> dict[str, Record]:
    """By main file. A damaged record, or one of a later format, vouches for nothing."""
    records = {}
    for path in folder.glob(record_name("*")):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            record = json.loads(path.read_bytes())
            if record["format"] in range(1, _FORMAT + 1):
                records[path.stem[1:]] = Record(
                    _inside(record["sha256"]),
                    record.get("function"),
                    record.get("program"),
                    _inside(record.get("weights", {})) or None,
                    _inside(record.get("pending", {})) or None,
                )
    return records


def _inside(by_file: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in by_file.items() if is_inside(name)}

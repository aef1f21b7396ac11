"""The hidden record beside each saved main file.

Format 1 has the hashes of what was written. Format 2 adds `program`, which says how the source is called and packaged.
"""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxtrans.emit.files import is_inside

_FORMAT = 2
_SUFFIX = ".jaxtrans"


@dataclass(frozen=True)
class Record:
    """What is known of one saved program."""

    hashes: Mapping[str, str] = field(default_factory=dict)
    function: str | None = None
    """What it was made from, if its name was derived from that."""
    program: Mapping[str, Any] | None = None

    def text(self) -> str:
        fields = {"format": _FORMAT, "sha256": self.hashes, "function": self.function, "program": self.program}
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
                hashes = {name: value for name, value in record["sha256"].items() if is_inside(name)}
                records[path.stem[1:]] = Record(hashes, record.get("function"), record.get("program"))
    return records

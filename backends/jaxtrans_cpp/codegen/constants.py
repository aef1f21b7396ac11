"""Constant arrays: small ones are written into the source, the rest go to a file of weights."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrans.loops import Buffer
from jaxtrans_cpp.codegen.spelling import table_entry, type_name

_MOST_WRITTEN_ELEMENTS = 1 << 14
_ALWAYS_WRITTEN_ELEMENTS = 64
_ALIGNMENT = 64


def pack_weights(constants: Sequence[Buffer], has_file: bool) -> tuple[bytes, dict[Buffer, int]]:
    """The contents of the weights file, and the offset of each constant that is in it."""
    room, written = _MOST_WRITTEN_ELEMENTS if has_file else math.inf, set()
    tables = {buffer: buffer.data for buffer in constants if buffer.data is not None}
    for buffer, data in sorted(tables.items(), key=lambda entry: entry[1].size):
        room -= data.size
        if room >= 0 or data.size <= _ALWAYS_WRITTEN_ELEMENTS:
            written.add(buffer)
    parts: list[Any] = []
    offsets, size = {}, 0
    for buffer, data in tables.items():
        if buffer not in written:
            padding = bytes(-data.nbytes % _ALIGNMENT)
            offsets[buffer], size = size, size + data.nbytes + len(padding)
            parts += [np.ascontiguousarray(data).view(np.uint8), padding]
    return b"".join(parts), offsets


def definition(buffer: Buffer, name: str) -> str:
    """A constant as a C++ array."""
    assert buffer.data is not None
    entries = [table_entry(value, buffer.dtype) for value in buffer.data]
    return array_definition(f"const {type_name(buffer.dtype)} {name}", entries)


def array_definition(declarator: str, items: Sequence[str]) -> str:
    """On as many lines as it takes."""
    # Only the commas between entries are places to break a line.
    entries, head = ", ".join(item.replace(" ", "\0") for item in items), f"{declarator}[{len(items)}] = {{"
    if len(head) + len(entries) > 118:
        indent = "    "
        entries = "\n" + textwrap.fill(
            entries, 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
    return head + entries.replace("\0", " ") + "};"

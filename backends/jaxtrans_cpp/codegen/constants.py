"""Constant arrays: small ones are written into the source, the rest go to the weights file."""

import textwrap
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from jaxtrans.ir import Derived
from jaxtrans.loops import Buffer, Program
from jaxtrans.weights_file import WeightsFile, constant_key, description
from jaxtrans_cpp.codegen.spelling import string, table_entry, type_name

MOST_WRITTEN_ELEMENTS = 1 << 14
_ALWAYS_WRITTEN_ELEMENTS = 64


class StoredBuffers:
    """What a program reads from its weights file: its weights, and its largest constants if `any_constant`."""

    def __init__(self, program: Program, any_constant: bool) -> None:
        buffers = program.constants
        self.made = [y for ahead in (program.derivation, program.packing) if ahead for y in ahead.outputs]
        """The arrays that are derived from those of the file, and then those that are packed."""
        weights = {buffer: buffer.weight for buffer in buffers if buffer.weight}
        entries = {buffer: (x.key, x.array) for buffer, x in weights.items() if not isinstance(x, Derived)}
        tables = {buffer: buffer.data for buffer in buffers if buffer.data is not None and any_constant}
        room = MOST_WRITTEN_ELEMENTS
        for buffer, data in sorted(tables.items(), key=lambda entry: entry[1].size):
            room -= data.size
            if room < 0 and data.size > _ALWAYS_WRITTEN_ELEMENTS:
                entries[buffer] = constant_key(data), data
        # In the order of the file's header, which is then read in one pass.
        self._entries: dict[Buffer, tuple[str, NDArray[Any]]] = dict(sorted(entries.items(), key=lambda e: e[1][0]))
        self.positions = {buffer: position for position, buffer in enumerate([*self._entries, *self.made])}
        self.file = WeightsFile(dict(self._entries.values()))

    def table(self, name: str) -> str:
        """What `jt::find_weights` looks for."""
        lines = [f"const jt::Weight {name}[] = {{"]
        for buffer, (key, array) in self._entries.items():
            stored = description(array)
            texts = map(string, (key, stored["dtype"], ",".join(map(str, stored["shape"]))))
            lines.append(f"    JT_WEIGHT({', '.join(texts)}, {type_name(buffer.dtype)}, {array.size}),")
        return "\n".join([*lines, "};"])


def definition(buffer: Buffer, name: str, width: int = 120) -> str:
    """A constant as a C++ array."""
    assert buffer.data is not None
    entries = [table_entry(value, buffer.dtype) for value in buffer.data]
    return array_definition(f"const {type_name(buffer.dtype)} {name}", entries, width)


def array_definition(declarator: str, items: Sequence[str], width: int = 120) -> str:
    """On as many lines as it takes."""
    # Only the commas between entries are places to break a line.
    entries, head = ", ".join(item.replace(" ", "\0") for item in items), f"{declarator}[{len(items)}] = {{"
    if len(head) + len(entries) > width - 2:
        indent = "    "
        entries = "\n" + textwrap.fill(
            entries, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
    return head + entries.replace("\0", " ") + "};"

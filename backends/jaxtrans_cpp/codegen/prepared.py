"""Where each array lies in a program's prepared weights. `weights.h` reads this layout."""

import hashlib
import textwrap
from collections.abc import Iterable, Sequence

from jaxtrans import loops
from jaxtrans.ir import Preparation, dims
from jaxtrans_cpp.codegen.constants import StoredBuffers

_LINE_BYTES = 64
# It goes into each fingerprint, and changes whenever the runtime packs in another way.
_PACKED_FORMAT = "1"


class Layout:
    """A head, the derived arrays, scratch for deriving them, the packed arrays, and what is still read of the file."""

    def __init__(self, stored: StoredBuffers, program: loops.Program, preparation: Preparation | None) -> None:
        self._stored, self._offsets = stored, dict[loops.Buffer, int]()
        self.bytes = _LINE_BYTES
        self._derived_count = len(program.derivation.outputs) if program.derivation else 0
        self._place(stored.made[: self._derived_count])
        self.scratch_offset = self.bytes
        self._reserve(dims.fixed(program.derivation.workspace_bytes) if program.derivation else 0)
        self.derivation_bytes = self.bytes if program.derivation else 0
        """What a call that is not prepared needs for the derived arrays."""
        self._place(stored.made[self._derived_count :])
        superseded = preparation.superseded if preparation else ()
        self._place(b for b in stored.positions if b not in self._offsets and b.weight not in superseded)

    def _reserve(self, size: int) -> None:
        self.bytes += -(-size // _LINE_BYTES) * _LINE_BYTES

    def _place(self, buffers: Iterable[loops.Buffer]) -> None:
        for buffer in buffers:
            self._offsets[buffer] = self.bytes
            self._reserve(dims.fixed(buffer.bytes))

    def definition(self, name: str, source: Sequence[str]) -> str:
        """`source` has the code that prepares the weights. Another program with the same code may use them too."""
        offsets = ", ".join(str(self._offsets.get(buffer, 0)) for buffer in self._stored.positions)
        fingerprint = hashlib.sha256("\n".join([_PACKED_FORMAT, offsets, *source]).encode()).hexdigest()[:16]
        count = len(self._stored.positions)
        first_derived = count - len(self._stored.made)
        firsts = f"{first_derived}, {first_derived + self._derived_count}"
        head = f"const jt::PreparedLayout<{count}> {name} = {{0x{fingerprint}u, {firsts}, {{"
        return "\n".join(
            [head, *textwrap.wrap(f"{offsets}}}}};", 120, initial_indent="    ", subsequent_indent="    ")]
        )

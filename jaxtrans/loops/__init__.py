"""The loop layer: an IR module as fused loop nests over flat buffers, in no particular language.

A backend for a language without arrays answers `Backend.supports` with `supports`, calls `lower`, and prints the
`Program` that it gets. Everything in a program is read-only. docs/loops.md is the guide.

An index is a `jaxtrans.ir.Dim` whose factors are `Variable`s and the names in `Program.sizes`; print it with
`jaxtrans.ir.dims.render`. The names below are the whole interface; the submodules are free to change.
"""

from jaxtrans.ir.dims import typical
from jaxtrans.loops.compiler import lower, specialize, supports, symbolic_sizes
from jaxtrans.loops.indices import axes_of
from jaxtrans.loops.machine import Machine
from jaxtrans.loops.nodes import (
    INDEX,
    SCRATCH,
    Accumulate,
    Allocate,
    Apply,
    Assign,
    Block,
    Buffer,
    Call,
    Choice,
    Comment,
    Copy,
    Declare,
    Expression,
    Fail,
    Fields,
    For,
    If,
    Let,
    Literal,
    Load,
    Pointer,
    Position,
    Print,
    Procedure,
    Program,
    Statement,
    Store,
    Swap,
    Variable,
    While,
)
from jaxtrans.loops.target import Target, Tiling
from jaxtrans.loops.traverse import accumulations, can_fail, operands, parts, reads, walk, writes

__all__ = [
    "INDEX",
    "SCRATCH",
    "Accumulate",
    "Allocate",
    "Apply",
    "Assign",
    "Block",
    "Buffer",
    "Call",
    "Choice",
    "Comment",
    "Copy",
    "Declare",
    "Expression",
    "Fail",
    "Fields",
    "For",
    "If",
    "Let",
    "Literal",
    "Load",
    "Machine",
    "Pointer",
    "Position",
    "Print",
    "Procedure",
    "Program",
    "Statement",
    "Store",
    "Swap",
    "Target",
    "Tiling",
    "Variable",
    "While",
    "accumulations",
    "axes_of",
    "can_fail",
    "lower",
    "operands",
    "parts",
    "reads",
    "specialize",
    "supports",
    "symbolic_sizes",
    "typical",
    "walk",
    "writes",
]

"""Loop nests over flat buffers: the expressions, statements and procedures that a backend prints."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import Dim, DType, Shape, Span, Weight
from jaxtrans.ir.dims import Bounded

INDEX = DType("index", "int", np.dtype(np.int64))
"""The type of counters and offsets. Its arithmetic never overflows."""
SCRATCH = DType("scratch", "uint", np.dtype(np.uint8))
"""Bytes that only the callee of a `Call` looks into. They are aligned for any type."""


class Variable(str):
    """A scalar. Its text is a unique key and no name; being text lets an `INDEX` variable be a factor of a `Dim`."""

    dtype: DType
    role: str
    """A word for what it holds."""
    name: str | None = None
    """The user's name for it: any text, and not unique."""
    limits: tuple[Dim, Dim] | None = None
    """The least and the greatest value that an integer can have, if they are known."""


class Extent(Variable, Bounded):
    """The length of a tile. In an index it counts as a size, so it may multiply a counter."""

    @classmethod
    def up_to(cls, most: Dim, key: str, role: str) -> Extent:
        """`key` is unique in the program."""
        extent = cls(f"{key} of {most}")
        extent.dtype, extent.role, extent.most = INDEX, role, most
        return extent


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A flat array. `name` is any text, and is not unique."""

    name: str
    dtype: DType
    size: Dim
    data: NDArray[Any] | None = None
    """The elements of a constant."""
    weight: Weight | None = None
    """Set if its elements are in the weights file."""

    @property
    def is_global(self) -> bool:
        """Whether it is a constant or a weight, which every procedure may read."""
        return self.data is not None or self.weight is not None

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.numpy.itemsize


@dataclass(frozen=True, slots=True)
class Literal:
    """A number. It is held as bytes, so that -0 is not 0 and NaN is NaN."""

    bits: bytes
    dtype: DType

    @property
    def value(self) -> Any:
        """As a NumPy scalar."""
        return np.frombuffer(self.bits, self.dtype.numpy)[0]


@dataclass(frozen=True, slots=True)
class Position:
    """A polynomial in `INDEX` variables and symbolic sizes, as an integer of a type that it fits."""

    index: Dim
    dtype: DType


@dataclass(frozen=True, slots=True)
class Load:
    """One element of a buffer. `offset` counts elements, as do those of `Store` and `Pointer`."""

    buffer: Buffer
    offset: Dim

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True)
class Apply:
    """An elementwise op of the IR, or a `bitcast` between types of one width, on scalars."""

    op: str
    operands: tuple[Expression, ...]
    dtype: DType
    attrs: Any = None


Expression: TypeAlias = Variable | Literal | Position | Load | Apply


@dataclass(frozen=True, slots=True)
class Pointer:
    """An argument of `Call` or `Print`: the row-major array that starts at `offset`."""

    buffer: Buffer
    offset: Dim = 0
    is_written: bool = False


@dataclass(frozen=True, slots=True)
class Choice:
    """An argument of `Call`: one of several arrays. Only a target that asks for `choices` gets one."""

    index: Dim
    options: tuple[Pointer, ...]
    name: str


@dataclass(frozen=True, slots=True)
class Fields:
    """An argument of a routine: a few values that belong together, or several such."""

    items: tuple[Expression | Pointer | Fields, ...]


Argument: TypeAlias = Expression | Pointer | Choice | Fields


@dataclass(frozen=True, slots=True)
class Let:
    """Defines a variable that never changes, for the rest of the block."""

    variable: Variable
    value: Expression


@dataclass(frozen=True, slots=True)
class Declare:
    """Defines a variable that `Assign` or `Accumulate` changes."""

    variable: Variable
    value: Expression


@dataclass(frozen=True, slots=True)
class Assign:
    """Changes a variable that `Declare` defined."""

    variable: Variable
    value: Expression


@dataclass(frozen=True, slots=True)
class Accumulate:
    """variable = op(variable, value), in any order. Nothing else changes the variable, or reads it meanwhile."""

    variable: Variable
    value: Expression
    op: str


@dataclass(frozen=True, slots=True)
class Store:
    """Writes one element."""

    buffer: Buffer
    offset: Dim
    value: Expression


@dataclass(frozen=True, slots=True)
class Allocate:
    """Defines an uninitialized buffer for the rest of the block."""

    buffer: Buffer
    offset: Dim | None = None
    """Its place in the workspace, in bytes, or None for the stack. A language without pointers may ignore this."""
    within: Buffer | None = None
    """What lends it the memory: an output not yet in use, or a loop's `scratch`. `offset` then counts within that."""


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies a whole buffer to another of the same size."""

    target: Buffer
    source: Buffer


@dataclass(frozen=True, slots=True)
class Swap:
    """Two allocated buffers exchange their memory."""

    target: Buffer
    source: Buffer


@dataclass(frozen=True, slots=True)
class For:
    """Counts from `start` up to `stop - 1`, or else down from `stop - 1` to `start`."""

    counter: Variable
    start: Dim
    stop: Dim
    body: Block
    reverse: bool = False
    independent: bool = False
    """Whether the iterations may run in any order. They share nothing but the variables that they `Accumulate`."""
    simd: bool = False
    """A hint to run it in vector lanes."""
    threads: Dim | None = None
    """A hint to run it on threads, provided that this number is positive."""
    spans: tuple[Span, ...] = ()
    """The user's expressions that it stores."""
    scratch: Buffer | None = None
    """Each thread needs a buffer like this of its own, which buffers in the body lie `within`."""
    has_inner_threads: bool = False
    """Its body can use the threads instead, which is better if it has few iterations that do not share out evenly."""


@dataclass(frozen=True, slots=True)
class While:
    """Repeats: run `prelude`, leave unless `condition` holds, run `body`. All three are one scope."""

    prelude: Block
    condition: Expression
    body: Block


@dataclass(frozen=True, slots=True)
class If:
    """Runs one of two blocks. The condition is a bool."""

    condition: Expression
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Call:
    """Runs a procedure, or the routine of that name from the target's library."""

    callee: Procedure | str
    arguments: tuple[Argument, ...]
    """For a procedure: its inputs and its outputs."""
    scratch: Buffer | None = None
    """The callee's workspace."""
    work: Dim = 0
    """Roughly how many simple operations it takes."""
    has_effect: bool = False
    """Whether it must run, and in order, even if nothing reads what it writes."""
    attrs: Any = None
    """For a routine of MPI, those of its op."""


@dataclass(frozen=True, slots=True)
class Fail:
    """Ends the whole program with a status k, which stands for `Program.messages[k - 1]`."""

    status: Expression


@dataclass(frozen=True, slots=True)
class Print:
    """Prints one line, as the IR's `print` does."""

    arguments: tuple[Expression | Pointer, ...]
    shapes: tuple[Shape, ...]
    texts: tuple[str, ...]
    formats: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Comment:
    """A note for the reader."""

    text: str


Statement: TypeAlias = (
    Let
    | Declare
    | Assign
    | Accumulate
    | Store
    | Allocate
    | Copy
    | Swap
    | For
    | While
    | If
    | Call
    | Fail
    | Print
    | Comment
)
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Procedure:
    """A function. A scalar input is a variable; every output is a buffer, which overlaps nothing else."""

    name: str
    inputs: tuple[Variable | Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block
    workspace_bytes: Dim
    stack_bytes: int
    """What its buffers, and those of its callees, take of the calling thread's stack."""
    work: Dim
    """Roughly how many simple operations it takes."""
    can_fail: bool
    updates: Mapping[int, int] = field(default_factory=dict)
    """From the position of an output to that of the input whose elements it must hold when the body starts. The body
    never names that input, and a `Call` passes one pointer for both."""


@dataclass(frozen=True, eq=False)
class Program:
    """A whole module. `main` has an input for each parameter of the module's, and an output for each result."""

    main: Procedure
    procedures: tuple[Procedure, ...]
    """The others, each after those that it calls."""
    constants: tuple[Buffer, ...]
    sizes: tuple[str, ...]
    """The symbolic sizes, which any `Dim` may name."""
    messages: tuple[str, ...]
    derivation: Procedure | None = None
    """For a module with a `preparation`: its outputs are those `constants` that are derived from weights."""
    packing: Procedure | None = None
    """The same for those that are packed. Where it has not run, they are null."""

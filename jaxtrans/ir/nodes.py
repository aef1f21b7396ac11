"""The structure of a program: values, ops, regions, functions. Nothing is changed once built, bar a value's name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxtrans.ir.attrs import Call
from jaxtrans.ir.ranks import Ranks
from jaxtrans.ir.signature import Signature
from jaxtrans.ir.types import DType, Shape, Type, dtype_of

AttrsT = TypeVar("AttrsT")


@dataclass(frozen=True, eq=False, slots=True)
class Routine:
    """A Python function that ran while the program was traced."""

    name: str | None
    """None if it would mean nothing to the user, as for a lambda or the inner workings of a library."""
    parameters: tuple[str, ...] = ()
    owner: Literal["user", "library", "jax"] = "user"


@dataclass(frozen=True, eq=False, slots=True)
class CallSite:
    """One instruction of a routine."""

    routine: Routine
    offset: int = 0
    loop: int | None = None
    """The offset at which the outermost Python loop around it starts."""
    span: Span | None = None
    """Set in the user's own routines."""
    assigned: str | None = None
    """The variable that gets the value of the instruction's expression."""
    library_span: Span | None = None
    """Set in the routines of a library other than JAX."""


@dataclass(frozen=True, slots=True)
class Span:
    """The expression in the user's source that an op came from. Columns count UTF-8 bytes, as in `ast`."""

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    function: str = ""
    backward: bool = False
    """Whether the op belongs to the backward pass of that expression."""
    stack: tuple[CallSite, ...] = field(default=(), compare=False, repr=False)
    """The calls that led to the op, from the outermost within its function."""
    is_forward_mode: bool = field(default=False, compare=False, repr=False)
    """Whether the op was traced under `jvp` or `linearize`, so that it may compute a tangent."""
    frames: tuple[CallSite, ...] = field(default=(), compare=False, repr=False)
    """The whole Python stack outside JAX, from the outermost frame within its function."""

    @property
    def calls(self) -> tuple[Span, ...]:
        """The expression of each of its frames."""
        return tuple(span for site in self.frames if (span := site.span or site.library_span))

    @property
    def in_users_code(self) -> Span:
        """The user's own expression that led to it, even from inside a library's jitted function or loop."""
        own = next((site.span for site in reversed(self.frames) if site.span), self)
        return replace(own, backward=self.backward)

    @property
    def is_in_library(self) -> bool:
        """Whether a library other than JAX made the op."""
        return bool(self.frames) and self.frames[-1].span is None

    def as_forward(self) -> Span:
        return replace(self, backward=False)

    def encloses(self, other: Span) -> bool:
        """Whether `other` is a smaller expression inside it."""
        (start, end), (other_start, other_end) = (
            ((x.line, x.column or 0), (x.end_line or x.line, x.end_column or 0)) for x in (self, other)
        )
        return (
            self.file == other.file
            and start <= other_start
            and other_end <= end
            and (start, end) != (other_start, other_end)
        )

    def as_called_from(self, caller: Span) -> Span:
        """The span of an op in a function, once that is inlined."""
        return replace(self, stack=caller.stack + self.stack, frames=caller.frames + self.frames)

    def without_callers(self) -> Span:
        return replace(self, stack=(), frames=())

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def expression_of(op: Op[Any]) -> Span | None:
    """The innermost expression outside JAX that made it. The ops of its derivatives have the same."""
    return op.span and next(reversed(op.span.calls), op.span.as_forward())


def shared_depth(stacks: Collection[Sequence[Hashable]]) -> int:
    """How many of their outermost calls all these stacks have in common."""
    differences = (depth for depth, calls in enumerate(zip(*stacks)) if len(set(calls)) > 1)
    return next(differences, min(map(len, stacks), default=0))


class Value:
    """An array that is defined once, as an op's output or a region's parameter. Values compare by identity."""

    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str | None = None) -> None:
        self.type = type
        # The user's name for it, as a hint. It is any text, and need not be unique.
        self.name = name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


class Global(Value):
    """An array that the program carries. No op defines it, and any region may use it."""

    __slots__ = ("array",)

    def __init__(self, array: ArrayLike, dtype: DType | None = None, name: str | None = None) -> None:
        self.array: NDArray[Any] = np.asarray(array, dtype.numpy if dtype else None)
        super().__init__(Type(self.array.shape, dtype_of(self.array.dtype)), name)


class Constant(Global):
    """A value known in advance, from a scalar to a large table. A pass may rely on its elements."""

    __slots__ = ()


class Weight(Global):
    """An array in the program's weights file. Another checkpoint's may replace it, so no pass may rely on its elements.

    Only a backend that `stores_weights` sees one.
    """

    __slots__ = ("path",)

    def __init__(self, array: ArrayLike, path: tuple[str | int, ...], name: str | None = None) -> None:
        super().__init__(array, name=name)
        # The user's variable, and the keys that lead from it to the array.
        self.path = path

    @property
    def key(self) -> str:
        """What the file calls it."""
        return "/".join(map(str, self.path))


class Derived(Weight):
    """An array that a module's `preparation` makes from its weights. Its `array` only has the right type."""

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Op(Generic[AttrsT]):
    """One operation. `OPS[name]` says what it means, and which class `attrs` has."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: AttrsT
    regions: tuple[Region, ...] = ()
    span: Span | None = None

    @property
    def output(self) -> Value:
        """The only output."""
        (output,) = self.outputs
        return output

    @property
    def uses(self) -> tuple[Value, ...]:
        """The inputs, and the outer values that the op's regions use."""
        if not self.regions:
            return self.inputs
        return self.inputs + tuple(value for region in self.regions for value in region.captures)


@dataclass(frozen=True, eq=False)
class Region:
    """Ops in the order in which they run."""

    params: tuple[Value, ...]
    ops: tuple[Op[Any], ...]
    results: tuple[Value, ...]

    @cached_property
    def captures(self) -> tuple[Value, ...]:
        """The values of enclosing regions that this one uses, without globals, in order of first use."""
        defined = {*self.params, *(output for op in self.ops for output in op.outputs)}
        used = dict.fromkeys([*(value for op in self.ops for value in op.uses), *self.results])
        return tuple(value for value in used if value not in defined and not isinstance(value, Global))

    def walk(self) -> Iterator[Op[Any]]:
        """Every op, those of nested regions too, each before its own regions."""
        pending = [iter(self.ops)]
        while pending:
            op = next(pending[-1], None)
            if op is None:
                pending.pop()
                continue
            yield op
            pending.extend(iter(region.ops) for region in reversed(op.regions))


@dataclass(frozen=True)
class CustomJvp:
    """`rule` names a function (*primals, *tangents) -> (*outputs, *tangents); only inexact values have tangents."""

    rule: str

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.rule,)


@dataclass(frozen=True)
class CustomVjp:
    """Names the functions primals -> (*outputs, *residuals) and (*residuals, *cotangents) -> cotangents.

    Only inexact values have cotangents.
    """

    forward: str
    backward: str

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.forward, self.backward)


@dataclass(frozen=True)
class NoDerivative:
    """The function's own derivative is not known, and that of its body would differ. Asking for it raises `message`."""

    message: str

    @property
    def functions(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class Checkpoint:
    """`jax.checkpoint`; `policy` names a member of `jax.checkpoint_policies`."""

    policy: str | None = None
    prevent_cse: bool = True

    @property
    def functions(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Function:
    """A region without captures. `name` is a hint, like a value's."""

    name: str
    body: Region
    derivative: CustomJvp | CustomVjp | NoDerivative | Checkpoint | None = None
    """How JAX differentiates it, if not by its body. Only a backend with `traces_jax` or `has_autograd` sees one."""
    is_users: bool = False
    """Whether it stands for a function of the user's own, rather than a library's."""


class Pattern(NamedTuple):
    """Where the entries of a sparse matrix lie, sorted by column and then by row."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    shape: tuple[int, int]

    @property
    def column_starts(self) -> NDArray[Any]:
        """As in the CSC format."""
        return np.searchsorted(self.columns, np.arange(self.shape[1] + 1)).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Preparation:
    """The work on a module's weights that is done once, ahead of its calls."""

    derivation: Module
    """It has no parameters, and its results are the `derived` arrays. A call that is not prepared runs it first."""
    derived: tuple[Value, ...]
    packing: tuple[Op[Any], ...]
    """From weights and derived arrays to further ones, which such a call does without."""
    superseded: frozenset[Value]
    """What a call no longer reads once it has been packed."""


@dataclass(frozen=True, eq=False)
class Module:
    """A whole program. `main`'s parameters and results are the leaves of `signature`."""

    main: Function
    signature: Signature
    functions: Mapping[str, Function] = field(default_factory=dict)
    """By a unique key. A function comes after those that it calls; derivative rules may come anywhere."""
    notes: tuple[str, ...] = ()
    """Lines for the documentation of the emitted function."""
    ranks: Ranks | None = None
    """Set if this is the program of an MPI rank."""
    pattern: Pattern | None = None
    """Set if the result holds the entries of a sparse matrix."""
    pullback: Module | None = None
    """For the option `custom_vjp`: the program with the result's cotangent as its last parameter, which returns the
    result and the cotangents of the other parameters."""
    functional: Module | None = None
    """For a backend that `lifts_weights`: the program with its closed-over weights as its last parameter."""
    weights: tuple[Weight, ...] | None = None
    """Of such a program: the leaves of that parameter."""
    preparation: Preparation | None = None
    """Set by a backend's `specialize`."""
    aliases: Mapping[int, int] = field(default_factory=dict)
    """From the position of a result to that of the donated parameter, of the same type, whose memory it may take."""
    is_outline: bool = False
    """Whether only the name, the signature and the types of the main function are known, as of a saved program."""

    def walk(self) -> Iterator[Op[Any]]:
        """Every op of every function."""
        for function in (*self.functions.values(), self.main):
            yield from function.body.walk()

    def dtypes(self) -> set[DType]:
        """Those of all its values."""
        values = (value for op in self.walk() for value in op.inputs + op.outputs)
        return {value.dtype for value in (*values, *self.main.body.params, *self.main.body.results)}

    def with_bodies(self, change: Callable[[Region], Region]) -> Module:
        """A copy in which `change` has been applied to the body of each function, the main one last."""
        functions = {key: replace(f, body=change(f.body)) for key, f in self.functions.items()}
        return replace(self, main=replace(self.main, body=change(self.main.body)), functions=functions)

    def callee(self, op: Op[Call]) -> Function:
        """The function that a `call` op runs."""
        return self.functions[op.attrs.function]

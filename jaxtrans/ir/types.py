"""Element types and array types."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxtrans.ir.dims import Dim, product

Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "key", "float0"]
Shape: TypeAlias = tuple[Dim, ...]

_ABBREVIATIONS = (("uint", "u"), ("int", "i"), ("bfloat", "bf"), ("float", "f"), ("complex", "c"))
_FLOAT0 = np.dtype([("float0", "V")])


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one instance of each, from `dtype_of` or `key_dtype`."""

    name: str
    """NumPy's name, such as `float32`; for a PRNG key, the name of its implementation."""
    kind: Kind
    numpy: np.dtype[Any]
    """How it is stored: uint32 for a key."""
    key_shape: tuple[int, ...] = ()
    """The shape of one key's data."""

    @property
    def bits(self) -> int:
        """The width of one element."""
        if self.is_integer:
            return int(ml_dtypes.iinfo(self.numpy).bits)
        return int(ml_dtypes.finfo(self.numpy).bits) if self.kind == "float" else 8 * self.numpy.itemsize

    @property
    def is_integer(self) -> bool:
        """Signed or unsigned, but not bool."""
        return self.kind in ("int", "uint")

    @property
    def is_inexact(self) -> bool:
        """Float or complex."""
        return self.kind in ("float", "complex")

    @property
    def is_narrow_float(self) -> bool:
        """float16, bfloat16 or one of the still smaller floats."""
        return self.kind == "float" and self.numpy.itemsize < 4

    @property
    def needs_x64(self) -> bool:
        """Whether JAX has it only in 64-bit mode."""
        return self.name in ("int64", "uint64", "float64", "complex128")

    @property
    def widest(self) -> DType:
        """float64 for a float and complex128 for a complex number; else itself."""
        return dtype_of({"float": np.float64, "complex": np.complex128}[self.kind]) if self.is_inexact else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or a bool."""
        bits = 1 if self.kind == "bool" else self.bits
        low = -(1 << (bits - 1)) if self.kind == "int" else 0
        return low, low + (1 << bits) - 1

    def identity(self, combiner: str) -> NDArray[Any]:
        """The scalar that `add`, `mul`, `min`, `max`, `and`, `or` or `xor` makes of no elements."""
        if combiner in ("min", "max"):
            ends = (-np.inf, np.inf) if self.is_inexact else self.limits
            return np.asarray(ends[1] if combiner == "min" else ends[0], self.numpy)
        if combiner == "and":
            return np.asarray(np.invert(np.zeros((), self.numpy)))
        return np.asarray(int(combiner == "mul"), self.numpy)

    def __reduce__(self) -> tuple[Any, ...]:
        return (key_dtype, (self.name, self.key_shape)) if self.kind == "key" else (dtype_of, (self.numpy,))

    def __repr__(self) -> str:
        if self.kind == "key":
            return "key" if self.name == "threefry2x32" else f"key<{self.name}>"
        if self.kind == "float0":
            return self.name
        prefix, short = next((pair for pair in _ABBREVIATIONS if self.name.startswith(pair[0])), ("", ""))
        return short + self.name.removeprefix(prefix)


def dtype_of(like: DTypeLike) -> DType:
    """The element type for a NumPy or ml_dtypes type, or its name."""
    return _dtype_of(np.dtype(like))


@functools.cache
def _dtype_of(dtype: np.dtype[Any]) -> DType:
    if dtype == _FLOAT0:
        return DType("float0", "float0", dtype)
    if dtype.name != "void" and dtype is not np.dtype(dtype.name) and dtype != np.dtype(dtype.name):
        return _dtype_of(np.dtype(dtype.name))
    kinds: tuple[Kind, ...] = ("bool", "uint", "int", "complex", "float")
    for kind in kinds:
        if dtype.name.removeprefix("b" if kind == "float" else "").startswith(kind):
            return DType(dtype.name, kind, dtype)
    raise TypeError(f"{dtype} is not a numeric type")


@functools.cache
def key_dtype(implementation: str, key_shape: tuple[int, ...]) -> DType:
    """The element type of typed PRNG keys."""
    return DType(implementation, "key", np.dtype(np.uint32), key_shape)


BOOL = dtype_of(np.bool_)
I32 = dtype_of(np.int32)
U32 = dtype_of(np.uint32)
F32 = dtype_of(np.float32)
F64 = dtype_of(np.float64)


@dataclass(frozen=True, slots=True)
class Type:
    """The type of an array. A scalar has the shape `()`. There are no weak types."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether every dimension is an integer."""
        return all(isinstance(dim, int) for dim in self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


def without_units(shape: Shape) -> Shape:
    """`shape` without its dimensions of size 1."""
    return tuple(dim for dim in shape if dim != 1)


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """NumPy's broadcasting rule, for dimensions that may be symbolic."""
    result: Shape = ()
    for shape in shapes:
        if not shape or shape == result:
            continue
        if not result:
            result = shape
            continue
        rank = max(len(result), len(shape))
        pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            raise ValueError(f"shapes {result} and {shape} do not broadcast")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result

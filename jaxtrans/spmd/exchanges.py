"""Builds the ops that call MPI."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Builder, DType, Op, Shape, Signature, Type, Value, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import MPI_OPS
from jaxtrans.ir.types import BOOL, F32

_U8 = dtype_of("uint8")


def exchange(b: Builder, name: str, x: Value, shape: Shape, attrs: a.Exchange, peers: Sequence[Value] = ()) -> Value:
    """An op that sends `x` and gives an array of this shape and of the same dtype."""
    if x.dtype.kind == "key":
        data = b.op("key_data", [x], Type(x.shape + x.dtype.key_shape, dtype_of(x.dtype.numpy)))
        received = exchange(b, name, data, shape + x.dtype.key_shape, attrs, peers)
        return b.op("wrap_key", [received], Type(shape, x.dtype))
    sent = recast(b, x, wire_dtype(x.dtype, is_combined=attrs.combine is not None))
    return recast(b, b.op(name, [sent, *peers], Type(shape, sent.dtype), attrs), x.dtype)


def wire_dtype(dtype: DType, is_combined: bool = False) -> DType:
    """The type that MPI is given for `dtype`. It knows no narrow numbers, and does no arithmetic on bools."""
    if dtype.is_narrow_float:
        return F32 if is_combined else dtype_of(f"uint{8 * dtype.numpy.itemsize}")
    if dtype.is_integer and dtype.bits < 8:
        return dtype_of(f"{dtype.kind}8")
    return _U8 if dtype is BOOL and is_combined else dtype


def recast(b: Builder, x: Value, dtype: DType) -> Value:
    """Goes between a dtype and its `wire_dtype`, either way."""
    is_bits = {x.dtype.kind, dtype.kind} == {"float", "uint"}
    return b.op("bitcast", [x], Type(x.shape, dtype)) if is_bits else b.convert(x, dtype)


def communicator_name(signature: Signature) -> str:
    """The keyword for the communicator, which none of the user's parameters has."""
    taken, name = {parameter.name for parameter in signature.parameters}, "comm"
    while name in taken:
        name = f"mpi_{name}"
    return name


def is_exchange(op: Op[Any]) -> bool:
    """Whether `op` calls MPI."""
    return op.name in MPI_OPS

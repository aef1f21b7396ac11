"""Factorizations and Fourier transforms, as calls of the target's library."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jaxtrans.ir import Dim, DType, Op, Shape, attrs, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FFT_COST
from jaxtrans.ir.types import BOOL
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored
from jaxtrans.loops.folding import literal, position
from jaxtrans.loops.indices import Index
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.target import Target

Argument: TypeAlias = "Dim | bool | n.Pointer | n.Literal | tuple[Argument, ...]"
_LARGEST_BATCHED = 12


def call_routine(
    lowering: Lowering, name: str, dtype: DType, arguments: Sequence[Argument], sizes: Sequence[Dim] = (), work: Dim = 0
) -> None:
    """Adds a call, with the scratch that the routine wants for `sizes`."""
    scratch_bytes = lowering.context.target.routines[name]
    size = scratch_bytes(dtype, *sizes) if scratch_bytes else None
    scratch = None if size is None else lowering.writer.allocate("scratch", n.SCRATCH, size)
    lowering.writer.add(routine_call(name, arguments, scratch, work))


def routine_call(name: str, arguments: Sequence[Argument], scratch: n.Buffer | None = None, work: Dim = 0) -> n.Call:
    def operand(argument: Argument) -> Any:
        if isinstance(argument, n.Pointer | n.Literal):
            return argument
        if isinstance(argument, tuple):
            return n.Fields(tuple(map(operand, argument)))
        return literal(argument, BOOL) if isinstance(argument, bool) else position(argument, n.INDEX)

    return n.Call(name, tuple(map(operand, arguments)), scratch, work)


# From an op, the rows and columns of its first input, and pointers to its inputs and outputs:
# the routine's name, its arguments, and the sizes that its scratch depends on.
_Signature = Callable[..., tuple[str, list[Argument], list[Dim]]]


def _triangular_solve(op: Op[attrs.TriangularSolve], *rest: Any) -> tuple[str, list[Argument], list[Dim]]:
    spec = op.attrs
    flags = [spec.left_side, spec.lower, spec.transpose_a, spec.conjugate_a, spec.unit_diagonal]
    return op.name, [*op.output.shape[-2:], *rest[2:], *map(bool, flags)], []


def _svd(op: Op[attrs.Svd], m: Dim, k: Dim, a: n.Pointer, *outputs: n.Pointer) -> tuple[str, list[Argument], list[Dim]]:
    least = op.outputs[0].shape[-1]
    if not op.attrs.compute_uv:
        return "singular_values", [m, k, a, *outputs], [m, k, least]
    sizes = [m, k, least, op.outputs[1].shape[-1], op.outputs[2].shape[-2]]
    return "svd", [m, k, a, bool(op.attrs.full_matrices), *outputs], sizes


_SIGNATURES: dict[str, _Signature] = {
    "cholesky": lambda op, m, k, *pointers: (op.name, [m, *pointers], []),
    "lu": lambda op, m, k, *pointers: (op.name, [m, k, *pointers], [m, k]),
    "geqrf": lambda op, m, k, *pointers: (op.name, [m, k, *pointers], [m, k]),
    "householder_product": lambda op, m, k, *pointers: (op.name, [m, k, op.inputs[1].shape[-1], *pointers], [m, k]),
    "eigh": lambda op, m, k, a, *outputs: (op.name, [m, a, bool(op.attrs.lower), *outputs], [m]),
    "triangular_solve": _triangular_solve,
    "svd": _svd,
}


def _factorize(lowering: Lowering, op: Op[Any], *arrays: Array) -> list[Array]:
    *batch, rows, columns = arrays[0].shape
    inputs, routines = [array.contiguous("matrix") for array in arrays], lowering.context.target.routines
    outputs = [Stored.allocate(lowering.writer, v.name or op.name, v.shape, v.dtype) for v in op.outputs]

    def one(index: Index) -> None:
        pointers = [x.pointer(index) for x in inputs] + [y.pointer(index, True) for y in outputs]
        name, arguments, sizes = _SIGNATURES[op.name](op, rows, columns, *pointers)
        if name == "eigh" and "eigenvalues" in routines and not lowering.usage.users[op.outputs[0]]:
            name, arguments = "eigenvalues", arguments[:-2] + arguments[-1:]
        call_routine(lowering, name, inputs[0].dtype, arguments, sizes, work=4 * rows * rows * columns)

    sides, count = [side for x in inputs for side in x.shape[-2:]], dims.product(batch)
    is_small = all(side in range(1, _LARGEST_BATCHED + 1) for side in sides) and inputs[0].dtype.kind == "float"
    if f"{op.name}_each" in routines and is_small and typical(count) >= current_machine().vector_lanes:
        pointers = [x.pointer() for x in inputs] + [y.pointer((), True) for y in outputs]
        name, arguments, _ = _SIGNATURES[op.name](op, rows, columns, *pointers)
        call_routine(
            lowering, f"{name}_each", inputs[0].dtype, [count, *arguments], work=4 * count * rows * rows * columns
        )
    else:
        lowering.writer.nest(batch, one)
    return list(outputs)


def _has_routine(op: Op[Any], target: Target) -> bool:
    x = op.inputs[0]
    is_tiny = all(isinstance(size, int) and size <= current_machine().largest_inline_matrix for size in x.shape[-2:])
    is_inline = is_tiny and op.name in ("cholesky", "lu", "triangular_solve")
    return op.name in target.routines and x.dtype.is_inexact and not x.dtype.is_narrow_float and not is_inline


def _fft(lowering: Lowering, op: Op[attrs.Fft], x: Array) -> Array:
    """One axis at a time. The real transform runs along the last axis: first when forward, last when inverse."""
    kind, rank = op.attrs.kind, len(x.shape)
    axes = list(range(rank - len(op.attrs.lengths), rank))
    for axis in axes if kind == "irfft" else reversed(axes):
        is_real = kind in ("rfft", "irfft") and axis == rank - 1
        if "fft_columns" in lowering.context.target.routines and _has_columns(x.shape[axis + 1 :]):
            x = _fft_columns(lowering, x.contiguous("signal"), axis, kind.startswith("i"))
            continue
        order = [*range(axis), rank - 1, *range(axis + 1, rank - 1), axis] if axis < rank - 1 else list(range(rank))
        rows = x.transpose(order).contiguous("signal")
        shape: Shape = (*rows.shape[:-1], op.output.shape[-1]) if is_real else rows.shape
        result = Stored.allocate(lowering.writer, lowering.name, shape, op.output.dtype if is_real else x.dtype)
        sizes = [dims.product(shape[:-1]), op.attrs.lengths[axis - rank]]
        arguments: list[Argument] = [*sizes, rows.pointer(), result.pointer((), True)]
        flags = [] if is_real else [kind.startswith("i")]
        dtype = x.dtype if x.dtype.kind == "complex" else result.dtype
        call_routine(
            lowering, kind if is_real else "fft", dtype, [*arguments, *flags], sizes, work=FFT_COST * rows.size
        )
        x = result.transpose(order)
    return x


def _has_columns(shape: Shape) -> bool:
    return typical(dims.product(shape)) >= current_machine().vector_lanes


def _fft_columns(lowering: Lowering, x: Stored, axis: int, is_inverse: bool) -> Stored:
    result = Stored.allocate(lowering.writer, lowering.name, x.shape, x.dtype)
    columns, length = dims.product(x.shape[axis + 1 :]), x.shape[axis]

    def one(index: Index) -> None:
        arguments: list[Argument] = [columns, length, x.pointer(index), result.pointer(index, True), is_inverse]
        call_routine(lowering, "fft_columns", x.dtype, arguments, [columns, length], FFT_COST * columns * length)

    lowering.writer.nest(x.shape[:axis], one)
    return result


RULES = {
    **dict.fromkeys(_SIGNATURES, Rule(_factorize, _has_routine)),
    "fft": Rule(_fft, lambda op, target: "fft" in target.routines and 0 not in op.inputs[0].shape),
}

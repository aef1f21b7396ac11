"""Matrix products: written out, as loops, or by the library, as their size suggests."""

import math
from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Dim, DType, Op, Shape, attrs, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.kernels import Finish, PackedDot, Packing, Stride
from jaxtrans.ir.shapes import factors
from jaxtrans.loops.arrays import Array, Computed, Stored, reshaped
from jaxtrans.loops.folding import literal
from jaxtrans.loops.indices import Index, at_most, pick, unpick
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Buffer, Expression, Pointer
from jaxtrans.loops.rules.reductions import combiner, fastest_axis, reduce
from jaxtrans.loops.rules.routines import Argument, call_routine, routine_call
from jaxtrans.loops.target import Target
from jaxtrans.loops.writer import Writer

# A row of a packed matrix, once it is widened.
_PANEL_BYTES = 64


def _dot(lowering: Lowering, op: Op[attrs.Dot], lhs: Array, rhs: Array) -> Array:
    (left, right), shape = factors(op), op.output.shape
    lhs_order, rhs_order = [*left.order], [*right.batch, *right.contracted, *right.free]
    batch, inner = pick(lhs.shape, left.batch), pick(lhs.shape, left.contracted)
    m, n, k = map(dims.product, (pick(lhs.shape, left.free), pick(rhs.shape, right.free), inner))
    if (
        "matmul" in lowering.context.target.routines
        and lhs.dtype.is_inexact
        and needs_library(m, n, k, lowering.writer.short_loop)
    ):
        a, b = _matrices(lhs, lhs_order, (*batch, m, k)), _matrices(rhs, rhs_order, (*batch, k, n))
        return reshaped(_by_library(lowering, a, b), shape, lowering.name)
    writer, rank, middle = lowering.writer, len(shape), len(batch) + len(left.free)

    def term(index: Index) -> Expression:
        left = lhs.at(unpick(index[:middle] + index[rank:], lhs_order))
        right = rhs.at(unpick(index[: len(batch)] + index[rank:] + index[middle:rank], rhs_order))
        return writer.apply(combiner("mul", lhs.dtype), left, writer.convert(right, lhs.dtype))

    # The loops follow the memory of the operand that has the result's last axis.
    axes = list(range(rank, rank + len(inner)))
    if n != 1:
        operand, order, places = rhs, rhs_order, [*range(len(batch)), *axes, *range(middle, rank)]
    else:
        operand, order, places = lhs, lhs_order, [*range(middle), *axes]
    fastest = fastest_axis(operand)
    terms = Computed(writer, shape + inner, lhs.dtype, term, [lhs, rhs])
    along = None if fastest is None else places[order.index(fastest)]
    return reduce(terms, axes, combiner("add", lhs.dtype), lowering.name, along)


def needs_library(m: Dim, n: Dim, k: Dim, short_loop: int) -> bool:
    if k in (0, 1) or (m, n) == (1, 1) or sorted(map(typical, (m, n, k)))[1] <= short_loop:
        return False
    return typical(m * n * k) >= (
        current_machine().library_vector_product if 1 in (m, n) else current_machine().library_product
    )


def _layout(matrices: Stored) -> tuple[Dim, bool] | None:
    """The distance between stored rows, and whether they are the matrix's columns."""
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.strides[-2:]
    if (across == 1 or columns == 1) and (rows == 1 or at_most(columns, down)):
        return columns if rows == 1 else down, False
    if (down == 1 or rows == 1) and (columns == 1 or at_most(rows, across)):
        return rows if columns == 1 else across, True
    return None


def _matrices(x: Array, order: list[int], shape: Shape) -> tuple[Stored, Dim, bool]:
    """The operand as a batch of matrices that the library can read, where it lies if possible."""
    view = x.transpose(order).reshape(shape)
    if not isinstance(view, Stored) or _layout(view) is None:
        view = reshaped(x.transpose(order).stored("operand"), shape, "operand")
    assert isinstance(view, Stored)
    layout = _layout(view)
    assert layout is not None
    return view, *layout


def _by_library(lowering: Lowering, left: tuple[Stored, Dim, bool], right: tuple[Stored, Dim, bool]) -> Stored:
    (a, *a_layout), (b, *b_layout) = left, right
    *batch, m, k = a.shape
    n = b.shape[-1]
    c = Stored.allocate(lowering.writer, lowering.name, (*batch, m, n), a.dtype)
    is_large = all(isinstance(side, int) and side >= current_machine().least_packed_side for side in (m, n, k))
    packs = is_large and a.dtype is b.dtype and a.dtype.kind == "float" and "pack" in lowering.context.target.routines

    def multiply(index: Index) -> None:
        name, arguments = "matmul", list[Argument]([m, n, k, a.pointer(index), *a_layout, b.pointer(index), *b_layout])
        if packs:
            packed = lowering.writer.allocate("packed", b.dtype, panel_size(k, n, b.dtype))
            terms, columns = map(Stride, b.shape[-2:], b.strides[-2:])
            write_packing(lowering.writer, Packing(0, (terms,), columns), b.pointer(index), packed)
            name, arguments = "matmul_packed", [*arguments, Pointer(packed), c.pointer(index, True), n, ()]
        else:
            arguments += [c.pointer(index, True), n]
        call_routine(lowering, name, a.dtype, arguments, [m, n, k, a_layout[1]], work=m * n * k)

    lowering.writer.nest(batch, multiply)
    return c


def _packed_dot(
    lowering: Lowering, op: Op[PackedDot], lhs: Array, source: Stored, packed: Stored, *bias: Array
) -> Array:
    ((k, down),), (n, across) = op.attrs.packing.terms, op.attrs.packing.columns
    m = dims.product(lhs.shape[:-1])
    a, *a_layout = _matrices(lhs, list(range(len(lhs.shape))), (m, k))
    b_layout = (down, False) if across == 1 else (across, True)
    b = Pointer(source.buffer, source.offset + op.attrs.packing.offset)
    c = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    arguments = [m, n, k, a.pointer(), *a_layout, b, *b_layout, packed.pointer(), c.pointer((), True), n]
    call_routine(
        lowering, "matmul_packed", c.dtype, [*arguments, *finish_of(op, bias)], [m, n, k, False], work=m * n * k
    )
    return c


def finish_of(op: Op[Any], last_inputs: Sequence[Array], first_column: Dim = 0) -> list[Argument]:
    """The last argument of a kernel's routine, if it needs one."""
    finish = op.attrs.finish
    if finish == Finish():
        return []
    bounds = [finish.low, finish.high][: 2 if finish.high < math.inf else int(finish.low > -math.inf)]
    fields: list[Argument] = [literal(bound, op.output.dtype) for bound in bounds]
    if finish.has_bias:
        bias = last_inputs[-1].contiguous("bias")
        fields.insert(0, Pointer(bias.buffer, bias.offset + first_column))
    return [tuple(fields)]


def in_memory(x: Array, name: str) -> Stored:
    """With any strides."""
    return x if isinstance(x, Stored) else x.contiguous(name)


def panel_size(terms: Dim, columns: Dim, dtype: DType) -> Dim:
    """The elements of a packed matrix."""
    width = _PANEL_BYTES // max(dtype.numpy.itemsize, 4)
    return terms * ((columns + width - 1) // width * width)


def packed_size(packing: Packing, dtype: DType) -> Dim:
    """The elements of what `pack` makes."""
    size = panel_size(dims.product(count for count, _ in packing.terms), packing.columns.length, dtype)
    if packing.winograd_side:
        return size // 9 * (packing.winograd_side + 2) ** 2 + _PANEL_BYTES // dtype.numpy.itemsize
    return packing.groups * size


def write_packing(writer: Writer, packing: Packing, source: Pointer, target: Buffer) -> None:
    """Adds the calls that fill `target`."""

    def pack_group(group: Dim) -> None:
        matrix = Pointer(
            source.buffer, source.offset + packing.offset + group * packing.columns.length * packing.columns.step
        )
        arguments: list[Argument] = [
            packing.terms,
            packing.columns,
            matrix,
            Pointer(target, group * (target.size // packing.groups), True),
        ]
        if packing.winograd_side:
            writer.add(routine_call("winograd_kernel", [packing.winograd_side, *arguments], work=target.size))
        else:
            writer.add(routine_call("pack", arguments, work=target.size // packing.groups))

    writer.loop(0, packing.groups, pack_group, independent=False, name="group")


def _pack(lowering: Lowering, op: Op[Packing], x: Array) -> Array:
    packed = Stored.allocate(lowering.writer, lowering.name, op.output.shape, op.output.dtype)
    write_packing(lowering.writer, op.attrs, x.contiguous("kernel").pointer(), packed.buffer)
    return packed


def has_kernels(op: Op[Any], target: Target) -> bool:
    return "pack" in target.routines


RULES = {
    "dot": Rule(_dot, lambda op, _: not op.output.dtype.is_narrow_float),
    "widening_dot": Rule(_dot, has_kernels),
    "packed_dot": Rule(_packed_dot, has_kernels),
    "pack": Rule(_pack, has_kernels),
}

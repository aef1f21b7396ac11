"""Matrix products: written out, as loops, or by the library, as their size suggests."""

from jaxtrans.ir import Dim, Op, Shape, attrs, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.shapes import factors
from jaxtrans.loops.arrays import Array, Computed, Stored, reshaped
from jaxtrans.loops.indices import Index, at_most, pick, unpick
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Expression
from jaxtrans.loops.rules.reductions import combiner, fastest_axis, reduce
from jaxtrans.loops.rules.routines import call_routine


def _dot(lowering: Lowering, op: Op[attrs.Dot], lhs: Array, rhs: Array) -> Array:
    (left, right), shape = factors(op), op.output.shape
    lhs_order, rhs_order = [*left.order], [*right.batch, *right.contracted, *right.free]
    batch, inner = pick(lhs.shape, left.batch), pick(lhs.shape, left.contracted)
    m, n, k = map(dims.product, (pick(lhs.shape, left.free), pick(rhs.shape, right.free), inner))
    if (
        "matmul" in lowering.context.target.routines
        and lhs.dtype.is_inexact
        and _needs_library(m, n, k, lowering.writer.short_loop)
    ):
        a, b = _matrices(lhs, lhs_order, (*batch, m, k)), _matrices(rhs, rhs_order, (*batch, k, n))
        return reshaped(_by_library(lowering, a, b), shape, lowering.name)
    writer, rank, middle = lowering.writer, len(shape), len(batch) + len(left.free)

    def term(index: Index) -> Expression:
        left = lhs.at(unpick(index[:middle] + index[rank:], lhs_order))
        right = rhs.at(unpick(index[: len(batch)] + index[rank:] + index[middle:rank], rhs_order))
        return writer.apply(combiner("mul", lhs.dtype), left, right)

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


def _needs_library(m: Dim, n: Dim, k: Dim, short_loop: int) -> bool:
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

    def multiply(index: Index) -> None:
        arguments = [m, n, k, a.pointer(index), *a_layout, b.pointer(index), *b_layout, c.pointer(index, True), n]
        call_routine(lowering, "matmul", a.dtype, arguments, work=m * n * k)

    is_few = typical(dims.product(batch)) < current_machine().thread_trips
    lowering.writer.nest(
        batch, multiply, not (is_few and typical(m * n * k) >= current_machine().self_threaded_product)
    )
    return c


RULES = {"dot": Rule(_dot, lambda op, _: not op.output.dtype.is_narrow_float)}

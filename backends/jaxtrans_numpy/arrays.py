"""Reductions, products, sorting and padding in NumPy."""

from collections.abc import Callable
from typing import Any

from jaxtrans.dialect import Expr, Rule, binary, call, method, sequence
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Dim, Factor, Op, Value, dims, factors
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.base import Printer

# Up to this many terms, adding one by one in float32 is as good as JAX's sum.
_LONGEST_PLAIN_SUM = 1024
# BLAS keeps a sum in each of several vector lanes.
_LONGEST_PLAIN_DOT = 1 << 16
# Up to this many multiplications, einsum's own loops beat the copies that BLAS would need.
_LARGEST_EINSUM = 8192

_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "and": "all", "or": "any"}
_RUNNING = {"cumsum": "cumsum", "cumprod": "cumprod", "cummax": "maximum.accumulate", "cummin": "minimum.accumulate"}


def needs_wide_sum(x: Value, terms: Dim, longest_plain: int = _LONGEST_PLAIN_SUM) -> bool:
    return x.dtype.name in ("float32", "complex64") and not dims.is_at_most(terms, longest_plain)


def _reduction(p: Printer, op: Op[a.Axes]) -> Expr:
    (x,), kind = op.inputs, op.name.removeprefix("reduce_")
    axis = shared.axis_argument(op.attrs.axes, len(x.shape))
    if kind == "sum" and needs_wide_sum(x, dims.product(x.shape[axis] for axis in op.attrs.axes)):
        return call("_long_sum", p.expr(x), axis=axis)
    if kind == "xor" or (kind in ("and", "or") and x.dtype.is_integer):
        return p.library(f"bitwise_{kind}.reduce", p.expr(x), axis=axis or "None")
    return shared.reduction(p, op, _REDUCTIONS[kind])


def _position(p: Printer, op: Op[a.Axis]) -> Expr:
    (x,) = op.inputs
    position = p.library(op.name, p.expr(x), axis=shared.axis_argument([op.attrs.axis], len(x.shape)))
    return method(position, "astype", p.dtype(op.output.dtype))


def _cumulative(p: Printer, op: Op[a.Cumulative]) -> Expr:
    (x,), axis = op.inputs, op.attrs.axis

    def flipped(expr: Expr) -> Expr:
        return p.library("flip", expr, axis) if op.attrs.reverse else expr

    if op.name == "cumsum" and needs_wide_sum(x, x.shape[axis]):
        return flipped(call("_long_cumsum", flipped(p.expr(x)), axis=axis))
    dtype = p.dtype(x.dtype) if x.dtype.is_integer else None
    return flipped(p.library(_RUNNING[op.name], flipped(p.expr(x)), axis=axis, dtype=dtype))


def _sort(p: Printer, op: Op[a.Sort]) -> Expr:
    axis = op.attrs.axis
    if len(op.inputs) > 1 or op.inputs[0].dtype.kind == "complex":
        arrays = call("_sort_together", sequence(p.exprs_of(op.inputs)), axis=axis, num_keys=op.attrs.num_keys)
        return arrays if len(op.inputs) > 1 else Expr(f"{arrays}[0]")
    (x,) = op.inputs
    # Only -0.0 and 0.0 are equal and yet can be told apart.
    stable = "True" if x.dtype.is_inexact else None
    return p.library("sort", p.expr(x), axis=None if axis == len(x.shape) - 1 else axis, stable=stable)


def _dot(p: Printer, op: Op[a.Dot]) -> Expr:
    (lhs, rhs), numbers = op.inputs, op.attrs
    inner = dims.product(lhs.shape[axis] for axis in numbers.lhs_contracting)
    if len(lhs.shape) == len(rhs.shape) == 1 and needs_wide_sum(lhs, inner, _LONGEST_PLAIN_DOT):
        return call("_long_sum", binary(p.expr(lhs), "*", p.expr(rhs)))
    if product := shared.matrix_product(p, op):
        return product
    if dims.is_at_most(op.output.type.size * inner, _LARGEST_EINSUM - 1):
        return p.library("einsum", shared.einsum_formula(op), *p.exprs_of(op.inputs))
    if not numbers.lhs_batch:
        return p.library("tensordot", *p.exprs_of(op.inputs), repr((numbers.lhs_contracting, numbers.rhs_contracting)))
    left, right = factors(op)
    product = binary(
        _as_matrices(p, left, left.free, left.contracted), "@", _as_matrices(p, right, right.contracted, right.free)
    )
    return method(product, "reshape", p.shape(op.output.shape))


def _as_matrices(p: Printer, factor: Factor, rows: a.Ints, columns: a.Ints) -> Expr:
    x, groups = factor.value, [*((axis,) for axis in factor.batch), rows, columns]
    matrices = shared.transposed(p.expr(x), [axis for group in groups for axis in group])
    if all(len(group) == 1 for group in groups):
        return matrices
    return method(matrices, "reshape", *(p.dim(dims.product(x.shape[axis] for axis in group)) for group in groups))


def _pad(p: Printer, op: Op[a.Pad]) -> Expr:
    plain = not op.output.dtype.is_narrow_float and shared.plain_pad(p, op)
    return plain or call("_pad", *p.exprs_of(op.inputs), shared.pad_config(p, op.attrs))


def _bitcast(p: Printer, op: Op[None]) -> Expr:
    (x,), dtype = op.inputs, p.dtype(op.output.dtype)
    if x.shape == op.output.shape:
        return method(p.expr(x), "view", dtype)
    return call("_bitcast", p.expr(x), dtype, p.shape(op.output.shape))


def _iota(p: Printer, op: Op[None]) -> Expr | None:
    """NumPy's arange refuses to wrap around."""
    (size,), dtype = op.output.shape, op.output.dtype
    if dtype.bits >= 32 or dims.is_at_most(size, 127):
        return shared.RULES["iota"](p, op)
    return method(p.library("arange", p.dim(size)), "astype", p.dtype(dtype))


RULES: dict[str, Rule] = {
    **{f"reduce_{kind}": _reduction for kind in (*_REDUCTIONS, "xor")},
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(_RUNNING, _cumulative),
    "sort": _sort,
    "dot": _dot,
    "pad": _pad,
    "bitcast": _bitcast,
    "iota": _iota,
    "empty": lambda p, op: p.library("empty", p.shape(op.output.shape, bare=True), p.dtype(op.output.dtype)),
}

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    # NumPy orders complex numbers with a NaN part in another way.
    **dict.fromkeys(("reduce_max", "reduce_min", "cummax", "cummin"), lambda op: op.output.dtype.kind != "complex"),
    "bitcast": lambda op: min(op.inputs[0].dtype.bits, op.output.dtype.bits) >= 8,
}

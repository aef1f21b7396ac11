"""Making, rearranging and reducing tensors, and products, convolutions and pooling."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.dialect import Expr, Printer, Rule, binary, call, method, sequence
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import REDUCTIONS, Constant, Dim, Op, Value, factors
from jaxtrans.ir import attrs as a

_REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "amax", "reduce_min": "amin", "reduce_and": "all", "reduce_or": "any"}
_FOLDS = {"mul": "torch.mul", "and": "torch.bitwise_and", "or": "torch.bitwise_or"}
_POOLS = {"window_sum": ".sum(-1, dtype={})", "window_max": ".max(-1).values", "window_min": ".min(-1).values"}


def _made(p: Any, name: str, op: Op[Any], *arguments: Expr | str) -> Expr:
    made: Expr = p.library(name, *arguments, dtype=p.dtype(op.output.dtype), device=p.device)
    return made


def _permuted(x: Expr, axes: Sequence[int]) -> Expr:
    is_swap = list(axes[:-2]) == list(range(len(axes) - 2))
    return shared.transposed(x, axes) if is_swap else method(x, "permute", *axes)


def _is_zero(x: Value) -> bool:
    return isinstance(x, Constant) and not any(x.array.tobytes())


def is_zeros_or_ones(op: Op[None]) -> bool:
    """Whether a `broadcast` makes a new tensor. Any other is a view."""
    (x,) = op.inputs
    return isinstance(x, Constant) and not x.shape and bool(x.array == 1 or _is_zero(x))


def _broadcast(p: Printer, op: Op[None]) -> Expr:
    (x,), shape = op.inputs, p.shape(op.output.shape)
    if is_zeros_or_ones(op):
        return _made(p, "zeros" if _is_zero(x) else "ones", op, shape)
    return method(p.expr(x), "expand", shape)


def _iota(p: Any, op: Op[None]) -> Expr:
    if op.output.dtype.bits >= 32 and op.output.dtype.kind != "complex":
        return _made(p, "arange", op, p.dim(op.output.shape[0]))
    return method(p.library("arange", p.dim(op.output.shape[0]), device=p.device), "to", p.dtype(op.output.dtype))


def _padded(p: Printer, x: Expr, fill: Value, pad: a.Pad) -> Expr:
    edges = [edge for pair in zip(pad.low[::-1], pad.high[::-1]) for edge in pair]
    if any(pad.interior) or not all(isinstance(edge, int) and edge >= 0 for edge in edges) or not _is_zero(fill):
        return call("_pad", x, p.expr(fill), shared.pad_config(p, pad))
    while edges[-2:] == [0, 0]:
        del edges[-2:]
    return call("F.pad", x, sequence(edges)) if edges else x


def _bitcast(p: Any, op: Op[None]) -> Expr:
    """As in JAX, no gradient passes. The bits are those of the traced dtype, whatever a module's has become."""
    (x,), target = op.inputs, op.output.dtype
    source = method(p.expr(x), "detach") if x.dtype.is_inexact else p.expr(x)
    if p.follows_parameters and x.dtype.name == "float32":
        source = method(source, "float")
    if x.shape == op.output.shape:
        bits = method(source, "view", f"torch.{target.name}")
    else:
        bits = Expr(f"{source.atom}.ravel().clone().view(torch.{target.name}).reshape({p.shape(op.output.shape)})")
    return method(bits, "to", p.dtype(target)) if p.follows_parameters and target.name == "float32" else bits


def _reduction(p: Printer, op: Op[a.Axes]) -> Expr:
    dtype, combine = op.output.dtype, REDUCTIONS[op.name.removeprefix("reduce_")]
    if combine == "mul" or (combine in _FOLDS and dtype.is_integer):
        identity = p.weak(Constant(dtype.identity(combine)))
        return call("_fold", _FOLDS[combine], p.expr(op.inputs[0]), repr(op.attrs.axes), identity)
    total = shared.reduction(p, op, _REDUCTIONS[op.name])
    # PyTorch keeps dimensions only if it is told which.
    return total if op.output.shape else _without_kept_dimensions(total)


def _without_kept_dimensions(total: Expr) -> Expr:
    mean = total.mean and (_without_kept_dimensions(total.mean[0]), total.mean[1])
    return replace(total, keeping_dims=None, kept_shape=(), mean=mean)


def _position(p: Printer, op: Op[a.Axis]) -> Expr:
    (x,) = op.inputs
    numbers = method(p.expr(x), "byte") if x.dtype.kind == "bool" else p.expr(x)
    return method(p.library(op.name, numbers, dim=op.attrs.axis), "to", p.dtype(op.output.dtype))


def _cumulative(p: Printer, op: Op[a.Cumulative]) -> Expr:
    (x,), axis = op.inputs, op.attrs.axis

    def flipped(expr: Expr) -> Expr:
        return method(expr, "flip", axis) if op.attrs.reverse else expr

    if op.name in ("cummax", "cummin"):
        return flipped(Expr(f"{p.library(op.name, flipped(p.expr(x)), dim=axis)}.values"))
    return flipped(
        p.library(op.name, flipped(p.expr(x)), dim=axis, dtype=p.dtype(x.dtype) if x.dtype.is_integer else None)
    )


def _sort(p: Printer, op: Op[a.Sort]) -> Expr:
    if len(op.inputs) == 1 and op.output.dtype.kind != "complex":
        return Expr(f"{p.library('sort', p.expr(op.inputs[0]), dim=op.attrs.axis, stable='True')}.values")
    tensors = call("_sort_together", p.listed(op.inputs), dim=op.attrs.axis, num_keys=op.attrs.num_keys)
    return tensors if len(op.inputs) > 1 else Expr(f"{tensors}[0]")


def _batched_product(p: Printer, op: Op[a.Dot]) -> Expr | None:
    """Matrices whose batch axes lie anywhere."""
    lhs, rhs = factors(op)
    if not (lhs.batch and len(lhs.contracted) == len(lhs.free) == len(rhs.free) == 1):
        return None
    left = _permuted(p.expr(lhs.value), list(lhs.order))
    return binary(left, "@", _permuted(p.expr(rhs.value), [*rhs.batch, *rhs.contracted, *rhs.free]))


def _dense_layer(p: Printer, op: Op[a.Dot]) -> Expr | None:
    """The last axes of `x` with the first of a kernel, for which tensordot takes longer."""
    (lhs, rhs), spec = op.inputs, op.attrs
    rank, count = len(lhs.shape), len(spec.lhs_contracting)
    are_adjacent = spec.lhs_contracting + spec.rhs_contracting == (*range(rank - count, rank), *range(count))
    if spec.lhs_batch or not are_adjacent or not 0 < count < len(rhs.shape):
        return None
    x, kernel = p.exprs_of(op.inputs)
    if count > 1:
        x, kernel = method(x, "flatten", -count), method(kernel, "flatten", 0, count - 1)
    if len(rhs.shape) == count + 1:
        return binary(x, "@", kernel)
    return method(binary(x, "@", method(kernel, "flatten", 1)), "reshape", *map(p.dim, op.output.shape))


def _dot(p: Printer, op: Op[a.Dot]) -> Expr:
    lhs, spec = op.inputs[0], op.attrs
    if lhs.dtype.kind == "bool":
        numbers = [method(x, "float") for x in p.exprs_of(op.inputs)]
        return binary(p.library("einsum", shared.einsum_formula(op), *numbers), ">", Expr("0"))
    if lhs.dtype.is_integer:
        return call("_integer_einsum", shared.einsum_formula(op), *p.exprs_of(op.inputs))
    if product := shared.matrix_product(p, op) or _batched_product(p, op) or _dense_layer(p, op):
        return product
    if spec.lhs_contracting and not spec.lhs_batch:
        return p.library("tensordot", *p.exprs_of(op.inputs), repr((spec.lhs_contracting, spec.rhs_contracting)))
    return p.library("einsum", shared.einsum_formula(op), *p.exprs_of(op.inputs))


def _steps(steps: a.Ints, default: int = 1) -> str | None:
    return repr(steps) if any(step != default for step in steps) else None


def _conv(p: Printer, op: Op[Any]) -> Expr:
    (lhs, rhs), conv = op.inputs, op.attrs
    images, (low, high) = _permuted(p.expr(lhs), conv.lhs_spec), zip(*conv.padding)
    is_own = low == high and min(low) >= 0 and not _steps(conv.lhs_dilation)
    if not is_own:
        pad = a.Pad((0, 0, *low), (0, 0, *high), (0, 0, *(step - 1 for step in conv.lhs_dilation)))
        images = _padded(p, images, Constant(0, lhs.dtype), pad)
    options = {
        "stride": _steps(conv.strides),
        "padding": _steps(low, 0) if is_own else None,
        "dilation": _steps(conv.rhs_dilation),
    }
    groups = conv.feature_groups if conv.feature_groups > 1 else None
    result = call(
        "_without_tf32", f"F.conv{len(low)}d", images, _permuted(p.expr(rhs), conv.rhs_spec), **options, groups=groups
    )
    return _permuted(result, np.argsort(conv.out_spec).tolist())


def _pool(p: Printer, op: Op[a.Window]) -> Expr:
    (x,), window = op.inputs, op.attrs
    identity = Constant(x.dtype.identity(REDUCTIONS[op.name.removeprefix("window_")]))
    low, high = zip(*window.padding)
    is_padded = any(low + high) or _steps(window.base_dilation)
    pad = a.Pad(low, high, tuple(step - 1 for step in window.base_dilation))
    padded = _padded(p, p.expr(x), identity, pad) if is_padded else p.expr(x)
    windows = call("_windows", padded, p.shape(window.sizes), repr(window.strides), repr(window.window_dilation))
    return Expr(windows.text + _POOLS[op.name].format(p.dtype(x.dtype)))


def _has_elements(op: Op[Any]) -> bool:
    return all(value.type.is_static and value.type.size != 0 for value in op.inputs + op.outputs)


def _is_never_zero(size: Dim) -> bool:
    """A size such as `n - 1` may turn out to be 0, which PyTorch's extremes and `stack` refuse."""
    return size != 0 and (isinstance(size, int) or str(size).isidentifier())


def _is_ordered(op: Op[Any]) -> bool:
    return op.output.dtype.kind != "complex" and all(map(_is_never_zero, op.inputs[0].shape))


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "iota": _iota,
    "transpose": lambda p, op: _permuted(p.expr(op.inputs[0]), op.attrs.axes),
    "rev": lambda p, op: method(p.expr(op.inputs[0]), "flip", *op.attrs.axes),
    "concatenate": lambda p, op: p.library("cat", p.listed(op.inputs), dim=op.attrs.axis or None),
    "stack": lambda p, op: p.library("stack", p.listed(op.inputs), dim=op.attrs.axis or None),
    "pad": lambda p, op: _padded(p, p.expr(op.inputs[0]), op.inputs[1], op.attrs),
    "bitcast": _bitcast,
    **dict.fromkeys([*_REDUCTIONS, "reduce_prod"], _reduction),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), _cumulative),
    "sort": _sort,
    "top_k": lambda p, op: call("_top_k", p.expr(op.inputs[0]), p.dim(op.attrs.k), op.attrs.axis),
    "dot": _dot,
    "conv": _conv,
    **dict.fromkeys(_POOLS, _pool),
}

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    **dict.fromkeys(("reduce_max", "reduce_min", "cummax", "cummin"), _is_ordered),
    **dict.fromkeys(
        _POOLS, lambda op: _has_elements(op) and bool(op.output.shape) and op.output.dtype.numpy.kind in "fiu"
    ),
    "top_k": lambda op: op.inputs[0].dtype.kind == "float",
    "conv": lambda op: (
        _has_elements(op)
        and op.output.dtype.kind == "float"
        and op.attrs.batch_groups == 1
        and 1 <= len(op.attrs.strides) <= 3
    ),
    "scan": lambda op: _is_never_zero(op.attrs.length),
}

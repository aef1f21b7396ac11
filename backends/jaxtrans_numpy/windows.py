"""Ops for which a NumPy helper is shorter and faster than the shared decomposition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrans.dialect import Expr, Rule, call, number_text, sequence
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import REDUCTIONS, Dim, Op, Value
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.base import Printer

_UFUNCS = {"window_sum": "np.add", "window_max": "np.maximum", "window_min": "np.minimum"}


def _steps(steps: a.Ints) -> str | None:
    return repr(steps) if any(step != 1 for step in steps) else None


def _padded(p: Printer, x: Expr, fill: Expr, padding: Sequence[tuple[Dim, Dim]], dilation: a.Ints) -> Expr:
    low, high = zip(*padding)
    pad = a.Pad(low, high, tuple(gap - 1 for gap in dilation))
    is_needed = any(width != 0 for width in (*pad.low, *pad.high, *pad.interior))
    return call("_pad", x, fill, shared.pad_config(p, pad)) if is_needed else x


def _scalar(p: Printer, x: Value, number: float) -> Expr:
    return call(p.dtype(x.dtype), number_text(x.dtype.numpy.type(number), x.dtype, "np"))


def _conv(p: Printer, op: Op[a.Conv]) -> Expr:
    (lhs, rhs), conv = op.inputs, op.attrs
    images = shared.transposed(p.expr(lhs), (conv.lhs_spec[0], *conv.lhs_spec[2:], conv.lhs_spec[1]))
    images = _padded(p, images, _scalar(p, lhs, 0), [(0, 0), *conv.padding, (0, 0)], (1, *conv.lhs_dilation, 1))
    kernel = shared.transposed(p.expr(rhs), (*conv.rhs_spec[2:], conv.rhs_spec[1], conv.rhs_spec[0]))
    result = call("_conv", images, kernel, strides=_steps(conv.strides), dilation=_steps(conv.rhs_dilation))
    return shared.transposed(result, np.argsort((conv.out_spec[0], *conv.out_spec[2:], conv.out_spec[1])).tolist())


def _pool(p: Printer, op: Op[a.Window]) -> Expr:
    (x,), window = op.inputs, op.attrs
    identity = x.dtype.identity(REDUCTIONS[op.name.removeprefix("window_")]).item()
    padded = _padded(p, p.expr(x), _scalar(p, x, identity), window.padding, window.base_dilation)
    sizes, strides = sequence([p.dim(size) for size in window.sizes]), repr(window.strides)
    return call("_pool", _UFUNCS[op.name], padded, sizes, strides, dilation=_steps(window.window_dilation))


def _has_elements(op: Op[Any]) -> bool:
    """The helpers need at least one window, which a symbolic size does not promise."""
    return all(value.type.is_static and value.type.size != 0 for value in op.inputs + op.outputs)


def _is_matrix_conv(op: Op[a.Conv]) -> bool:
    """Groups and single channels have better forms in the decomposition."""
    conv, kernel_shape = op.attrs, op.inputs[1].shape
    is_single = all(kernel_shape[axis] == 1 for axis in conv.rhs_spec[:2])
    return _has_elements(op) and conv.feature_groups == conv.batch_groups == 1 and bool(conv.strides) and not is_single


def _is_plain_pool(op: Op[a.Window]) -> bool:
    return _has_elements(op) and bool(op.output.shape) and op.output.dtype.numpy.kind in "fiu"


def _is_packable(op: Op[a.TopK]) -> bool:
    (x,) = op.inputs
    takes_some = isinstance(op.attrs.k, int) and op.attrs.k > 0
    return takes_some and x.dtype.name in ("float32", "int32") and op.attrs.axis == len(x.shape) - 1


def _top_k(p: Printer, op: Op[a.TopK]) -> Expr:
    return call("_top_k", p.expr(op.inputs[0]), p.dim(op.attrs.k))


RULES: dict[str, Rule] = {
    "top_k": _top_k,
    "conv": _conv,
    **dict.fromkeys(_UFUNCS, _pool),
    "threefry2x32": lambda p, op: call("_threefry2x32", *p.exprs_of(op.inputs)),
}

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    "conv": _is_matrix_conv,
    **dict.fromkeys(_UFUNCS, _is_plain_pool),
    "top_k": _is_packable,
}

"""Rules for the ops that jax.numpy and NumPy spell alike, and the parts that a dialect's own rules are made of."""

import operator
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.emit.python.expressions import Expr, Precedence, binary, call, method, sequence, subscript, unary
from jaxtrans.emit.python.loops import repeat
from jaxtrans.emit.python.printer import Printer, Rule
from jaxtrans.ir import Constant, Dim, Op, Shape, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import without_units

__all__ = [
    "RULES",
    "at_axis",
    "axis_argument",
    "constant_windows",
    "einsum_formula",
    "format_string",
    "function",
    "has_value",
    "indexed",
    "infix",
    "matrix_product",
    "message",
    "pad_config",
    "plain_pad",
    "reduction",
    "transposed",
]

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shift_left": "<<"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_ON_LIMITS: dict[str, Callable[[int, int], int]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}

_FUNCTIONS = {
    **{name: name for name in "abs floor ceil square sqrt cbrt exp exp2 expm1 log log2 log1p".split()},
    **{name: name for name in "sin cos tan sinh cosh tanh real imag conj nextafter".split()},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "is_finite": "isfinite",
    "round_even": "round",
}
"""The name of each elementwise op in both libraries."""

_KEEPS_DIMS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")


def infix(symbol: str) -> Rule:
    """The rule for a binary operator."""

    def rule(p: Printer, op: Op[None]) -> Expr:
        left, right = map(p.weak, op.inputs)
        if left.limits and right.limits and symbol in _ON_LIMITS and op.output.dtype.name in ("int32", "int64"):
            # Arithmetic on a loop's counter needs no dtype while it cannot overflow.
            corners = [_ON_LIMITS[symbol](x, y) for x in left.limits for y in right.limits]
            if max(map(abs, corners)) < 2**31:
                return replace(binary(left, symbol, right), is_weak=True, limits=(min(corners), max(corners)))
        left, right = p.operands(*op.inputs)
        return binary(left, "-", right.negated) if symbol == "+" and right.negated else binary(left, symbol, right)

    return rule


def function(name: str) -> Rule:
    """The rule for an elementwise function of the array library."""
    return lambda p, op: p.library(name, *p.operands(*op.inputs))


def axis_argument(axes: Sequence[int], rank: int) -> str | None:
    """The `axis=` of a reduction."""
    if len(axes) == rank:
        return None
    return str(axes[0]) if len(axes) == 1 else sequence(list(axes))


def reduction(p: Printer, op: Op[a.Axes], name: str) -> Expr:
    """The library's reduction `name`, which would widen small integers unless it is told their dtype."""
    (x,) = op.inputs
    dtype = p.dtype(x.dtype) if x.dtype.is_integer and name in ("sum", "prod") else None
    axis, keep, _ = p.axis_keywords
    keywords = {axis: axis_argument(op.attrs.axes, len(x.shape)), "dtype": dtype, "initial": _initial(p, op)}
    keeping_dims = p.library(name, p.expr(x), **keywords, **{keep: "True"})
    total = replace(p.library(name, p.expr(x), **keywords), kept_shape=_kept_shape(op))
    count = dims.product(x.shape[axis] for axis in op.attrs.axes)
    if name != "sum" or x.dtype.name not in ("float32", "float64") or not isinstance(count, int):
        return replace(total, keeping_dims=keeping_dims)
    means = [p.library("mean", p.expr(x), **keywords, **{keep: flag}) for flag in (None, "True")]
    keeping_dims = replace(keeping_dims, mean=(means[1], count))
    return replace(
        total,
        keeping_dims=keeping_dims,
        mean=(replace(means[0], keeping_dims=means[1], kept_shape=total.kept_shape), count),
    )


def _initial(p: Printer, op: Op[a.Axes]) -> str | None:
    """The `initial=` of a maximum or minimum over a size, such as `n - 1`, that may turn out to be 0."""
    (x,), kind = op.inputs, op.name.removeprefix("reduce_")
    sizes = [x.shape[axis] for axis in op.attrs.axes]
    if kind not in ("max", "min") or all(isinstance(size, int) or str(size).isidentifier() for size in sizes):
        return None
    return p.weak(Constant(x.dtype.identity(kind))).text


def _slice_text(p: Printer, start: Dim, stop: Dim, size: Dim, stride: int = 1) -> str:
    """`start:stop:stride` without the parts that go without saying. An end near the last element counts from there."""
    gap = size - stop
    is_near_end = isinstance(gap, int) and (not isinstance(stop, int) or (gap <= 2 and gap < stop - 1))
    end = "" if gap == 0 else str(-gap) if is_near_end else p.dim(stop).text
    return f"{p.dim(start) if start != 0 else ''}:{end}{f':{stride}' if stride != 1 else ''}"


def indexed(x: Expr, indices: list[str], rank: int) -> Expr:
    """`x[indices]`."""
    index = subscript(indices, rank)
    return Expr(f"{x.atom}[{index}]", subscripted=(x, index))


def _slice_indices(p: Printer, op: Op[a.Slice]) -> list[str]:
    bounds = zip(op.attrs.starts, op.attrs.stops, op.inputs[0].shape, op.attrs.strides)
    return [_slice_text(p, *each) for each in bounds]


def _reshape(p: Printer, op: Op[None]) -> Expr:
    (x,), shape = op.inputs, op.output.shape
    if shape and len(x.shape) == 1 and p.inlined(x, "stack") and p.exprs[x].display:
        items: Sequence[str] = p.expr(x).display
        for length in map(dims.fixed, reversed(shape[1:])):
            items = [_listed(items[start : start + length]) for start in range(0, len(items), length)]
        return _display(p, op.output, items)
    if without_units(x.shape) != without_units(shape):
        return method(p.expr(x), "ravel") if len(shape) == 1 else method(p.expr(x), "reshape", *map(p.dim, shape))
    reduced, window, text = p.inlined(x, *_KEEPS_DIMS, "div"), p.inlined(x, "slice"), p.expr(x)
    if reduced and text.keeping_dims and text.kept_shape == shape:
        return text.keeping_dims
    if window and text.subscripted:
        starts, (source, _) = [p.dim(start).text for start in window.attrs.starts], text.subscripted
        return indexed(source, _unit_indices(x.shape, shape, _slice_indices(p, window), starts), len(x.shape))
    return indexed(text, _unit_indices(x.shape, shape, [":"] * len(x.shape), ["0"] * len(x.shape)), len(x.shape))


def _kept_shape(reduction: Op[a.Axes]) -> Shape:
    return tuple(1 if axis in reduction.attrs.axes else dim for axis, dim in enumerate(reduction.inputs[0].shape))


def _unit_indices(old: Shape, new: Shape, keep: list[str], drop: list[str]) -> list[str]:
    """Indices that add and remove axes of size 1, given each old axis's index for keeping it and for dropping it."""
    indices, axis = [], 0
    for dim in new:
        while axis < len(old) and old[axis] == 1 != dim:
            indices.append(drop[axis])
            axis += 1
        is_kept = axis < len(old) and old[axis] == dim
        indices.append(keep[axis] if is_kept else "None")
        axis += is_kept
    return indices + drop[axis:]


def transposed(x: Expr, axes: Sequence[int]) -> Expr:
    """`x` with its axes in another order."""
    rank = len(axes)
    if list(axes) == list(range(rank)):
        return x
    if list(axes) == [*range(rank - 2), rank - 1, rank - 2]:
        return Expr(f"{x.atom}.{'T' if rank == 2 else 'mT'}")
    return method(x, "transpose", *axes)


def _transpose(p: Printer, op: Op[a.Axes]) -> Expr:
    x, axes = p.expr(op.inputs[0]), op.attrs.axes
    return method(x, "transpose", sequence(list(axes))) if op.output.dtype.kind == "key" else transposed(x, axes)


def _rev(p: Printer, op: Op[a.Axes]) -> Expr:
    rank = len(op.output.shape)
    return indexed(p.expr(op.inputs[0]), ["::-1" if axis in op.attrs.axes else ":" for axis in range(rank)], rank)


def _broadcast(p: Printer, op: Op[None]) -> Expr:
    (x,), shape, dtype = op.inputs, p.shape(op.output.shape, bare=True), op.output.dtype
    if x.shape or dtype.kind == "key":
        return p.library("broadcast_to", p.expr(x), p.shape(op.output.shape))
    if dtype.kind == "float0":
        return call("np.zeros", shape, p.dtype(dtype))
    if isinstance(x, Constant) and (x.array == 1 or not any(x.array.tobytes())):
        return p.library("ones" if x.array == 1 else "zeros", shape, p.dtype(dtype))
    fill = p.weak(x)
    return p.library("full", shape, fill, p.dtype(dtype)) if fill.is_weak else p.library("full", shape, fill)


def _join(p: Printer, op: Op[a.Axis]) -> Expr:
    parts = op.inputs
    if op.name == "stack" and not parts[0].shape and parts[0].dtype.kind != "key":
        if p.file.trees.places.has(parts[len(parts) // 2]) and len(parts) > 2:
            return p.library("array", p.packer.listed(parts), p.dtype(op.output.dtype))
        return _display(p, op.output, [p.weak(part).text for part in parts])
    if op.name == "stack" and op.attrs.axis == 0 and all(p.inlined(x, "stack") and p.exprs[x].display for x in parts):
        return _display(p, op.output, [_listed(row.display) for row in p.exprs_of(parts)])
    return p.library(op.name, p.packer.listed(parts), axis=op.attrs.axis or None)


def _display(p: Printer, array: Value, items: Sequence[str]) -> Expr:
    return replace(p.library("array", _listed(items), p.dtype(array.dtype)), display=tuple(items))


def _listed(items: Sequence[str]) -> str:
    return f"[{', '.join(items)}]"


def plain_pad(p: Printer, op: Op[a.Pad]) -> Expr | None:
    """The library's `pad`, if it can do the job."""
    (x, fill), pad = op.inputs, op.attrs
    if any(pad.interior) or not all(isinstance(edge, int) and edge >= 0 for edge in pad.low + pad.high):
        return None
    edges = [sequence([low, high]) for low, high in zip(pad.low, pad.high)]
    is_zero = isinstance(fill, Constant) and not any(fill.array.tobytes())
    widths = edges[0] if len(edges) == 1 else f"[{', '.join(edges)}]"
    return p.library("pad", p.expr(x), widths, constant_values=None if is_zero else p.expr(fill))


def pad_config(p: Printer, pad: a.Pad) -> str:
    """(low, high, interior) for each axis."""
    triples = [sequence([p.dim(low), p.dim(high), gap]) for low, high, gap in zip(pad.low, pad.high, pad.interior)]
    return f"[{', '.join(triples)}]"


def matrix_product(p: Printer, op: Op[a.Dot]) -> Expr | None:
    """The product with `@`, if at most its operands' last two axes have to be swapped."""
    (lhs, rhs), spec = op.inputs, op.attrs
    left, right, batch = len(lhs.shape), len(rhs.shape), tuple(range(len(spec.lhs_batch)))
    if len(spec.lhs_contracting) != 1 or spec.lhs_batch != batch or spec.rhs_batch != batch:
        return None
    (inner_left,), (inner_right,) = spec.lhs_contracting, spec.rhs_contracting
    fits = left == right == len(batch) + 2 if batch else right <= 2 and (left <= 2 or inner_left == left - 1)
    if not fits:
        return None
    x, y = p.exprs_of(op.inputs)
    if (left, right) == (1, 2) and inner_right == 1:
        return binary(y, "@", x)
    if (left, right) == (2, 1) and inner_left == 0:
        return binary(y, "@", x)
    x = x if inner_left == left - 1 else transposed(x, [*batch, left - 1, left - 2])
    y = y if inner_right == len(batch) else transposed(y, [*batch, right - 1, right - 2])
    return binary(x, "@", y)


def einsum_formula(op: Op[a.Dot]) -> str:
    """The product as a quoted formula for `einsum`."""
    (lhs, rhs), spec, letters = op.inputs, op.attrs, iter(string.ascii_letters[8:] + string.ascii_letters[:8])
    left = [next(letters) for _ in lhs.shape]
    shared = dict(zip(spec.rhs_contracting + spec.rhs_batch, spec.lhs_contracting + spec.lhs_batch))
    right = [left[shared[axis]] if axis in shared else next(letters) for axis in range(len(rhs.shape))]
    result = [left[axis] for axis in spec.lhs_batch] + [x for x in left + right if (x in left) != (x in right)]
    return f'"{"".join(left)},{"".join(right)}->{"".join(result)}"'


def at_axis(axis: int, indices: Sequence[Expr | str], rank: int) -> list[str]:
    """One index for each of `rank` axes, with `indices` from `axis` on."""
    return [":"] * axis + list(map(str, indices)) + [":"] * (rank - axis - len(indices))


def constant_windows(p: Printer, op: Op[a.UpdateSlice]) -> list[str] | None:
    """The slices that an `update_slice` writes, if they are fixed."""
    x, update, *starts = op.inputs
    indices = [":"] * len(x.shape)
    for axis, start in zip(op.attrs.axes, starts):
        if op.attrs.bounds != "inside" or not isinstance(start, Constant):
            return None
        indices[axis] = _slice_text(p, int(start.array), int(start.array) + update.shape[axis], x.shape[axis])
    return indices


def format_string(attrs: a.Print) -> str:
    """The quoted template of a `print`, for `str.format`."""
    texts = [text.replace("{", "{{").replace("}", "}}") for text in attrs.texts]
    return repr("".join(f"{text}{{{spec}}}" for text, spec in zip(texts, attrs.formats)) + texts[-1])


def message(p: Printer, op: Op[a.Messages]) -> str:
    """The message of a `check`."""
    index, messages = op.inputs[1], op.attrs.messages
    if isinstance(index, Constant):
        return repr(messages[int(index.array)])
    return f"{list(messages)!r}[{p.weak(index)}]"


def _call(p: Printer, op: Op[a.Call]) -> Expr:
    unit = p.file.trees.units.get(p.file.module.callee(op).body)
    return call(
        p.file.function_names[op.attrs.function], *map(p.packer.text, unit.arguments(op.inputs) if unit else op.inputs)
    )


def _divide(p: Printer, op: Op[None]) -> Expr | None:
    """A sum by the number of its terms is a mean."""
    x, count = op.inputs
    shaped = p.inlined(x, "reshape")
    total = p.exprs.get(x, Expr("")).mean if shaped or p.inlined(x, "reduce_sum") else None
    if total and isinstance(count, Constant) and not count.shape and count.array == total[1]:
        p.weak(x)
        return total[0]
    return infix("/")(p, op)


def _fft(p: Printer, op: Op[a.Fft]) -> Expr:
    """Only the inverse of a real transform has to be told its lengths."""
    (x,), kind, lengths = op.inputs, op.attrs.kind, op.attrs.lengths
    sizes = [p.shape(lengths, bare=True)] if kind == "irfft" else []
    if len(lengths) <= 2:
        return p.library(f"fft.{kind}{'2' if len(lengths) == 2 else ''}", p.expr(x), *sizes)
    return p.library(f"fft.{kind}n", p.expr(x), *sizes, **{p.axis_keywords[-1]: repr(tuple(range(-len(lengths), 0)))})


def _power(base: Expr, exponent: int) -> Expr:
    """`base` to a fixed integer power."""
    return binary(base, "**", Expr(str(exponent), Precedence.UNARY))


def has_value(value: Value, test: Callable[[Any], Any]) -> bool:
    """Whether `value` is a constant, all of whose elements pass `test`."""
    return isinstance(value, Constant) and bool(test(value.array).all())


RULES: dict[str, Rule] = {
    **{name: infix(symbol) for name, symbol in _OPERATORS.items()},
    **{name: function(spelling) for name, spelling in _FUNCTIONS.items()},
    "neg": lambda p, op: unary("-", p.expr(op.inputs[0])),
    "not": lambda p, op: unary("~", p.expr(op.inputs[0])),
    "integer_pow": lambda p, op: _power(p.expr(op.inputs[0]), op.attrs.exponent),
    "where": lambda p, op: p.library("where", p.expr(op.inputs[0]), *p.operands(*op.inputs[1:])),
    "reshape": _reshape,
    "transpose": _transpose,
    "rev": _rev,
    "broadcast": _broadcast,
    "slice": lambda p, op: indexed(p.expr(op.inputs[0]), _slice_indices(p, op), len(op.output.shape)),
    "concatenate": _join,
    "stack": _join,
    "iota": lambda p, op: p.library("arange", p.dim(op.output.shape[0]), dtype=p.dtype(op.output.dtype)),
    "eye": lambda p, op: p.library("eye", *map(p.dim, dict.fromkeys(op.output.shape)), dtype=p.dtype(op.output.dtype)),
    "dimension": lambda p, op: p.dim(op.attrs.size),
    "call": _call,
    "repeat": repeat,
    "div": _divide,
    "fft": _fft,
}

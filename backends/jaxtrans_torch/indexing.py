"""Reading and writing parts of tensors. Without donation nothing is changed in place, so that autograd can follow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.dialect import Expr, InPlacePrinter, Printer, Rule, binary, call, method, number_text, viewing
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Builder, Constant, Op, Value
from jaxtrans.ir import attrs as a
from jaxtrans_torch.elementwise import is_number


def without_combining(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    """The rule for `rewrite` that reads and combines a window before it is written."""
    if op.name != "update_slice" or op.attrs.combine == "set":
        return None
    (x, update, *starts), old = op.inputs, op.attrs
    read = a.DynamicSlice(old.axes, tuple(update.shape[axis] for axis in old.axes), old.bounds, old.wrap)
    new = b.elementwise(old.combine, b.op("dynamic_slice", [x, *starts], update.type, read), update)
    return [b.op(op.name, [x, new, *starts], x.type, replace(old, combine="set"))]


def _is_plain_index(p: Printer, op: Op[Any], index: Value) -> bool:
    """Whether it is a Python integer within range. A tensor would have to be fetched from its device."""
    return op.attrs.bounds == "inside" and is_number(p, index)


def _options(attrs: Any) -> dict[str, str | None]:
    return {"wrap": None if attrs.wrap else "False"}


def _take(p: Printer, op: Op[a.Take]) -> Expr:
    (x, *indices), take = op.inputs, op.attrs
    is_plain = take.bounds == "inside" and all(i.shape and i.dtype.name in ("int32", "int64") for i in indices)
    if is_plain or all(_is_plain_index(p, op, index) for index in indices):
        return shared.indexed(
            p.expr(x), shared.at_axis(take.axis, list(map(p.weak, indices)), len(x.shape)), len(x.shape)
        )
    outside = '"detach"' if take.bounds == "promise" else None
    if take.bounds == "drop":
        fill = Constant(x.dtype.numpy.type(take.fill))
        outside = p.weak(fill).text if x.dtype.kind == "float" else number_text(fill.array[()], x.dtype, "torch")
    return call("_take", p.expr(x), take.axis, p.listed(indices), outside=outside, **_options(take))


def _new_elements(p: InPlacePrinter, op: Op[Any]) -> Expr:
    """Of an update in place, which must not overwrite them while it reads them."""
    return method(p.expr(op.inputs[1]), "clone") if op in p.plan.overlapping else p.expr(op.inputs[1])


def _put(p: InPlacePrinter, op: Op[a.Put]) -> Expr | None:
    (x, updates, *indices), put = op.inputs, op.attrs
    options = {"combine": repr(put.combine), "drop": "True" if put.bounds == "drop" else None, **_options(put)}
    if op in p.plan.in_place:
        arguments = put.axis, p.listed(indices), _new_elements(p, op)
        p.write(call("_put_in_place", p.writable(op), *arguments, **options).text)
        return None
    row = x.shape[: put.axis] + x.shape[put.axis + 1 :]
    if put.combine == "set" and len(indices) == 1 and updates.shape == row and _is_plain_index(p, op, indices[0]):
        return method(p.expr(x), "select_scatter", p.expr(updates), put.axis, p.weak(indices[0]))
    return call("_put", p.expr(x), put.axis, p.listed(indices), p.expr(updates), **options)


def _starts(p: Printer, op: Op[Any], starts: Sequence[Value]) -> str:
    return f"{{{', '.join(f'{axis}: {p.expr(start)}' for axis, start in zip(op.attrs.axes, starts))}}}"


def _dynamic_slice(p: Printer, op: Op[a.DynamicSlice]) -> Expr:
    x, *starts = op.inputs
    if not all(_is_plain_index(p, op, start) for start in starts):
        return call("_slice", p.expr(x), _starts(p, op, starts), p.shape(op.output.shape), **_options(op.attrs))
    window = p.expr(x)
    for axis, start, size in zip(op.attrs.axes, starts, op.attrs.sizes):
        window = method(window, "narrow", axis, p.weak(start), p.dim(size))
    return window


def _update_slice(p: InPlacePrinter, op: Op[a.UpdateSlice]) -> Expr | None:
    (x, update, *starts), axes = op.inputs, op.attrs.axes
    if op in p.plan.in_place:
        arguments = _starts(p, op, starts), _new_elements(p, op)
        p.write(call("_update_slice_in_place", p.writable(op), *arguments, **_options(op.attrs)).text)
        return None
    if len(starts) != 1 or not _is_plain_index(p, op, starts[0]):
        return call("_update_slice", p.expr(x), _starts(p, op, starts), p.expr(update), **_options(op.attrs))
    start, length = p.weak(starts[0]), update.shape[axes[0]]
    stop = (
        p.dim(int(starts[0].array) + length) if isinstance(starts[0], Constant) else binary(start, "+", p.dim(length))
    )
    return method(p.expr(x), "slice_scatter", p.expr(update), axes[0], start, stop)


RULES: dict[str, Rule] = {
    "slice": viewing(shared.RULES["slice"]),
    "take": viewing(_take),
    "put": _put,
    "dynamic_slice": viewing(_dynamic_slice),
    "update_slice": _update_slice,
}


def _can_combine(op: Op[Any]) -> bool:
    return op.attrs.combine not in ("min", "max") or op.output.dtype.kind != "complex"


CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = dict.fromkeys(("put", "update_slice"), _can_combine)

"""Reading and writing parts of arrays in NumPy."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.dialect import (
    Expr,
    Precedence,
    Rule,
    binary,
    call,
    indented,
    method,
    number_text,
    sequence,
    subscript,
    viewing,
)
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Constant, Op, Shape, Value, taken_shape
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.base import Printer

_UFUNCS = {"add": "np.add", "sub": "np.subtract", "mul": "np.multiply", "min": "np.minimum", "max": "np.maximum"}
_AUGMENTED = {"set": "=", "add": "+=", "sub": "-=", "mul": "*="}


def _no_wrap(attrs: Any) -> str | None:
    return None if attrs.wrap else "False"


def _places(p: Printer, op: Op[Any], indices: Sequence[Value]) -> list[str]:
    x, attrs = op.inputs[0], op.attrs
    exprs = [
        p.weak(index) if attrs.bounds == "inside" else call("_clip", p.weak(index), p.dim(size), wrap=_no_wrap(attrs))
        for index, size in zip(indices, x.shape[attrs.axis :])
    ]
    return shared.at_axis(attrs.axis, exprs, len(x.shape))


def _windows(p: Printer, op: Op[Any], starts: Sequence[Value], shape: Shape) -> list[str]:
    x, attrs = op.inputs[0], op.attrs
    indices = [":"] * len(shape)
    for axis, start in zip(attrs.axes, starts):
        length = p.dim(shape[axis])
        if attrs.bounds == "inside" and start.dtype.bits >= 32:
            if not p.exprs.get(start, Expr("")).is_weak:
                p.variable(start)
            indices[axis] = f"{p.weak(start).within(Precedence.SUM)}:{binary(p.weak(start), '+', length)}"
        else:
            indices[axis] = call("_window", p.weak(start), length, p.dim(x.shape[axis]), wrap=_no_wrap(attrs)).text
    return indices


def _take(p: Printer, op: Op[a.Take]) -> Expr:
    (x, *indices), take = op.inputs, op.attrs
    if take.bounds != "drop":
        return shared.indexed(p.expr(x), _places(p, op, indices), len(x.shape))
    fill = call(p.dtype(x.dtype), number_text(x.dtype.numpy.type(take.fill), x.dtype, "np"))
    return call("_take_or_fill", p.expr(x), take.axis, sequence(list(map(p.weak, indices))), fill, wrap=_no_wrap(take))


def _dynamic_slice(p: Printer, op: Op[a.DynamicSlice]) -> Expr:
    x, *starts = op.inputs
    return shared.indexed(p.expr(x), _windows(p, op, starts, op.output.shape), len(x.shape))


def _assignment(p: Printer, op: Op[Any], indices: list[str], update: Expr) -> str:
    """The statement that combines `update` into places, none of which is there twice."""
    combine = op.attrs.combine
    if combine == "set" and op in p.plan.overlapping:
        # Unlike a ufunc, a plain assignment can overwrite elements that it has yet to read.
        update = method(update, "copy")
    place = f"{p.writable(op)}[{subscript(indices, len(op.output.shape))}]"
    if combine in _AUGMENTED:
        return f"{place} {_AUGMENTED[combine]} {update}"
    return f"{place} = {call(_UFUNCS[combine], place, update)}"


def _put_if_inside(p: Printer, op: Op[a.Put], update: Expr) -> None:
    (x, _, *indices), put = op.inputs, op.attrs
    places = [p.weak(index) if isinstance(index, Constant) else p.variable(index) for index in indices]
    tests = [
        f"{p.dim(-size if put.wrap else 0)} <= {place.within(Precedence.SUM)} < {p.dim(size)}"
        for place, size in zip(places, x.shape[put.axis :])
    ]
    assignment = _assignment(p, op, shared.at_axis(put.axis, places, len(x.shape)), update)
    p.write(indented(f"if {' and '.join(tests)}:", [assignment]))


def _put(p: Printer, op: Op[a.Put]) -> None:
    (x, updates, *indices), put = op.inputs, op.attrs
    new = p.expr(updates) if put.combine != "set" or x.dtype.is_narrow_float else p.weak(updates)
    if put.bounds == "drop" and not any(index.shape for index in indices):
        _put_if_inside(p, op, new)
        return
    if (
        put.bounds == "drop"
        and put.combine != "set"
        and len(x.shape) == 1
        and not updates.shape
        and indices[0].dtype.name in ("int32", "int64")
    ):
        bins, size = p.variable(indices[0]).atom, x.shape[0]
        inside = f"{bins}[({p.dim(-size if put.wrap else 0)} <= {bins}) & ({bins} < {p.dim(size)})]"
        p.write(call(f"{_UFUNCS[put.combine]}.at", p.writable(op), inside, new).text)
        return
    if put.bounds == "drop":
        arguments = put.axis, sequence(list(map(p.weak, indices))), new
        options = {"combine": _UFUNCS.get(put.combine), "wrap": _no_wrap(put)}
        p.write(call("_put_or_drop", p.writable(op), *arguments, **options).text)
        return
    places = _places(p, op, indices)
    if put.combine == "set" or not any(index.shape for index in indices):
        p.write(_assignment(p, op, places, new))
        return
    index = subscript(places, len(x.shape))
    index = f"np.s_[{index}]" if put.axis else f"({index})" if len(indices) > 1 else index
    if updates.shape not in ((), shape := taken_shape(x, indices, put.axis)):
        # `ufunc.at` reads past the end of updates that it has to broadcast itself.
        new = p.library("broadcast_to", new, p.shape(shape))
    p.write(call(f"{_UFUNCS[put.combine]}.at", p.writable(op), index, new).text)


def _update_slice(p: Printer, op: Op[a.UpdateSlice]) -> None:
    _, update, *starts = op.inputs
    slices = shared.constant_windows(p, op) or _windows(p, op, starts, update.shape)
    p.write(_assignment(p, op, slices, p.expr(update)))


RULES: dict[str, Rule] = {
    "slice": viewing(shared.RULES["slice"]),
    "take": viewing(_take),
    "dynamic_slice": viewing(_dynamic_slice),
    "put": _put,
    "update_slice": _update_slice,
}

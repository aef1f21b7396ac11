"""Sees through the index in `log(p[label])`, and through the write that is its transpose."""

import cmath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Op, Value
from jaxtrans.simplify.facts import FactBuilder

_READS = ("slice", "take", "dynamic_slice")


def _before_reshapes(b: Builder, value: Value) -> Value:
    while (op := b.match(value, "reshape", "broadcast")) and op.inputs[0].type.size == value.type.size:
        value = op.inputs[0]
    return value


def read_behind(b: Builder, value: Value) -> Op[Any] | None:
    """The op that picks `value`'s elements out of its first input, and fills in nothing but NaN."""
    read = b.match(_before_reshapes(b, value), *_READS)
    fills = read is not None and read.name == "take" and read.attrs.bounds == "drop"
    return None if read and fills and not cmath.isnan(read.attrs.fill or 0) else read


def read_again(b: Builder, read: Op[Any], source: Value) -> Value:
    """The same elements of another array."""
    return b.op(read.name, [b.broadcast(source, read.inputs[0].shape), *read.inputs[1:]], read.output.type, read.attrs)


def written_quotient(b: FactBuilder, write: Op[Any]) -> tuple[Value, Callable[[Builder], Value]] | None:
    """For `zeros.at[i].add(c / p[i])`: p, and how to build `zeros.at[i].add(c)`, of which it is the quotient by p."""
    if write.name not in _SAME_PLACES:
        return None
    place = 0 if write.name == "pad" else 1
    update, zeros = write.inputs[place], write.inputs[1 - place]
    quotient = b.match(_before_reshapes(b, update), "div")
    read = read_behind(b, quotient.inputs[1]) if quotient and b.is_all(zeros, 0) else None
    if not (quotient and read and (read.output.shape, read.inputs[0].shape) == (update.shape, write.output.shape)):
        return None
    if quotient.inputs[1].type.size != update.type.size or not _SAME_PLACES[write.name](read, write):
        return None

    def numerator(b: Builder) -> Value:
        inputs = list(write.inputs)
        inputs[place] = b.reshape(b.broadcast(quotient.inputs[0], quotient.output.shape), update.shape)
        return b.add(replace(write, inputs=tuple(inputs), outputs=(Value(write.output.type),)))[0]

    return read.inputs[0], numerator


def _same_window(read: Op[Any], pad: Op[Any]) -> bool:
    strides = tuple(gap + 1 for gap in pad.attrs.interior)
    return read.name == "slice" and (read.attrs.starts, read.attrs.strides) == (pad.attrs.low, strides)


def _same_indices(name: str, field: str) -> Callable[[Op[Any], Op[Any]], bool]:
    def test(read: Op[Any], write: Op[Any]) -> bool:
        if read.name != name or write.attrs.combine not in ("set", "add") or read.inputs[1:] != write.inputs[2:]:
            return False
        is_alike = all(getattr(read.attrs, key) == getattr(write.attrs, key) for key in (field, "wrap"))
        return is_alike and write.attrs.bounds in ("drop", read.attrs.bounds)

    return test


_SAME_PLACES: dict[str, Callable[[Op[Any], Op[Any]], bool]] = {
    "pad": _same_window,
    "put": _same_indices("take", "axis"),
    "update_slice": _same_indices("dynamic_slice", "axes"),
}

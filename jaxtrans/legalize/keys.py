"""Turns typed PRNG keys into their uint32 data, which is one more axis at the end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Module, Op, Type, Value, dtype_of, rewrite
from jaxtrans.ir import attrs as a


def erase_keys(module: Module) -> Module:
    """`module` without key types."""
    bodies = [function.body for function in (module.main, *module.functions.values())]
    values = [*(param for body in bodies for param in body.params), *(x for op in module.walk() for x in op.outputs)]
    if not any(value.dtype.kind == "key" for value in values):
        return module
    return rewrite(module, _erase, _DataBuilder)


class _DataBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.were_keys: set[Value] = set()

    def _twin(self, value: Value) -> Value:
        if value.dtype.kind != "key":
            return super()._twin(value)
        twin = Value(Type(value.shape + value.dtype.key_shape, dtype_of(value.dtype.numpy)), value.name)
        self.were_keys.add(twin)
        return twin


def _erase(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    assert isinstance(b, _DataBuilder)
    if op.name in ("key_data", "wrap_key"):
        return op.inputs
    if b.were_keys.isdisjoint(op.outputs):
        return None
    if op.name == "where":
        condition, *choices = op.inputs
        return [b.elementwise("where", b.reshape(condition, (*condition.shape, 1)), *choices)]
    if op.name == "pad":
        return [_pad(b, op)]
    if op.name in _EXTENDED:
        return b.add(replace(op, attrs=_EXTENDED[op.name](op.attrs, op)))
    return None


def _pad(b: Builder, op: Op[a.Pad]) -> Value:
    (x, fill), pad = op.inputs, op.attrs
    attrs = a.Pad((*pad.low, 0), (*pad.high, 0), (*pad.interior, 0))
    zero = b.full(Type((), x.dtype), 0)
    padded, present = (b.op("pad", [each, zero], op.output.type, attrs) for each in (x, b.full(x.type, 1)))
    return b.elementwise("where", b.elementwise("eq", present, 1), padded, fill)


def _last_axis(value: Value) -> int:
    return len(value.shape) - 1


# Other ops take the axes that they do not name whole.
_EXTENDED: dict[str, Callable[[Any, Op[Any]], object]] = {
    "transpose": lambda old, op: a.Axes((*old.axes, len(old.axes))),
    "slice": lambda old, op: a.Slice((*old.starts, 0), (*old.stops, op.output.shape[-1]), (*old.strides, 1)),
    "gather": lambda old, op: replace(
        old, offset_dims=(*old.offset_dims, _last_axis(op.output)), slice_sizes=(*old.slice_sizes, op.output.shape[-1])
    ),
    "scatter": lambda old, op: replace(old, update_window_dims=(*old.update_window_dims, _last_axis(op.inputs[2]))),
}

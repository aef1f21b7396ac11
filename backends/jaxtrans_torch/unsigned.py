"""PyTorch stores uint16, uint32 and uint64, but hardly computes with them. So the work is done on signed integers.

y: u32 = a < b    ->    y = (a.view(int32) ^ -2**31) < (b.view(int32) ^ -2**31)
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Builder, Constant, DType, Op, Type, Value, dtype_of

_INT64 = dtype_of("int64")
_ONLY_HOLD = ("call", "print", "bitcast", "convert")
_COMPARE = (
    "lt le gt ge max min clamp reduce_max reduce_min argmax argmin cummax cummin sort window_max window_min".split()
)
_WIDENED = ("div", "rem")
_FIRST_INDEX = {"take": 1, "dynamic_slice": 1, "put": 2, "update_slice": 2}


def _viewed(b: Builder, x: Value, dtype: DType) -> Value:
    if (view := b.match(x, "bitcast")) and view.inputs[0].shape == x.shape:
        x = view.inputs[0]
    if isinstance(x, Constant):
        return Constant(x.array.view(dtype.numpy), name=x.name)
    return x if x.dtype is dtype else b.op("bitcast", [x], Type(x.shape, dtype))


def as_signed(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
    """The rule for `rewrite`."""

    def is_unsigned(x: Value) -> bool:
        return x.dtype.kind == "uint" and (x.dtype.bits > 8 or op.name == "shift_right_arithmetic")

    def signed(x: Value) -> DType:
        return x.dtype if not is_unsigned(x) else _INT64 if op.name in _WIDENED else dtype_of(f"int{x.dtype.bits}")

    def recoded(x: Value, dtype: DType) -> Value:
        if op.name in _WIDENED:
            return b.convert(x, dtype)
        if op.name not in _COMPARE and getattr(op.attrs, "combine", None) not in ("min", "max"):
            return _viewed(b, x, dtype)
        twin = _viewed(b, x, dtype_of(f"int{dtype.bits}"))
        return _viewed(b, b.elementwise("xor", twin, twin.dtype.limits[0]), dtype)

    if op.regions or op.name in _ONLY_HOLD or not any(map(is_unsigned, op.inputs + op.outputs)):
        return None
    if op.name in _WIDENED and op.output.dtype.bits == 64:
        return None
    if op.name in ("sign", "abs"):
        (x,) = op.inputs
        return [b.convert(b.convert(x, dtype_of("bool")), x.dtype) if op.name == "sign" else x]
    count = _FIRST_INDEX.get(op.name, len(op.inputs))
    inputs = [recoded(x, signed(x)) if is_unsigned(x) else x for x in op.inputs[:count]]
    attrs = op.attrs
    if op.name == "take" and attrs.fill is not None and is_unsigned(op.output):
        attrs = replace(attrs, fill=Constant(attrs.fill, op.output.dtype).array.view(signed(op.output).numpy).item())
    results = b.emit(op.name, [*inputs, *op.inputs[count:]], [Type(y.shape, signed(y)) for y in op.outputs], attrs)
    if op.name in ("argmax", "argmin"):
        return [_viewed(b, results[0], op.output.dtype)]
    return [recoded(result, y.dtype) if is_unsigned(y) else result for result, y in zip(results, op.outputs)]

"""Proves from the ops that made it that an exponent has its maximum taken out, so that its `exp` cannot overflow."""

from typing import Any

from jaxtrans.ir import Builder, Op, Shape, Value


def is_lined_up(reduction: Op[Any], x: Value, shape: Shape) -> bool:
    """Whether it reduces `x`, and its result in this shape broadcasts back along the very axes that it reduced."""
    kept = tuple(1 if axis in reduction.attrs.axes else size for axis, size in enumerate(x.shape))
    return reduction.inputs[0] is x and (1,) * (len(kept) - len(shape)) + shape == kept


def has_its_peak_taken_out(b: Builder, scale: Value) -> bool:
    """Whether it is `x - peak` for a maximum that has `x` among its operands."""
    difference = b.match(scale, "sub")
    if difference is None:
        return False
    x, peak = difference.inputs
    if reduction := b.match(_behind_guards(b, peak, "reshape"), "reduce_max"):
        return is_lined_up(reduction, x, peak.shape)
    candidates = [_behind_guards(b, peak)]
    for candidate in candidates:
        if maximum := b.match(candidate, "max"):
            candidates += maximum.inputs
    return x in candidates


def _behind_guards(b: Builder, peak: Value, *views: str) -> Value:
    """The maximum that `Sums` has put a `stop_gradient` and a test for infinity around."""
    while op := b.match(peak, "stop_gradient", "where", *views):
        if op.name != "where":
            peak = op.inputs[0]
        elif (test := b.match(op.inputs[0], "is_finite")) and test.inputs[0] is op.inputs[1]:
            peak = op.inputs[1]
        else:
            break
    return peak

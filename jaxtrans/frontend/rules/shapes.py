"""Rules for primitives that make or rearrange arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxtrans.frontend.marks import UNSIGNED_ZEROS
from jaxtrans.frontend.rules.rule import Results, Rule, Step, identity, same_as
from jaxtrans.frontend.values import dim_of, shape_of
from jaxtrans.ir import Builder, Shape, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import DType

# They place, copy, label or order a value, and leave it as it is.
_IDENTITIES = """copy device_put stage tie layout_constraint relayout pin unpin
    with_memory_space_constraint random_clone dce_sink inspect_sharding"""


def iota_along(b: Builder, shape: Shape, axis: int, dtype: DType) -> Value:
    """The positions along one axis, in a shape that broadcasts to `shape`."""
    return b.reshape(b.op("iota", [], Type((shape[axis],), dtype)), (shape[axis],) + (1,) * (len(shape) - axis - 1))


def _iota(step: Step, dtype: Any, shape: Any, dimension: int) -> Results:
    return step.builder.broadcast(
        iota_along(step.builder, step.type.shape, dimension, step.type.dtype), step.type.shape
    )


def _broadcast_in_dim(step: Step, shape: Any, broadcast_dimensions: Sequence[int]) -> Results:
    b, x, rank = step.builder, step.inputs[0], len(shape)
    x = b.transpose(x, sorted(range(len(x.shape)), key=broadcast_dimensions.__getitem__))
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape))
    aligned = [sizes.get(axis, 1) for axis in range(min(sizes, default=rank), rank)]
    return b.broadcast(b.reshape(x, aligned), step.type.shape)


def _reshape(step: Step, new_sizes: Any, dimensions: Sequence[int] | None = None) -> Results:
    x = step.builder.transpose(step.inputs[0], map(int, dimensions)) if dimensions else step.inputs[0]
    return step.builder.reshape(x, step.type.shape)


def _slice(step: Step, start_indices: Any, limit_indices: Any, strides: Sequence[int] | None = None) -> Results:
    steps = tuple(map(int, strides or (1,) * len(start_indices)))
    return step.emit("slice", a.Slice(shape_of(start_indices), shape_of(limit_indices), steps))


def _concatenate(step: Step, dimension: int) -> Results:
    b, shape = step.builder, step.type.shape
    row = shape[:dimension] + shape[dimension + 1 :]
    if all(part.shape[dimension] == 1 for part in step.inputs):
        rows = [b.reshape(part, row) for part in step.inputs]
        if not any(b.match(each, "reshape") for each in rows):
            return step.emit("stack", a.Axis(dimension), rows)
    return step.emit("concatenate", a.Axis(dimension))


def _split(step: Step, sizes: Any, axis: int) -> Results:
    edges = itertools.accumulate(shape_of(sizes), initial=0)
    return [step.builder.slice_axis(step.inputs[0], axis, start, stop) for start, stop in itertools.pairwise(edges)]


def _unstack(step: Step, axis: int) -> Results:
    b, (x,) = step.builder, step.inputs
    return [b.reshape(b.slice_axis(x, axis, row, row + 1), each.shape) for row, each in enumerate(step.types)]


def _tile(step: Step, reps: Any) -> Results:
    b, (x,) = step.builder, step.inputs
    spaced = b.reshape(x, [dim for size in x.shape for dim in (1, size)])
    repeated = b.broadcast(spaced, [dim for pair in zip(shape_of(reps), x.shape) for dim in pair])
    return b.reshape(repeated, step.type.shape)


def _pad(step: Step, padding_config: Any) -> Results:
    if not padding_config:
        return step.inputs[0]
    low, high, interior = zip(*padding_config)
    return step.emit("pad", a.Pad(shape_of(low), shape_of(high), tuple(map(int, interior))))


def _zeros(step: Step, **_: object) -> Results:
    """Also for arrays that JAX leaves undefined, so that every run gives the same result."""
    b = step.builder
    return [b.op("empty", [], each) if each.dtype.kind == "key" else b.full(each, 0) for each in step.types]


def _bitcast(step: Step, new_dtype: Any) -> Results:
    """To the same dtype it changes no bit, but still lets no derivative pass."""
    is_same = step.inputs[0].type == step.types[0]
    return step.emit("stop_gradient" if is_same and step.translator.keeps_rules else "bitcast")


def _name(step: Step, name: str) -> Results:
    return step.emit("unsigned_zeros") if name == UNSIGNED_ZEROS else step.inputs


RULES: dict[str, Rule] = {
    "name": _name,
    **dict.fromkeys(_IDENTITIES.split(), identity),
    **dict.fromkeys(("empty", "empty2", "zeros_like", "create_token", "after_all"), _zeros),
    "iota": _iota,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": lambda step, dimensions: step.builder.reshape(step.inputs[0], step.type.shape),
    "transpose": lambda step, permutation: step.builder.transpose(step.inputs[0], map(int, permutation)),
    "rev": lambda step, dimensions: step.emit("rev", a.Axes(tuple(sorted(map(int, dimensions))))),
    "slice": _slice,
    "concatenate": _concatenate,
    "stack": lambda step, axis: step.emit("stack", a.Axis(axis)),
    "split": _split,
    "unstack": _unstack,
    "tile": _tile,
    "pad": _pad,
    "bitcast_convert_type": _bitcast,
    "dim_as_value": lambda step, dim: step.builder.size(dim_of(dim), step.type.dtype),
    "optimization_barrier": same_as("optimization_barrier"),
}

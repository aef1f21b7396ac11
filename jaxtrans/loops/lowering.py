"""Turns a region's ops into statements, one rule for each op, and decides which results are stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import OPS, Constant, Op, Region, Value, Weight
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST
from jaxtrans.ir.roles import role_name
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Computed, Stored, Uniform, from_elements, is_small
from jaxtrans.loops.costs import op_cost
from jaxtrans.loops.folding import position
from jaxtrans.loops.headings import BACKWARD_PASS, headings
from jaxtrans.loops.in_place import InPlace
from jaxtrans.loops.indices import dot
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.passes.parts import copy_part
from jaxtrans.loops.target import Target
from jaxtrans.loops.usage import Usage, with_late_updates
from jaxtrans.loops.writer import Writer

_MOST_COUNTED = 1 << 30


@dataclass
class Context:
    """What the procedures of one program share."""

    target: Target
    rules: Mapping[str, Rule]
    writer: Writer
    in_place: InPlace
    procedures: dict[str, n.Procedure] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)


class Lowering:
    """Lowers one region."""

    def __init__(self, context: Context, region: Region, arrays: dict[Value, Array]) -> None:
        self.context, self.writer = context, context.writer
        self._region = with_late_updates(region)
        self.usage = Usage(self._region)
        # For the buffers that the current op makes.
        self.name = "value"
        self._arrays = arrays
        self._pending: list[Value] = []
        self._step = 0

    def run(self, arguments: Sequence[Array], marks_backward_pass: bool = False) -> list[Array]:
        """Writes the region's statements, and gives its results."""
        for param, array in zip(self._region.params, arguments, strict=True):
            is_stored = isinstance(array, Computed) and self._is_worth_storing(param, array)
            # A loop that walks across the rows of a tile's window has the tile's items in its vector lanes.
            is_stored |= (
                isinstance(array, Stored) and array.strides[-1:] not in [(), (0,), (1,)] and self._is_swept(param)
            )
            self._arrays[param] = array.stored(param.name or "window") if is_stored else array
        sections = headings(self._region.ops)
        for step, op in enumerate(self._region.ops):
            self._step = step
            if marks_backward_pass and step and op.span and op.span.backward:
                self.writer.add(n.Comment(BACKWARD_PASS))
                marks_backward_pass = False
            if step in sections:
                self.writer.add(n.Comment(sections[step]))
            self._lower(op)
        return [self.array(value) for value in self._region.results]

    def inner(self, region: Region, arguments: Sequence[Array]) -> list[Array]:
        """Lowers a region of the current op into the open block."""
        return Lowering(self.context, region, self._arrays).run(arguments)

    def array(self, value: Value) -> Array:
        if isinstance(value, Constant) and value not in self._arrays:
            self._arrays[value] = self._constant(value)
        if isinstance(value, Weight):
            stored = Stored(self.writer, value.shape, self.writer.weight(value))
            return stored if value.shape else Uniform(self.writer, (), stored.at(()))
        return self._arrays[value]

    def nothing(self, value: Value) -> Array:
        """Stands in for an array whose elements are never read."""
        return Uniform(self.writer, value.shape, n.Literal(bytes(value.dtype.numpy.itemsize), value.dtype))

    def release(self, array: Array) -> None:
        """Stores the smaller values that would later read `array`, so that it can be changed in place."""
        if not isinstance(array, Stored):
            return
        self._pending = [value for value in self._pending if self.usage.last_use.get(value, -1) >= self._step]
        for value in self._pending:
            reader = self._arrays[value]
            if array.buffer in reader.reads and typical(reader.size) < typical(array.size):
                self._arrays[value] = self.evaluated(reader, value.name or "part")

    def evaluated(self, array: Array, name: str) -> Array:
        """`array` with every element worked out here and now."""
        if is_small(array.shape):
            return from_elements(self.writer, array.shape, array.elements(), name)
        return array.stored(name)

    def _lower(self, op: Op[Any]) -> None:
        is_empty = all(0 in value.shape for value in op.outputs)
        if is_empty and not (op.regions or op.name == "call" or OPS[op.name].has_effect):
            self._arrays.update((value, self.nothing(value)) for value in op.outputs)
            return
        self.writer.role, self.writer.spans = role_name(op), (op.span,) if op.span else ()
        self.name = next((value.name for value in op.outputs if value.name), self.writer.role)
        results = self.context.rules[op.name].lower(self, op, *map(self.array, op.inputs))
        for value, array in zip(op.outputs, [results] if isinstance(results, Array) else results, strict=True):
            self._arrays[value] = array if op.name == "repeat" else self._settle(op, value, array)
            if self._arrays[value].reads:
                self._pending.append(value)

    def _settle(self, op: Op[Any], value: Value, array: Array) -> Array:
        name = value.name or role_name(op)
        if 0 in value.shape:
            return self.nothing(value)
        if isinstance(array, Stored):
            if value in self.context.in_place.parts and array.is_contiguous:
                part = Stored.allocate(self.writer, name, array.shape, array.dtype)
                self.writer.add(copy_part(part.pointer(), array.pointer(), array.size))
                return part
            is_part = is_small(array.shape) and typical(array.size) < typical(array.buffer.size)
            return self.evaluated(array, name) if is_part or not array.shape else array
        if not isinstance(array, Computed):
            return array
        array.name, array.spans = array.name or value.name, array.spans or self.writer.spans
        if is_small(array.shape):
            if op_cost(op.name) < FUNCTION_COST or typical(array.size) < current_machine().vector_lanes // 2:
                return self.evaluated(array, name)
            result = Stored.allocate(self.writer, name, array.shape, array.dtype)
            self.writer.nest(array.shape, lambda index: result.set(index, array.at(index)))
            return result
        return array.stored(name) if self._is_worth_storing(value, array) else array

    def _is_worth_storing(self, value: Value, array: Computed) -> bool:
        if array.cost > current_machine().most_inlined_cost or array.depth > current_machine().most_inlined_depth:
            return True
        if value in self.usage.repeated and array.cost > (0 if array.reads else current_machine().recompute_cost):
            return True
        is_result = None in self.usage.users[value]
        # A stencil reads each element several times, and a stage that fits the cache is cheap to store.
        shifts = sum(user is not None and user.name == "slice" for user in self.usage.users[value])
        is_cached = typical(array.size) * array.dtype.numpy.itemsize <= current_machine().l2_cache
        uses = shifts if shifts > (2 if is_cached else current_machine().most_lazy_taps) else 1
        is_cheap = array.cost * uses <= current_machine().recompute_cost and len(array.reads) <= 2
        return value in self.usage.shared and (is_result or not is_cheap)

    def _is_swept(self, value: Value) -> bool:
        return value.shape[-1] != 1 and any(user and user.name in ("for", "while") for user in self.usage.users[value])

    def _constant(self, value: Constant) -> Array:
        data = np.ascontiguousarray(value.array).reshape(-1)
        if data.nbytes == 0:
            return self.nothing(value)
        rows = data.view(np.uint8).reshape(data.size, -1)
        if (rows[:64] == rows[0]).all() and (rows == rows[0]).all():
            return Uniform(self.writer, value.shape, n.Literal(rows[0].tobytes(), value.dtype))
        if value.dtype.is_integer and (steps := _steps(value.array)) is not None:
            first = int(data[0])
            return Computed(
                self.writer, value.shape, value.dtype, lambda i: position(first + dot(i, steps), value.dtype), [], 0
            )
        return Stored(self.writer, value.shape, self.writer.constant(value.name or "table", value.dtype, data))


def _steps(table: NDArray[Any]) -> list[int] | None:
    """By how much the integers change along each axis, if they do so evenly, as those of `arange` do."""
    if table.min() < -_MOST_COUNTED or table.max() > _MOST_COUNTED:
        return None
    changes = [np.diff(table.astype(np.int64), axis=axis).ravel() for axis in range(table.ndim)]
    is_even = all((change == change[:1]).all() for change in changes)
    return [int(change[0]) if change.size else 0 for change in changes] if is_even else None


Lower: TypeAlias = Callable[..., "Array | Sequence[Array]"]


@dataclass(frozen=True)
class Rule:
    """`lower(lowering, op, *inputs)` gives the outputs of the ops for which `accepts(op, target)` holds."""

    lower: Lower
    accepts: Callable[[Op[Any], Target], bool] = lambda op, target: True

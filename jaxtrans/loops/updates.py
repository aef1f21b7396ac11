"""Follows arrays through their updates, to tell which may stay in one place.

    row = cache[i]                      # a part of cache
    row = row.at[k].set(0)              # an update; its origin is the first row
    cache = cache.at[i].set(row)        # a write-back: the part returns to where it came from

What is found here only says where working in place is worth a try. Liveness decides whether it is safe.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxtrans.ir import Constant, Dim, Module, Op, Region, Shape, Value, dims, taken_shape
from jaxtrans.ir.control import Carry, as_loop
from jaxtrans.ir.dims import typical
from jaxtrans.ir.types import without_units
from jaxtrans.loops.indices import Index, at_most, dot, row_major
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Variable

UPDATES = ("put", "update_slice")
LOOPS = ("for", "while", "repeat")


class Origin(NamedTuple):
    """The array that a value is, but for its shape and for updates of a few of its elements."""

    value: Value
    is_updated: bool = False


@dataclass(frozen=True)
class Window:
    """Where the elements of a view lie in the array `base`."""

    base: Value
    shape: Shape
    strides: Index
    offset: Dim = 0

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, row_major(self.shape)))

    def lies_at(self, offset: Dim, size: Dim) -> bool:
        return self.is_contiguous and (self.offset, self.size) == (offset, size)

    def is_apart_from(self, other: "Window") -> bool:
        """Whether the two certainly share no element."""
        return any(at_most(one._last + 1, two.offset) for one, two in ((self, other), (other, self)))

    @property
    def _last(self) -> Dim:
        return self.offset + dot((size - 1 for size in self.shape), self.strides)

    def reshaped(self, shape: Shape) -> "Window | None":
        """None if that takes a copy."""
        if self.is_contiguous:
            return Window(self.base, shape, row_major(shape), self.offset)
        if without_units(shape) != without_units(self.shape):
            return None
        strides = (stride for stride, size in zip(self.strides, self.shape) if size != 1)
        return Window(self.base, shape, tuple(0 if size == 1 else next(strides) for size in shape), self.offset)


def carries(op: Op[Any]) -> list[Carry]:
    """Those of one of `LOOPS`."""
    if loop := as_loop(op):
        return loop.carries
    (body,) = op.regions
    return list(map(Carry, op.inputs, body.params, body.results, op.outputs[: op.attrs.carries]))


def is_large(value: Value) -> bool:
    """Whether a copy of it takes long enough to matter."""
    return typical(value.type.size) > current_machine().large_array


class Lineage:
    """The origin of each value, and the window of each view."""

    def __init__(self) -> None:
        self.functions: dict[str, Region] = {}
        """The bodies of the functions that have been followed."""
        self._origins: dict[Value, Origin] = {}
        self._windows: dict[Value, Window] = {}
        self._indices: dict[tuple[Value, bool, Dim], Dim] = {}

    @classmethod
    def of(cls, module: Module) -> "Lineage":
        """That of a whole module."""
        lineage = cls()
        for key, function in module.functions.items():
            lineage._follow_region(function.body)
            lineage.functions[key] = function.body
        lineage._follow_region(module.main.body)
        return lineage

    def origin(self, value: Value) -> Origin:
        return self._origins.get(value) or Origin(value)

    def window(self, value: Value) -> Window:
        """All of `value` itself, unless it is a view."""
        return self._windows.get(value) or _whole(value)

    def updated_parameters(self, region: Region) -> dict[int, int]:
        """From the position of each result that is an update of a large parameter, to the position of that."""
        free = {param: position for position, param in enumerate(region.params) if is_large(param)}
        origins = enumerate(map(self.origin, region.results))
        return {k: free.pop(origin.value) for k, origin in origins if origin.is_updated and origin.value in free}

    def updated_items(self, op: Op[Any]) -> Iterator[Carry]:
        """The items of a `repeat`'s lists of which it gives an update."""
        (body,), count = op.regions, op.attrs.carries
        given, made = op.attrs.lists(op.inputs), op.attrs.lists(op.outputs)
        for result, param in self.updated_parameters(body).items():
            if min(result, param) >= count:
                for old, new in zip(given[param - count], made[result - count]):
                    yield Carry(old, body.params[param], body.results[result], new)

    def written_window(self, op: Op[Any]) -> Window | None:
        """The window of its operand that one of `UPDATES` overwrites, if it is sure to, and if it is one window."""
        x, update, *indices = op.inputs
        if op.attrs.combine != "set":
            return None
        if op.name == "put":
            return self._row(_whole(x), op.attrs, indices)
        return self._box(_whole(x), op.attrs, indices, update.shape)

    def returned_part(self, op: Op[Any]) -> Value | None:
        """For a write-back: the view, before its updates."""
        if op.name not in UPDATES or not (target := self.written_window(op)):
            return None
        part, is_updated = self.origin(op.inputs[1])
        source = self.window(part)
        is_same_array = source.base is not part and self.origin(source.base).value is self.origin(target.base).value
        is_same_place = target.is_contiguous and source.lies_at(target.offset, target.size)
        return part if is_updated and is_large(part) and is_same_array and is_same_place else None

    def write_backs(self, ops: Iterable[Op[Any]]) -> dict[Op[Any], Value]:
        """Those among `ops`, each with its `returned_part`."""
        return {op: part for op in ops if (part := self.returned_part(op))}

    def follow(self, op: Op[Any]) -> None:
        """Takes in an op whose regions have been followed."""
        if op.name in UPDATES:
            x, update, *indices = op.inputs
            written = dims.product(taken_shape(x, indices, op.attrs.axis) if op.name == "put" else update.shape)
            if 2 * typical(written) <= typical(x.type.size):
                self._origins[op.output] = Origin(self.origin(x).value, is_updated=True)
        elif op.name == "cond":
            outer = {self.origin(x).value for x in op.uses}
            for output, *choices in zip(op.outputs, *(branch.results for branch in op.regions)):
                known = [origin for origin in map(self.origin, choices) if origin.value in outer]
                self._origins[output] = max(known, key=lambda origin: origin.is_updated, default=Origin(output))
        elif op.name in LOOPS:
            for carry in [*carries(op), *(self.updated_items(op) if op.name == "repeat" else ())]:
                self._pass_on(carry)
        elif op.name == "call":
            body = self.functions[op.attrs.function]
            for result, param in self.updated_parameters(body).items():
                self._pass_on(Carry(op.inputs[param], body.params[param], body.results[result], op.outputs[result]))
        elif op.name in ("reshape", "slice", "dynamic_slice", "take"):
            if op.name == "reshape":
                self._origins[op.output] = self.origin(op.inputs[0])
            if window := self._view(op):
                self._windows[op.output] = window

    def _follow_region(self, region: Region) -> None:
        for op in region.ops:
            for inner in op.regions:
                self._follow_region(inner)
            self.follow(op)

    def _pass_on(self, carry: Carry) -> None:
        outside, inside = self.origin(carry.initial), self.origin(carry.next)
        if inside.value is carry.parameter:
            self._origins[carry.result] = Origin(outside.value, outside.is_updated or inside.is_updated)

    def _view(self, op: Op[Any]) -> Window | None:
        whole, shape, attrs = self.window(op.inputs[0]), op.output.shape, op.attrs
        if op.name == "reshape":
            return whole.reshaped(shape)
        if op.name == "slice":
            strides = tuple(stride * step for stride, step in zip(whole.strides, attrs.strides))
            return Window(whole.base, shape, strides, whole.offset + dot(attrs.starts, whole.strides))
        if op.name == "take":
            return self._row(whole, attrs, op.inputs[1:])
        return self._box(whole, attrs, op.inputs[1:], shape)

    def _row(self, whole: Window, attrs: Any, indices: Sequence[Value]) -> Window | None:
        before, after = slice(attrs.axis), slice(attrs.axis + len(indices), None)
        offset = self._offset(whole, attrs, dict(enumerate(indices, attrs.axis)), (1,) * len(whole.shape))
        shape, strides = whole.shape[before] + whole.shape[after], whole.strides[before] + whole.strides[after]
        return None if offset is None else Window(whole.base, shape, strides, offset)

    def _box(self, whole: Window, attrs: Any, starts: Sequence[Value], shape: Shape) -> Window | None:
        offset = self._offset(whole, attrs, dict(zip(attrs.axes, starts)), shape)
        return None if offset is None else replace(whole, shape=shape, offset=offset)

    def _offset(self, whole: Window, attrs: Any, starts: Mapping[int, Value], shape: Shape) -> Dim | None:
        if attrs.bounds == "drop" or any(start.shape for start in starts.values()):
            return None
        places = [self._index(start, attrs.wrap, whole.shape[axis] - shape[axis]) for axis, start in starts.items()]
        return whole.offset + dot(places, (whole.strides[axis] for axis in starts))

    def _index(self, index: Value, wrap: bool, last: Dim) -> Dim:
        """`index` once it is wrapped and clamped: a number, or a variable that stands for it."""
        if isinstance(index, Constant) and index.array >= 0 and at_most(int(index.array), last):
            return int(index.array)
        if (index, wrap, last) not in self._indices:
            variable = Variable(f"#{len(self._indices)}")
            variable.limits = 0, last
            self._indices[index, wrap, last] = dims.variable(variable)
        return self._indices[index, wrap, last]


def _whole(value: Value) -> Window:
    return Window(value, value.shape, row_major(value.shape))

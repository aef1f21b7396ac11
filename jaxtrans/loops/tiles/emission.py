"""Makes the `tiles` op of a group."""

import math
from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Constant, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.ir.roles import role_name
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.loops.tiles.axes import Axis, Cut
from jaxtrans.loops.tiles.groups import Group, Halo

_NO_HALO = Halo()


class _Window(NamedTuple):
    """The part of an outer array that a tile reads."""

    cut: Cut
    halo: Halo


class _Part(NamedTuple):
    """What stands for a value within a tile."""

    value: Value
    start: int = 0
    """How far beyond the tile's own start it begins."""


def tiled(group: Group, size: int) -> tuple[Op[Any], ...]:
    """The ops that define the group's exports, by tiles of this size."""
    tile, count = _Tile(group, size), math.ceil(group.length / size)
    body = tile.region()
    for op in group.members:
        for y in (y for y in op.outputs if y in group.exports):
            y.name = y.name or role_name(op)
    # A result that is not cut gets a row for each tile.
    stacks = {
        y: Value(Type((count, *y.shape), y.dtype), f"partial_{y.name}")
        for y, axis in group.exports.items()
        if axis is None
    }
    inputs, outputs = tuple(cut.value for cut, _ in tile.windows), tuple(stacks.get(y, y) for y in group.exports)
    reads = tuple(a.TileWindow(cut.axis, tile.scale(cut), halo.low) for cut, halo in tile.windows)
    spec = a.Tiles(group.length, size, reads, tuple(group.exports.values()))
    ops: list[Op[Any]] = [Op("tiles", inputs, outputs, spec, (body,), group.span)]
    for op, axis in group.members.items():
        for y in (y for y in op.outputs if y in stacks):
            if axis.reduction:
                ops.append(Op(axis.reduction, (stacks[y],), (y,), a.Axes((0,)), (), op.span))
            else:
                # Every tile has the same, as of a loop's clock.
                ops.append(Op("take", (stacks[y], Constant(0, I32)), (y,), a.Take(0, "inside"), (), op.span))
    return tuple(ops)


class _Tile:
    """Builds the region that computes one tile."""

    def __init__(self, group: Group, size: int) -> None:
        self._group, self._size, self._has_halos = group, size, group.has_halos
        self._builder = Builder()
        self._overlap = Value(Type((), I32))
        """How many of its rows the tile before has had."""
        self._parts: dict[Value, _Part] = {}
        self.windows: dict[_Window, Value] = {}

    def scale(self, cut: Cut) -> int:
        """The value's elements along its axis for each one of the group's range."""
        return 1 if self._has_halos else fixed(cut.value.shape[cut.axis]) // self._group.length

    def region(self) -> Region:
        def build() -> list[Value]:
            for op, axis in self._group.members.items():
                self._add(op, axis, self._group.halos[op])
            return [self._read(y, axis) for y, axis in self._group.exports.items()]

        region = self._builder.region((), build)
        return Region((self._overlap, *self.windows.values()), region.ops, region.results)

    def _new_part(self, x: Value, axis: int | None, halo: Halo = _NO_HALO) -> Value:
        if axis is None:
            return Value(x.type, x.name)
        length = self.scale(Cut(x, axis)) * self._size + halo.width
        return Value(Type(replaced(x.shape, axis, length), x.dtype), x.name)

    def _read(self, x: Value, axis: int | None, halo: Halo = _NO_HALO) -> Value:
        if axis is None:
            return self._parts.get(x, _Part(x)).value
        wanted = self._new_part(x, axis, halo)
        if x not in self._parts:
            return self.windows.setdefault(_Window(Cut(x, axis), halo), wanted)
        part = self._parts[x]
        if part.value.shape == wanted.shape:
            return part.value
        first = halo.low - part.start
        return self._builder.slice_axis(part.value, axis, first, first + wanted.shape[axis])

    def _add(self, op: Op[Any], axis: Axis, halo: Halo = _NO_HALO) -> None:
        inputs = tuple(self._read(*access, halo.shifted(axis.shift)) for access in axis.reads[: len(op.inputs)])
        if axis.reduction and op in self._group.members and self._group.length % self._size:
            inputs = self._without_overlap(op, axis, inputs)
        outputs = tuple(self._new_part(*access, halo) for access in axis.writes)
        regions = tuple(self._nested(op, region, axis) for region in op.regions)
        attrs = op.attrs
        if op.name == "slice" and (k := axis.writes[0].axis) is not None:
            attrs = a.Slice(replaced(attrs.starts, k, 0), replaced(attrs.stops, k, outputs[0].shape[k]), attrs.strides)
        self._builder.add(Op(op.name, inputs, outputs, attrs, regions, op.span))
        self._parts.update((y, _Part(part, halo.low)) for y, part in zip(op.outputs, outputs))

    def _without_overlap(self, op: Op[Any], axis: Axis, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """The operands of a reduction, with neutral terms in the place of those that the tile before has had."""
        b, combine = self._builder, REDUCTIONS[str(axis.reduction).removeprefix("reduce_")]

        def masked(terms: Value, cut: Cut, further_axes: int = 0) -> Value:
            """The `terms` end with the axes of the cut value, and then some further ones."""
            length, later_axes = self.scale(cut) * self._size, len(cut.value.shape) - 1 - cut.axis + further_axes
            rows = b.reshape(b.op("iota", [], Type((length,), I32)), (length, *(1,) * later_axes))
            is_new = b.elementwise("ge", rows, b.elementwise("mul", self._overlap, self.scale(cut)))
            return b.elementwise("where", is_new, terms, Constant(terms.dtype.identity(combine)))

        if op.name != "put":
            return tuple(map(masked, inputs, axis.cuts))
        operand, updates, *indices = inputs
        cuts_an_index = any(access.axis is not None for access in axis.reads[2:])
        row_rank = len(operand.shape) - op.attrs.axis - len(indices)
        return operand, masked(updates, axis.cuts[-1], row_rank if cuts_an_index else 0), *indices

    def _nested(self, op: Op[Any], region: Region, axis: Axis) -> Region:
        loop = as_loop(op)
        result_axes = [None] if loop and region is loop.test else [access.axis for access in axis.writes]

        def build(*params: Value) -> list[Value]:
            self._parts.update(zip(region.params, map(_Part, params)))
            for inner in region.ops:
                self._add(inner, axis.nested.get(inner) or Axis.uncut(inner))
            return list(map(self._read, region.results, result_axes))

        return self._builder.region([self._new_part(x, axis.inner.get(x)) for x in region.params], build)

"""Makes the `tiles` op of a group."""

from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Constant, Dim, Op, Region, Type, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.roles import role_name
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Extent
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


def tile_count(length: Dim, size: int) -> Dim:
    """A symbolic length gets one tile, or else as many for each core."""
    count, cores = (length + size - 1) // size, current_machine().cores
    if isinstance(length, int) or size == 1:
        return count
    return dims.apply("min", cores * count - cores + 1, (length + cores * size - 1) // (cores * size) * cores)


def _extent(length: Dim, size: int, key: str) -> Dim:
    if length % size == 0 and (size == 1 or isinstance(length, int)):
        return size
    return dims.variable(Extent.up_to(size, key, "extent"))


def tiled(group: Group, size: int, key: str) -> tuple[Op[Any], ...]:
    """The ops that define the group's exports, by tiles of at most this size. `key` is unique in the program."""
    extent, count = _extent(group.length, size, key), tile_count(group.length, size)
    tile = _Tile(group, extent)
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
    writes = tuple(None if k is None else a.TileWindow(k, tile.scale(Cut(y, k))) for y, k in group.exports.items())
    spec = a.Tiles(group.length, count, size, extent, reads, writes)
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

    def __init__(self, group: Group, extent: Dim) -> None:
        self._group, self._extent, self._has_halos = group, extent, group.has_halos
        self._builder = Builder()
        self._start = Value(Type((), I32))
        self._parts: dict[Value, _Part] = {}
        self.windows: dict[_Window, Value] = {}

    def scale(self, cut: Cut) -> Dim:
        """The value's elements along its axis for each one of the group's range."""
        whole = cut.value.shape[cut.axis]
        return 1 if self._has_halos or whole == self._group.length else whole // self._group.length

    def region(self) -> Region:
        def build() -> list[Value]:
            for op, axis in self._group.members.items():
                self._add(op, axis, self._group.halos[op])
            return [self._read(y, axis) for y, axis in self._group.exports.items()]

        region = self._builder.region((), build)
        return Region((self._start, *self.windows.values()), region.ops, region.results)

    def _new_part(self, x: Value, axis: int | None, halo: Halo = _NO_HALO) -> Value:
        if axis is None:
            return Value(x.type, x.name)
        length = self.scale(Cut(x, axis)) * self._extent + halo.width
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
        if axis.start is not None:
            b, (cut,) = self._builder, axis.cuts
            start = b.elementwise("add", b.elementwise("mul", self._start, b.size(self.scale(cut), I32)), halo.low)
            inputs = (*inputs[: axis.start], b.elementwise("add", inputs[axis.start], start), *inputs[axis.start + 1 :])
        outputs = tuple(self._new_part(*access, halo) for access in axis.writes)
        regions = tuple(self._nested(op, region, axis) for region in op.regions)
        attrs = op.attrs
        if op.name == "slice" and (k := axis.writes[0].axis) is not None:
            attrs = a.Slice(replaced(attrs.starts, k, 0), replaced(attrs.stops, k, outputs[0].shape[k]), attrs.strides)
        self._builder.add(Op(op.name, inputs, outputs, attrs, regions, op.span))
        self._parts.update((y, _Part(part, halo.low)) for y, part in zip(op.outputs, outputs))

    def _nested(self, op: Op[Any], region: Region, axis: Axis) -> Region:
        loop = as_loop(op)
        result_axes = [None] if loop and region is loop.test else [access.axis for access in axis.writes]

        def build(*params: Value) -> list[Value]:
            self._parts.update(zip(region.params, map(_Part, params)))
            for inner in region.ops:
                self._add(inner, axis.nested.get(inner) or Axis.uncut(inner))
            return list(map(self._read, region.results, result_axes))

        return self._builder.region([self._new_part(x, axis.inner.get(x)) for x in region.params], build)

"""Makes the `tiles` op of a group."""

from typing import Any

from jaxtrans.ir import Builder, Constant, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.builder import replaced
from jaxtrans.ir.ops import REDUCTIONS
from jaxtrans.ir.roles import role_name
from jaxtrans.ir.types import I32
from jaxtrans.loops.tiles.axes import Axis
from jaxtrans.loops.tiles.groups import Group


def tiled(group: Group, size: int) -> tuple[Op[Any], ...]:
    """The ops that define the group's exports, by tiles of this size."""
    tile, count = _Tile(group, size), -(-group.length // size)
    body = tile.region()
    for op in group.members:
        for y in (y for y in op.outputs if y in group.exports):
            y.name = y.name or role_name(op)
    stacks = {y: Value(Type((count, *y.shape), y.dtype), f"partial_{y.name}") for y in tile.whole}
    outputs = tuple(stacks.get(y, y) for y in group.exports)
    reads = tuple((k, tile.scale(x, k), low) for x, k, low, _ in tile.windows)
    spec = a.Tiles(group.length, size, reads, tuple(group.exports.values()))
    span = next((op.span for op in group.members if op.span), None)
    ops: list[Op[Any]] = [Op("tiles", tuple(x for x, *_ in tile.windows), outputs, spec, (body,), span)]
    for op, axis in group.members.items():
        for y in (y for y in op.outputs if y in stacks):
            if axis.reduction:
                ops.append(Op(axis.reduction, (stacks[y],), (y,), a.Axes((0,)), (), op.span))
            else:
                # Every tile has the same, as of a loop's clock.
                ops.append(Op("take", (stacks[y], Constant(0, I32)), (y,), a.Take(0, "inside"), (), op.span))
    return tuple(ops)


class _Tile:
    def __init__(self, group: Group, size: int) -> None:
        self._group, self._size, self._has_halos = group, size, group.has_halos
        self._builder, self._overlap = Builder(), Value(Type((), I32))
        # The part that stands for each value, and where it starts.
        self._parts: dict[Value, tuple[Value, int]] = {}
        self.windows: dict[tuple[Value, int, int, int], Value] = {}
        self.whole = [y for y, k in group.exports.items() if k is None]

    def scale(self, x: Value, k: int) -> int:
        return 1 if self._has_halos else int(str(x.shape[k])) // self._group.length

    def region(self) -> Region:
        def build() -> list[Value]:
            for op, axis in self._group.members.items():
                self._add(op, axis, *self._group.halos[op])
            return [self._read(y, k) for y, k in self._group.exports.items()]

        region = self._builder.region((), build)
        return Region((self._overlap, *self.windows.values()), region.ops, region.results)

    def _part(self, x: Value, k: int | None, halo: int = 0) -> Value:
        shape = x.shape if k is None else replaced(x.shape, k, self.scale(x, k) * self._size + halo)
        return Value(Type(shape, x.dtype), x.name)

    def _read(self, x: Value, k: int | None, low: int = 0, high: int = 0) -> Value:
        if k is None:
            return self._parts.get(x, (x,))[0]
        wanted = self._part(x, k, high - low)
        if x not in self._parts:
            return self.windows.setdefault((x, k, low, high), wanted)
        part, start = self._parts[x]
        if part.shape == wanted.shape:
            return part
        return self._builder.slice_axis(part, k, low - start, low - start + wanted.shape[k])

    def _add(self, op: Op[Any], axis: Axis, low: int = 0, high: int = 0) -> None:
        shift = axis.shift or 0
        inputs = tuple(self._read(x, k, low + shift, high + shift) for x, k in axis.reads[: len(op.inputs)])
        if axis.reduction and op in self._group.members and self._group.length % self._size:
            inputs = self._without_overlap(op, axis, inputs)
        outputs = tuple(self._part(y, k, high - low) for y, k in axis.writes)
        regions = tuple(
            self._nested(region, axis, op.name == "while" and region is op.regions[0]) for region in op.regions
        )
        attrs = op.attrs
        if op.name == "slice" and (k := axis.writes[0][1]) is not None:
            attrs = a.Slice(replaced(attrs.starts, k, 0), replaced(attrs.stops, k, outputs[0].shape[k]), attrs.strides)
        self._builder.add(Op(op.name, inputs, outputs, attrs, regions, op.span))
        self._parts.update((y, (part, low)) for y, part in zip(op.outputs, outputs))

    def _without_overlap(self, op: Op[Any], axis: Axis, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """The operands of a reduction, with neutral terms in the place of those that the tile before has had."""
        b, combine = self._builder, REDUCTIONS[str(axis.reduction).removeprefix("reduce_")]

        def masked(terms: Value, x: Value, k: int, later_axes: int) -> Value:
            scale = self.scale(x, k)
            counts = b.reshape(
                b.op("iota", [], Type((scale * self._size,), I32)), (scale * self._size, *[1] * later_axes)
            )
            is_new = b.elementwise("ge", counts, b.elementwise("mul", self._overlap, scale))
            return b.elementwise("where", is_new, terms, Constant(terms.dtype.identity(combine)))

        if op.name != "put":
            return tuple(masked(own, *cut, len(own.shape) - 1 - cut[1]) for own, cut in zip(inputs, axis.cuts))
        (x, k), row = axis.cuts[-1], len(op.inputs[0].shape) - op.attrs.axis - len(op.inputs[2:])
        is_index = any(k is not None for _, k in axis.reads[2:])
        return inputs[0], masked(inputs[1], x, k, len(x.shape) - 1 - k + row * is_index), *inputs[2:]

    def _nested(self, region: Region, axis: Axis, is_test: bool) -> Region:
        def build(*params: Value) -> list[Value]:
            self._parts.update((old, (new, 0)) for old, new in zip(region.params, params))
            for op in region.ops:
                if op in axis.nested:
                    self._add(op, axis.nested[op])
                else:
                    whole = Axis(tuple((x, None) for x in op.inputs), tuple((y, None) for y in op.outputs))
                    self._add(op, whole)
            places = [None] if is_test else [k for _, k in axis.writes]
            return [self._read(y, k) for y, k in zip(region.results, places)]

        return self._builder.region([self._part(x, axis.inner.get(x)) for x in region.params], build)

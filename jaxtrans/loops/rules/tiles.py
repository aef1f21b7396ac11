"""The loop over tiles."""

import functools

from jaxtrans.ir import Dim, Op, Shape, attrs, dims
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored, Uniform
from jaxtrans.loops.folding import position
from jaxtrans.loops.indices import variables_of
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.traverse import Rewriter, bodies, buffers_of, operands, parts, reads, walk, writes
from jaxtrans.loops.writer import Writer


class _InPlace(Rewriter):
    """Moves a tile's own buffers to the places that they would be copied to."""

    def __init__(self, block: n.Block) -> None:
        copied = {b for s in walk(block) if isinstance(s, n.Copy) for b in (s.target, s.source)}
        self._movable = {s.buffer for s in block if isinstance(s, n.Allocate)} - copied
        self._made_by_routines = {b for s in block if isinstance(s, n.Call) for b in writes(s)}
        self.places: dict[n.Buffer, Stored] = {}

    def take(self, result: Array, target: Stored) -> bool:
        if not (isinstance(result, Stored) and result.is_whole and result.buffer in self._movable):
            return False
        return target.is_contiguous and self.places.setdefault(result.buffer, target) is target

    def take_operand(self, writing: n.Block, target: Stored) -> None:
        """A product is made where its epilogue's result goes, since its arithmetic hides the wait for that memory."""
        nest = [s for s in writing if bodies(s) or buffers_of(s)]
        read = dict.fromkeys(b for s in walk(writing) for b in reads(s) if b in self._made_by_routines)
        for buffer in (b for b in read if isinstance(b, n.Buffer) and b in self._movable and b.dtype is target.dtype):
            if len(nest) == 1 and target.is_contiguous and buffer.size == dims.at_its_most(target.size):
                self.places[buffer] = target
                loop = self.statement(nest[0])
                if isinstance(loop, n.For) and loop.independent and _reads_in_step(loop, target.buffer):
                    return
                del self.places[buffer]

    def address(self, buffer: n.Buffer, offset: Dim) -> tuple[n.Buffer, Dim]:
        place = self.places.get(buffer)
        return (place.buffer, place.offset + offset) if place else (buffer, offset)


def _reads_in_step(loop: n.For, buffer: n.Buffer) -> bool:
    """Whether the nest has one store to the buffer, and reads nothing of it but what that is about to replace."""
    accesses = [
        x for s in walk([loop]) for x in parts(operands(s)) if isinstance(x, n.Load | n.Pointer) and x.buffer is buffer
    ]
    *loads, store = accesses
    return all(isinstance(x, n.Load) and x.offset == store.offset for x in loads) and isinstance(store, n.Pointer)


def _apply(op: str, left: n.Expression, right: n.Expression) -> n.Apply:
    return n.Apply(op, (left, right), n.INDEX)


def _index(value: Dim) -> n.Expression:
    return position(value, n.INDEX)


def _start(writer: Writer, spec: attrs.Tiles, tile: Dim) -> Dim:
    """Where the tile starts. It also defines the tile's extent, if that varies."""
    if isinstance(spec.extent, int):
        return tile * spec.size
    (extent,) = variables_of(spec.extent)
    if isinstance(spec.length, int):
        writer.add(n.Let(extent, _apply("min", _index(spec.size), _index(spec.length - tile * spec.size))))
        return tile * spec.size
    # Tiles share out whole units evenly, so that none is left with a sliver.
    unit = max(1, min(spec.size // 8, 2 * current_machine().vector_lanes))
    units = writer.let(_index((spec.length + unit - 1) // unit), "units")
    tiles = writer.let(_index(spec.count), "tiles")

    def edge(number: Dim) -> n.Expression:
        share = _apply("div", _apply("mul", _index(number), units), tiles)
        return share if unit == 1 else _apply("mul", _index(unit), share)

    first = writer.index(writer.let(edge(tile), "first"), (0, spec.length - 1))
    writer.add(n.Let(extent, _apply("sub", _apply("min", _index(spec.length), edge(tile + 1)), _index(first))))
    return first


def _window(x: Array, axis: int, start: Dim, shape: Shape) -> Array:
    return x.window(replaced((0,) * len(shape), axis, start), shape)


def _tiles(lowering: Lowering, op: Op[attrs.Tiles], *arrays: Array) -> list[Array]:
    writer, (body,) = lowering.writer, op.regions
    outputs = [Stored.allocate(writer, y.name or lowering.name, y.shape, y.dtype) for y in op.outputs]

    def run_tile(tile: Dim) -> None:
        first = _start(writer, op.attrs, tile)
        windows = [
            _window(x, axis, scale * first + offset, param.shape)
            for x, param, (axis, scale, offset) in zip(arrays, body.params[1:], op.attrs.reads)
        ]
        with writer.scope() as statements:
            results = lowering.inner(body, [Uniform(writer, (), position(first, I32)), *windows])
            in_place = _InPlace(writer.open_block())
            for y, result, window in zip(outputs, results, op.attrs.writes):
                if window is None:
                    target: Array = y.view(result.shape, lambda index: (tile, *index))
                else:
                    target = _window(y, window.axis, window.scale * first, result.shape)
                if not (isinstance(target, Stored) and in_place.take(result, target)):
                    writing = writer.block(functools.partial(result.write_to, target))
                    if len(results) == 1 and isinstance(target, Stored):
                        in_place.take_operand(writing, target)
                    for statement in writing:
                        writer.add(statement)
        for statement in statements:
            if not (isinstance(statement, n.Allocate) and statement.buffer in in_place.places):
                writer.add(in_place.statement(statement))

    writer.loop(0, op.attrs.count, run_tile, name="tile")
    return list(outputs)


def _extent(lowering: Lowering, op: Op[attrs.Size], count: Array) -> list[Array]:
    (extent,) = variables_of(op.attrs.size)
    lowering.writer.add(n.Let(extent, n.Apply("convert", (count.at(()),), n.INDEX)))
    return []


RULES = {"tiles": Rule(_tiles), "extent": Rule(_extent)}

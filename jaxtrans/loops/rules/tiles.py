"""The loop over tiles."""

from jaxtrans.ir import Dim, Op, Shape, attrs
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.types import I32
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored, Uniform
from jaxtrans.loops.folding import position
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.traverse import Rewriter, walk
from jaxtrans.loops.writer import Writer


class _InPlace(Rewriter):
    """Moves a tile's own buffers to the places that they would be copied to."""

    def __init__(self, block: n.Block) -> None:
        copied = {b for s in walk(block) if isinstance(s, n.Copy) for b in (s.target, s.source)}
        self._movable = {s.buffer for s in block if isinstance(s, n.Allocate)} - copied
        self.places: dict[n.Buffer, Stored] = {}

    def take(self, result: Array, target: Stored) -> bool:
        if not (isinstance(result, Stored) and result.is_whole and result.buffer in self._movable):
            return False
        return target.is_contiguous and self.places.setdefault(result.buffer, target) is target

    def address(self, buffer: n.Buffer, offset: Dim) -> tuple[n.Buffer, Dim]:
        place = self.places.get(buffer)
        return (place.buffer, place.offset + offset) if place else (buffer, offset)


def _bounded(writer: Writer, op: str, index: Dim, bound: int, most: int, role: str) -> Dim:
    value = n.Apply(op, (position(index, n.INDEX), position(bound, n.INDEX)), n.INDEX)
    return writer.index(writer.let(value, role), (0, most))


def _window(x: Array, axis: int, start: Dim, shape: Shape) -> Array:
    return x.window(replaced((0,) * len(shape), axis, start), shape)


def _tiles(lowering: Lowering, op: Op[attrs.Tiles], *arrays: Array) -> list[Array]:
    writer, (body,), length, size = lowering.writer, op.regions, op.attrs.length, op.attrs.size
    outputs = [Stored.allocate(writer, y.name or lowering.name, y.shape, y.dtype) for y in op.outputs]

    def run_tile(tile: Dim) -> None:
        first: Dim = tile * size
        overlap: Dim = 0
        if length % size:
            first = _bounded(writer, "min", tile * size, length - size, length - size, "first")
            overlap = _bounded(writer, "max", tile * size - (length - size), 0, -length % size, "overlap")
        windows = [
            _window(x, axis, scale * first + offset, param.shape)
            for x, param, (axis, scale, offset) in zip(arrays, body.params[1:], op.attrs.reads)
        ]
        with writer.scope() as statements:
            results = lowering.inner(body, [Uniform(writer, (), position(overlap, I32)), *windows])
            in_place = _InPlace(writer.open_block())
            for y, result, axis in zip(outputs, results, op.attrs.writes):
                if axis is None:
                    target: Array = y.view(result.shape, lambda index: (tile, *index))
                else:
                    # What the tile before has made is computed again, but not written again.
                    scale = y.shape[axis] // length
                    shape = replaced(result.shape, axis, scale * (size - overlap))
                    result = _window(result, axis, scale * overlap, shape) if overlap != 0 else result
                    target = _window(y, axis, scale * tile * size, shape)
                if not (isinstance(target, Stored) and in_place.take(result, target)):
                    result.write_to(target)
        for statement in statements:
            if not (isinstance(statement, n.Allocate) and statement.buffer in in_place.places):
                writer.add(in_place.statement(statement))

    writer.loop(0, -(-length // size), run_tile, name="tile")
    return list(outputs)


RULES = {"tiles": Rule(_tiles)}

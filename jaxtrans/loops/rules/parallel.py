"""Tiles and shards on threads, and MPI's calls."""

from typing import Any, cast

from jaxtrans.ir import OPS, Dim, Op, Shape, attrs, dims
from jaxtrans.ir.builder import replaced
from jaxtrans.ir.ops import MPI_OPS
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored
from jaxtrans.loops.folding import position
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.passes.placement import aligned


def _parallel_for(lowering: Lowering, op: Op[attrs.Scan], *arrays: Array) -> list[Array]:
    """Its region is one call, by `plan_threads`. Each shard has its own part of the scratch."""
    writer, (body,), count = lowering.writer, op.regions, op.attrs.length
    (work,) = body.ops
    callee = lowering.context.procedures[work.attrs.function]
    stacks = {row: array.contiguous(row.name or "shards") for row, array in zip(body.params, arrays)}
    shared = {x: lowering.array(x) for x in work.inputs if x not in stacks}
    passed = {x: array.contiguous("argument").pointer() if x.shape else array.at(()) for x, array in shared.items()}
    outputs = [Stored.allocate(writer, x.name or "shards", x.shape, x.dtype) for x in op.outputs]
    share = aligned(callee.workspace_bytes)
    scratch = [writer.allocate("scratch", n.SCRATCH, count * share)] if share != 0 else []
    counter = writer.counter(0, count, "device")
    device = dims.variable(counter)

    def run_shard() -> None:
        passed.update({x: stack.pointer((device,)) if x.shape else stack.at((device,)) for x, stack in stacks.items()})
        written = [y.pointer((device,), True) for y in outputs] + [n.Pointer(s, device * share, True) for s in scratch]
        arguments = (*(passed[x] for x in work.inputs), *written)
        writer.add(n.Call(callee, arguments, None, callee.work, callee.can_fail))

    writer.add(n.For(counter, 0, count, writer.block(run_shard), threads=1))
    return list(outputs)


def _tiles(lowering: Lowering, op: Op[attrs.Tiles], *arrays: Array) -> list[Array]:
    writer, (body,), length, size = lowering.writer, op.regions, op.attrs.length, op.attrs.size
    outputs = [Stored.allocate(writer, y.name or "tiles", y.shape, y.dtype) for y in op.outputs]

    def bounded(name: str, index: Dim, bound: int, most: int, role: str) -> Dim:
        value = n.Apply(name, (position(index, n.INDEX), position(bound, n.INDEX)), n.INDEX)
        return writer.index(writer.let(value, role), (0, most))

    def window(x: Array, axis: int, start: Dim, shape: Shape) -> Array:
        return x.window(replaced((0,) * len(shape), axis, start), shape)

    def run_tile(tile: Dim) -> None:
        first, overlap = tile * size, cast(Dim, 0)
        if length % size:
            first = bounded("min", tile * size, length - size, length - size, "first")
            overlap = bounded("max", tile * size - (length - size), 0, -length % size, "overlap")
        windows = [
            window(x, axis, scale * first + offset, param.shape)
            for x, param, (axis, scale, offset) in zip(arrays, body.params, op.attrs.reads)
        ]
        for y, result, axis in zip(outputs, lowering.inner(body, windows), op.attrs.writes):
            if axis is None:
                result.write_to(y.view(result.shape, lambda index: (tile, *index)))
                continue
            scale = y.shape[axis] // length
            # What the tile before has made is computed again, but not written again.
            shape = replaced(result.shape, axis, scale * (size - overlap))
            fresh = window(result, axis, scale * overlap, shape) if overlap != 0 else result
            fresh.write_to(window(y, axis, scale * tile * size, shape))

    writer.loop(0, -(-length // size), run_tile, name="tile")
    return list(outputs)


def _exchange(lowering: Lowering, op: Op[Any], *arrays: Array) -> list[Array]:
    """The routine gets each array as a pointer and a size, and then the ranks that it sends to and receives from."""
    writer, sent = lowering.writer, int(op.name not in ("mpi_recv", "mpi_barrier", "mpi_rank"))
    outputs = [Stored.allocate(writer, lowering.name, x.shape, x.dtype) for x in op.outputs]
    buffers = [(x.contiguous("sent").pointer(), x.size) for x in arrays[:sent]]
    buffers += [(y.pointer((), True), y.size) for y in outputs]
    arguments = [part for pointer, size in buffers for part in (pointer, position(size, n.INDEX))]
    peers = [peer.at(()) for peer in arrays[sent:]]
    writer.add(n.Call(op.name, (*arguments, *peers), has_effect=OPS[op.name].has_effect, attrs=op.attrs))
    return list(outputs)


RULES = {
    "tiles": Rule(_tiles),
    "parallel_for": Rule(_parallel_for, lambda op, target: target.threads),
    **dict.fromkeys(MPI_OPS, Rule(_exchange, lambda op, target: op.name in target.routines)),
}

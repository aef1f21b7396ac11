"""Shards on threads, and MPI's calls."""

from typing import Any

from jaxtrans.ir import OPS, Op, attrs, dims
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
    "parallel_for": Rule(_parallel_for, lambda op, target: target.threads),
    **dict.fromkeys(MPI_OPS, Rule(_exchange, lambda op, target: op.name in target.routines)),
}

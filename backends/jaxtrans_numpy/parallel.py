"""Shards on a pool of threads, and calls of mpi4py."""

from typing import Any

from jaxtrans.dialect import Expr, Rule, call, mpi
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.base import Printer

# Starting threads takes as long as this many operations on one element.
_LEAST_WORK = 500_000
# NumPy lets other threads run only during an op, and handing over the GIL takes microseconds.
_LEAST_WORK_PER_OP = 10_000


def is_worth_threads(ops: int, work: int) -> bool:
    """Whether shards of this cost finish sooner on threads."""
    return work >= max(_LEAST_WORK, _LEAST_WORK_PER_OP * ops)


def _parallel_for(p: Printer, op: Op[a.Scan]) -> None:
    (body,) = op.regions
    (work,) = body.ops
    stacks = [p.variable(x).atom for x in op.inputs]
    with p.inside(body):
        device = p.block.namer.fresh("device")
        p.exprs.update({row: Expr(f"{stack}[{device}]") for row, stack in zip(body.params, stacks)})
        shard = p.rules["call"](p, work)
    rows = f"[{shard}]" if len(op.outputs) == 1 else shard
    mapped = call("_on_threads", f"lambda {device}: {rows}", p.dim(op.attrs.length))
    targets = p.targets(op.outputs, "shards") + ("," if len(op.outputs) == 1 else "")
    p.write(f"{targets} = {mapped}" if op.outputs else mapped.text)


def _exchange(p: Printer, op: Op[Any]) -> None:
    helper, arguments, keywords = mpi.helper_call(p, op)
    mpi.in_order(p, op, call(helper, *arguments, *p.exprs_of(op.inputs), **keywords))


RULES: dict[str, Rule] = {"parallel_for": _parallel_for, **mpi.rules(_exchange)}

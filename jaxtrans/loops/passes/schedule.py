"""Vectorizes innermost loops, and parallelizes the outermost ones that have enough work. Both are only hints.

for i:                                 for i threads:
    for j: y[i, j] = exp(x[j])   ->        for j simd: y[i, j] = exp(x[j])
"""

from dataclasses import replace

from jaxtrans.ir import Dim
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import FUNCTION_COST
from jaxtrans.loops import nodes as n
from jaxtrans.loops.costs import trips, work
from jaxtrans.loops.indices import variables_of
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Block, Statement
from jaxtrans.loops.passes.nests import as_loop, is_straight
from jaxtrans.loops.passes.placement import fits_the_stack
from jaxtrans.loops.traverse import accumulations, map_bodies, operands, parts, walk
from jaxtrans.loops.writer import Writer

_SELF_THREADED = ("matmul", "matmul_packed", "convolve", "convolve_packed", "depthwise", "winograd_convolve")


def schedule(block: Block, writer: Writer, private_bytes: int | None, may_thread: bool) -> Block:
    """`block` with `simd` and `threads` set. A thread has `private_bytes` of stack, or with None scratch."""

    def visit(statement: Statement) -> Statement:
        if (
            isinstance(statement, n.Copy)
            and may_thread
            and typical(statement.target.bytes) >= current_machine().thread_copy
        ):
            statement = as_loop(statement, writer)
        if not isinstance(statement, n.For) or not statement.independent:
            return map_bodies(statement, lambda body: schedule(body, writer, private_bytes, may_thread))
        threads = _surplus_work(statement, private_bytes) if may_thread else None
        is_nested = threads is not None and _may_leave_threads(statement, private_bytes)
        if is_nested and private_bytes is not None:
            threads, is_nested = None, False
        body = schedule(statement.body, writer, private_bytes, may_thread and (threads is None or is_nested))
        simd = is_straight(body) and not _is_short_sum(statement) and not _only_gathers(statement)
        return replace(statement, body=body, simd=simd, threads=threads, has_inner_threads=is_nested)

    return tuple(map(visit, block))


def _may_leave_threads(loop: n.For, private_bytes: int | None) -> bool:
    """Whether it may have too few iterations for the threads, while most of its body's work can be shared."""
    if loop.counter.name == "tile" and not isinstance(loop.stop, int):
        return True
    if typical(trips(loop)) >= current_machine().thread_trips:
        return False
    shared = [s for s in loop.body if _takes_threads(s, private_bytes)]
    return 4 * typical(work(shared)) >= 3 * typical(work(loop.body))


def _takes_threads(statement: Statement, private_bytes: int | None) -> bool:
    if isinstance(statement, n.Call):
        return statement.callee in _SELF_THREADED and typical(statement.work) >= current_machine().thread_work
    if not isinstance(statement, n.For) or not statement.independent:
        return False
    return typical(_surplus_work(statement, private_bytes) or 0) > 0


def _is_short_sum(loop: n.For) -> bool:
    """Adding up the lanes at the end would take longer than such a loop does without them."""
    return (
        typical(trips(loop)) < 2 * current_machine().vector_lanes
        and typical(work(loop.body)) < FUNCTION_COST
        and bool(accumulations(loop))
    )


def _only_gathers(loop: n.For) -> bool:
    """Single loads move elements by a table faster than vectors do."""
    indices = {s.variable for s in loop.body if isinstance(s, n.Let) and s.variable.dtype is n.INDEX}
    found = parts(x for s in loop.body for x in operands(s))
    return any(isinstance(x, n.Load) and not indices.isdisjoint(variables_of(x.offset)) for x in found) and all(
        x.op == "convert" for x in found if isinstance(x, n.Apply)
    )


def _surplus_work(loop: n.For, private_bytes: int | None) -> Dim | None:
    surplus = work([loop]) - current_machine().thread_work
    if (isinstance(surplus, int) and surplus <= 0) or accumulations(loop):
        return None
    private = sum(s.buffer.bytes for s in walk(loop.body) if isinstance(s, n.Allocate))
    if private_bytes is None:
        return surplus if typical(private) <= current_machine().thread_scratch else None
    return surplus if fits_the_stack(loop.body, private_bytes) else None

"""The work of statements, from the costs of their ops. It steers what is stored, vectorized and threaded."""

from collections.abc import Iterable

from jaxtrans.ir import OPS, Dim, dims
from jaxtrans.ir.dims import typical
from jaxtrans.ir.meaning.costs import TYPICAL_TRIPS
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import limits
from jaxtrans.loops.traverse import bodies, operands, parts


def op_cost(name: str) -> int:
    """Of one op on scalars."""
    return OPS[name].element_cost if name else 1


def trips(loop: n.For) -> Dim:
    """The most iterations that a loop can have, or a guess if only the data knows."""
    known = limits(loop.stop - loop.start)
    return dims.at_its_most(known[1]) if known and typical(known[1]) < 1 << 30 else TYPICAL_TRIPS


def work(block: Iterable[n.Statement]) -> Dim:
    """Of running the statements."""
    total: Dim = 0
    for statement in block:
        for part in parts(operands(statement)):
            total += op_cost(part.op) if isinstance(part, n.Apply) else int(isinstance(part, n.Load | n.Pointer))
        inner = sum(map(work, bodies(statement)))
        if isinstance(statement, n.For):
            inner *= trips(statement)
        elif isinstance(statement, n.While):
            inner *= TYPICAL_TRIPS
        total += dims.at_its_most(statement.work) if isinstance(statement, n.Call) else inner
    return total

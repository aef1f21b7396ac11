"""The cost model, in simple operations. It steers what is stored, vectorized and threaded, never a result."""

from collections.abc import Iterable

from jaxtrans.ir import Dim
from jaxtrans.ir.dims import typical
from jaxtrans.loops import machine
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import limits
from jaxtrans.loops.traverse import bodies, operands, parts

_FUNCTIONS = frozenset(
    """exp exp2 expm1 log log2 log1p logistic pow cbrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    erf erfc erf_inv lgamma digamma""".split()
)


def op_cost(name: str) -> int:
    """Of one scalar op."""
    if name in _FUNCTIONS:
        return machine.FUNCTION_COST
    return machine.DIVISION_COST if name in ("div", "rem", "sqrt", "rsqrt") else 1


def trips(loop: n.For) -> Dim:
    """The most iterations that a loop can have, or a guess if only the data knows."""
    known = limits(loop.stop - loop.start)
    return known[1] if known and typical(known[1]) < 1 << 30 else machine.TYPICAL_TRIPS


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
            inner *= machine.TYPICAL_TRIPS
        total += statement.work if isinstance(statement, n.Call) else inner
    return total

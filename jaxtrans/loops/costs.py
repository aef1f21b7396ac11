"""Rough prices, in simple operations. They steer what is stored, vectorized and threaded, never a result."""

from collections.abc import Iterable

from jaxtrans.ir import Dim
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import limits, typical
from jaxtrans.loops.traverse import bodies, operands, parts

# The price of an elementary function.
FUNCTION_COST = 24
# About ten microseconds in vector lanes, which is several times what waking the threads takes.
LEAST_THREADED_WORK = 200_000

_FUNCTIONS = """exp exp2 expm1 log log2 log1p logistic pow cbrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh
acosh atanh erf erfc erf_inv lgamma digamma"""
_COSTS = {**dict.fromkeys(_FUNCTIONS.split(), FUNCTION_COST), **dict.fromkeys(("div", "rem", "sqrt", "rsqrt"), 6)}
_TYPICAL_REPEATS = 100


def op_cost(name: str) -> int:
    """Of one scalar op."""
    return _COSTS.get(name, 1)


def trips(loop: n.For) -> Dim:
    """The most iterations that a loop can have, or a guess if only the data knows."""
    known = limits(loop.stop - loop.start)
    return known[1] if known and typical(known[1]) < 1 << 30 else _TYPICAL_REPEATS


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
            inner *= _TYPICAL_REPEATS
        total += statement.work if isinstance(statement, n.Call) else inner
    return total

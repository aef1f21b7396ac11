"""Finds the ops in whose results the sign of a zero cannot matter. There, `x + 0.0` is `x` even if that is -0.0."""

from typing import Any

from jaxtrans.ir import Op, Region, Value
from jaxtrans.ir.ops import Algebra, algebra_of


def ops_with_unsigned_zeros(region: Region) -> set[Op[Any]]:
    """Those whose results all end in `unsigned_zeros`, through ops that pass a zero's sign on to zeros alone."""
    signed: set[Value] = set(region.results)
    found = set()
    for op in reversed(region.ops):
        if op.name == "unsigned_zeros":
            continue
        if op.outputs and signed.isdisjoint(op.outputs):
            found.add(op)
            signed.update(_reveals_the_sign_of(op))
        else:
            signed.update(op.uses)
    return found


def _reveals_the_sign_of(op: Op[Any]) -> tuple[Value, ...]:
    """The values in which the sign of a zero may change more than the sign of a zero result, as in 1 / -0.0."""
    if op.name == "div":
        return op.inputs[1:]
    return op.uses if algebra_of(op) is Algebra.GENERAL and op.name not in ("convert", "square") else ()

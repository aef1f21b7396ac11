"""Decides whether masks are worth following through the loops of a library, such as an ODE solver's.

Such a loop has dozens of carries, and a mask for each makes it half as long again. The library looks after its own
divisions. So that is worth it only if a function of the user's, which it calls, may give NaN or inf.
"""

from typing import Any

from jaxtrans.ir import Module, Op
from jaxtrans.ir.control import as_loop
from jaxtrans.passes.stabilize.intervals import Intervals
from jaxtrans.passes.stabilize.singular_points import SingularPoints


def harmless_library_loops(module: Module, intervals: Intervals) -> set[Op[Any]]:
    """All loops that libraries make, or none."""
    loops = {op for op in module.walk() if as_loop(op) and op.span and op.span.is_in_library}
    if not loops:
        return loops
    library_calls = {op.span.in_users_code.as_forward() for op in loops if op.span}
    inside = {inner for op in loops for region in op.regions for inner in region.walk()}
    # A pole gets a guard of its own, whatever the cotangent is.
    hazards = (intervals.hazards & inside).difference(SingularPoints(module, intervals).poles)
    is_users = (op.span is None or op.span.in_users_code.as_forward() not in library_calls for op in hazards)
    return set() if any(is_users) else loops

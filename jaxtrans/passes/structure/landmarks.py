"""Chooses the routines that a reader will look for, and that become functions even if that spares no line."""

from collections import Counter
from collections.abc import Iterator

from jaxtrans.ir import Module, Region
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.nodes import Routine
from jaxtrans.ir.ops import VIEWS
from jaxtrans.passes.structure.invocations import invocations

# In ops that do more than move elements.
_SMALLEST_SHARED = 4
_SMALLEST_ALONE = 12


def landmarks(module: Module) -> set[Routine]:
    """Those of the user's that a library calls, or that are large or have several backward passes; and a library's
    own that the user calls and that loop, as a solver does."""
    found: set[Routine] = set()
    backward_passes = Counter[Routine]()
    for region in (inner for f in (*module.functions.values(), module.main) for inner in _regions(f.body)):
        ops, root = invocations(region.ops, may_reorder=False)
        for each in root.walk():
            own, routine = ops[each.start : each.stop], each.routine
            size = sum(op.name not in VIEWS for op in own)
            frames = next((op.span.frames for op in own if op.span), ())
            callers = frames[: next((k for k, site in enumerate(frames) if site.routine is routine), len(frames))]
            if routine.owner == "library":
                is_solver = any(op.name == "while" for op in own)
                if is_solver and all(site.routine.owner != "library" for site in each.callers):
                    found.add(routine)
            elif routine.owner == "user" and size >= _SMALLEST_SHARED and len(own) < len(ops):
                backward_passes[routine] += each.backward
                is_callback = bool(callers) and callers[-1].span is None
                is_large_part = each.backward and size >= _SMALLEST_ALONE and any(site.span for site in callers)
                if is_callback or is_large_part or (callers and backward_passes[routine] > 1):
                    found.add(routine)
    return found


def _regions(region: Region) -> Iterator[Region]:
    yield region
    for op in filter(is_control_flow, region.ops):
        for inner in op.regions:
            yield from _regions(inner)

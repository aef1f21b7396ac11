"""The one estimate of how long ops take, in simple operations. Each op's own share is in `meaning/costs.py`."""

from typing import Any

from jaxtrans.ir.control import as_loop
from jaxtrans.ir.meaning.costs import TYPICAL_TRIPS
from jaxtrans.ir.nodes import Module, Op, Region
from jaxtrans.ir.ops import OPS


def runs(op: Op[Any]) -> int:
    """How often each of its regions runs, or a guess. Every side of a branch counts."""
    if loop := as_loop(op):
        return TYPICAL_TRIPS if loop.trips is None else loop.trips
    return 1


def regions_run(op: Op[Any], module: Module | None) -> tuple[Region, ...]:
    """Its own, or its callee's. Without the module, a callee is not looked into."""
    return (module.callee(op).body,) if module and op.name == "call" else op.regions


def work(op: Op[Any], module: Module | None = None) -> float:
    """With all that it runs."""
    inside = sum(work(inner, module) for region in regions_run(op, module) for inner in region.ops)
    return OPS[op.name].cost(op) + runs(op) * inside

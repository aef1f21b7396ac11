"""Finds the slopes of `acos` and `acosh`. Like a root, such an angle is zero where its slope is infinite."""

from typing import Any

from jaxtrans.ir import Module, Op, Value
from jaxtrans.ir.nodes import expression_of

ANGLES = ("acos", "acosh")


def angles_by_slope(module: Module) -> dict[Op[Any], Op[Any]]:
    """For each op that gives the size of such a slope, the op that gives the angle."""
    ops = list(module.walk())
    producers = {output: op for op in ops for output in op.outputs}
    angles = {(op.inputs[0], expression_of(op)): op for op in ops if op.name in ANGLES}

    def behind(value: Value, depth: int) -> set[Value]:
        inputs = producers[value].inputs if depth and value in producers else ()
        return {value}.union(*(behind(x, depth - 1) for x in inputs))

    found: dict[Op[Any], Op[Any]] = {}
    for op in ops if angles else ():
        # Newer JAX writes the slope of `acosh` as `rsqrt(x - 1) * rsqrt(x + 1)`.
        roots = [producers.get(x) for x in op.inputs] if op.name == "mul" else [op]
        if all(root and root.name == "rsqrt" for root in roots):
            keys = ((x, expression_of(op)) for x in behind(op.output, 3))
            if angle := next((angles[key] for key in keys if key in angles), None):
                found = {slope: known for slope, known in found.items() if slope not in roots} | {op: angle}
    return found

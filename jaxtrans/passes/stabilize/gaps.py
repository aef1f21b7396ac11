"""Finds where a derivative divides by the gaps between eigenvalues, or between singular values."""

from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Constant, Module, Op, Value
from jaxtrans.ir.control import is_control_flow
from jaxtrans.ir.graphs import value_graph
from jaxtrans.ir.nodes import expression_of
from jaxtrans.ir.ops import copied_inputs


class Gaps:
    def __init__(self, module: Module) -> None:
        self._module, ops = module, list(module.walk())
        self.decompositions: list[Op[Any]] = []
        self.differences: set[Op[Any]] = set()
        """The ops that subtract each of their values from each other one."""
        self.are_squared = False
        """Whether a higher derivative divides by some gaps again."""
        if not (candidates := [op for op in ops if op.name in ("eigh", "svd")]):
            return
        shifted, scaled = value_graph(module, _shifted), value_graph(module, _scaled)
        for decomposition in candidates:
            siblings = [op for op in ops if expression_of(op) == expression_of(decomposition)]
            values = shifted.reached([decomposition.outputs[self.position_of_values(decomposition)]])
            for difference in (op for op in siblings if _is_table_of_differences(op) and values.issuperset(op.inputs)):
                gaps = scaled.reached(difference.outputs)
                if count := sum(_divides_by(op, gaps) for op in siblings):
                    self.differences.add(difference)
                    self.are_squared |= count > 1
                    self.decompositions += [] if decomposition in self.decompositions else [decomposition]

    @staticmethod
    def position_of_values(decomposition: Op[Any]) -> int:
        """Among its outputs."""
        return 1 if decomposition.name == "eigh" else 0

    def movable(self) -> set[Value]:
        """The arguments that go into the matrices. One that is compared with a constant for equality is a label."""
        ops, params = list(self._module.walk()), self._module.main.body.params
        bits = {x: 1 << position for position, x in enumerate(params) if x.dtype.is_inexact}
        sources = value_graph(self._module, lambda op: [x for x in op.inputs if x.dtype.is_inexact]).spread(bits)
        copies = value_graph(self._module, copied_inputs).spread(bits)
        tests = (op for op in ops if op.name in ("eq", "ne") and any(isinstance(x, Constant) for x in op.inputs))
        labels = [x for op in tests for x in op.inputs]
        return {
            x
            for x, bit in bits.items()
            if any(sources[op.inputs[0]] & bit for op in self.decompositions)
            and not any(copies[y] & bit for y in labels)
        }

    def for_decisions(self) -> set[Op[Any]]:
        """The ops that lead to a comparison or a `floor`, and whose digits the limit does not need."""
        module, ops = self._module, list(self._module.walk())
        every, smooth = value_graph(module, lambda op: op.inputs), value_graph(module, _smooth_inputs)
        deciding = every.reversed().reached(x for op in ops if _decides(op) for x in op.inputs)
        needed = every.reached(y for op in self.decompositions for y in op.outputs)
        needed |= smooth.reversed().reached(y for op in self.decompositions for y in op.outputs)
        needed |= smooth.reached(self.movable()) & smooth.reversed().reached(module.main.body.results)
        return {op for op in ops if not deciding.isdisjoint(op.outputs) and needed.isdisjoint(op.outputs)}


def _decides(op: Op[Any]) -> bool:
    """Whether its results jump as a float changes."""
    is_step = op.name in ("floor", "ceil", "round", "round_even", "sign")
    return not is_control_flow(op) and (is_step or not all(y.dtype.is_inexact for y in op.outputs))


def _smooth_inputs(op: Op[Any]) -> Sequence[Value]:
    return () if _decides(op) else op.inputs


def _is_table_of_differences(op: Op[Any]) -> bool:
    shape = op.outputs[0].shape if op.name == "sub" else ()
    return len(shape) >= 2 and shape[-1] == shape[-2] != 1


def _shifted(op: Op[Any]) -> Sequence[Value]:
    return op.inputs if op.name == "add" else copied_inputs(op)


def _scaled(op: Op[Any]) -> Sequence[Value]:
    return op.inputs if op.name == "mul" else _shifted(op)


def _divides_by(op: Op[Any], gaps: set[Value]) -> bool:
    is_negative_power = op.name == "integer_pow" and op.attrs.exponent < 0
    return (op.name == "div" or is_negative_power) and op.inputs[-1] in gaps

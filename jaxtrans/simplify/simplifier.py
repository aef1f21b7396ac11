"""Constant folding, common subexpressions and local rules, applied to each op as it is added."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxtrans.ir import OPS, Constant, Module, Op, Region, Value, rewrite
from jaxtrans.ir.folding import fold_constants
from jaxtrans.simplify import algebra, indexing, layout
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.facts import FactBuilder

_RULES = {**algebra.RULES, **layout.RULES, **indexing.RULES}

# Two `empty` arrays are two buffers, and a call may have effects.
_NEVER_SHARED = {"empty", "call", "guard", "unsupported", "optimization_barrier"}
_LARGEST_COMPARED_CONSTANT = 64


def simplify(module: Module) -> Module:
    """`module` with the same results from fewer ops."""
    return remove_dead_code(rewrite(module, None, Simplifier))


class Simplifier(FactBuilder):
    """A builder that adds an op only if it has no simpler form."""

    def __init__(self) -> None:
        super().__init__()
        self._available: dict[Hashable, tuple[Value, ...]] = {}

    def region(self, params: Iterable[Value], build: Callable[..., Iterable[Value]]) -> Region:
        """As `Builder.region`. What the region computes is not available after it."""
        count = len(self._available)
        try:
            return super().region(params, build)
        finally:
            while len(self._available) > count:
                self._available.popitem()

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        """Adds `op`, or what it simplifies to."""
        if op.regions:
            return self._add_control_flow(op)
        if op.name in _NEVER_SHARED or OPS[op.name].has_effect:
            return self.keep(op)
        key = self._identity(op)
        if (outputs := self._available.get(key)) is None:
            simpler = self._simplified(op) if len(op.outputs) == 1 else None
            outputs = self.keep(op) if simpler is None else (self.broadcast(simpler, op.output.shape),)
            self._available[key] = outputs
        return outputs

    def keep(self, op: Op[Any]) -> tuple[Value, ...]:
        """Adds an op that has no simpler form."""
        return super().add(op)

    def _identity(self, op: Op[Any]) -> Hashable:
        """Equal for ops that can share their results."""
        commutes = op.name in ("add", "mul") and op.output.dtype.kind != "complex"
        operands = (frozenset if commutes else tuple)(map(identity, op.inputs))
        return op.name, op.attrs, operands, *[output.type for output in op.outputs]

    def _simplified(self, op: Op[Any]) -> Value | None:
        output = op.outputs[0]
        if op.name != "broadcast" and output.dtype.kind != "key":
            if 0 in output.shape or output.dtype.kind == "float0":
                return Constant(np.zeros((), output.dtype.numpy))
            if all(isinstance(value, Constant) for value in op.inputs) and (folded := fold_constants(op)):
                return compact(folded)
        if OPS[op.name].elementwise and output.shape and (sunk := algebra.sink_broadcasts(self, op)):
            return sunk
        rule = _RULES.get(op.name)
        return rule(self, op) if rule else None

    def _add_control_flow(self, op: Op[Any]) -> tuple[Value, ...]:
        if op.name == "cond" and isinstance(index := op.inputs[0], Constant):
            return tuple(self.inline(op.regions[min(max(int(index.array), 0), len(op.regions) - 1)], ()))
        if op.name == "scan" and op.attrs.length == 0:
            rows = op.outputs[op.attrs.carries :]
            return op.inputs[: op.attrs.carries] + tuple(self.op("empty", [], row.type) for row in rows)
        outputs = self.keep(op)
        if op.name == "scan":
            # JAX stacks a value again if it is a result and also a residual.
            count, stacks = op.attrs.carries, dict[Value, Value]()
            return outputs[:count] + tuple(map(stacks.setdefault, op.regions[0].results[count:], outputs[count:]))
        if op.name != "cond":
            return outputs
        # What every branch passes on unchanged needs no branch.
        columns = zip(*[region.results for region in op.regions])
        return tuple(same[0] if len(set(same)) == 1 else output for same, output in zip(columns, outputs))


class MaskKeeper(Simplifier):
    """Leaves alone the ops that make zeros by construction, which folding would turn into zeros like any other."""

    def _simplified(self, op: Op[Any]) -> Value | None:
        chooses_zero = op.name in ("where", "concatenate", "stack") and any(
            x.dtype.is_inexact and self.is_all(x, 0) for x in op.inputs
        )
        is_indicator = op.name == "convert" and op.inputs[0].dtype.kind == "bool" and op.output.dtype.is_inexact
        if chooses_zero or is_indicator:
            return algebra.sink_broadcasts(self, op) if OPS[op.name].elementwise else None
        return super()._simplified(op)


class Verbatim(Simplifier):
    """Keeps every op and every call of a jitted function, for a program that is to show a fault of a compiler."""

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        return self.keep(op)


def compact(constant: Constant) -> Constant:
    """The scalar that `constant` repeats, or else itself."""
    array = constant.array
    if not array.shape or not array.size or not array.itemsize:
        return constant
    first = np.asarray(array.flat[0], array.dtype)
    if first.tobytes() != np.asarray(array.flat[-1], array.dtype).tobytes():
        return constant
    return Constant(first) if array.tobytes() == first.tobytes() * array.size else constant


def identity(value: Value) -> Hashable:
    """Equal for one value, and for small constants that have the same bits."""
    if isinstance(value, Constant) and value.array.size <= _LARGEST_COMPARED_CONSTANT:
        return value.type, value.array.tobytes()
    return value

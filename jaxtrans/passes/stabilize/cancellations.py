"""Finds the cancellations that must be left as they are, because another one makes up for their error.

    t = 1 + x
    y = log(t) * x / (t - 1)

For a small x both `log(t)` and `t - 1` are wrong, by the same factor, and y is right. With `log1p(x)` it would not be.
So the rounding error of each such `t` is followed, to see if some other op magnifies it and the two results meet.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtrans.ir import Constant, Global, Module, Op, Value
from jaxtrans.ir.control import Loop, Operands
from jaxtrans.ir.interpretation import AbstractInterpreter
from jaxtrans.ir.ops import MOVES
from jaxtrans.passes.stabilize.intervals import Intervals

ASSEMBLING = frozenset("where pad concatenate stack put update_slice".split())
"""The ops whose elements are those of their float inputs."""
SELECTING = MOVES - ASSEMBLING - {"broadcast", "scatter"}
"""The ops whose elements are those of their first input."""
_COPYING = SELECTING | {"broadcast", "convert", "optimization_barrier"}
_KEEP_RELATIVE_ERRORS = _COPYING | ASSEMBLING | {*"mul div neg abs square integer_pow sqrt rsqrt max min".split()}
_SUMS = frozenset(["add", "reduce_sum", "cumsum"])


@dataclass(frozen=True)
class _Errors:
    """How a value depends on the rounding of some others. Each of these sets has a bit for each of them."""

    small: int = 0
    """Still as a relative error of a few roundings."""
    magnified: int = 0
    """Through an op that can make much of a small error, such as a difference."""
    repaired: int = 0
    """Through a cancellation that could be rewritten."""


def balanced_cancellations(module: Module, intervals: Intervals) -> set[Op[Any]]:
    """The logarithms and the differences from 1 that must keep their rounding errors."""
    return _Analysis(module, intervals).run()


class _Analysis(AbstractInterpreter[_Errors]):
    def __init__(self, module: Module, intervals: Intervals) -> None:
        super().__init__(module)
        self._intervals = intervals
        self._producers = {output: op for op in module.walk() for output in op.outputs}
        self._bits: dict[Value, int] = {}
        self._cancellations: dict[Op[Any], int] = {}
        self._balanced = 0

    def run(self) -> set[Op[Any]]:
        for op in self.module.walk():
            if rounded := self._cancelled(op):
                self._cancellations[op] = self._bits.setdefault(rounded, 1 << len(self._bits))
        for function in (*self.module.functions.values(), self.module.main):
            self.region(function.body, [_Errors()] * len(function.body.params))
        return {op for op, bit in self._cancellations.items() if bit & self._balanced}

    def _cancelled(self, op: Op[Any]) -> Value | None:
        """The value near 1 whose rounding a rewrite of `op` would avoid."""
        if op.name == "log":
            return self._source(op.inputs[0])
        if op.name == "log1p" and (negation := self._made_by(op.inputs[0], "neg")):
            operand = negation.inputs[0]
        elif op.name in ("add", "sub") and (other := self._beside(op, 1 if op.name == "sub" else -1)):
            operand = other
        elif op.name == "sub" and (factor := self._complemented_factor(op)):
            operand = factor
        else:
            return None
        return self._source(operand) if self._made_by(operand, "exp", "logistic") or self._is_sigmoid(operand) else None

    def _complemented_factor(self, difference: Op[Any]) -> Value | None:
        """The `p` of `t - p * t`, which is `t * (1 - p)`. Newer JAX writes the tangent of a quotient so."""
        whole, part = difference.inputs
        product = self._made_by(part, "mul")
        for factor, other in (product.inputs, product.inputs[::-1]) if product else ():
            if self._source(other) is self._source(whole):
                return factor
        return None

    def _is_sigmoid(self, value: Value) -> bool:
        quotient = self._made_by(value, "div", "integer_pow", "pow")
        total = quotient and self._made_by(quotient.inputs[1 if quotient.name == "div" else 0], "add")
        other = total and self._beside(total, 1)
        return bool(other and self._made_by(other, "exp"))

    def _beside(self, op: Op[Any], number: float) -> Value | None:
        """The other operand, if one is this number."""
        for first, second in (op.inputs, op.inputs[::-1]):
            if isinstance(constant := self._source(first), Constant) and (constant.array == number).all():
                return second
        return None

    def _source(self, value: Value) -> Value:
        while (op := self._producers.get(value)) and op.name in _COPYING and len(op.outputs) == 1:
            value = op.inputs[0]
        return value

    def _made_by(self, value: Value, *names: str) -> Op[Any] | None:
        op = self._producers.get(self._source(value))
        return op if op and op.name in names else None

    def of_global(self, value: Global) -> _Errors:
        return _Errors()

    def bind(self, values: Sequence[Value], abstract: Sequence[_Errors]) -> None:
        for value, known in zip(values, abstract, strict=True):
            with_own = replace(known, small=known.small | self._bits.get(value, 0))
            self.values[value] = with_own if value.dtype.is_inexact else _Errors()

    def plain(self, op: Op[Any], inputs: Sequence[_Errors]) -> list[_Errors]:
        errors = _union(inputs)
        if op.name in _COPYING or op.name in ASSEMBLING:
            return [errors] * len(op.outputs)
        # An error that arrives both ways may cancel itself, and then must not be removed on one way alone.
        self._balanced |= errors.magnified & errors.repaired
        return [self._after_arithmetic(op, errors)] * len(op.outputs)

    def call(self, op: Op[Any], inputs: Sequence[_Errors]) -> list[_Errors]:
        return self.plain(op, inputs)

    def cond(self, op: Op[None], index: _Errors) -> list[_Errors]:
        return list(map(_union, zip(*(self.region(branch, ()) for branch in op.regions))))

    def loop(self, loop: Loop, operands: Operands[_Errors]) -> list[_Errors]:
        """What one step hands to the next is not followed."""
        if loop.test:
            self.region(loop.test, operands.carries)
        step = self.step(loop, _Errors(), operands.carries, operands.stacks)
        return [*step.carries, *step.rows]

    def _after_arithmetic(self, op: Op[Any], errors: _Errors) -> _Errors:
        repaired = errors.repaired | self._cancellations.get(op, 0)
        # Beside the result of the cancellation, a small error counts for nothing.
        small = errors.small & ~repaired
        has_one_sign = op.name in _SUMS and all(self._intervals[x].low >= 0 for x in op.inputs)
        if op.name in _KEEP_RELATIVE_ERRORS or has_one_sign:
            return _Errors(small, errors.magnified, repaired)
        return _Errors(0, errors.magnified | small, repaired)


def _union(errors: Sequence[_Errors]) -> _Errors:
    small = magnified = repaired = 0
    for each in errors:
        small, magnified, repaired = small | each.small, magnified | each.magnified, repaired | each.repaired
    return _Errors(small, magnified, repaired)

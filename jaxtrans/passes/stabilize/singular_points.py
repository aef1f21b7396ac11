"""Finds the ops at which a derivative is infinite though the function's slope is not, and what cancels them.

JAX writes the slope of `sqrt(s)` as `(0.5 / root) * slope_of_s`. At `s = 0` the first factor is a pole. If `s` is a sum
of squares, the second is zero there, and so is the product. `log(total)` is the same case, for a total of `exp(-inf)`.
The ops of a derivative are told from the user's own by their expression, which is that of the op that they belong to.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrans.ir import OPS, Constant, Global, Module, Op, Span, Value, Weight
from jaxtrans.ir.graphs import value_graph
from jaxtrans.ir.nodes import expression_of
from jaxtrans.ir.ops import Algebra, copied_inputs, data_inputs
from jaxtrans.passes.stabilize.intervals import Intervals

_KEEP_ZERO = frozenset("mul dot neg conj real imag abs sign convert square sqrt".split())
_KEEP_TERMS = frozenset("div max min abs clamp convert".split())
_KEEP_MINUS_INF = frozenset("add reduce_sum cumsum min reduce_max cummax cumlogsumexp".split())
# `logaddexp` may be one op.
_MAXIMA = ("max", "library", "call")
_DEEPEST_FACTOR = 3
_HIGHEST_ORDER = 4


class Pole(NamedTuple):
    """A factor of a derivative that is infinite at a singular point. A set of values is a bit for each."""

    zeros: int
    """The values that are zero at that point, and a multiple of which cancels it."""
    root: int
    """A multiple of this one cancels nothing, since it may have an infinite slope itself."""
    origin: Op[Any]
    """The root or the logarithm whose slope it is."""


class SingularPoints:
    def __init__(self, module: Module, intervals: Intervals) -> None:
        self._intervals, self._ops = intervals, list(module.walk())
        self._producers = {output: op for op in self._ops for output in op.outputs}
        self._by_expression = defaultdict[Span | None, list[Op[Any]]](list)
        for op in self._ops:
            self._by_expression[expression_of(op)].append(op)
        self._minus_infs = self._values_with_minus_inf(module)
        self._bits: dict[Value, int] = {}
        squares = {op.output: self._bits_of(self._squared(op)) for op in self._ops if len(op.outputs) == 1}
        exponentials = {op.output: self._bits_of([op.output]) for op in self._ops if self._is_term_of_logsumexp(op)}
        terms, copies = value_graph(module, _terms), value_graph(module, copied_inputs)
        self._squares_in, self._exponentials_in = terms.spread(squares), terms.spread(exponentials)
        singular = [op for op in self._ops if op.name in ("sqrt", "pow", "log")]
        self._copies_of = copies.spread({x: self._bits_of([x]) for x in map(_divisor_of_slope, singular)})
        self.poles = {slope: pole for op in singular for slope, pole in self._poles_of(op) if pole.zeros}
        """By the op that divides by zero, or takes a negative power of it."""
        self._vanishes_with = value_graph(module, _factors).spread(self._bits)

    def cancels(self, factor: Value, pole: Pole) -> bool:
        """Whether their product is zero wherever `factor` is."""
        return bool(self._vanishes_with[factor] & pole.zeros) and not self._vanishes_with[factor] & pole.root

    def is_exponent_in_slope(self, product: Op[Any], factor: Value) -> bool:
        """Whether it is the `y` of `y * x ** (y - 1)`, or of a higher derivative of `x ** y`, and may be zero."""
        if not self._intervals[factor].may_be_zero:
            return False
        powers = (op for op in self._by_expression[expression_of(product)] if op.name == "pow")
        return any(
            self._is_lowered(op.inputs[1], factor) and self._intervals[op.inputs[0]].may_be_zero for op in powers
        )

    def difference_in_share(self, op: Op[Any]) -> Op[Any] | None:
        """If `op` gives a term's share in JAX's rule for a log-sum: the difference that may be `-inf - -inf`."""
        exponential = self._producers.get(op.inputs[0]) if op.name == "div" else op
        if op.span is None or exponential is None or exponential.name not in ("exp", "exp2", "logistic"):
            return None
        source = self._producers.get(exponential.inputs[0])
        while source and source.name in ("neg", "mul"):
            source = self._producers.get(max(source.inputs, key=lambda x: not isinstance(x, Constant)))
        if source is None or source.name != "sub" or not self._minus_infs.issuperset(source.inputs):
            return None
        # JAX's versions differ. A user's own softmax or sigmoid has no value there, and must not get one.
        if op.name == "div":
            is_rule = any(site.routine.name == "logsumexp" and site.routine.owner == "jax" for site in op.span.stack)
        elif op.name == "logistic":
            is_rule = expression_of(op) == expression_of(source)
        else:
            is_rule = self._has_inf_replaced(source.inputs[1])
        return source if is_rule else None

    def _has_inf_replaced(self, value: Value) -> bool:
        """Whether it is `where(x == inf, 0, x)`, as in the rule of `logaddexp`."""
        choice = self._producers.get(value)
        test = self._producers.get(choice.inputs[0]) if choice and choice.name == "where" else None
        bound = test.inputs[1] if test and test.name == "eq" else None
        return isinstance(bound, Constant) and bool(np.isposinf(bound.array).all())

    def _bits_of(self, values: Sequence[Value]) -> int:
        return sum(self._bits.setdefault(value, 1 << len(self._bits)) for value in set(values))

    def _poles_of(self, op: Op[Any]) -> Iterator[tuple[Op[Any], Pole]]:
        if op.output.dtype.kind != "float":
            return
        divisor, siblings = _divisor_of_slope(op), self._by_expression[expression_of(op)]
        bit = self._bits[divisor]
        slopes = [other for other in siblings if (x := _divisor(other)) and self._copies_of[x] & bit]
        if op.name == "log":
            zeros = self._exponentials_in[op.inputs[0]]
            yield from ((slope, Pole(zeros, 0, op)) for slope in slopes if slope.name == "div")
            return
        roots = [op] if op.name == "sqrt" else [x for x in siblings if x.name == "pow" and x.inputs[0] is divisor]
        is_root = op.name == "sqrt" or 0 < _fixed_exponent(op) < 1 or self._is_slope_of_root(op, roots)
        # A second derivative divides again. Its poles do not cancel one by one, so they all stay.
        if is_root and len(slopes) == 1 and self._intervals[op.inputs[0]].may_be_zero:
            yield slopes[0], Pole(self._squares_in[op.inputs[0]], self._bits_of([x.output for x in roots]), op)

    def _is_slope_of_root(self, power: Op[Any], powers: Sequence[Op[Any]]) -> bool:
        """Whether it is the `x ** (y - 1)` of `y * x ** (y - 1)` for a `y` below 1, where `x ** y` itself is unused."""
        exponent = _fixed_exponent(power)
        products = (op for op in self._by_expression[expression_of(power)] if op.name == "mul")
        return (
            -1 < exponent < 0
            and len(powers) == 1
            and any(
                power.output in op.inputs and any(self._is_lowered(power.inputs[1], x) for x in op.inputs)
                for op in products
            )
        )

    def _squared(self, op: Op[Any]) -> list[Value]:
        """The values at whose zeros the op's result is zero and flat."""
        if op.name in ("mul", "dot"):
            first, second = (self._factors_behind(x, _DEEPEST_FACTOR) for x in op.inputs)
            return [x for x in first & second if not isinstance(x, Global)]
        return [op.inputs[0]] if op.name == "square" or _fixed_exponent(op) > 1 else []

    def _factors_behind(self, value: Value, depth: int) -> set[Value]:
        op = self._producers.get(value)
        inner = _factors(op) if op and depth else ()
        return {value}.union(*(self._factors_behind(x, depth - 1) for x in inner))

    def _is_lowered(self, exponent: Value, original: Value) -> bool:
        """Whether `exponent` is `original` less a small whole number."""
        if isinstance(exponent, Constant) and isinstance(original, Constant):
            steps = range(1, _HIGHEST_ORDER + 1) if exponent.shape == original.shape else ()
            return any(np.array_equal(exponent.array, original.array - step) for step in steps)
        op = self._producers.get(exponent)
        if op is None or op.name != "sub" or not isinstance(step := op.inputs[1], Constant) or (step.array != 1).any():
            return False
        return op.inputs[0] is original or self._is_lowered(op.inputs[0], original)

    def _is_term_of_logsumexp(self, op: Op[Any]) -> bool:
        """Whether it is `exp(x - peak)` for an `x` that may be all -inf. Only then can all the terms be zero."""
        difference = self._producers.get(op.inputs[0]) if op.name == "exp" else None
        if difference is None or difference.name != "sub" or difference.inputs[0] not in self._minus_infs:
            return False
        peak = self._producers.get(difference.inputs[1])
        while peak and peak.name in ("reshape", "stop_gradient", "convert"):
            peak = self._producers.get(peak.inputs[0])
        test = self._producers.get(peak.inputs[0]) if peak and peak.name == "where" else None
        return test is not None and test.name == "is_finite"

    def _values_with_minus_inf(self, module: Module) -> set[Value]:
        """Logarithms of impossible events. An argument may hold some, unless it is the bias of a layer."""
        constants = {x for op in self._ops for x in op.inputs if isinstance(x, Global) and x.dtype.kind == "float"}
        logarithms = (op.output for op in self._ops if op.name == "log" and self._intervals[op.inputs[0]].may_be_zero)
        written = (x for x in constants if isinstance(x, Constant) and np.isneginf(x.array).any())
        given = (*module.main.body.params, *(x for x in constants if isinstance(x, Weight)))

        def unless_bias(op: Op[Any]) -> Sequence[Value]:
            sources = (self._producers.get(x) for x in op.inputs)
            is_bias = op.name == "add" and any(source and source.name in ("dot", "conv") for source in sources)
            return () if is_bias else self._logarithms(op)

        certain = value_graph(module, self._logarithms).reached(itertools.chain(logarithms, written))
        return certain | value_graph(module, unless_bias).reached(given)

    def _logarithms(self, op: Op[Any]) -> Sequence[Value]:
        """The inputs whose -inf it may hand on."""
        if op.name in ("sub", "div"):
            return op.inputs[:1]
        if op.name in _MAXIMA:
            has_floor = any(isinstance(x, Constant) and np.isfinite(x.array).all() for x in op.inputs)
            return () if has_floor else op.inputs
        test = self._producers.get(op.inputs[0]) if op.name == "where" else None
        if test and test.name == "ne" and test.inputs[0] is test.inputs[1]:
            return op.inputs[2:]  # The other side stands in for a NaN.
        is_scaled = op.name == "mul" and any(not x.shape for x in op.inputs)
        return op.inputs if is_scaled or op.name in _KEEP_MINUS_INF else copied_inputs(op)


def _fixed_exponent(op: Op[Any]) -> float:
    """The least one of a power; 0 for any other op."""
    if op.name == "integer_pow":
        return float(op.attrs.exponent)
    if op.name == "pow" and isinstance(exponent := op.inputs[1], Constant) and exponent.dtype.kind != "complex":
        return float(exponent.array.min())
    return 0


def _divisor_of_slope(op: Op[Any]) -> Value:
    return op.output if op.name == "sqrt" else op.inputs[0]


def _divisor(op: Op[Any]) -> Value | None:
    if op.name == "div":
        return op.inputs[1]
    return op.inputs[0] if _fixed_exponent(op) < 0 else None


def _factors(op: Op[Any]) -> Sequence[Value]:
    """The inputs at whose zeros its result is zero."""
    if op.name == "div" or _fixed_exponent(op) > 0:
        return op.inputs[:1]
    return op.inputs if op.name in _KEEP_ZERO else copied_inputs(op)


def _terms(op: Op[Any]) -> Sequence[Value]:
    """The inputs of which it makes a weighted sum."""
    is_sum = OPS[op.name].algebra is not Algebra.GENERAL or op.name in _KEEP_TERMS
    return (op.inputs[:1] if op.name == "div" else data_inputs(op)) if is_sum else ()

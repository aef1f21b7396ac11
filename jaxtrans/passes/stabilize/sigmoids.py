"""Gives the difference of two sigmoids, as in an ordinal likelihood, a form that keeps its digits near 1.

    s(x) - s(y)      ->      s(-y) - s(-x)          where x and y are positive

Their slopes `s * (1 - s)` lose the same digits, so that the errors may cancel. Those get exact forms too.
"""

from collections.abc import Sequence
from typing import Any

from jaxtrans.ir import Builder, Constant, Module, Op, Value, rewrite
from jaxtrans.ir.nodes import expression_of
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.simplify.simplifier import MaskKeeper

_CHANGE = "sigmoid(x) - sigmoid(y) -> sigmoid(-y) - sigmoid(-x) near 1"


def with_exact_sigmoid_differences(module: Module) -> Module:
    sigmoids = {op.output: op for op in module.walk() if op.name == "logistic" and op.output.dtype.kind == "float"}
    differences = [op for op in module.walk() if op.name == "sub" and sigmoids.keys() >= set(op.inputs)]
    expressions = {expression_of(sigmoids[x]) for op in differences for x in op.inputs}

    def rule(b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        first, second = (b.match(x, "logistic") for x in op.inputs) if op.name == "sub" else (None, None)
        if second is None or expression_of(second) not in expressions:
            return None
        if first:
            return [Rewrite("cancellation", _CHANGE, op.span).mark(b, _difference(b, op, first, second))]
        is_complement = isinstance(one := op.inputs[0], Constant) and not one.shape and one.array == 1
        return [b.elementwise("logistic", b.elementwise("neg", *second.inputs))] if is_complement else None

    return rewrite(module, rule, MaskKeeper) if differences else module


def _difference(b: Builder, difference: Op[Any], first: Op[Any], second: Op[Any]) -> Value:
    """Near 0 the sigmoids have all their digits, so there it stays as it is."""
    do, (x,), (y,) = b.elementwise, first.inputs, second.inputs
    is_near_one = do("and", do("gt", x, 0), do("gt", y, 0))
    complements = do("sub", do("logistic", do("neg", y)), do("logistic", do("neg", x)))
    return do("where", is_near_one, complements, do("sub", *difference.inputs))

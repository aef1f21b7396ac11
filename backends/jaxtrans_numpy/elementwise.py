"""Elementwise ops. NumPy's own spelling is used where it provably gives JAX's answer, and a helper otherwise."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from jaxtrans.dialect import Expr, Precedence, Rule, binary, call, is_native, method
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Op
from jaxtrans_numpy.base import Printer


def _div(p: Printer, op: Op[None]) -> Expr | None:
    if op.output.dtype.is_inexact:
        return shared.RULES["div"](p, op)
    if op.output.dtype.kind == "uint" and shared.has_value(op.inputs[1], lambda b: b != 0):
        return shared.infix("//")(p, op)
    return call("_divide", *p.exprs_of(op.inputs))


def _rem(p: Printer, op: Op[None]) -> Expr:
    if op.output.dtype.is_inexact or shared.has_value(op.inputs[1], lambda b: b != 0):
        return p.library("fmod", *p.operands(*op.inputs))
    return call("_remainder", *p.exprs_of(op.inputs))


def _shift_right(kind: str) -> Rule:
    def rule(p: Printer, op: Op[None]) -> Expr | None:
        if op.output.dtype.numpy.kind == kind:
            return shared.infix(">>")(p, op)
        return call("_shift_right", *p.exprs_of(op.inputs), repr(kind))

    return rule


def _extreme(name: str) -> Rule:
    def rule(p: Printer, op: Op[None]) -> Expr:
        if not op.output.dtype.is_inexact or any(shared.has_value(x, lambda x: x != 0) for x in op.inputs):
            return p.library(name, *p.operands(*op.inputs))
        for x, zero in (op.inputs, op.inputs[::-1]):
            if name == "maximum" and not zero.shape and shared.has_value(zero, lambda z: (z == 0) & ~np.signbit(z)):
                return call("_relu", p.expr(x))
        return call(f"_{name}", *p.operands(*op.inputs))

    return rule


def _sign(p: Printer, op: Op[None]) -> Expr:
    return call("_sign" if op.output.dtype.is_inexact else "np.sign", p.expr(op.inputs[0]))


def _where(p: Printer, op: Op[None]) -> Expr | None:
    if op.output.shape:
        return shared.RULES["where"](p, op)
    test, *choices = op.inputs
    is_weak = op.output.dtype.name == "float32" and all(p.weak(x).is_weak for x in choices)
    if_true, if_false = (p.weak(x) if is_weak else p.expr(x) for x in choices)
    text = f"{if_true.within(Precedence.COMPARISON)} if {p.expr(test).within(Precedence.COMPARISON)} else {if_false}"
    return Expr(text, Precedence.CONDITIONAL, is_weak)


def _convert(p: Printer, op: Op[None]) -> Expr:
    (x,), target = op.inputs, op.output.dtype
    if x.dtype.is_inexact and target.is_integer:
        if is_native(target):
            return call("_saturate", p.expr(x), p.dtype(target))
        limits = ml_dtypes.iinfo(target.numpy)
        inside = method(call("_saturate", p.expr(x), "np.int8"), "clip", int(limits.min), int(limits.max))
        return method(inside, "astype", p.dtype(target))
    if p.weak(x).is_weak and x.dtype.is_integer and target.name in ("float32", "float64", "int64"):
        return call(p.dtype(target), p.weak(x))
    # ml_dtypes has no casts between some of its own types.
    source = p.expr(x) if is_native(x.dtype) or is_native(target) else method(p.expr(x), "astype", "np.float32")
    return method(source, "astype", p.dtype(target))


def _pow(p: Printer, op: Op[None]) -> Expr:
    x, y = op.inputs
    is_safe = shared.has_value(y, lambda y: y != 0.5) or shared.has_value(x, lambda x: x > 0)
    if op.output.dtype.is_inexact and y.shape != op.output.shape and not is_safe:
        return call("_power", p.expr(x), p.weak(y))
    base, exponent = p.operands(*op.inputs)
    return binary(base, "**", exponent)


def _logistic(p: Printer, op: Op[None]) -> Expr:
    decay = p.library("exp", f"-{p.expr(op.inputs[0]).within(Precedence.POWER)}")
    return binary(Expr("1.0"), "/", binary(Expr("1.0"), "+", decay))


def _sqrt(p: Printer, op: Op[None]) -> Expr:
    """On the branch cut JAX takes -0.0 as 0.0, which is what adding zero makes it."""
    x = p.expr(op.inputs[0])
    return p.library("sqrt", x if _is_real(op) else binary(x, "+", Expr("0j")))


def _is_real(op: Op[Any]) -> bool:
    return op.inputs[0].dtype.kind != "complex"


RULES: dict[str, Rule] = {
    "div": _div,
    "rem": _rem,
    "shift_right_logical": _shift_right("u"),
    "shift_right_arithmetic": _shift_right("i"),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "sign": _sign,
    "where": _where,
    "convert": _convert,
    "pow": _pow,
    "sqrt": _sqrt,
    "logistic": _logistic,
    "complex": lambda p, op: call("_complex", *p.exprs_of(op.inputs)),
}

_REAL_ONLY = "max min sign lt le gt ge expm1 log1p exp2 log2 atan2 asin acos atan asinh acosh atanh logistic"

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    **dict.fromkeys(_REAL_ONLY.split(), _is_real),
    "pow": lambda op: _is_real(op) and op.inputs[0].dtype is op.inputs[1].dtype,
    "integer_pow": lambda op: _is_real(op) and abs(op.attrs.exponent) < 128,
}

"""Elementwise ops. PyTorch's own spelling is used where it gives JAX's answer, and a helper otherwise."""

from collections.abc import Callable
from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, binary, call, method
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Constant, Op, Value

_FUNCTIONS = {
    **{name: name for name in "rsqrt erf erfc asin acos atan asinh acosh atanh atan2 nextafter complex".split()},
    **{"logistic": "sigmoid", "conj": "conj_physical", "erf_inv": "erfinv"},
    **{"bessel_i0e": "special.i0e", "bessel_i1e": "special.i1e"},
}


def is_number(p: Printer, value: Value) -> bool:
    """Whether it is written as a Python number."""
    return not value.shape if isinstance(value, Constant) else value in p.exprs and p.exprs[value].is_weak


def _function(name: str) -> Rule:
    """PyTorch's functions take no Python numbers."""
    return lambda p, op: p.library(name, *p.exprs_of(op.inputs))


def _extreme(p: Printer, op: Op[None]) -> Expr:
    """PyTorch's choice between 0.0 and -0.0 depends on the size of the tensors."""
    is_plain = not op.output.dtype.is_inexact or any(shared.has_value(x, lambda x: x != 0) for x in op.inputs)
    return call(f"{'torch.' if is_plain else '_'}{op.name}imum", *p.exprs_of(op.inputs))


def _cannot_trap(op: Op[None]) -> bool:
    return op.output.dtype.is_inexact or shared.has_value(op.inputs[1], lambda divisor: divisor > 0)


def _div(p: Printer, op: Op[None]) -> Expr | None:
    if op.output.dtype.name == "uint64":
        return Expr(f"{call('_divmod_uint64', *p.exprs_of(op.inputs))}[{int(op.name == 'rem')}]")
    if not _cannot_trap(op):
        return call("_divide", *p.exprs_of(op.inputs))
    if op.output.dtype.is_integer:
        return p.library("div", *p.operands(*op.inputs), rounding_mode='"trunc"')
    # `3.0 / x` would multiply by the reciprocal.
    numerator = op.inputs[0]
    if is_number(p, numerator) and not shared.has_value(numerator, lambda x: x == 1):
        return p.library("div", *p.operands(*op.inputs))
    return shared.RULES["div"](p, op)


def _rem(p: Printer, op: Op[None]) -> Expr | None:
    if op.output.dtype.name == "uint64":
        return _div(p, op)
    return call("torch.fmod" if _cannot_trap(op) else "_remainder", *p.exprs_of(op.inputs))


def _shift_right_logical(p: Printer, op: Op[None]) -> Expr | None:
    (x, count), bits = op.inputs, op.output.dtype.bits
    if x.dtype.kind == "uint":
        return shared.infix(">>")(p, op)
    if isinstance(count, Constant) and not count.shape and 0 < count.array < bits:
        return binary(binary(p.expr(x), ">>", p.weak(count)), "&", Expr(hex((1 << (bits - int(count.array))) - 1)))
    return call("_shift_in_zeros", *p.exprs_of(op.inputs))


def _convert(p: Printer, op: Op[None]) -> Expr:
    (x,), target = op.inputs, op.output.dtype
    drops_imaginary = x.dtype.kind == "complex" and target.kind not in ("complex", "bool")
    source = Expr(f"{p.expr(x).atom}.real") if drops_imaginary else p.expr(x)
    if x.dtype.is_inexact and target.is_integer:
        return call("_saturate", source, p.dtype(target))
    return method(source, "to", p.dtype(target))


def _pow(p: Printer, op: Op[None]) -> Expr:
    """For the numbers 0.5 and -0.5 PyTorch takes the square root, which differs at -inf and -0.0."""
    x, y = op.inputs
    return binary(p.expr(x), "**", p.weak(y) if shared.has_value(y, lambda y: abs(y) != 0.5) else p.expr(y))


def _clamp(p: Printer, op: Op[None]) -> Expr:
    low, x, high = op.inputs
    are_numbers = all(not end.shape and shared.has_value(end, lambda end: end == end) for end in (low, high))
    ends = [p.weak(low), p.weak(high)] if are_numbers and x.dtype.bits < 64 else p.exprs_of([low, high])
    return p.library("clamp", p.expr(x), *ends)


def _is_real(op: Op[Any]) -> bool:
    return op.inputs[0].dtype.kind != "complex"


RULES: dict[str, Rule] = {
    **{name: _function(spelling) for name, spelling in _FUNCTIONS.items()},
    **dict.fromkeys(("max", "min"), _extreme),
    "div": _div,
    "rem": _rem,
    "shift_right_logical": _shift_right_logical,
    "shift_right_arithmetic": shared.infix(">>"),
    "sign": lambda p, op: call("_sign" if op.output.dtype.is_inexact else "torch.sign", p.expr(op.inputs[0])),
    "sqrt": lambda p, op: (
        p.library("sqrt", f"{p.expr(op.inputs[0]).atom} + 0j") if not _is_real(op) else _function("sqrt")(p, op)
    ),
    "digamma": lambda p, op: call("_digamma", p.expr(op.inputs[0])),
    "convert": _convert,
    "pow": _pow,
    "clamp": _clamp,
    "stop_gradient": lambda p, op: method(p.expr(op.inputs[0]), "detach"),
}

_REAL_ONLY = (
    """max min clamp sign lt le gt ge expm1 log1p exp2 log2 atan2 asin acos atan asinh acosh atanh logistic rsqrt"""
)

CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    **dict.fromkeys(_REAL_ONLY.split(), _is_real),
    "pow": lambda op: op.output.dtype.kind == "float" and op.inputs[0].dtype is op.inputs[1].dtype,
    "integer_pow": lambda op: _is_real(op) and abs(op.attrs.exponent) < 128,
}

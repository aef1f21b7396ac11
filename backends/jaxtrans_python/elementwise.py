"""Elementwise ops. The jax.numpy spelling is used where it binds the same primitive, and lax's otherwise."""

from collections.abc import Callable
from typing import Any

from jaxtrans.dialect import Expr, Printer, Rule, binary, call, method
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Constant, Op, Value
from jaxtrans.ir import attrs as a

_SAME_NAME = """rsqrt erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e clz population_count rem round complex mulhi
    igamma igammac igamma_grad_a polygamma zeta betainc fma stop_gradient"""


def _lax(name: str) -> Rule:
    """lax wants typed operands, each a scalar or of the full rank."""

    def rule(p: Printer, op: Op[Any]) -> Expr:
        rank = len(op.output.shape)
        operands = [
            shared.indexed(p.expr(x), ["None"] * (rank - len(x.shape)), rank) if 0 < len(x.shape) < rank else p.expr(x)
            for x in op.inputs
        ]
        return call(f"lax.{name}", *operands)

    return rule


def _if(test: Callable[[Op[Any]], bool], plain: Rule, otherwise: Rule) -> Rule:
    return lambda p, op: (plain if test(op) else otherwise)(p, op)


def _kind(*kinds: str) -> Callable[[Op[Any]], bool]:
    return lambda op: op.inputs[0].dtype.kind in kinds


def _pow(p: Printer, op: Op[None]) -> Expr | None:
    base, exponent = op.inputs
    if base.dtype is not exponent.dtype:
        return _lax("pow")(p, op)
    left, right = p.operands(base, exponent)
    return binary(left, "**", right)


def _clamp(p: Printer, op: Op[None]) -> Expr:
    """jnp.clip has another derivative at the ends. JAX cannot differentiate a bound that is only a scalar."""

    def whole(x: Value) -> Expr:
        return (
            p.expr(x) if x.shape == op.output.shape else p.library("broadcast_to", p.expr(x), p.shape(op.output.shape))
        )

    low, x, high = op.inputs
    ends = [p.expr(end) if isinstance(end, Constant) and not end.shape else whole(end) for end in (low, high)]
    return call("lax.clamp", ends[0], whole(x), ends[1])


def _convert(p: Printer, op: Op[None]) -> Expr:
    x, dtype = p.weak(op.inputs[0]), p.dtype(op.output.dtype)
    return call(dtype, x) if x.limits and op.output.dtype.is_inexact else method(p.expr(op.inputs[0]), "astype", dtype)


def _reduce_precision(p: Printer, op: Op[a.FloatFormat]) -> Expr:
    return call("lax.reduce_precision", p.expr(op.inputs[0]), op.attrs.exponent_bits, op.attrs.mantissa_bits)


_REAL = _kind("bool", "int", "uint", "float")

RULES: dict[str, Rule] = {
    **{name: _lax(name) for name in _SAME_NAME.split()},
    **{name: _if(_REAL, shared.RULES[name], _lax(name)) for name in ("acosh", "atan2", "log2")},
    "max": shared.function("maximum"),
    "min": shared.function("minimum"),
    "sign": _if(_REAL, shared.function("sign"), _lax("sign")),
    "logistic": lambda p, op: call("jax.nn.sigmoid", p.expr(op.inputs[0])),
    "div": _if(_kind("float", "complex"), shared.RULES["div"], _lax("div")),
    "shift_right_arithmetic": _if(_kind("int"), shared.infix(">>"), _lax("shift_right_arithmetic")),
    "shift_right_logical": _if(_kind("uint"), shared.infix(">>"), _lax("shift_right_logical")),
    "pow": _pow,
    "clamp": _clamp,
    "convert": _convert,
    "reduce_precision": _reduce_precision,
}

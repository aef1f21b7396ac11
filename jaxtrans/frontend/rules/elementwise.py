"""Rules for elementwise primitives."""

from typing import Any

from jax import lax

from jaxtrans.frontend.rules.rule import Results, Rule, Step, same_as
from jaxtrans.ir import OPS, Builder, Constant, Type, Value, broadcast_shapes, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, F32


def _mul(step: Step, out_dtype: Any = None) -> Results:
    return step.emit("mul", inputs=[step.builder.convert(x, step.type.dtype) for x in step.inputs])


def _convert(step: Step, new_dtype: Any, weak_type: bool) -> Results:
    b, (x,), target = step.builder, step.inputs, step.type.dtype
    if x.dtype.kind == "float0":
        return b.full(step.type, 0)
    if x.dtype.kind == "complex" and target.kind not in ("complex", "bool"):
        x = b.op("real", [x], Type(x.shape, dtype_of(f"float{x.dtype.bits // 2}")))
    if target is BOOL and x.dtype is not BOOL:
        return b.elementwise("ne", x, 0)
    return step.emit("eye", inputs=[]) if _is_diagonal(b, x) else b.convert(x, target)


def _is_diagonal(b: Builder, mask: Value) -> bool:
    equal = b.match(mask, "eq")
    if equal is None or len(mask.shape) != 2 or equal.inputs[0].shape != (mask.shape[0], 1):
        return False
    column, row = b.match(equal.inputs[0], "reshape"), equal.inputs[1]
    return bool(column and b.match(column.inputs[0], "iota") and b.match(row, "iota") and row.dtype.bits >= 32)


def _select(step: Step) -> Results:
    b, (index, *cases) = step.builder, step.inputs
    if index.dtype is BOOL:
        return b.broadcast(b.elementwise("where", index, cases[-1], cases[0]), step.type.shape)
    result = cases[-1]
    for position in reversed(range(len(cases) - 1)):
        result = b.elementwise("where", b.elementwise("le", index, position), cases[position], result)
    return b.broadcast(result, step.type.shape)


def _equality(name: str, combiner: str) -> Rule:
    def rule(step: Step) -> Results:
        b = step.builder
        if step.inputs[0].dtype.kind != "key":
            return step.emit(name)
        words = b.elementwise(name, *(key_data(step, key) for key in step.inputs))
        return step.emit(combiner, a.Axes((len(words.shape) - 1,)), [words])

    return rule


def key_data(step: Step, key: Value) -> Value:
    """The uint32 data of typed keys."""
    return step.builder.op("key_data", [key], Type(key.shape + key.dtype.key_shape, dtype_of(key.dtype.numpy)))


def _total_order(name: str) -> Rule:
    """Compares floats by their bits, so that -NaN < -inf < -0.0 < 0.0 < inf < NaN."""

    def rank(step: Step, x: Value) -> Value:
        b = step.builder
        x = b.convert(x, F32) if x.dtype.bits < 16 else x
        bits = b.op("bitcast", [x], Type(x.shape, dtype_of(f"int{x.dtype.bits}")))
        flipped = b.elementwise("xor", bits, 2 ** (x.dtype.bits - 1) - 1)
        return b.elementwise("where", b.elementwise("lt", bits, 0), flipped, bits)

    return lambda step: step.emit(name, inputs=[rank(step, x) if x.dtype.kind == "float" else x for x in step.inputs])


def _one_minus_square(step: Step) -> Results:
    b, (x,) = step.builder, step.inputs
    return b.elementwise("mul", b.elementwise("add", 1, x), b.elementwise("sub", 1, x))


def _multiply_add(step: Step) -> Results:
    b, (x, y, z) = step.builder, step.inputs
    return b.elementwise("add", b.elementwise("mul", x, y), z)


def _pow(step: Step) -> Results:
    base, exponent = step.inputs
    known = step.builder.uniform(exponent)
    if isinstance(known, Constant) and known.dtype.is_integer and base.dtype.kind == "float":
        if known.array == 0:
            # As a float, this exponent would make the derivative at 0 NaN.
            return step.builder.full(step.type, 1)
        exponent = Constant(known.array, base.dtype) if abs(int(known.array)) <= 256 else exponent
    shape = broadcast_shapes([base.shape, exponent.shape])
    return step.builder.broadcast(step.builder.op("pow", [base, exponent], Type(shape, base.dtype)), step.type.shape)


def _round(step: Step, rounding_method: lax.RoundingMethod) -> Results:
    return step.emit("round" if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO else "round_even")


RULES: dict[str, Rule] = {
    **{name: same_as(name) for name, kind in OPS.items() if kind.elementwise and not kind.attrs and name != "where"},
    "add_any": same_as("add"),
    "regularized_incomplete_beta": same_as("betainc"),
    "mul": _mul,
    "pow": _pow,
    "round": _round,
    "select_n": _select,
    "convert_element_type": _convert,
    "eq": _equality("eq", "reduce_and"),
    "ne": _equality("ne", "reduce_or"),
    "eq_to": _total_order("eq"),
    "lt_to": _total_order("lt"),
    "le_to": _total_order("le"),
    "one_minus_square": _one_minus_square,
    "fmuladd": _multiply_add,
    "integer_pow": lambda step, y: step.emit("integer_pow", a.Exponent(int(y))),
    "conj": lambda step, **_: step.emit("conj", inputs=[step.builder.convert(step.inputs[0], step.type.dtype)]),
    "reduce_precision": lambda step, exponent_bits, mantissa_bits: step.emit(
        "reduce_precision", a.FloatFormat(exponent_bits, mantissa_bits)
    ),
}
for _name in ("convert", "round_even", "betainc"):
    del RULES[_name]

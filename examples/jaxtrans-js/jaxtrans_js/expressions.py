"""Scalars in JavaScript. 64-bit integers are BigInts and all else Numbers, rounded or wrapped after each op."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxtrans import loops
from jaxtrans.ir import Dim, DType, Op, dims

ARRAYS = {
    **{f"{kind}{n}": f"{kind.title()}{n}Array" for kind in ("int", "uint") for n in (8, 16, 32)},
    **{f"{kind}64": f"Big{kind.title()}64Array" for kind in ("int", "uint")},
    **{"bool": "Uint8Array", "float32": "Float32Array", "float64": "Float64Array"},
}

# {0}, {1} and {2} are the operands. These give a result that needs no rounding.
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_EXACT = {"where": "({0} ? {1} : {2})", **{op: f"({{0}} {sign} {{1}})" for op, sign in _COMPARISONS.items()}}
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}"}
_ORDER = {"min": "least({0}, {1})", "max": "greatest({0}, {1})", "clamp": "least(greatest({1}, {0}), {2})"}
_BITS = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_MATH = """abs sign floor ceil sqrt cbrt exp expm1 log log2 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh"""
_FLOAT = {
    **_ARITHMETIC,
    **{op: f"Math.{op}({{0}})" for op in _MATH.split()},
    **{op: f"Math.{op}({{0}}, {{1}})" for op in ("min", "max", "atan2")},
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "clamp": "Math.min(Math.max({1}, {0}), {2})",
    "pow": "floatPow({0}, Number({1}))",
    "round_even": "roundEven({0})",
}
_INTEGER = {
    **_ARITHMETIC,
    **_ORDER,
    **_BITS,
    "not": "~{0}",
    "abs": "magnitude({0})",
    "sign": "{0} > 0 ? 1{n} : {0} < 0 ? -1{n} : {0}",
    "div": "quotient({0}, {1})",
    "rem": "modulo({0}, {1})",
    "shift_left": "shiftLeft({0}, {1}, {bits})",
    "shift_right_logical": "shiftUnsigned(u{bits}({0}), {1}, {bits})",
    "shift_right_arithmetic": "shiftSigned(i{bits}({0}), {1}, {bits})",
}
_BOOL = {**_ORDER, **_BITS, "not": "!{0}", "add": _BITS["or"], "mul": _BITS["and"]}
_INDEX = {**_INTEGER, "div": "Math.trunc({0} / {1})"}
_SIZE_FUNCTIONS = {"floordiv": "floorDiv", "mod": "floorMod", "min": "Math.min", "max": "Math.max"}


def can_print(op: Op[Any]) -> bool:
    """Whether an elementwise op has a spelling. jaxtrans decomposes the others."""
    return op.name == "convert" or op.name in _EXACT or op.name in _patterns(op.inputs[0].dtype)


def _patterns(dtype: DType) -> Mapping[str, str]:
    if dtype is loops.INDEX:
        return _INDEX
    if dtype.is_integer:
        # A product of two 32-bit integers has more digits than a Number.
        return _INTEGER if _is_big(dtype) else {**_INTEGER, "mul": "Math.imul({0}, {1})"}
    return _BOOL if dtype.kind == "bool" else _FLOAT


def _is_big(dtype: DType) -> bool:
    return dtype.name in ("int64", "uint64")


def _rounded(text: str, dtype: DType) -> str:
    """The helper that rounds or wraps to a type has that type's short name, such as `f32`."""
    return f"({text})" if dtype.name in ("float64", "bool", "index") else f"{dtype}({text})"


def number(value: Any, dtype: DType) -> str:
    if dtype.kind != "float":
        return f"{int(value)}{'n' * _is_big(dtype)}"
    return repr(float(value)).replace("inf", "Infinity").replace("nan", "NaN")


def _converted(text: str, source: DType, target: DType) -> str:
    if target.kind == "bool":
        return f"({text} != 0)"
    if source.kind == "float" and target.is_integer:
        limits = np.iinfo(target.numpy)
        text = f"saturate({text}, {number(limits.min, target)}, {number(limits.max, target)})"
    elif _is_big(source) and target.is_integer and target.bits < 64:
        text = f"BigInt.asIntN(32, {text})"
    if _is_big(target):
        return _rounded(f"BigInt({text})", target)
    return _rounded(f"Number({text})" if _is_big(source) or source.kind == "bool" else text, target)


def index(dim: Dim, name: Callable[[Any], str]) -> str:
    """A size or an offset. `name` gives the identifier of a variable, a buffer or a symbolic size."""

    def factor(part: dims.Factor) -> str:
        if isinstance(part, str):
            return name(part)
        return f"{_SIZE_FUNCTIONS[part.function]}({index(part.left, name)}, {index(part.right, name)})"

    return dims.render(dim, factor)


def expression(value: loops.Expression, name: Callable[[Any], str]) -> str:
    """Text that can stand beside any operator."""
    match value:
        case loops.Variable():
            return name(value)
        case loops.Literal():
            text = number(value.value, value.dtype)
            return f"({text})" if text.startswith("-") else text
        case loops.Load(buffer, offset):
            return f"{name(buffer)}[{index(offset, name)}]"
        case loops.Position(dim, dtype):
            return f"{'BigInt' * _is_big(dtype)}({index(dim, name)})"
    operands, source = [expression(operand, name) for operand in value.operands], value.operands[0].dtype
    if value.op == "convert":
        return _converted(operands[0], source, value.dtype)
    if value.op == "bitcast":
        return f"bitcast({operands[0]}, {ARRAYS[source.name]}, {ARRAYS[value.dtype.name]})"
    if value.op in _EXACT:
        return _EXACT[value.op].format(*operands)
    return _rounded(
        _patterns(source)[value.op].format(*operands, bits=source.bits, n="n" * _is_big(source)), value.dtype
    )

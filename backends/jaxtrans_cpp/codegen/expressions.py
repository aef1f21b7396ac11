"""Scalar expressions in C++: the plain operator where it means what JAX means, else a function of the runtime."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from jaxtrans import loops
from jaxtrans.ir import Dim, DType, Op, data_inputs, dims, dtype_of
from jaxtrans.loops import INDEX, Apply, Buffer, Expression, Literal, Variable
from jaxtrans_cpp.codegen.spelling import number, type_name


class Level(IntEnum):
    """How tightly an expression binds."""

    CHOICE = 0
    LOGICAL = 1
    BITWISE = 2
    COMPARISON = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7
    NAME = 8


@dataclass(frozen=True)
class Code:
    text: str
    level: Level = Level.ATOM
    operator: str = ""

    def within(self, level: int) -> str:
        """The text, in parentheses unless it binds at least as tightly as `level`."""
        return self.text if self.level >= level else f"({self.text})"


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_ON_BOOLS = {**dict.fromkeys(("and", "mul", "min"), "&&"), **dict.fromkeys(("or", "add", "max"), "||"), "xor": "!="}
_RENAMED = {"population_count": "popcount", **{op: f"wrapping_{op}" for op in ("add", "sub", "mul", "neg")}}
_SIZE_FUNCTIONS = {"floordiv": "floor_div", "mod": "floor_mod", "min": "min<jt::Index>", "max": "max<jt::Index>"}
# Up to this exponent, a power of a whole or half number is made from products and a square root.
_LARGEST_PLAIN_EXPONENT = 4.5

_ANY = "where convert"
_NUMBERS = f"{_ANY} add sub mul div neg abs sign square integer_pow pow eq ne"
_ORDERED = "lt le gt ge min max"
_ELEMENTARY = "sqrt rsqrt exp expm1 log log1p logistic sin cos tan sinh cosh tanh"
_INTEGER = f"""{_NUMBERS} {_ORDERED} clamp rem and or xor not mulhi clz population_count shift_left
shift_right_logical shift_right_arithmetic"""
_FLOAT = f"""{_NUMBERS} {_ORDERED} {_ELEMENTARY} clamp rem floor ceil round round_even cbrt exp2 log2 asin acos atan
atan2 asinh acosh atanh erf erfc is_finite nextafter fma reduce_precision complex"""
_OPS_BY_KIND = {
    "bool": f"{_ANY} {_ORDERED} eq ne and or xor not add mul".split(),
    "int": _INTEGER.split(),
    "uint": _INTEGER.split(),
    "float": _FLOAT.split(),
    "complex": f"{_NUMBERS} {_ELEMENTARY} real imag conj".split(),
}


def can_print(op: Op[Any]) -> bool:
    """Whether an elementwise op has a spelling."""
    dtype = data_inputs(op)[0].dtype
    return op.name in (_ANY.split() if dtype.is_narrow_float else _OPS_BY_KIND.get(dtype.kind, ()))


def ordering_key(op: str, dtype: DType) -> str | None:
    """The function that turns floats into integers for a minimum or maximum, which OpenMP cannot take of NaN."""
    return f"jt::{op}_key" if op in ("min", "max") and dtype.kind == "float" else None


def call(function: str, *arguments: Code | str) -> Code:
    return Code(f"{function}({', '.join(a if isinstance(a, str) else a.text for a in arguments)})")


def _binary(left: Code, operator: str, right: Code, level: Level) -> Code:
    # Below a sum, compilers warn about mixed operators, and readers stumble over them.
    tight = {Level.LOGICAL: Level.COMPARISON, Level.BITWISE: Level.UNARY}.get(level, level + 1)
    chains = level >= Level.SUM or (left.operator == operator and level != Level.COMPARISON)
    looks_negated = left.operator == "!" and level in (Level.COMPARISON, Level.BITWISE)
    left_text = f"({left.text})" if looks_negated else left.within(level if chains else tight)
    return Code(f"{left_text} {operator} {right.within(tight)}", level, operator)


def _unary(operator: str, operand: Code) -> Code:
    return Code(operator + operand.within(Level.ATOM), Level.UNARY, operator)


def _is_plain(dtype: DType) -> bool:
    """Whether C++'s arithmetic on the type neither overflows nor widens."""
    return dtype.is_inexact or dtype is INDEX or dtype.name in ("uint32", "uint64")


def _masked_float(value: Apply) -> tuple[Expression, Expression] | None:
    """The `x` and the `mask` of `bitcast(bitcast(x) & mask)`."""
    match value:
        case Apply(op="bitcast", operands=[Apply(op="and", operands=[Apply(op="bitcast", operands=[x]), mask])]):
            return (x, mask) if x.dtype is value.dtype and x.dtype.name in ("float32", "float64") else None
    return None


def _is_single(index: Dim) -> bool:
    return isinstance(index, int) or len(index.terms) == 1


class Expressions:
    """Prints expressions, given the names of variables, buffers and sizes."""

    def __init__(self, names: dict[Variable | Buffer | str, str], accumulators: dict[Variable, str]) -> None:
        self._names, self._accumulators = names, accumulators
        self.sizes: set[str] = set()
        """The symbolic sizes that it has printed."""
        self.avoids_branches = False
        """g++ cannot vectorize a loop in which a bool comes out of a branch, as it does with && and ||."""

    def index(self, index: Dim) -> Code:
        if isinstance(index, int):
            return Code(str(index), Level.ATOM if index >= 0 else Level.UNARY)
        terms = sorted(index.terms, key=lambda term: term[1] < 0) if index.terms[0][1] < 0 else index.terms
        text = dims.render(dims.Symbolic(tuple(terms)), self._factor)
        is_factor = len(terms) == 1 and terms[0][1] == 1 and len(terms[0][0]) == 1
        return Code(text, Level.ATOM if is_factor else Level.SUM)

    def _factor(self, factor: dims.Factor) -> str:
        if isinstance(factor, str):
            self.sizes.update(() if isinstance(factor, Variable) else [factor])
            return self._names[factor]
        return call(f"jt::{_SIZE_FUNCTIONS[factor.function]}", self.index(factor.left), self.index(factor.right)).text

    def element(self, buffer: Buffer, offset: Dim) -> str:
        return f"{self._names[buffer]}[{self._by_axes(offset)}]"

    def _by_axes(self, offset: Dim) -> str:
        """`100 * (99 - j) + i + 1`, and not `i + 9901 - 100 * j`."""
        axes = loops.axes_of(offset)
        texts = [
            self.index(index if stride == 1 else stride * index if _is_single(index) else index)
            for stride, index in axes
        ]
        terms = [
            code.text
            if stride == 1 or _is_single(index)
            else f"{self.index(stride).within(Level.ATOM)} * ({code.text})"
            for (stride, index), code in zip(axes, texts)
        ]
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def argument(self, value: Expression | loops.Pointer) -> str:
        if not isinstance(value, loops.Pointer):
            return self.code(value).text
        name = self._names[value.buffer]
        return name if value.offset == 0 else f"&{self.element(value.buffer, value.offset)}"

    def code(self, value: Expression) -> Code:
        if isinstance(value, Variable):
            return self._variable(value)
        if isinstance(value, Literal):
            text = number(value.value, value.dtype)
            return Code(text, Level.UNARY if text.startswith("-") else Level.ATOM)
        if isinstance(value, loops.Load):
            return Code(self.element(value.buffer, value.offset))
        if isinstance(value, loops.Position):
            index = self.index(value.index)
            return index if value.dtype is INDEX else call(type_name(value.dtype), index)
        if masked := _masked_float(value):
            return call("jt::masked", *map(self.code, masked))
        operands = [self.code(operand) for operand in value.operands]
        if self.avoids_branches and value.dtype.kind == "bool" and value.op in _WITHOUT_BRANCHES:
            return _WITHOUT_BRANCHES[value.op](*operands)
        return _RULES.get(value.op, _function)(value, *operands)

    def _variable(self, variable: Variable) -> Code:
        name, op = self._names[variable], self._accumulators.get(variable, "")
        if ordering_key(op, variable.dtype):
            return call("jt::from_key", name)
        return (
            Code(name, Level.NAME)
            if not op or accumulator_type(op, variable.dtype) == type_name(variable.dtype)
            else call(type_name(variable.dtype), name)
        )


def accumulator_type(op: str, dtype: DType) -> str:
    """The type in which OpenMP can reduce `dtype` by `op`, in vector lanes and without overflow."""
    if ordering_key(op, dtype):
        return f"jt::Key<{type_name(dtype)}>"
    if dtype.kind == "bool" or (dtype.is_integer and op in ("add", "mul")):
        return "uint64_t" if dtype.bits == 64 else "uint32_t"
    return type_name(dtype)


def _function(value: Apply, *operands: Code) -> Code:
    name = _RENAMED.get(value.op, value.op)
    return call(f"jt::{name}<jt::Index>" if value.dtype is INDEX else f"jt::{name}", *operands)


def _two_operands(value: Apply, left: Code, right: Code) -> Code:
    op, dtype, divisor = value.op, value.dtype, value.operands[1]
    if dtype.kind == "bool":
        return _binary(left, _ON_BOOLS[op], right, Level.COMPARISON if op == "xor" else Level.LOGICAL)
    if op in _BITWISE:
        return _narrowed(_binary(left, _BITWISE[op], right, Level.BITWISE), dtype)
    if op in ("div", "rem") and dtype.is_integer:
        is_safe = isinstance(divisor, Literal) and int(divisor.value) not in (0, -1)
    else:
        is_safe = op in _ARITHMETIC and op != "rem" and _is_plain(dtype)
    if not is_safe:
        return _function(value, left, right)
    return _narrowed(_binary(left, _ARITHMETIC[op], right, Level.SUM if op in ("add", "sub") else Level.PRODUCT), dtype)


def _narrowed(code: Code, dtype: DType) -> Code:
    return call(type_name(dtype), code) if dtype.is_integer and dtype.bits < 32 else code


def _shift(value: Apply, x: Code, amount: Code) -> Code:
    known = value.operands[1]
    if not (
        value.dtype.kind == "uint"
        and _is_plain(value.dtype)
        and isinstance(known, Literal)
        and known.value < value.dtype.bits
    ):
        return _function(value, x, amount)
    return Code(f"{x.within(Level.ATOM)} {'<<' if value.op == 'shift_left' else '>>'} {known.value}", Level.BITWISE)


def _not(value: Apply, x: Code) -> Code:
    return _unary("!", x) if value.dtype.kind == "bool" else _narrowed(_unary("~", x), value.dtype)


def _both(left: Code, right: Code) -> Code:
    return _binary(left, "&", right, Level.BITWISE)


def _either(left: Code, right: Code) -> Code:
    return _binary(left, "|", right, Level.BITWISE)


def _choice_of_bools(condition: Code, if_true: Code, if_false: Code) -> Code:
    return _either(_both(if_true, condition), _both(if_false, _unary("!", condition)))


def _where(value: Apply, condition: Code, if_true: Code, if_false: Code) -> Code:
    if value.dtype.kind == "complex":
        return call("jt::select", condition, if_true, if_false)
    # Clang warns of a bitwise operator before the question mark.
    test = condition.within(Level.COMPARISON if condition.level == Level.BITWISE else Level.LOGICAL)
    return Code(f"{test} ? {if_true.within(Level.LOGICAL)} : {if_false.text}", Level.CHOICE)


def _whole_power(base: Code, exponent: int, dtype: DType) -> Code:
    if exponent == 2 and base.level is Level.NAME and _is_plain(dtype):
        return _binary(base, "*", base, Level.PRODUCT)
    if dtype.is_integer and exponent != 2:
        return call("jt::ipow", base, str(exponent))
    return call("jt::square" if exponent == 2 else f"jt::power<{exponent}>", base)


def plain_halves(power: Apply) -> int | None:
    """Twice the exponent of a `pow` that needs no more than products and a square root."""
    known = power.operands[1]
    halves = 2 * float(known.value) if isinstance(known, Literal) and power.dtype.kind == "float" else 0
    return int(halves) if 0 < abs(halves) <= 2 * _LARGEST_PLAIN_EXPONENT and halves % 1 == 0 else None


def _pow(value: Apply, base: Code, exponent: Code) -> Code:
    dtype = value.dtype
    if dtype.is_integer:
        return call("jt::ipow", base, exponent)
    if halves := plain_halves(value):
        return call(f"jt::root_power<{halves}>", base) if halves % 2 else _whole_power(base, halves // 2, dtype)
    return call("jt::pow", base, _converted(exponent, value.operands[1].dtype, dtype))


def _converted(x: Code, source: DType, target: DType) -> Code:
    if source is target:
        return x
    if source.is_narrow_float:
        return _converted(call("float", x), dtype_of("float32"), target)
    if source.kind == "complex" and target.kind != "complex":
        if target.kind == "bool":
            return _binary(x, "!=", call(type_name(source), "0"), Level.COMPARISON)
        return _converted(Code(f"{x.within(Level.ATOM)}.re"), dtype_of(f"float{source.bits // 2}"), target)
    if target.kind == "bool":
        return _binary(x, "!=", Code("0"), Level.COMPARISON)
    if source.kind == "float" and target.is_integer:
        return call(f"jt::saturate<{type_name(target)}>", x)
    if source.kind == "bool" and target.name == "float64":
        # g++ has no vector form of the cast.
        return Code(f"{x.within(Level.COMPARISON)} ? 1.0 : 0.0", Level.CHOICE)
    if source.kind != "float" and target.is_narrow_float:
        x = call("float", x)
    elif source.kind != "complex" and target.kind == "complex":
        x = _converted(x, source, dtype_of(f"float{target.bits // 2}"))
    return call(type_name(target), x)


_WITHOUT_BRANCHES: dict[str, Callable[..., Code]] = {
    **{op: _both if symbol == "&&" else _either for op, symbol in _ON_BOOLS.items() if op != "xor"},
    "where": _choice_of_bools,
}
_RULES: dict[str, Callable[..., Code]] = {
    **dict.fromkeys([*_ARITHMETIC, *_BITWISE, "min", "max"], _two_operands),
    **dict.fromkeys(_COMPARISONS, lambda value, a, b: _binary(a, _COMPARISONS[value.op], b, Level.COMPARISON)),
    **dict.fromkeys(("shift_left", "shift_right_logical"), _shift),
    "neg": lambda value, x: _unary("-", x) if _is_plain(value.dtype) else _function(value, x),
    "not": _not,
    "where": _where,
    "square": lambda value, x: _whole_power(x, 2, value.dtype),
    "integer_pow": lambda value, x: _whole_power(x, value.attrs.exponent, value.dtype),
    "pow": _pow,
    "convert": lambda value, x: _converted(x, value.operands[0].dtype, value.dtype),
    "bitcast": lambda value, x: call(f"jt::bit_cast<{type_name(value.dtype)}>", x),
    "real": lambda value, z: Code(f"{z.within(Level.ATOM)}.re"),
    "imag": lambda value, z: Code(f"{z.within(Level.ATOM)}.im"),
    "complex": lambda value, re, im: call(type_name(value.dtype), re, im),
    "reduce_precision": lambda value, x: _function(
        value, x, Code(str(value.attrs.exponent_bits)), Code(str(value.attrs.mantissa_bits))
    ),
}

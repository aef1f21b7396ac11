"""Python expressions as text that knows its precedence."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

from jaxtrans.ir import Dim, Shape, dims


class Precedence(IntEnum):
    CONDITIONAL = 0
    COMPARISON = 1
    OR = 2
    XOR = 3
    AND = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    UNARY = 8
    POWER = 9
    ATOM = 10
    NAME = 11


_OPERATORS = {
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), Precedence.COMPARISON),
    **dict.fromkeys(("<<", ">>"), Precedence.SHIFT),
    **dict.fromkeys(("+", "-"), Precedence.SUM),
    **dict.fromkeys(("*", "/", "//", "%", "@"), Precedence.PRODUCT),
    "|": Precedence.OR,
    "^": Precedence.XOR,
    "&": Precedence.AND,
    "**": Precedence.POWER,
}


@dataclass(frozen=True, slots=True)
class Expr:
    text: str
    precedence: Precedence = Precedence.ATOM
    is_weak: bool = False
    """It is a Python number, which has no dtype until it meets an array."""
    limits: tuple[int, int] | None = None
    """The least and greatest value of a weak integer, if known."""
    reads: frozenset[str] = frozenset()
    """The function's variables that it reads, once it stands for a value."""
    negated: Expr | None = None
    """If it is a negative float or a multiple of one: the same without the sign."""
    subscripted: tuple[Expr, str] | None = None
    """If it is `x[i]`: the two parts."""
    keeping_dims: Expr | None = None
    """If it is a reduction: the same with `keepdims`, where the library has that."""
    kept_shape: Shape = ()
    """The shape that it then has."""
    mean: tuple[Expr, int] | None = None
    """If it is a sum: the mean, and the number of terms."""
    display: tuple[str, ...] = ()
    """If it is an array that is built from its elements: the items of the outermost list."""

    def __str__(self) -> str:
        return self.text

    def within(self, precedence: int) -> str:
        """The text, in parentheses if it binds less tightly than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"

    @property
    def atom(self) -> str:
        """The text, ready for `.attribute` or `[index]`."""
        return self.within(Precedence.ATOM)


Argument: TypeAlias = Expr | str | int | None


def named(name: str, *, is_weak: bool = False, limits: tuple[int, int] | None = None) -> Expr:
    """A variable of the function."""
    return Expr(name, Precedence.NAME, is_weak, limits, frozenset([name]))


def binary(left: Expr, operator: str, right: Expr) -> Expr:
    """`left operator right`, grouped exactly so: floats do not reassociate, and comparisons must not chain."""
    level = _OPERATORS[operator]
    if level is Precedence.POWER:
        return Expr(f"{left.atom} ** {right.within(Precedence.UNARY)}", level)
    # Few readers know how bitwise operators rank among the others.
    least = Precedence.UNARY if Precedence.OR <= level <= Precedence.SHIFT else level + 1
    first = left.text if left.precedence == level != Precedence.COMPARISON else left.within(least)
    negated = binary(left.negated, operator, right) if left.negated and operator in ("*", "/") else None
    return Expr(f"{first} {operator} {right.within(least)}", level, negated=negated)


def unary(operator: str, operand: Expr) -> Expr:
    """`-x` or `~x`."""
    return Expr(operator + operand.within(Precedence.POWER), Precedence.UNARY)


def call(function: str, *arguments: Argument, **keywords: Argument) -> Expr:
    """A call. A string is source text, and a keyword whose value is None is left out."""
    texts = [*map(str, arguments), *(f"{key}={value}" for key, value in keywords.items() if value is not None)]
    return Expr(f"{function}({', '.join(texts)})")


def method(receiver: Expr, name: str, *arguments: Argument, **keywords: Argument) -> Expr:
    """A method call."""
    return call(f"{receiver.atom}.{name}", *arguments, **keywords)


def subscript(indices: list[str], rank: int) -> str:
    """The text between the brackets for one entry per axis, of which `:` may be left to the language."""
    while indices and indices[-1] == ":":
        indices = indices[:-1]
        rank = -1
    leading = next((count for count, index in enumerate(indices) if index != ":"), 0)
    if leading > 2 and rank == sum(index != "None" for index in indices):
        indices = ["...", *indices[leading:]]
    return ", ".join(indices) or "..."


def sequence(items: list[Any]) -> str:
    """A tuple display."""
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(map(str, items))})"


def dimension(dim: Dim, names: dict[str, str]) -> Expr:
    """A size, where `names` has the Python variable for each symbolic one."""

    def factor_text(factor: dims.Factor) -> str:
        if isinstance(factor, str):
            return names[factor]
        left, right = dimension(factor.left, names), dimension(factor.right, names)
        operator = {"floordiv": "//", "mod": "%"}.get(factor.function)
        return binary(left, operator, right).atom if operator else call(factor.function, left, right).text

    text = dims.render(dim, factor_text)
    level = Precedence.ATOM if isinstance(dim, int) and dim >= 0 else Precedence.SUM
    return Expr(text, Precedence.NAME if text.isidentifier() else level, is_weak=True)

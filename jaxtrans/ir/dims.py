"""Dimensions: an integer, or a polynomial in named sizes such as `4*batch + 1`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


@dataclass(frozen=True)
class Applied:
    """A factor that is no polynomial: `floordiv`, `mod`, `max` or `min` of two dimensions."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


Factor: TypeAlias = "str | Applied"
Monomial: TypeAlias = tuple[Factor, ...]


@dataclass(frozen=True)
class Symbolic:
    """A sum of terms in a canonical order, so equal polynomials compare equal. It is never a plain number."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *_terms(other)]) if other else self

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            # Most products are of an index and a stride, and these keep the order of the terms.
            return Symbolic(tuple((monomial, k * other) for monomial, k in self.terms)) if other else 0
        return _collect((tuple(sorted(a + b, key=str)), j * k) for a, j in self.terms for b, k in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return apply("mod", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return apply("mod", other, self)

    def __str__(self) -> str:
        return render(self, str, times="*")


Dim: TypeAlias = int | Symbolic


def variable(name: str) -> Symbolic:
    """The dimension called `name`, which is at least 1."""
    return Symbolic((((name,), 1),))


def apply(function: str, left: Dim, right: Dim) -> Dim:
    """`floordiv`, `mod`, `max` or `min` of two dimensions."""
    if isinstance(left, int) and isinstance(right, int):
        return _FUNCTIONS[function](left, right)
    if function in ("floordiv", "mod") and (quotient := exact_quotient(left, right)) is not None:
        return quotient if function == "floordiv" else 0
    return Symbolic((((Applied(function, left, right),), 1),))


def variables(dim: Dim) -> list[str]:
    """The names in `dim`, each once."""
    names: list[str] = []
    for monomial, _ in _terms(dim):
        for factor in monomial:
            names += [factor] if isinstance(factor, str) else variables(factor.left) + variables(factor.right)
    return list(dict.fromkeys(names))


def substitute(dim: Dim, sizes: Mapping[str, Dim]) -> Dim:
    """`dim` with the names in `sizes` replaced."""
    result: Dim = evaluate(dim, lambda name: sizes.get(name, variable(name)), apply)
    return result


def evaluate(dim: Dim, size_of: Callable[[str], Any], applied: Callable[[str, Any, Any], Any]) -> Any:
    """`dim` in any kind of number that adds and multiplies. `applied` stands in for `apply`."""
    total: Any = 0
    for monomial, coefficient in _terms(dim):
        term: Any = coefficient
        for x in monomial:
            if isinstance(x, str):
                term *= size_of(x)
            else:
                term *= applied(x.function, evaluate(x.left, size_of, applied), evaluate(x.right, size_of, applied))
        total += term
    return total


def render(dim: Dim, factor_text: Callable[[Factor], str], times: str = " * ") -> str:
    """`dim` as a sum of products, in the notation that most languages share."""
    text = ""
    for monomial, coefficient in _terms(dim):
        parts = [factor_text(factor) for factor in monomial]
        if abs(coefficient) != 1 or not parts:
            parts.insert(0, str(abs(coefficient)))
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += (minus if coefficient < 0 else plus) + times.join(parts)
    return text or "0"


def parse(text: str) -> Dim:
    """The inverse of `str`. It also reads powers, as in `n^2`."""
    return _parse(ast.parse(text.replace("^", "**"), mode="eval").body)


def product(dims: Iterable[Dim]) -> Dim:
    """The number of elements in a shape."""
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def _parse(node: ast.expr) -> Dim:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return variable(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_parse(operand)
        case ast.BinOp(left, ast.Add(), right):
            return _parse(left) + _parse(right)
        case ast.BinOp(left, ast.Sub(), right):
            return _parse(left) - _parse(right)
        case ast.BinOp(left, ast.Mult(), right):
            return _parse(left) * _parse(right)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
            return product([_parse(base)] * exponent)
        case ast.Call(ast.Name(function), [left, right]) if function in _FUNCTIONS:
            return apply(function, _parse(left), _parse(right))
    raise ValueError(f"not a dimension: {ast.unparse(node)}")


def _terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Symbolic):
        return dim.terms
    return (((), dim),) if dim else ()


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda term: (-len(term[0]), list(map(str, term[0]))))
    if not kept or not kept[0][0]:
        return sums.get((), 0)
    return Symbolic(tuple(kept))


def exact_quotient(left: Dim, right: Dim) -> Dim | None:
    """None unless `right` is one term, which divides each of those of `left`."""
    if len(_terms(right)) != 1:
        return None
    ((divisor, scale),) = _terms(right)
    quotient = []
    for monomial, coefficient in _terms(left):
        rest = list(monomial)
        if coefficient % scale or any(rest.count(factor) < divisor.count(factor) for factor in divisor):
            return None
        for factor in divisor:
            rest.remove(factor)
        quotient.append((tuple(rest), coefficient // scale))
    return _collect(quotient)


TYPICAL_SIZE = 256
"""What a symbolic size counts as in an estimate: users make those axes symbolic that grow."""
_assumed_size = ContextVar("assumed_size", default=TYPICAL_SIZE)


@contextmanager
def assuming(size: int) -> Iterator[None]:
    """Meanwhile, a symbolic size counts as this."""
    token = _assumed_size.set(size)
    try:
        yield
    finally:
        _assumed_size.reset(token)


class Bounded(str):
    """The name of a size that is from 1 to `most`."""

    most: Dim


def at_its_most(size: Dim) -> Dim:
    """`size`, which grows with each of its names, where the bounded ones are as large as they can be."""
    bounds: dict[str, Dim] = {name: name.most for name in variables(size) if isinstance(name, Bounded)}
    return at_its_most(substitute(size, bounds)) if bounds else size


def typical(size: Dim) -> int:
    """`size`, or a guess at it."""
    if isinstance(size, int):
        return size
    guess: int = evaluate(
        size, lambda name: typical(name.most) if isinstance(name, Bounded) else _assumed_size.get(), apply
    )
    return guess


def fixed(size: Dim) -> int:
    """`size`, where the caller knows it not to be symbolic."""
    if not isinstance(size, int):
        raise ValueError(f"the size {size} is symbolic")
    return size


def is_at_most(size: Dim, limit: int) -> bool:
    """A symbolic size may be any larger."""
    return isinstance(size, int) and size <= limit

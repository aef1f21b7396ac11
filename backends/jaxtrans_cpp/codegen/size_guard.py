"""Which symbolic sizes a program refuses, since its loops and its workspace were laid out without them in mind."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from jaxtrans import loops
from jaxtrans.ir import Dim, Module, dims
from jaxtrans_cpp.codegen.expressions import Expressions

Bound = dict[tuple[str, ...], Fraction]
"""A polynomial with positive coefficients, by the sizes that each term multiplies."""


@dataclass(frozen=True)
class Refusal:
    """A C++ condition on the sizes, and the message of the status that it leads to."""

    condition: str
    message: str


def refusals(module: Module, program: loops.Program, names: Mapping[Any, str]) -> list[Refusal]:
    """In an order in which no condition can overflow once those before it are false."""
    if not program.sizes:
        return []

    def code(dim: Dim) -> str:
        return Expressions(dict(names), {}).index(dim).text

    constraints = [c for c in module.signature.constraints if set(dims.variables(c.difference)) <= set(program.sizes)]
    computed = [*_extents(module, program), *(constraint.difference for constraint in constraints)]
    found = [Refusal(f"{names[size]} < 1", f"the size {size} must be at least 1") for size in program.sizes]
    too_large = f"{_in_doubles(_common_bound(computed), names)} > 0.99 * double(PTRDIFF_MAX)"
    found.append(Refusal(too_large, "the sizes are too large: an array or the workspace would not fit in memory"))
    for constraint in constraints:
        left, right = _sides(constraint.difference)
        broken = f"{code(left)} {'!=' if constraint.is_equality else '<'} {code(right)}"
        found.append(Refusal(broken, f"the program was made for {constraint.text}"))
    for length in dict.fromkeys(length for argument in module.main.body.params for length in argument.shape):
        left, right = _sides(length)
        if right != 0:
            found.append(Refusal(f"{code(left)} < {code(right)}", f"the length {length} must not be negative"))
    as_int32 = (op.attrs.size for op in module.walk() if op.name == "dimension" and op.output.dtype.name == "int32")
    found += [Refusal(f"{code(size)} > INT32_MAX", f"{size} must fit an int32") for size in dict.fromkeys(as_int32)]
    return found


def _extents(module: Module, program: loops.Program) -> Iterator[Dim]:
    """The bytes of what is stored, and the elements of what is only indexed."""
    body = module.main.body
    yield program.main.workspace_bytes
    yield from (value.type.size * value.dtype.numpy.itemsize for value in (*body.params, *body.results))
    yield from (length for argument in body.params for length in argument.shape)
    for op in module.walk():
        yield from (value.type.size for value in op.outputs)
        if op.name == "dimension":
            yield op.attrs.size


def _sides(difference: Dim) -> tuple[Dim, Dim]:
    """`n - 2*m + 1` as `n + 1` and `2*m`."""
    if isinstance(difference, int):
        return max(difference, 0), max(-difference, 0)
    left: Dim = 0
    for term in difference.terms:
        if term[1] > 0:
            left = dims.Symbolic((term,)) + left
    return left, left - difference


def _common_bound(values: Iterable[Dim]) -> Bound:
    """At least the magnitude of each value, and of each step in computing it."""
    bounds = [_bound(part) for value in set(values) for part in _parts(value)]
    return {sizes: max(bound.get(sizes, Fraction()) for bound in bounds) for sizes in {s for b in bounds for s in b}}


def _parts(value: Dim) -> Iterator[Dim]:
    yield value
    for factors, _ in value.terms if isinstance(value, dims.Symbolic) else ():
        for factor in factors:
            if isinstance(factor, dims.Applied):
                yield from (*_parts(factor.left), *_parts(factor.right))


def _bound(value: Dim) -> Bound:
    if isinstance(value, int):
        return {(): Fraction(abs(value))}
    total: Bound = {}
    for factors, coefficient in value.terms:
        term = _bound(coefficient)
        for factor in factors:
            term = _product(term, _factor_bound(factor))
        total = _sum(total, term)
    return total


def _factor_bound(factor: dims.Factor) -> Bound:
    match factor:
        case str():
            return {(factor,): Fraction(1)}
        case dims.Applied("floordiv", left, int(right)):
            return _sum(_product(_bound(left), {(): Fraction(1, abs(right))}), _bound(1))
        case dims.Applied("floordiv", left, _):
            return _bound(left)
        case dims.Applied("mod", _, right):
            return _bound(right)
    return _sum(_bound(factor.left), _bound(factor.right))


def _sum(a: Bound, b: Bound) -> Bound:
    return {sizes: a.get(sizes, Fraction()) + b.get(sizes, Fraction()) for sizes in a | b}


def _product(a: Bound, b: Bound) -> Bound:
    total: Bound = {}
    for sizes, coefficient in a.items():
        total = _sum(total, {tuple(sorted(sizes + others)): coefficient * other for others, other in b.items()})
    return total


def _in_doubles(bound: Bound, names: Mapping[Any, str]) -> str:
    """Doubles cannot wrap around, as the integers that they stand for could."""
    terms = sorted(bound.items(), key=lambda term: (-len(term[0]), term[0]))
    return " + ".join(
        " * ".join([f"{math.ceil(coefficient)}.0", *(f"double({names[size]})" for size in sizes)])
        for sizes, coefficient in terms
        if coefficient
    )

"""What can be proven about an index: a `Dim` that is linear in variables, with symbolic sizes in its coefficients.

An index never overflows and its terms cancel exactly. The ranges of `simplify/facts.py` are of arrays of data, which
wrap around and have no such form, so neither analysis can stand in for the other.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from jaxtrans.ir import Dim, Shape, dims
from jaxtrans.ir.dims import Factor, Symbolic, typical
from jaxtrans.loops.nodes import Variable

Index: TypeAlias = tuple[Dim, ...]


def variables_of(index: Dim) -> list[Variable]:
    """The variables in `index`."""
    if isinstance(index, int):
        return []
    found = []
    for factor in (factor for monomial, _ in index.terms for factor in monomial):
        if isinstance(factor, Variable):
            found.append(factor)
        elif not isinstance(factor, str):
            found += variables_of(factor.left) + variables_of(factor.right)
    return found


def linear_form(index: Dim) -> tuple[dict[Variable, Dim], Dim]:
    """The coefficient of each variable, and the rest."""
    if isinstance(index, int):
        return {}, index
    coefficients: dict[Variable, Dim] = {}
    rest: Dim = 0
    for monomial, number in index.terms:
        variable = next((factor for factor in monomial if type(factor) is Variable), None)
        sizes = tuple(factor for factor in monomial if factor is not variable)
        term = Symbolic(((sizes, number),)) if sizes else number
        if variable is None:
            rest += term
        else:
            coefficients[variable] = coefficients.get(variable, 0) + term
    return coefficients, rest


def limits(index: Dim) -> tuple[Dim, Dim] | None:
    """The least and the greatest value of `index`, free of variables."""
    coefficients, low = linear_form(index)
    high = low
    for variable, coefficient in coefficients.items():
        rises = _is_never_negative(coefficient)
        if variable.limits is None or not (rises or _is_never_negative(-coefficient)):
            return None
        first, last = variable.limits if rises else reversed(variable.limits)
        low, high = low + coefficient * first, high + coefficient * last
    return low, high


def at_most(left: Dim, right: Dim) -> bool:
    """Whether left <= right is certain."""
    known = limits(right - left)
    return known is not None and _is_never_negative(known[0])


def is_below(left: Dim, right: Dim) -> bool | None:
    """Whether left < right, or None if that depends."""
    known = limits(right - left)
    if known is None:
        return None
    return True if _is_never_negative(known[0] - 1) else False if _is_never_negative(-known[1]) else None


def axes_of(offset: Dim) -> list[tuple[Dim, Dim]]:
    """`offset` as a sum of strides times indices, from the outermost axis on."""
    steps, rest = linear_form(offset)
    by_stride: dict[Dim, Dim] = {}
    for variable, step in sorted(steps.items(), key=lambda entry: -abs(typical(entry[1]))):
        sign = 1 if typical(step) > 0 else -1
        by_stride[sign * step] = by_stride.get(sign * step, 0) + sign * dims.variable(variable)
    axes: list[tuple[Dim, Dim]] = []
    for stride, index in list(by_stride.items()):
        del by_stride[stride]
        inner = limits(dot(by_stride.values(), by_stride) + rest)
        # The constant goes to the outer axis as far as the inner indices then stay within their own.
        shift: Dim = inner[0] // stride if inner and isinstance(stride, int) and isinstance(inner[0], int) else 0
        shift = rest if stride == 1 else shift
        axes.append((stride, index + shift))
        rest -= stride * shift
    return [*axes, (1, rest)] if rest != 0 else axes


def row_major(shape: Shape) -> Index:
    """The strides of a contiguous array."""
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def dot(index: Iterable[Dim], strides: Iterable[Dim]) -> Dim:
    """The offset of an element."""
    total: Dim = 0
    for position, stride in zip(index, strides):
        if position != 0 and stride != 0:
            total = total + (position if stride == 1 else position * stride)
    return total


def pick(items: Sequence[Dim], axes: Iterable[int]) -> Index:
    """The entries at `axes`."""
    return tuple(items[axis] for axis in axes)


def unpick(items: Sequence[Dim], axes: Sequence[int]) -> Index:
    """The inverse of `pick`, for a permutation."""
    return tuple(items[axes.index(axis)] for axis in range(len(axes)))


def _is_never_negative(size: Dim) -> bool:
    return size >= 0 if isinstance(size, int) else _has_no_negative_term(size) or _is_at_worst_natural(size)


def _is_at_worst_natural(size: Symbolic) -> bool:
    """With each extent that is subtracted as large as it can be."""
    worst: Dim = 0
    for monomial, number in size.terms:
        term = Symbolic(((monomial, number),)) if monomial else number
        worst += dims.at_its_most(term) if number < 0 and all(isinstance(x, str) for x in monomial) else term
    return worst != size and _is_never_negative(worst)


@functools.lru_cache(maxsize=4096)
def _has_no_negative_term(size: Symbolic) -> bool:
    # Sizes are at least 1, so after this they are at least 0.
    return _is_sum_of_naturals(dims.substitute(size, {name: dims.variable(name) + 1 for name in dims.variables(size)}))


def _is_sum_of_naturals(size: Dim) -> bool:
    if isinstance(size, int):
        return size >= 0
    return all(number > 0 and all(map(_is_natural, monomial)) for monomial, number in size.terms)


def _is_natural(factor: Factor) -> bool:
    if isinstance(factor, str):
        return True
    sides = _is_sum_of_naturals(factor.left), _is_sum_of_naturals(factor.right)
    return any(sides) if factor.function == "max" else all(sides)

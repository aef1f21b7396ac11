"""Values as polynomials in e = exp(x) and its total t, which is `1 + e` or `sum(e)`.

Differentiation scatters e and t over many ops, in an order that depends on the program. Following their powers through
those ops finds every place where they meet again, whatever the order, and there e / t has a form that cannot overflow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from jaxtrans.ir import Builder, Constant, Op, Value
from jaxtrans.ir import attrs as a
from jaxtrans.passes.stabilize.formulas import Axes, Total

Powers: TypeAlias = tuple[int, int]
"""The exponents of e and of t."""

_MOST_TERMS = 6


@dataclass(frozen=True, eq=False)
class Factor:
    """A coefficient. Its ops are added only if a rewrite needs it."""

    make: Callable[..., Value]
    """(builder, *values of the operands) -> its value"""
    operands: tuple[Factor, ...] = ()
    is_constant: bool = False

    def build(self, b: Builder, built: dict[Factor, Value]) -> Value:
        if self not in built:
            built[self] = self.make(b, *(operand.build(b, built) for operand in self.operands))
        return built[self]


Coefficient: TypeAlias = Factor | None
"""None is 1."""


@dataclass(frozen=True)
class Form:
    """The sum of `coefficient * e**i * t**j` over its terms."""

    x: Value
    total: Total | None
    """None while no term holds t."""
    axes: Axes
    terms: Mapping[Powers, Coefficient]
    age: int = 0
    """The number of ops since the exp."""

    def is_just(self, powers: Powers) -> bool:
        return self.terms == {powers: None}

    def like(self, value: Value, is_one: bool) -> Form:
        """Any other value, as a form in the same e."""
        factor = None if is_one else Factor(lambda b: value, (), isinstance(value, Constant))
        return Form(self.x, None, (), {(0, 0): factor})

    def factor(self, coefficient: Coefficient) -> Factor:
        return coefficient or Factor(lambda b: Constant(1, self.x.dtype), (), True)

    def apply(self, name: str, *operands: Coefficient, attrs: object = None) -> Factor:
        factors = tuple(map(self.factor, operands))
        is_constant = all(factor.is_constant for factor in factors)
        return Factor(lambda b, *values: b.elementwise(name, *values, attrs=attrs), factors, is_constant)


def of_exp(x: Value) -> Form:
    """e itself."""
    return Form(x, None, tuple(None if dim == 1 else axis for axis, dim in enumerate(x.shape)), {(1, 0): None})


def follow(op: Op[Any], operands: Sequence[Form]) -> Form | None:
    """The form of `op`'s output, if it has one."""
    form = RULES[op.name](op, *operands)
    if form is None or len(form.terms) > _MOST_TERMS:
        return None
    axes = _padded(form.axes, len(op.output.shape))
    return replace(form, axes=axes, age=1 + max(operand.age for operand in operands))


def _padded(axes: Axes, rank: int) -> Axes:
    return (None,) * (rank - len(axes)) + axes


def _collect(form: Form, terms: Iterable[tuple[Powers, Coefficient]]) -> Form:
    sums: dict[Powers, Coefficient] = {}
    for powers, coefficient in terms:
        sums[powers] = form.apply("add", sums[powers], coefficient) if powers in sums else coefficient
    return replace(form, terms=sums)


def _joined(left: Form, right: Form) -> Form | None:
    """A form without terms that both fit into: they must have one total, and read the same element of x."""
    if left.total and right.total and left.total != right.total:
        return None
    rank = max(len(left.axes), len(right.axes))
    columns = [{one, other} - {None} for one, other in zip(_padded(left.axes, rank), _padded(right.axes, rank))]
    used = [axis for column in columns for axis in column]
    if len(set(used)) < len(used) or any(len(column) > 1 for column in columns):
        return None
    return Form(left.x, left.total or right.total, tuple(next(iter(column), None) for column in columns), {})


def _add(op: Op[Any], left: Form, right: Form) -> Form | None:
    joined = _joined(left, right)
    form = joined and _collect(joined, [*left.terms.items(), *right.terms.items()])
    if form and form.total is None and form.terms == {(0, 0): None, (1, 0): None}:
        return replace(form, total=Total(form.x), terms={(0, 1): None})
    return form


def _neg(op: Op[Any], form: Form) -> Form:
    return replace(form, terms={powers: form.apply("neg", factor) for powers, factor in form.terms.items()})


def _sub(op: Op[Any], left: Form, right: Form) -> Form | None:
    if left.is_just((0, 0)) and right.total and not right.total.axes:
        # 1 / t and e / t add up to 1.
        for power in (0, 1):
            if right.is_just((power, -1)):
                return replace(right, terms={(1 - power, -1): None})
    return _add(op, left, _neg(op, right))


def _mul(op: Op[Any], left: Form, right: Form) -> Form | None:
    products = (
        ((i + k, j + n), left.apply("mul", one, other) if one and other else one or other)
        for (i, j), one in left.terms.items()
        for (k, n), other in right.terms.items()
    )
    joined = _joined(left, right)
    return joined and _collect(joined, products)


def _div(op: Op[Any], left: Form, right: Form) -> Form | None:
    (powers, divisor), *others = right.terms.items()
    # A coefficient that varies may underflow where the whole does not.
    if others or (divisor and not divisor.is_constant and powers != (0, 0)):
        return None
    quotients = (
        ((i - powers[0], j - powers[1]), left.apply("div", factor, divisor) if divisor else factor)
        for (i, j), factor in left.terms.items()
    )
    joined = _joined(left, right)
    return joined and _collect(joined, quotients)


def _power(form: Form, exponent: int) -> Form | None:
    ((i, j), factor), *others = form.terms.items()
    if others or (factor and not factor.is_constant):
        return None
    raised = factor and form.apply("integer_pow", factor, attrs=a.Exponent(exponent))
    return replace(form, terms={(i * exponent, j * exponent): raised})


def _pow(op: Op[Any], base: Form, _: Form) -> Form | None:
    exponent = op.inputs[1]
    if isinstance(exponent, Constant) and not exponent.shape and float(exponent.array).is_integer():
        return _power(base, int(exponent.array))
    return None


def _moved(op: Op[Any], factor: Factor) -> Factor:
    """`op` applied to a coefficient."""
    shape = op.inputs[0].shape
    return Factor(lambda b, value: b.op(op.name, [b.broadcast(value, shape)], op.output.type, op.attrs), (factor,))


def _rearranged(op: Op[Any], form: Form, axes: Iterable[int | None]) -> Form:
    terms = {
        powers: factor and replace(_moved(op, factor), is_constant=factor.is_constant)
        for powers, factor in form.terms.items()
    }
    return replace(form, axes=tuple(axes), terms=terms)


def _reshape(op: Op[Any], form: Form) -> Form | None:
    before, after = op.inputs[0].shape, op.output.shape
    if [dim for dim in before if dim != 1] != [dim for dim in after if dim != 1]:
        return None
    kept = (axis for axis, dim in zip(form.axes, before) if dim != 1)
    return _rearranged(op, form, [None if dim == 1 else next(kept) for dim in after])


def _sum(op: Op[a.Axes], form: Form) -> Form | None:
    summed = tuple(sorted(axis for place in op.attrs.axes if (axis := form.axes[place]) is not None))
    rest = tuple(axis for place, axis in enumerate(form.axes) if place not in op.attrs.axes)
    if not summed:
        terms = {powers: _moved(op, form.factor(factor)) for powers, factor in form.terms.items()}
        return replace(form, axes=rest, terms=terms)
    total = form.total or Total(form.x, summed)
    if total.axes != summed or any(i < 0 for i, _ in form.terms):
        return None
    result = Form(form.x, total, rest, {(0, 1): None})
    if form.is_just((1, 0)) and sum(op.inputs[0].shape[place] != 1 for place in op.attrs.axes) == len(summed):
        return result

    # t is the same all along the sum, and e is (e / t) * t.
    def weighted(factor: Coefficient, power: int) -> Factor:
        share = Factor(lambda b: total.powers(b, power, -power, form.axes))
        return _moved(op, form.apply("mul", factor, share))

    return _collect(result, [((0, i + j), weighted(factor, i)) for (i, j), factor in form.terms.items()])


def build(b: Builder, form: Form, total: Total) -> Value:
    """The value of a form whose terms are each bounded or free of t, before broadcasting."""
    built: dict[Factor, Value] = {}
    terms = [
        b.elementwise("mul", form.factor(factor).build(b, built), total.powers(b, i, j, form.axes))
        for (i, j), factor in form.terms.items()
    ]
    return functools.reduce(functools.partial(b.elementwise, "add"), terms)


RULES: dict[str, Callable[..., Form | None]] = {
    "add": _add,
    "sub": _sub,
    "neg": _neg,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
    "square": lambda op, form: _power(form, 2),
    "integer_pow": lambda op, form: _power(form, op.attrs.exponent),
    "broadcast": lambda op, form: form,
    "reshape": _reshape,
    "transpose": lambda op, form: _rearranged(op, form, [form.axes[axis] for axis in op.attrs.axes]),
    "reduce_sum": _sum,
}

"""Decides which ops to replace, and keeps the list that the user sees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtrans.ir import Builder, Module, Op, Span, Value, rewrite
from jaxtrans.ir.excerpts import expression_at
from jaxtrans.passes.stabilize import forms, picks
from jaxtrans.passes.stabilize.forms import Factor, Form, Powers
from jaxtrans.passes.stabilize.formulas import Total
from jaxtrans.passes.stabilize.residuals import expose_exponentials
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.facts import FactBuilder
from jaxtrans.simplify.simplifier import Simplifier, simplify

# These keep the pass linear. A second derivative takes e about a dozen ops far.
_OLDEST_FORM = 24
_MOST_FORMS = 4

# By whether the total is a sum, and the powers of e and t.
_LOGARITHMS = {
    (False, (0, 1)): "log(1 + exp(x)) -> softplus(x)",
    (False, (0, -1)): "log(1 / (1 + exp(x))) -> -softplus(x)",
    (False, (1, -1)): "log(exp(x) / (1 + exp(x))) -> -softplus(-x)",
    (True, (0, 1)): "log(sum(exp(x))) -> logsumexp(x)",
    (True, (1, -1)): "log(softmax(x)) -> x - logsumexp(x)",
}
_QUOTIENTS = {
    (False, (0, -1)): "1 / (1 + exp(-x)) -> sigmoid(x)",
    (False, (1, -1)): "exp(x) / (1 + exp(x)) -> sigmoid(x)",
    (False, (1, -2)): "exp(x) / (1 + exp(x))**2 -> sigmoid(x) * sigmoid(-x)",
    (True, (1, -1)): "exp(x) / sum(exp(x)) -> softmax(x)",
}
_OTHER_QUOTIENTS = {
    False: "powers of exp(x) and 1 + exp(x) -> sigmoids",
    True: "powers of exp(x) and its sum -> softmax",
}


@dataclass(frozen=True)
class Rewrite:
    """One change that `stabilize` made."""

    change: str
    span: Span | None

    def __str__(self) -> str:
        if self.span is None:
            return self.change
        expression = expression_at(self.span) or self.span.function
        return f"{self.span}: {self.change}, in {'the gradient of ' * self.span.backward}{expression}"


def stabilize(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` with formulas that are equal on paper but keep their accuracy, and what was changed."""
    stabilizer = _Stabilizer()
    marked = remove_dead_code(rewrite(expose_exponentials(module), stabilizer.rule, Simplifier))
    made = list(dict.fromkeys(op.attrs for op in marked.walk() if isinstance(op.attrs, Rewrite)))
    if not made:
        return module, []
    return simplify(rewrite(marked, lambda _, op: op.inputs if isinstance(op.attrs, Rewrite) else None)), made


class _Stabilizer:
    def __init__(self) -> None:
        self._forms: dict[Value, list[Form]] = {}

    def rule(self, b: Builder, op: Op[Any]) -> Sequence[Value] | None:
        assert isinstance(b, FactBuilder)
        if len(op.outputs) != 1 or op.regions or op.output.dtype.kind != "float":
            return None
        found = self._follow(b, op)
        repair = self._logarithm(b, op) if op.name in ("log", "log1p") else self._quotient(b, op, found)
        repair = repair or _cancellation(b, op)
        if repair:
            # A later repair may supersede this one. The barrier marks it, and dies if it is not needed in the end.
            stable, change = b.broadcast(repair[0], op.output.shape), Rewrite(repair[1], op.span)
            value = b.op("optimization_barrier", [stable], stable.type, change)
        else:
            (value,) = b.add(op)
        if found:
            self._forms.setdefault(value, found)
        return [value]

    def _follow(self, b: FactBuilder, op: Op[Any]) -> list[Form]:
        """The output's forms: one for each exp that it comes from."""
        if op.name == "exp":
            negation = b.match(op.inputs[0], "neg")
            return [] if negation and b.match(negation.inputs[0], "abs") else [forms.of_exp(op.inputs[0])]
        if op.name == "logistic":
            return [replace(forms.of_exp(op.inputs[0]), total=Total(op.inputs[0]), terms={(1, -1): None})]
        if written := picks.written_quotient(b, op):
            shares = [form for form in self._forms.get(written[0], ()) if form.is_just((1, -1))]
            return [replace(form, terms={(-1, 1): Factor(written[1])}) for form in shares]
        if op.name not in forms.RULES:
            return []
        known = [{form.x: form for form in self._forms.get(value, ())} for value in op.inputs]
        found = []
        for x, some in {x: form for by_x in known for x, form in by_x.items()}.items():
            operands = [by_x.get(x) or some.like(value, b.is_all(value, 1)) for value, by_x in zip(op.inputs, known)]
            form = forms.follow(op, operands)
            if form and form.age <= _OLDEST_FORM:
                found.append(form)
        return sorted(found, key=lambda form: form.age)[:_MOST_FORMS]

    def _logarithm(self, b: Builder, op: Op[Any]) -> tuple[Value, str] | None:
        read = picks.read_behind(b, op.inputs[0])
        if read and (repair := self._logarithm_of(b, op.name, read.inputs[0])):
            return b.reshape(picks.read_again(b, read, repair[0]), op.output.shape), repair[1]
        return self._logarithm_of(b, op.name, op.inputs[0])

    def _logarithm_of(self, b: Builder, name: str, operand: Value) -> tuple[Value, str] | None:
        for form in self._forms.get(operand, ()):
            (powers, factor), *others = form.terms.items()
            total = form.total
            if name == "log1p":
                powers, total = (0, 1), Total(form.x) if form.is_just((1, 0)) else None
            if total is None or others or (factor and not factor.is_constant):
                continue
            change = _LOGARITHMS.get((bool(total.axes), powers))
            if change is None or (powers == (0, 1) and total.is_shifted(b)):
                continue
            value = total.log_share(b, form.axes) if powers[0] else total.log(b, form.axes)
            value = b.elementwise("neg", value) if powers == (0, -1) else value
            return b.elementwise("add", value, b.elementwise("log", factor.build(b, {}))) if factor else value, change
        return None

    def _quotient(self, b: Builder, op: Op[Any], found: Sequence[Form]) -> tuple[Value, str] | None:
        """Where an operand may overflow but the result cannot."""
        for form in found:
            total = form.total
            if total is None:
                continue
            bounded = [powers for powers in form.terms if total.is_bounded(*powers)]
            if not bounded or any(j or i < 0 for i, j in form.terms.keys() - bounded):
                continue
            operands = [other for value in op.inputs for other in self._forms.get(value, ()) if other.x is form.x]
            risky = [powers for other in operands for powers in other.terms if _is_risky(b, total, powers)]
            if any(powers not in form.terms for powers in risky) and op.name in ("mul", "div", "integer_pow", "pow"):
                is_sum = bool(total.axes)
                return forms.build(b, form, total), _QUOTIENTS.get((is_sum, max(bounded)), _OTHER_QUOTIENTS[is_sum])
        return None


def _is_risky(b: Builder, total: Total, powers: Powers) -> bool:
    return powers[0] < 0 if total.is_shifted(b) else not total.is_bounded(*powers)


def _cancellation(b: FactBuilder, op: Op[Any]) -> tuple[Value, str] | None:
    """log(1 + x) and exp(x) - 1, in any of their spellings."""
    inner = b.match(op.inputs[0], "add", "sub") if op.name == "log" else op
    if inner is None or inner.name not in ("add", "sub"):
        return None
    (left, right), sign = inner.inputs, 1 if inner.name == "add" else -1
    # The sum is `scale * other + offset`.
    for other, scale, constant, constant_scale in ((left, 1, right, sign), (right, sign, left, 1)):
        if op.name == "log" and b.is_all(constant, constant_scale):
            return b.elementwise("log1p", _scaled(b, other, scale)), "log(1 + x) -> log1p(x)"
        if op is inner and (exp := b.match(other, "exp")) and b.is_all(constant, -scale * constant_scale):
            return _scaled(b, b.elementwise("expm1", exp.inputs[0]), scale), "exp(x) - 1 -> expm1(x)"
    return None


def _scaled(b: Builder, value: Value, sign: int) -> Value:
    return value if sign == 1 else b.elementwise("neg", value)

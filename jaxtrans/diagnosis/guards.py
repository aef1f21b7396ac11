"""Finds why a derivative is not its function's slope although no digits are lost: a wrong custom rule, or a guard.

The function runs three times side by side: at the arguments, and a step to either side. So each op's true slope along
that step is known. A custom rule is held against it. A guard is a test that comes out otherwise on both sides.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxtrans.diagnosis.finding import Fault, fault_at
from jaxtrans.diagnosis.wrong_slopes import Element
from jaxtrans.interpreter.stepping import Lanes, Lockstep, on_host
from jaxtrans.ir import CustomVjp, Function, Module, Op
from jaxtrans.ir.control import as_loop
from jaxtrans.ir.ops import COMPARISONS
from jaxtrans.precision.closeness import as_double, distance, is_float, norm
from jaxtrans.precision.slopes import STEPS, moved_along, units_of
from jaxtrans.precision.wide import WideEvaluator

_MOST_TRIED_GUARDS = 12
_NOISE = 1e-13
# The side that each of these ops takes, where its derivative has to choose one.
_SIDES: dict[str, Callable[..., Any]] = {
    "max": np.greater,
    "min": np.less,
    "abs": lambda x: np.sign(np.real(x)),
    "clamp": lambda low, x, high: np.sign(x - low) + np.sign(x - high),
}


@dataclass
class _Suspects:
    """Each op once, in the order in which they ran."""

    rules: dict[Op[Any], Fault] = field(default_factory=dict)
    guards: dict[Op[Any], Fault] = field(default_factory=dict)
    kinks: dict[Op[Any], Fault] = field(default_factory=dict)
    """Choices that change on one side only. Two of them may cancel, as in `relu(x) - relu(-x)`."""
    has_surrogate: bool = False
    """Whether a rule gives a slope to an identity, a step or a solver's loop. That is the rule's whole purpose."""

    def include(self, others: "_Suspects") -> None:
        self.rules, self.guards, self.kinks = (
            others.rules | self.rules,
            self.guards | others.guards,
            self.kinks | others.kinks,
        )
        self.has_surrogate |= others.has_surrogate


def find_guard_or_rule(
    module: Module, wide: WideEvaluator, frozen: Collection[Op[Any]], element: Element, rtol: float
) -> Fault | None:
    """`module` is the function itself, with its rules. None if the difference by this element is meant."""
    x = wide.arrays[element.argument]
    direction = np.zeros(x.shape)
    direction[element.position] = units_of(x)[element.position]
    arrays = list(map(on_host, wide.arrays))
    for step in STEPS[1], STEPS[0]:
        arguments = [moved_along(arrays, {element.argument: direction}, t) for t in (0, step, -step)]
        search = _Search(module, wide, frozen, rtol)
        changes = _changes(search.run(*arguments))
        suspects = search.suspects
        if suspects.rules:
            return next(iter(suspects.rules.values()))
        if guards := list(suspects.guards)[:_MOST_TRIED_GUARDS]:
            # The derivative takes every guard's branch. The one to blame gives the same slope alone.
            frozen_sets = [list(suspects.guards), *([op] for op in guards)]
            derivative, *alone = (
                _changes(_Search(module, wide, {*frozen, *ops}, rtol).run(*arguments)) for ops in frozen_sets
            )
            if distance(derivative, changes) > rtol / 4 * norm(changes):
                return suspects.guards[guards[int(np.argmin([distance(each, derivative) for each in alone]))]]
        if suspects.has_surrogate:
            return None
        if others := [*suspects.guards.values(), *suspects.kinks.values()]:
            return others[0]
    return None


def _changes(values: Sequence[Lanes]) -> Any:
    """From one side to the other, as one vector."""
    changes = (np.ravel(as_double(ahead) - as_double(behind)) for _, ahead, behind in values if is_float(ahead))
    return np.concatenate([np.zeros(0), *changes])


class _Search(Lockstep):
    def __init__(self, module: Module, wide: WideEvaluator, frozen: Collection[Op[Any]], rtol: float) -> None:
        super().__init__(module, [wide] * 3)
        self._wide, self._frozen, self._rtol = wide, frozen, rtol
        self._rng = np.random.default_rng(0)
        self._pullback = functools.cache(self._compile_pullback)
        self.suspects = _Suspects()

    def plain(self, op: Op[Any], inputs: Sequence[Lanes]) -> list[Lanes]:
        outputs = super().plain(op, inputs)
        if op in self._frozen:
            return [(middle,) * 3 for middle, _, _ in outputs]
        if op.name in COMPARISONS and op.inputs[0].dtype.is_inexact:
            self._look_at_choice(op, inputs, outputs[0], outputs[0])
        elif op.name in _SIDES and op.output.dtype.is_inexact:
            self._look_at_choice(op, inputs, outputs[0], tuple(map(_SIDES[op.name], *inputs)))
        return outputs

    def _look_at_choice(self, op: Op[Any], inputs: Sequence[Lanes], output: Lanes, sides: Lanes) -> None:
        ahead, behind = (np.asarray(side != sides[0]) for side in sides[1:])
        is_guard = op.name in COMPARISONS and (ahead & behind).any()
        changes, found = (ahead & behind, self.suspects.guards) if is_guard else (ahead | behind, self.suspects.kinks)
        if changes.any() and op not in found:
            index = tuple(map(int, np.argwhere(changes)[0]))
            found[op] = fault_at(op, [x[0] for x in inputs], output[0], self.place, index, kind="guard")

    def call(self, op: Op[Any], inputs: Sequence[Lanes]) -> Sequence[Lanes]:
        function = self.module.callee(op)
        if not isinstance(function.derivative, CustomVjp):
            return super().call(op, inputs)
        outer, self.suspects = self.suspects, _Suspects()
        outputs = super().call(op, inputs)
        inner, self.suspects = self.suspects, outer
        given, changes = _changes(inputs), _changes(outputs)
        outer.kinks = outer.kinks or inner.kinks
        # A right rule makes up for the guards in its function.
        if not given.any() or (slopes := self._wrong_slopes(function.derivative, inputs, outputs)) is None:
            return outputs
        # The rule of a solver or a sampler is the slope of what its loop stands for, and not of the loop.
        if not function.is_users and self._iterates(function):
            outer.has_surrogate = True
            return outputs
        outer.include(inner)
        is_identity = np.isin(changes, given).all() and changes.any()
        is_step = not changes.any() and not inner.guards
        if is_identity or is_step:
            outer.has_surrogate = True
        elif not (inner.rules or inner.guards or inner.has_surrogate):
            output, (by_rule, true) = next(y[0] for y in outputs if is_float(y[0])), slopes
            cause = f"that of {function.name} gives {by_rule / true:.3g} times the slope" if true else "the slope is 0"
            words = {"kind": "rule", "cause": cause, "op": function.name, "backward": True}
            fault = fault_at(op, [x[0] for x in inputs], output, self.place, (0,) * output.ndim, **words)
            outer.rules.setdefault(op, fault)
        return outputs

    def _iterates(self, function: Function) -> bool:
        ops = function.body.walk()
        return any(as_loop(op) or (op.name == "call" and self._iterates(self.module.callee(op))) for op in ops)

    def _wrong_slopes(
        self, rule: CustomVjp, inputs: Sequence[Lanes], outputs: Sequence[Lanes]
    ) -> tuple[float, float] | None:
        """The change in a weighted sum of the outputs, by the rule and in truth, unless they agree."""
        floats = [y for y in outputs if is_float(y[0])]
        weights = [self._rng.uniform(0.5, 1, y[0].shape) * np.where(np.real(y[1] - y[2]) < 0, -1, 1) for y in floats]
        cotangents = self._pullback(rule, len(outputs))([x[0] for x in inputs], weights)
        changes, flat = _changes(inputs), np.concatenate(list(map(np.ravel, cotangents)))
        by_rule = float(np.real(flat[changes != 0] @ changes[changes != 0]))
        middle, ahead, behind = (
            np.concatenate([np.ravel(np.real(w * y[k])) for w, y in zip(weights, floats)]) for k in range(3)
        )
        moves = np.isfinite(middle)
        true, bend = (ahead - behind)[moves].sum(), abs(ahead + behind - 2 * middle)[moves].sum()
        # At a kink the rule may take either side.
        allowed = self._rtol / 4 * abs(true) + 1.1 * bend + _NOISE * abs(middle[moves]).sum()
        return (by_rule, true) if abs(by_rule - true) > allowed else None

    def _compile_pullback(self, rule: CustomVjp, output_count: int) -> Callable[..., list[Any]]:
        forward, backward = (self.module.functions[key].body for key in rule.functions)

        def pullback(inputs: list[Any], cotangents: list[Any]) -> list[Any]:
            residuals = self._wide.region(forward, inputs, {})[output_count:]
            return self._wide.region(backward, [*residuals, *cotangents], {})

        return jax.jit(pullback)

"""A function with its arguments, and all that can be learnt of them. Each part is worked out on first use."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxtrans.diagnosis.finding import Fault
from jaxtrans.diagnosis.guards import find_guard_or_rule
from jaxtrans.diagnosis.wrong_slopes import SlopeCheck
from jaxtrans.frontend.tracing import Trace
from jaxtrans.frontend.translate import translate
from jaxtrans.interpreter.stepping import on_host
from jaxtrans.ir import Module, Op
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize import stabilize
from jaxtrans.precision.bounded import BoundedEvaluator
from jaxtrans.precision.closeness import Arrays, is_finite, is_float, relative_errors, rounded_like
from jaxtrans.precision.compiling import jit_for
from jaxtrans.precision.examples import example_arrays, runnable
from jaxtrans.precision.least_part import LeastPart, Part
from jaxtrans.precision.literals import literals_of
from jaxtrans.precision.slopes import Derivative, Slopes, derivative_of
from jaxtrans.precision.truth import Source, Truth
from jaxtrans.precision.wide import WideEvaluator, wide_results
from jaxtrans.simplify.simplifier import MaskKeeper


class Case:
    """It is made under the settings of its trace, and used in 64-bit mode."""

    def __init__(self, trace: Trace, rtol: float, purpose: str) -> None:
        self.trace, self.rtol = trace, rtol
        self.module = runnable(self.translated(trace))
        self.arrays = example_arrays(trace, self.module, purpose)

    def translated(self, trace: Trace, **options: Any) -> Module:
        with self.trace.settings.applied():
            return translate(trace.jaxpr, trace.name, trace.signature, widens_approximations=True, **options)

    # What the program gives

    def results_by_jax(self, *, jitted: bool) -> Arrays:
        """XLA may simplify a jitted program, so that it rounds in another way."""
        function = jaxpr_as_fun(self.trace.jaxpr)
        with self.trace.settings.applied():
            # Copies, since a function that it calls may donate its arguments.
            copies = [x.copy() for x in self.arrays]
            return [on_host(y) for y in (jit_for(self.module)(function) if jitted else function)(*copies)]

    def results_of(self, module: Module, arrays: Sequence[Any] | None = None) -> Arrays:
        """Of another program with the same arguments, op by op."""
        evaluator = BoundedEvaluator(module, self.arrays if arrays is None else arrays, self.truth.loop_limit, None)
        return list(map(on_host, evaluator.results()))

    @cached_property
    def with_masks(self) -> Module:
        """The program in the form that `stabilize` takes."""
        return self.translated(self.trace, builder=MaskKeeper)

    @cached_property
    def stabilized(self) -> tuple[Module, list[Rewrite]]:
        module, rewrites = stabilize(self.with_masks)
        return runnable(module), rewrites

    # What it should give

    @cached_property
    def truth(self) -> Truth:
        with self.trace.settings.applied():
            literals = literals_of(self.trace, self.arrays)
        return Truth(self.module, self.arrays, literals, self.rtol / 100)

    @cached_property
    def unrounded(self) -> Arrays:
        """The program's results without rounding, and past what `stabilize` mends. NaN where that is not known."""
        truth = self.truth
        results = truth.results
        if truth.source is Source.NOISY_FLOAT64:
            return [
                y if is_known else np.full_like(y, np.nan)
                for y, is_known in zip(results, truth.are_within(10 * self.rtol))
            ]
        if not all(map(is_finite, results)) and self.stabilized[1]:
            mended = map(on_host, wide_results(self.stabilized[0], self.arrays, truth.loop_limit, truth.literals))
            return [np.where(np.isfinite(old), old, new) if is_float(old) else old for old, new in zip(results, mended)]
        return results

    @cached_property
    def expected(self) -> Arrays:
        """The same, and for a derivative the function's own slopes."""
        if self.slope_check is None:
            return self.unrounded
        return self.slope_check.corrected(self.unrounded, has_wrong_slopes=self.guard_or_rule is not None)

    def errors(self, results: Sequence[Any], true: Arrays | None = None) -> list[float]:
        """For each leaf, relative to its norm."""
        return relative_errors(results, rounded_like(self.expected if true is None else true, results))

    def is_right(self, results: Sequence[Any]) -> bool:
        """Whether they are finite, and true as far as that is known."""
        return all(map(is_finite, results)) and max(self.errors(results), default=0) <= self.rtol

    @cached_property
    def parts_to_widen(self) -> set[Part] | None:
        """The least that give the unrounded results in float64; None if float64 does not."""
        search = LeastPart(self.truth)
        return search.least(self.rtol) if search.is_float64_enough(self.rtol) else None

    # The function behind a derivative

    @cached_property
    def derivative(self) -> Derivative | None:
        with self.trace.settings.applied(), warnings.catch_warnings(action="ignore"):
            return derivative_of(self.trace)

    @property
    def slope_check(self) -> SlopeCheck | None:
        return self._slope_verdict[0]

    @property
    def guard_or_rule(self) -> Fault | None:
        """The reason why the derivative is not the function's slope, unless it is, or is not meant to be."""
        return self._slope_verdict[1]

    @cached_property
    def _slope_verdict(self) -> tuple[SlopeCheck | None, Fault | None]:
        if self.derivative is None:
            return None, None
        plain = self._slope_check(self._finite_original(self.derivative.original), frozenset())
        if plain.wrong_element(self.unrounded) is None and all(map(is_finite, self.unrounded)):
            return plain, None
        module = runnable(self.translated(self.derivative.original, has_autograd=True))
        # Inside a function with a custom rule, a `stop_gradient` counts only if that rule differentiates the function.
        outer, every = _stops(module.main.body.walk()), _stops(module.walk())
        checks = {
            frozen: self._slope_check(module, frozen) if frozen else plain for frozen in (outer, every, frozenset())
        }
        elements = []
        for check in checks.values():
            if (element := check.wrong_element(self.unrounded)) is None:
                return check, None
            elements.append(element)
        wide = WideEvaluator(module, self.arrays, self.truth.loop_limit, self.truth.literals)
        return checks[outer], find_guard_or_rule(module, wide, outer, elements[0], self.rtol)

    def _finite_original(self, original: Trace) -> Module:
        """The function behind a second derivative is a first one, which may need mending itself."""
        if all(map(is_finite, self.truth.results)):
            return runnable(self.translated(original))
        return runnable(stabilize(self.translated(original, builder=MaskKeeper))[0])

    def _slope_check(self, module: Module, frozen: frozenset[Op[Any]]) -> SlopeCheck:
        assert self.derivative
        slopes = Slopes(module, self.truth.loop_limit, self.truth.literals, frozen)
        return SlopeCheck(slopes, self.derivative.blocks, self.arrays, self.rtol)


def _stops(ops: Any) -> frozenset[Op[Any]]:
    return frozenset(op for op in ops if op.name == "stop_gradient")

"""Holds an edit to JAX's own accuracy, where rounding is too large for the usual tolerance.

The allowance for rounding is made for the worst target, and is some thirty times the error that JAX really has. Here
that error is measured against float64. JAX may be lucky on one input, so it is measured on nearby inputs too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.check.comparison import Comparison, Mask, widen
from jaxtrans.check.reference import Arrays, Reference
from jaxtrans.precision.rounding import moved_arguments

_TIMES_WORSE = 4
# How far each nearby input is, in units of the last place. A small step may not change how a flat function rounds.
_STEPS = (4, 64, 1024, 4096) * 4


@dataclass
class Excess:
    """The elements of an output that are much further from the truth than JAX has been seen to be."""

    output: Comparison
    truth: NDArray[Any]
    usual_error: NDArray[Any]
    """For each element, the largest that has been seen."""

    def observe(self, result: NDArray[Any], truth: NDArray[Any]) -> None:
        """Takes note of the error of a run that is as good as JAX's."""
        if self.output.tolerated.any():
            error = np.nan_to_num(np.abs(widen(result) - widen(truth)), nan=np.inf, posinf=np.inf)
            self.usual_error = np.maximum(self.usual_error, np.where(np.isfinite(truth), error, 0))

    @property
    def elements(self) -> Mask:
        suspects = self.output.tolerated & np.isfinite(self.truth)
        if not suspects.any():
            return np.asarray(suspects)
        # Among thousands of elements, a few are lucky in every run.
        usual = np.maximum(self.usual_error, np.quantile(self.usual_error, 0.5, method="lower"))
        return np.asarray(suspects & ~self.output.is_within(self.truth, _TIMES_WORSE * usual) & np.isfinite(usual))


def find_excess(
    reference: Reference, unedited: Callable[[Sequence[Any]], Arrays], outputs: Sequence[Comparison], arrays: Arrays
) -> Excess | None:
    """The first output with an error that was tolerated as rounding, but is too large for that."""
    has_wider_type = any(dtype.is_inexact and not dtype.needs_x64 for dtype in reference.module.dtypes())
    if not has_wider_type or not any(output.tolerated.any() for output in outputs):
        return None
    in_both_precisions = reference.in_both_precisions(arrays)
    _, truths = in_both_precisions(arrays)

    def honest_runs() -> Iterator[tuple[Arrays, Arrays]]:
        yield [output.expected for output in outputs], truths
        yield unedited(arrays), truths
        for results in reference.eager(arrays):
            yield results, truths
        rng = np.random.default_rng(0)
        for step in _STEPS:
            moved = moved_arguments(arrays, step, rng)
            results, moved_truths = in_both_precisions(moved)
            yield results, moved_truths
            # Emitted code has no limit on its loops, and may refuse other arguments.
            if reference.takes_any_input:
                yield unedited(moved), moved_truths

    excesses = [Excess(output, widen(truth), np.zeros(truth.shape)) for output, truth in zip(outputs, truths)]
    for results, exact in honest_runs():
        for excess, result, truth in zip(excesses, results, exact):
            excess.observe(result, truth)
        if not any(excess.elements.any() for excess in excesses):
            return None
    return next(excess for excess in excesses if excess.elements.any())

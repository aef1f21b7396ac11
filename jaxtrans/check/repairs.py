"""Judges the finite values that stand where JAX gives NaN or inf, so that a cover-up does not pass for a repair."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxtrans.check.comparison import Comparison, Mask
from jaxtrans.check.reference import Arrays
from jaxtrans.driver.pipeline import Transformed
from jaxtrans.frontend.translate import translate
from jaxtrans.interpreter.evaluate import evaluate
from jaxtrans.passes.stabilize import stabilize
from jaxtrans.precision.examples import runnable
from jaxtrans.precision.slopes import Block, Slopes, derivative_of
from jaxtrans.runtime.leaves import as_numpy
from jaxtrans.simplify.simplifier import MaskKeeper

# Each takes eleven runs of the function.
_MOST_DIFFERENCES = 48
_CONTROLS = 3
_MOST_ITERATIONS = np.int32(1 << 20)
"""With more digits, a loop may never end."""


@dataclass
class Verdict:
    """On the repairs of one output. Those that are in neither mask could not be judged."""

    judges: NDArray[Any]
    """For each element that is `right` or `wrong`, the words for the reference that says so."""
    expected: NDArray[Any]
    right: Mask
    wrong: Mask


class Judge:
    """A repair is right if any reference agrees with it, and wrong if there is one and none does."""

    def __init__(self, program: Transformed, *, edited: bool) -> None:
        self._program, self._edited = program, edited
        self._rng = np.random.default_rng(0)
        self._trusts_differences = not program.has_user_passes

    def verdicts(self, outputs: Sequence[Comparison], arrays: Sequence[Any], precise: Arrays | None) -> list[Verdict]:
        """`precise` holds the original's results in float64."""
        verdicts = [
            Verdict(
                np.full(y.want.shape, "", object), np.zeros(y.want.shape, object), *np.zeros((2, *y.want.shape), bool)
            )
            for y in outputs
        ]

        def left() -> list[Mask]:
            return [np.asarray(y.repaired & ~verdict.right) for y, verdict in zip(outputs, verdicts)]

        for words, position, low, high in self._references(outputs, arrays, precise, left):
            verdict, is_known = verdicts[position], left()[position] & np.isfinite(low)
            agrees = is_known & outputs[position].is_about(low, high)
            is_decisive = agrees | (is_known & ~verdict.wrong)
            verdict.judges = np.where(is_decisive, words, verdict.judges)
            verdict.expected = np.where(is_decisive, (low + high) / 2, verdict.expected)
            verdict.right, verdict.wrong = verdict.right | agrees, (verdict.wrong | is_known) & ~agrees
        return verdicts

    def _references(
        self,
        outputs: Sequence[Comparison],
        arrays: Sequence[Any],
        precise: Arrays | None,
        left: Callable[[], list[Mask]],
    ) -> Iterator[tuple[str, int, NDArray[Any], NDArray[Any]]]:
        """Each with an output's position and the bounds of its elements. The costly ones run only if needed."""
        for position, exact in enumerate(precise or ()):
            if exact.shape == outputs[position].want.shape and outputs[position].repaired.any():
                yield "the original in float64", position, exact, exact
        if self._edited and any(mask.any() for mask in left()) and self._stabilized:
            for position, stable in enumerate(map(as_numpy, self._stabilized(*arrays))):
                if outputs[position].repaired.any():
                    yield "the stabilized program", position, stable, stable
        if not (self._trusts_differences and any(mask.any() for mask in left())):
            return
        # With `stop_gradient` or a custom rule, a derivative need not be the function's slope.
        for position, index in self._sample(
            [np.asarray(y.is_direct & np.isfinite(y.want)) for y in outputs], _CONTROLS
        ):
            if bounds := self._slopes(arrays, position, index):
                self._trusts_differences &= bool(outputs[position].is_about(*bounds)[index])
        found = {
            position: np.full((2, *y.want.shape), np.nan) for position, y in enumerate(outputs) if y.repaired.any()
        }
        for position, index in self._sample(left(), _MOST_DIFFERENCES if self._trusts_differences else 0):
            low, high = self._slopes(arrays, position, index) or (np.nan, np.nan)
            found[position][(0, *index)], found[position][(1, *index)] = low, high
        for position, (low, high) in found.items():
            yield "differences of the function in float64", position, low, high

    def _sample(self, masks: Sequence[Mask], count: int) -> list[tuple[int, tuple[int, ...]]]:
        """Some of the chosen elements, spread evenly over the outputs."""
        drawn = [
            (turn, position, tuple(map(int, index)))
            for position, mask in enumerate(masks)
            for turn, index in enumerate(self._rng.permutation(np.argwhere(mask))[:count])
        ]
        return [(position, index) for _, position, index in sorted(drawn)[:count]]

    def _slopes(self, arrays: Sequence[Any], position: int, index: tuple[int, ...]) -> tuple[float, float] | None:
        """The least and the greatest number that one element of a derivative may be; None if that is not known."""
        if self._differences is None or position not in self._differences[0]:
            return None
        blocks, slopes = self._differences
        output, argument = blocks[position]
        split = len(index) - arrays[argument].ndim
        with jax.enable_x64(True):
            low, high = (end[index[:split]] for end in slopes.by_element(arrays, argument, index[split:])[output])
        return (low, high) if np.isfinite(low) else None

    @functools.cached_property
    def _differences(self) -> tuple[dict[int, Block], Slopes] | None:
        derivative = derivative_of(self._program.trace)
        if derivative is None or self._program.reference_module.ranks:
            return None
        original = derivative.original
        module = runnable(translate(original.jaxpr, original.name, original.signature))
        return derivative.blocks, Slopes(module, _MOST_ITERATIONS)

    @functools.cached_property
    def _stabilized(self) -> Callable[..., list[Any]] | None:
        trace = self._program.trace
        if self._program.has_user_passes:
            return None
        module, rewrites = stabilize(translate(trace.jaxpr, trace.name, trace.signature, builder=MaskKeeper))
        return jax.jit(functools.partial(evaluate, module)) if rewrites else None

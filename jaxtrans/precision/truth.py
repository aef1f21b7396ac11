"""The results that a program would have if it never rounded."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxtrans.interpreter.stepping import Arithmetic, Lockstep, on_host
from jaxtrans.ir import Module
from jaxtrans.passes.widening import Literals, widened
from jaxtrans.precision.bounded import LoopProbe
from jaxtrans.precision.closeness import Arrays, as_double, distance, is_finite, is_float, is_negligible, norm
from jaxtrans.precision.compiling import jit_for
from jaxtrans.precision.many_digits import ManyDigits, TooCostlyError, as_doubles
from jaxtrans.precision.rounding import SEEDS, Disturbance, DisturbedEvaluator, disturbed_results
from jaxtrans.precision.wide import WideEvaluator

_BITS = (256, 512)
_NOISE_RATIO = 1e-7
"""That of float64 to that of float32, with room to spare."""
_MOST_ITERATIONS = 2**31 - 1


class Source(enum.Enum):
    """Where the true results come from."""

    FLOAT64 = enum.auto()
    MANY_DIGITS = enum.auto()
    NOISY_FLOAT64 = enum.auto()
    """It is not enough, and there is nothing better."""


class Truth:
    """Of a module without shards, on given arguments. It is used in 64-bit mode."""

    def __init__(self, module: Module, arrays: Sequence[Any], literals: Literals, accuracy: float) -> None:
        """Many digits are used if the noise of float64 is more than `accuracy` of a result."""
        self.module, self.arrays, self.literals = module, list(arrays), literals
        # With more digits, or disturbed ones, a loop may never end.
        iterations = LoopProbe(module).iterations(arrays, patient=True)
        self.loop_limit = np.int32(_MOST_ITERATIONS if iterations is None else 2 * iterations)
        wide = widened(module, lambda _: True, literals, has_wide_interface=True)
        self._compiled = jit_for(wide)(functools.partial(disturbed_results, wide))
        self.in_float64 = self._in_float64(arrays)
        self.results, self.source = self.in_float64, Source.FLOAT64
        """A float is NaN where it has no value."""
        disturbed = [self._in_float64(arrays, int(seed)) for seed in SEEDS[:2]]
        self.noise = [
            max(distance(y, exact) for y in ys) if is_float(exact) else 0
            for exact, *ys in zip(self.results, *disturbed)
        ]
        """For each result, how far its own rounding may take it."""
        noisy = [noise for noise, y in zip(self.noise, self.results) if noise and noise > accuracy * norm(y)]
        if noisy or not all(map(is_finite, self.results)):
            try:
                self._use_many_digits()
            except TooCostlyError:
                self.source = Source.FLOAT64 if all(self.are_within(accuracy)) else Source.NOISY_FLOAT64

    def are_within(self, rtol: float) -> list[bool]:
        """For each result, whether its own noise is."""
        pairs = zip(self.noise, self.results)
        return [not noise or noise <= rtol * norm(y) or self._is_noise_of_zero(noise) for noise, y in pairs]

    def _is_noise_of_zero(self, noise: float) -> bool:
        return is_negligible(noise / _NOISE_RATIO, self.results)

    def at(self, arrays: Sequence[Any]) -> Arrays:
        """The results for other arguments."""
        return self._with_digits(arrays, _BITS[0]) if self.source is Source.MANY_DIGITS else self._in_float64(arrays)

    def nearby_arguments(self, ulps: float, seed: int) -> list[Any]:
        """The arguments, with each float moved by up to so many units in its last place, in float64."""
        rng = np.random.default_rng(seed)

        def moved(x: Any) -> Any:
            return np.asarray(
                as_double(x) * (1 + ulps * float(jnp.finfo(x.dtype).eps) * rng.choice([-1, -0.7, 0.7, 1], x.shape))
            )

        return [moved(x) if is_float(x) else x for x in self.arrays]

    def arithmetic(self) -> Arithmetic:
        """What to run beside the program, op by op, to see its errors."""
        if self.source is Source.NOISY_FLOAT64:
            return DisturbedEvaluator(self.module, self.arrays, self.loop_limit, Disturbance(SEEDS[0]))
        return ManyDigits(self._wide(), _BITS[0]) if self.source is Source.MANY_DIGITS else self._wide()

    def _wide(self) -> WideEvaluator:
        return WideEvaluator(self.module, self.arrays, self.loop_limit, self.literals)

    def _in_float64(self, arrays: Sequence[Any], seed: int = 0) -> Arrays:
        doubles = [as_double(x) if is_float(x) else x for x in arrays]
        return list(map(on_host, self._compiled(doubles, self.loop_limit, Disturbance(np.uint32(seed)))))

    def _with_digits(self, arrays: Sequence[Any], bits: int) -> Arrays:
        results = Lockstep(self.module, [ManyDigits(self._wide(), bits)]).run(arrays)
        return [
            as_double(as_doubles(y)) if value.dtype.is_inexact else y
            for (y,), value in zip(results, self.module.main.body.results)
        ]

    def _use_many_digits(self) -> None:
        fewer, more = (self._with_digits(self.arrays, bits) for bits in _BITS)
        self.noise = [distance(x, y) if is_float(y) else 0 for x, y in zip(fewer, more)]
        # What is left of a zero shrinks with the digits.
        self.results = [np.where(abs(y) < abs(x) * 2.0**-100, 0, y) if is_float(y) else y for x, y in zip(fewer, more)]
        self.source = Source.MANY_DIGITS

"""The results that a program would have if it never rounded."""

import enum
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans.interpreter.stepping import Arithmetic, Lockstep, on_host
from jaxtrans.ir import Module, Op, Value
from jaxtrans.passes.widening import Literals, can_be_widened, widened
from jaxtrans.precision.bounded import LoopProbe
from jaxtrans.precision.closeness import (
    NOISE_RATIO,
    Arrays,
    as_double,
    distance,
    is_finite,
    is_float,
    is_negligible,
    norm,
)
from jaxtrans.precision.compiling import jit_for
from jaxtrans.precision.many_digits import ManyDigits, TooCostlyError, as_doubles, require_affordable
from jaxtrans.precision.rounding import SEEDS, Disturbance, DisturbedEvaluator, disturbed_results
from jaxtrans.precision.wide import WideEvaluator

_BITS = (256, 512)
_SETTLED = 1e-3
_SMUDGES = (0b01, 0b10)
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
        """Many digits are used if the noise of float64 is more than `accuracy` of any element."""
        self.module, self.arrays, self.literals = module, list(arrays), literals
        # With more digits, or disturbed ones, a loop may never end.
        iterations = LoopProbe(module).iterations(arrays, patient=True)
        self.loop_limit = np.int32(_MOST_ITERATIONS if iterations is None else 2 * iterations)
        self._compiled = jit_for(module)(lambda arrays, bits: _Smudged(self, arrays, bits).results())
        self.in_float64 = self._in_float64(arrays)
        self.results, self.source = self.in_float64, Source.FLOAT64
        """A float is NaN where it has no value."""
        self.noise = self._noise_in(self._in_float64(arrays, bits) for bits in _SMUDGES)
        """For each element in float64, about how far its own rounding may take it."""
        if all(map(is_finite, self.results)) and self._is_small(self.noise, accuracy):
            return
        try:
            self.results = self._in_many_digits()
        except TooCostlyError:
            if not all(self.are_within(accuracy)):
                self.noise = self._noise_in(self._carefully_disturbed())
                self.source = Source.FLOAT64 if all(self.are_within(accuracy)) else Source.NOISY_FLOAT64
            return
        errors = self._errors_of(self.in_float64)
        # Flipped bits also upset what is exact, such as a whole number before a `floor`.
        self.noise = [np.fmin(noise, 10 * np.max(error, initial=0)) for noise, error in zip(self.noise, errors)]
        self.source = Source.FLOAT64 if self._is_small(errors, accuracy) else Source.MANY_DIGITS

    def _is_small(self, errors: Arrays, share: float) -> bool:
        return not any(is_float(y) and (error > share * abs(y)).any() for error, y in zip(errors, self.results))

    def are_within(self, rtol: float) -> list[bool]:
        """For each result, whether the norm of its noise is, or is only what float64 leaves of a zero."""
        sizes = [np.inf if np.isinf(noise).any() else norm(noise) for noise in self.noise]
        pairs = zip(sizes, self.results)
        return [
            not size or size <= rtol * norm(y) or is_negligible(size / NOISE_RATIO, self.results) for size, y in pairs
        ]

    def _errors_of(self, run: Arrays) -> Arrays:
        def errors(got: Any, true: Any) -> Any:
            return np.where(np.isfinite(true), np.nan_to_num(abs(got - true), nan=np.inf, posinf=np.inf), 0)

        return [errors(got, true) if is_float(true) else np.zeros(()) for got, true in zip(run, self.results)]

    def _noise_in(self, runs: Iterable[Arrays]) -> Arrays:
        return [np.max(errors, 0) for errors in zip(*map(self._errors_of, runs))]

    def _carefully_disturbed(self) -> Iterator[Arrays]:
        """This leaves exact arithmetic alone, but takes several times as long to compile."""
        wide = widened(self.module, lambda _: True, self.literals, has_wide_interface=True)
        run = jit_for(wide)(functools.partial(disturbed_results, wide))
        return (
            list(map(on_host, run(_doubles(self.arrays), self.loop_limit, Disturbance(seed)))) for seed in SEEDS[:2]
        )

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

    def _in_float64(self, arrays: Sequence[Any], smudged_bits: int = 0) -> Arrays:
        return list(map(on_host, self._compiled(_doubles(arrays), np.uint64(smudged_bits))))

    def _with_digits(self, arrays: Sequence[Any], bits: int) -> Arrays:
        results = Lockstep(self.module, [ManyDigits(self._wide(), bits)]).run(arrays)
        return [
            as_double(as_doubles(y)) if value.dtype.is_inexact else y
            for (y,), value in zip(results, self.module.main.body.results)
        ]

    def _in_many_digits(self) -> Arrays:
        require_affordable(self.module)
        fewer, more = (self._with_digits(self.arrays, bits) for bits in _BITS)

        def settled(x: Any, y: Any) -> Any:
            # What is left of a zero shrinks with the digits. An op that ran in float64 leaves noise in both.
            is_zero = abs(y) < abs(x) * 2.0**-100
            is_noise = (abs(x - y) > _SETTLED * abs(y)) & (not is_negligible(distance(x, y) / NOISE_RATIO, more))
            return np.where(is_zero, 0, np.where(is_noise, np.nan, y))

        return [settled(x, y) if is_float(y) else y for x, y in zip(fewer, more)]


def _doubles(arrays: Sequence[Any]) -> list[Any]:
    return [as_double(x) if is_float(x) else x for x in arrays]


class _Smudged(WideEvaluator):
    """Flips one of the last bits of each result that is rounded, which is a cheap way to disturb it."""

    def __init__(self, truth: Truth, arrays: Sequence[Any], bits: Any) -> None:
        super().__init__(truth.module, arrays, truth.loop_limit, truth.literals)
        self._bits = bits

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        outputs = super().op(op, inputs, outer)
        if not can_be_widened(op) or not any(x.dtype.is_inexact for x in op.inputs) or op.name == "convert":
            return outputs
        return [self._smudged(y) if value.dtype.is_inexact else y for value, y in zip(op.outputs, outputs)]

    def _smudged(self, x: Any) -> Any:
        if jnp.iscomplexobj(x):
            return lax.complex(self._smudged(x.real), self._smudged(x.imag))
        smudged = lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint64) ^ self._bits, x.dtype)
        return jnp.where(jnp.isfinite(x) & (x != 0), smudged, x)

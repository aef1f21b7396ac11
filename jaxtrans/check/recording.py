"""Records one call of a program, for a test that has to run without JAX.

It takes one XLA compilation: JAX runs the IR, with the weights as arguments and a limit on every while loop.
A large call is recorded so that little has to be stored: its arguments repeat, and only some results count.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from jaxtrans.backend import Example
from jaxtrans.check import checker
from jaxtrans.check.comparison import Comparison, Tolerance
from jaxtrans.check.inputs import Input
from jaxtrans.check.reference import Arrays
from jaxtrans.driver.pipeline import Transformed
from jaxtrans.ir import Constant, DType, Global, Module, Op, Value
from jaxtrans.precision.bounded import BoundedEvaluator, iterations_needed
from jaxtrans.precision.rounding import INEXACT_OPS, float_limits, with_other_phases
from jaxtrans.runtime.leaves import as_numpy
from jaxtrans.spmd.shards import split_shards

_SMALLEST_WEIGHT = 1024
_DISTURBED_RUNS = 8
_ARGUMENT_ULPS = 8
_RESULT_ULPS = 4
_NOISE_SIZE = 61
_MOST_WHOLE_ELEMENTS = 1 << 17
# A prime, so that the rows of an array differ.
_PERIOD = 4099
_SAMPLE_SIZE = 2048


def record(program: Transformed) -> Example | None:
    """None if JAX gives no result for any input that was tried."""
    # What JAX gives for a program that needed widening is wrong, so JAX runs the widened one.
    is_widened = bool(program.widening and program.widening.parts and not program.module.ranks)
    x64 = program.trace.settings.x64 or is_widened
    with program.trace.settings.applied(), jax.enable_x64(x64), checker.quietly(program):
        runner, chosen = _Runner(split_shards(program.module if is_widened else program.reference_module)), None
        for given, limit, results in runner.runs(_repeating_first(checker.inputs_of(program, 0))):
            # All zeros, the usual example, would let much wrong code pass.
            is_telling = not given.arrays or any(_bytes_of(x).any() for x in given.arrays)
            is_good = is_telling and checker.are_finite(results)
            chosen = (given, limit, results) if is_good or not chosen else chosen
            if is_good:
                break
        if chosen is None:
            return None
        given, limit, results = chosen
        arguments = list(map(as_numpy, given.arrays))
        is_large = sum(result.size for result in results) > _MOST_WHOLE_ELEMENTS
        samples = [_sample(result, arguments) if is_large else ... for result in results]
        comparisons = [Comparison("", y[sample], y[sample], Tolerance()) for y, sample in zip(results, samples)]
        allowances = [each.allowance(each.want, allows_repairs=bool(program.rewrites)) for each in comparisons]
        for moved in runner.disturbed_runs(given.arrays, 2 * limit):
            sampled = zip(comparisons, moved, samples)
            spreads = (each.allowance(result[sample], allows_repairs=False) for each, result, sample in sampled)
            allowances = list(map(np.maximum, allowances, spreads))
    return Example(arguments, results, list(map(_for_all_elements, allowances, samples, results)), _PERIOD)


def _repeating_first(inputs: Iterator[Input]) -> Iterator[Input]:
    """Before a large input comes one in which each array repeats its first elements."""
    for given in inputs:
        if sum(x.size for x in given.arrays) > _MOST_WHOLE_ELEMENTS:
            is_plain = [isinstance(x, np.ndarray) and x.size > _PERIOD for x in given.arrays]
            arrays = [np.resize(x.flat[:_PERIOD], x.shape) if plain else x for x, plain in zip(given.arrays, is_plain)]
            yield Input(given.origin, arrays, is_generated=True)
        yield given


def _sample(result: NDArray[Any], arguments: Arrays) -> Any:
    """An index of elements from all over a result. Of updated state, it also takes some that have changed."""
    if result.size <= _SAMPLE_SIZE or result.dtype == jax.dtypes.float0:
        return ...
    rng = np.random.default_rng(0)
    chosen = [rng.integers(result.size, size=_SAMPLE_SIZE), np.array([0, result.size - 1])]
    for argument in arguments:
        is_alike = (argument.shape, argument.dtype) == (result.shape, result.dtype)
        if is_alike and 0 < np.count_nonzero(changes := argument != result) < result.size // 2:
            chosen.append(rng.choice(np.flatnonzero(changes), _SAMPLE_SIZE))
            break
    return np.unravel_index(np.unique(np.concatenate(chosen)), result.shape)


def _for_all_elements(allowance: NDArray[Any], sample: Any, result: NDArray[Any]) -> NDArray[Any]:
    if sample is ...:
        return np.asarray(allowance)
    whole = np.full(result.shape, np.inf, np.float64 if result.real.itemsize == 8 else np.float32)
    whole[sample] = allowance
    return whole


def _bytes_of(x: Any) -> NDArray[Any]:
    array = np.ascontiguousarray(as_numpy(x))
    return array.reshape(-1).view(np.uint8) if array.itemsize else np.zeros(0, np.uint8)


class _Runner:
    def __init__(self, module: Module) -> None:
        constants = {x: None for op in module.walk() for x in op.inputs if isinstance(x, Global)}
        weights = [x for x in constants if x.array.size >= _SMALLEST_WEIGHT and x.dtype.kind != "float0"]
        self._weights = [jax.device_put(x.array) for x in weights]
        self._dtypes = [value.dtype for value in module.main.body.params]
        self._has_loops = any(op.name == "while" for op in module.walk())
        self._events: set[str] = set()

        def run(given: list[Any], arrays: list[Any], limit: Any, noise: Any) -> list[Any]:
            return _Noisy(module, arrays, limit, dict(zip(weights, given)), noise, self._events).results()

        self._jitted = jax.jit(run)

    def runs(self, inputs: Iterator[Input]) -> Iterator[tuple[Input, int, Arrays]]:
        """Each input on which the program ends without an error, with a limit that no loop reaches, and its results."""
        for given in inputs:

            def ends_within(limit: int, given: Input = given) -> bool:
                self._run(given.arrays, limit)
                return "cut" not in self._events

            limit = iterations_needed(ends_within, patient=not given.is_generated) if self._has_loops else 0
            if limit is not None:
                results = self._run(given.arrays, limit)
                if not self._events:
                    yield given, limit, results

    def disturbed_runs(self, arrays: Sequence[Any], limit: int) -> Iterator[Arrays]:
        """Results that are as right as the recorded ones."""
        rng = np.random.default_rng(0)
        for _ in range(_DISTURBED_RUNS):
            moved = [_moved(rng, x, dtype) for x, dtype in zip(arrays, self._dtypes)]
            results = self._run(moved, limit, rng.uniform(-1, 1, _NOISE_SIZE))
            if not self._events:
                yield results

    def _run(self, arrays: Sequence[Any], limit: int, noise: Any = 0) -> Arrays:
        self._events.clear()
        noise = np.full(_NOISE_SIZE, noise, np.float32)
        results = list(map(as_numpy, self._jitted(self._weights, list(arrays), np.int32(limit), noise)))
        jax.effects_barrier()
        return results


def _moved(rng: np.random.Generator, x: Any, dtype: DType) -> Any:
    if not dtype.is_inexact or dtype.bits < 16:
        return x
    ulps = 1 if dtype.is_narrow_float else _ARGUMENT_ULPS
    return np.asarray(x * (1 + ulps * float(float_limits(dtype.numpy).eps) * rng.uniform(-1, 1, x.shape)), x.dtype)


class _Noisy(BoundedEvaluator):
    """Scales each result that targets round differently by one entry of `noise`, which costs XLA next to nothing."""

    def __init__(
        self, module: Module, arrays: list[Any], limit: Any, weights: Mapping[Any, Any], noise: Any, events: set[str]
    ) -> None:
        super().__init__(module, arrays, limit, lambda: events.add("cut"))
        self._weights, self._noise, self._events = weights, noise, events
        self._places = itertools.cycle(range(_NOISE_SIZE))

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        inputs = [self._weights.get(value, x) for value, x in zip(op.inputs, inputs)]
        if op.name in ("check", "guard"):
            lax.cond(inputs[0], lambda: jax.debug.callback(lambda: self._events.add("failed")), lambda: None)
        outputs = super().op(op, inputs, outer)
        # XLA merges constants, as in (x + 1e7) - 1e7, where a target rounds after each.
        if op.name in INEXACT_OPS or (op.name in ("add", "sub") and any(isinstance(x, Constant) for x in op.inputs)):
            outputs = [self._scaled(x, v.dtype) if v.dtype.bits >= 32 else x for v, x in zip(op.outputs, outputs)]
        return with_other_phases(op, outputs, self._noise)

    def _scaled(self, x: Any, dtype: DType) -> Any:
        if not dtype.is_inexact:
            return x
        step = _RESULT_ULPS * float(float_limits(dtype.numpy).eps)
        return x * (1 + step * jnp.asarray(self._noise[next(self._places)], dtype.numpy))

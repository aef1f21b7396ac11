"""Times a program beside `jax.jit` of the original."""

import functools
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax

from jaxtrans.check import checker
from jaxtrans.check.recording import record
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import TranspileError
from jaxtrans.runtime.leaves import typed

_ROUNDS = 5
_SECONDS_PER_ROUND = 0.1
_SECONDS_TO_SETTLE = 0.03  # For the other side's worker threads to stop spinning.


def bench(emitted: Emitted, program: Callable[..., Any], target: str) -> str:
    """The best time per call of each side, which gets the arrays that it likes best."""
    trace = emitted.program.trace
    if emitted.lowered.ranks:
        raise TranspileError("--bench times one process, so it cannot time a program for MPI")
    found = record(emitted.program)
    if found is None:
        raise TranspileError("--bench found no input on which the function runs; give values with --arg")
    arrays = [typed(array, type_.dtype) for array, type_ in zip(found.arguments, emitted.program.argument_types)]

    def flat_program(*arrays: Any) -> Any:
        args, _ = trace.arguments.unflatten(arrays)
        return trace.result.flatten(program(*args), "result")

    is_jax = emitted.backend.traces_jax
    with checker.quietly(emitted.program):
        theirs = _jitted(trace.flat_function, arrays)
        ours = (
            _jitted(flat_program, arrays)
            if is_jax
            else functools.partial(program, *trace.arguments.unflatten(arrays)[0])
        )
        counts = [_calls_per_round(call) for call in (theirs, ours)]
        rounds = [list(map(_seconds_per_call, (theirs, ours), counts)) for _ in range(_ROUNDS)]
    jax_seconds, our_seconds = map(min, zip(*rounds))
    ours_label = f"{target}, jitted" if is_jax else target
    width = max(len(ours_label), len("jax.jit"))
    return (
        f"{'jax.jit':{width}} {_duration(jax_seconds)} per call\n"
        f"{ours_label:{width}} {_duration(our_seconds)} per call, {jax_seconds / our_seconds:.2f}x the speed of jax.jit"
    )


def _jitted(function: Callable[..., Any], arrays: list[Any]) -> Callable[[], object]:
    jitted, on_device = jax.jit(function), jax.device_put(arrays)
    if not jitted(*on_device):
        raise TranspileError("--bench has nothing to time: the function returns no array")
    return lambda: jitted(*on_device)[-1].block_until_ready()


def _calls_per_round(call: Callable[[], object]) -> int:
    call()
    count = 1
    while timeit.timeit(call, number=count) < _SECONDS_PER_ROUND / 2:
        count *= 2
    return count


def _seconds_per_call(call: Callable[[], object], count: int) -> float:
    time.sleep(_SECONDS_TO_SETTLE)
    return timeit.timeit(call, number=count) / count


def _duration(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1.0), ("ms", 1e-3)) if seconds >= pair[1]), ("us", 1e-6))
    return f"{seconds / scale:7.2f} {unit:2}"

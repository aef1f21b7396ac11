"""The ways to run one program, each checked against jax.jit before it is timed."""

import time
import timeit

import jax
import numpy as np

import jaxtrans

SECONDS_EACH = 3.0
_RIVALS = {}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def on_jax(function, args):
    args = jax.device_put(args)
    return lambda: jax.block_until_ready(function(*args))


def on_target(target):
    def prepare(function, args):
        program = jaxtrans.transpile(function, *args, target=target)
        return lambda: program(*args)

    return prepare


CONTENDERS = {
    "jit": lambda function, args: on_jax(jax.jit(function), args),
    "eager": on_jax,
    "python-jit": lambda function, args: on_jax(jax.jit(jaxtrans.transpile(function, *args)), args),
    "python-eager": lambda function, args: on_jax(jaxtrans.transpile(function, *args), args),
    "numpy": on_target("numpy"),
    "cpp": on_target("cpp"),
}


class Batch:
    """Enough calls to take about 10 ms."""

    def __init__(self, call):
        self.call = call
        once = timeit.timeit(call, number=1)
        once = timeit.timeit(call, number=1) if once < SECONDS_EACH else once
        self.calls = max(1, min(int(0.01 / once), 10_000))
        self.seconds = once * self.calls

    def warm_up(self):
        """Lets the other side's threads go idle, and wakes this side's."""
        if self.seconds < SECONDS_EACH / 10:
            time.sleep(0.06)  # ONNX Runtime's spin for 40 ms.
            self.call()

    def run(self):
        for _ in range(self.calls):
            self.call()

    def seconds_per_call(self):
        self.warm_up()
        return timeit.timeit(self.run, number=1) / self.calls


def race(*batches):
    """The best seconds of each, in turns."""
    return map(min, zip(*([batch.seconds_per_call() for batch in batches] for _ in range(7))))


def measure(benchmark, group, contender, function, args, reference):
    """`reference` is jax.jit's result."""
    if group not in _RIVALS:
        _RIVALS.clear()
        # Where a large array lies in memory changes its speed, so all of JAX's contenders share one copy.
        on_device = jax.device_put(args)
        _RIVALS[group] = on_device, Batch(CONTENDERS["jit"](function, on_device))
    on_device, rival = _RIVALS[group]
    call = CONTENDERS[contender](function, args if contender in ("numpy", "cpp") else on_device)
    for got, want in zip(jax.tree.leaves(call()), jax.tree.leaves(reference), strict=True):
        np.testing.assert_allclose(got, want, rtol=5e-3, atol=5e-3 * float(np.abs(want).mean()))
    ours, turns = rival if contender == "jit" else Batch(call), []
    takes_turns = ours is not rival and rival.seconds < SECONDS_EACH
    benchmark.group = group
    benchmark.extra_info.update(contender=contender, calls=ours.calls, jit_seconds=turns)

    def take_turn():
        """A machine's speed drifts, so jax.jit runs before each round, unless it is too slow for that."""
        if takes_turns:
            turns.append(rival.seconds_per_call())
        ours.warm_up()

    seconds = ours.seconds + rival.seconds * takes_turns
    benchmark.pedantic(ours.run, setup=take_turn, rounds=max(3, min(int(SECONDS_EACH / seconds), 25)))

"""The ways to run one program, each checked against jax.jit before it is timed."""

import time

import jax
import numpy as np

import jaxtrans

SECONDS_EACH = 1.0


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


def measure(benchmark, group, contender, function, args, reference):
    """`reference` is jax.jit's result."""
    call = CONTENDERS[contender](function, args)
    for got, want in zip(jax.tree.leaves(call()), jax.tree.leaves(reference), strict=True):
        np.testing.assert_allclose(got, want, rtol=5e-3, atol=5e-3 * float(np.abs(want).mean()))
    start = time.perf_counter()
    call()
    once = time.perf_counter() - start
    iterations = max(1, min(int(0.01 / once), 10_000))
    benchmark.group, benchmark.extra_info["contender"] = group, contender
    benchmark.pedantic(call, iterations=iterations, rounds=max(3, min(int(SECONDS_EACH / (once * iterations)), 50)))

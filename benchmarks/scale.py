"""How time and memory grow with the size of a program. Run it as `python benchmarks/scale.py [CASE...]`.

Each size runs in a process of its own. Memory is the growth of the peak resident size.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxtrans


def chain(equations):
    def function(x, y):
        for step in range(equations // 4):
            bent = jnp.sin(x) * y
            x, y = bent + step, x - bent
        return x, y

    args = np.ones(8, np.float32), np.ones(8, np.float32)
    return function, args, lambda jaxpr: jaxtrans.transpile(jaxpr, *args, target="numpy")


def steps(count):
    """The gradient of a Python loop, to its first result in C++."""

    def slope(state, damping, now):
        return jnp.stack([state[1], jnp.cos(now) - jnp.sin(state[0]) - damping * state[1]])

    def final_angle(state, damping):
        for step in range(count):
            halfway = state + 0.005 * slope(state, damping, 0.01 * step)
            state = state + 0.01 * slope(halfway, damping, 0.01 * step + 0.005)
        return state[0]

    args = np.ones(2, np.float32), np.float32(0.2)
    return jax.grad(final_angle, (0, 1)), args, lambda jaxpr: jaxtrans.transpile(jaxpr, *args, target="cpp")(*args)


def stencil(unknowns):
    """The pattern and the colouring of a 5-point stencil's Jacobian."""

    def residual(u):
        around = jnp.pad(u, 1)
        return (around[2:, 1:-1] + around[:-2, 1:-1] + around[1:-1, 2:] + around[1:-1, :-2]) * u - jnp.exp(u)

    u = np.ones((round(unknowns**0.5),) * 2, np.float32)
    return residual, (u,), lambda _: jaxtrans.sparse.jacobian(residual, u)


CASES = {"chain": (chain, 10_000), "steps": (steps, 100), "stencil": (stencil, 25_000)}


def measure(make, size):
    function, args, finish = make(16)
    finish(jax.make_jaxpr(function)(*args))
    function, args, finish = make(size)
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    jaxpr = jax.make_jaxpr(function)(*args)
    traced = time.perf_counter()
    finish(jaxpr)
    own, memory = time.perf_counter() - traced, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return {"size": size, "tracing": traced - start, "own": own, "megabytes": max(memory / 1024, 1)}


def in_a_process(name, size):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--measure", name, str(size)]
        return json.loads(subprocess.check_output(command, env={**os.environ, "JAXTRANS_CACHE_DIR": cache}))


def main(names):
    for name in names:
        small, large = runs = [in_a_process(name, factor * CASES[name][1]) for factor in (1, 10)]
        for run in runs:
            print(name, "{size}: JAX traces in {tracing:.2f} s, we add {own:.2f} s, {megabytes:.0f} MB".format(**run))
        growth = (large["tracing"] + large["own"]) / (small["tracing"] + small["own"])
        print(f"{name}: time grows {growth:.1f}x, memory {large['megabytes'] / small['megabytes']:.1f}x")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(CASES[sys.argv[2]][0], int(sys.argv[3]))))
    else:
        main(sys.argv[1:] or CASES)

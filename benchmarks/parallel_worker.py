"""The processes that test_parallel.py times. For each line `contender count` on stdin, they make that many calls.

python parallel_worker.py cores N
mpiexec -n N python parallel_worker.py allreduce|step
"""

import functools
import os
import runpy
import sys
import tempfile
from pathlib import Path

if sys.argv[1] == "cores":  # Thread pools take their size when they are loaded.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])

import jax
import jax.numpy as jnp
import numpy as np
from contenders import normal, on_jax

import jaxtrans


def exported(function, examples, args, target, **options):
    """A call of the saved file, or for C++ of the program that loads it."""
    program = jaxtrans.transpile(function, *examples, target=target, **options)
    if target != "cpp":
        with tempfile.TemporaryDirectory() as folder:
            program = runpy.run_path(program.save(folder))[program.name]
    return on_jax(jax.jit(program), args) if target == "python" else functools.partial(program, *args)


def cores():
    jax.config.update("jax_num_cpu_devices", 2)
    f = jax.pmap(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jnp.sin(y) + x, x).sum())
    args = (np.abs(normal(2, 100_000)),)
    return f(*args), lambda target: exported(f, args, args, target)


def allreduce(world):
    import mpi4jax

    def f(x):
        return mpi4jax.allreduce(x, MPI.SUM)

    args = (normal(3, 3, seed=world.rank),)
    expected = sum(normal(3, 3, seed=rank) for rank in range(world.size))
    return expected, lambda name: on_jax(jax.jit(f), args) if name == "jit" else exported(f, args, args, name)


def step(world):
    import mpi4jax

    jax.config.update("jax_num_cpu_devices", world.size)
    example = runpy.run_path(Path(__file__).parent.parent / "examples" / "data_parallel.py")
    params = {"hidden": normal(8, 32) / 3, "output": normal(32) / 6}
    x, y = normal(world.size, 64, 8), normal(world.size, 64)
    own = params, x[world.rank], y[world.rank]

    def with_mpi4jax(params, x, y):
        local = jax.value_and_grad(example["loss"])(params, x, y)
        value, gradients = jax.tree.map(lambda each: mpi4jax.allreduce(each, MPI.SUM) / world.size, local)
        return jax.tree.map(lambda param, gradient: param - 0.1 * gradient, params, gradients), value

    def prepare(name):
        if name == "jit":
            return on_jax(jax.jit(with_mpi4jax), own)
        return exported(example["step"], (params, x, y), own, name, mpi=True)

    return example["step"](params, x, y), prepare


def serve(expected, prepare, next_line, is_first):
    @functools.cache
    def checked(contender):
        call = prepare(contender)
        jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5), call(), expected)
        return call

    while line := next_line():
        contender, count = line.split()
        call = checked(contender)
        for _ in range(int(count)):
            call()
        if is_first:
            print("done", flush=True)


if sys.argv[1] == "cores":
    serve(*cores(), sys.stdin.readline, is_first=True)
else:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    scenario = {"allreduce": allreduce, "step": step}[sys.argv[1]]
    serve(*scenario(world), lambda: world.bcast(sys.stdin.readline() if world.rank == 0 else None), world.rank == 0)

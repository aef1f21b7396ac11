"""Trains with the step.py in the current folder, which data_parallel.py tells how to make. It needs no JAX."""

import runpy

import numpy as np
from mpi4py import MPI

step = runpy.run_path("step.py")["step"]
rank = MPI.COMM_WORLD.rank

# Every rank starts from the same parameters, and has rows of its own.
shared, own = np.random.default_rng(0), np.random.default_rng([1, rank])
params = {"hidden": 0.3 * shared.normal(size=(8, 32)), "output": np.zeros(32)}
x = own.normal(size=(64, 8))
y = np.sin(x[:, 0])

for number in range(101):
    params, loss = step(params, x, y)
    if rank == 0 and number % 50 == 0:
        print(f"step {number}: loss {loss:.4f}")

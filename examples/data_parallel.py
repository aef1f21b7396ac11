"""Fits a small network with the batch split over devices, or over MPI ranks.

    jaxtrans examples/data_parallel.py:step --devices 4 --target numpy --mpi -o step.py
    mpiexec -n 4 python examples/train_on_ranks.py

docs/parallel.md explains both commands.
"""

import functools

import jax
import jax.numpy as jnp

FEATURES, UNITS, ROWS_PER_DEVICE = 8, 32, 64


def loss(params, x, y):
    prediction = jnp.tanh(x @ params["hidden"]) @ params["output"]
    return jnp.mean((prediction - y) ** 2)


@functools.partial(jax.pmap, axis_name="batch", in_axes=(None, 0, 0), out_axes=None)
def step(params, x, y):
    value, gradients = jax.value_and_grad(loss)(params, x, y)
    gradients = jax.lax.pmean(gradients, "batch")
    new_params = jax.tree.map(lambda param, gradient: param - 0.1 * gradient, params, gradients)
    return new_params, jax.lax.pmean(value, "batch")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


example_args = (
    {"hidden": floats(FEATURES, UNITS), "output": floats(UNITS)},
    floats(jax.device_count(), ROWS_PER_DEVICE, FEATURES),
    floats(jax.device_count(), ROWS_PER_DEVICE),
)

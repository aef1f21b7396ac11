"""The applications of the JaxDecompiler paper, as the original and on every target. Allreduce is separate."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contenders import CONTENDERS, measure, normal
from jax import lax


def predict(layers, x):
    for weight, bias in layers:
        x = jnp.tanh(x @ weight + bias)
    return x


def descend(layers, x, y):
    gradients = jax.grad(lambda layers: jnp.mean((predict(layers, x) - y) ** 2))(layers)
    return jax.tree.map(lambda old, gradient: old - 0.1 * gradient, layers, gradients)


def network(training, points, units, depth):
    layers = [(normal(units, units, seed=k) / units**0.5, normal(units, seed=k) / 100) for k in range(depth)]
    data = normal(points, units), normal(points, units, seed=1)
    return (descend, (layers, *data)) if training else (predict, (layers, data[0]))


def map_reduce(cores, count):
    def three_smallest(shards):
        candidates = jax.pmap(lambda numbers: jnp.sort(numbers)[:3])(shards)
        return jnp.sort(candidates.reshape(-1))[:3]

    return three_smallest, (normal(cores, count // cores),)


def molecules(count, steps):
    first, second = np.triu_indices(count, 1)

    def energy(positions):
        distances = jnp.sqrt(jnp.sum((positions[first] - positions[second]) ** 2, axis=1))
        return 10.0 * jnp.sum((distances - 0.5) ** 2)

    def settle(positions):
        return lax.fori_loop(0, steps, lambda _, now: now - 1e-4 * jax.grad(energy)(now), positions)

    return settle, (normal(count, 3),)


NETWORKS = {"wide batch": ((128, 128, 2), (1024, 1024, 2)), "deep": ((16, 128, 8), (16, 1024, 128))}
NETWORKS["wide layers"] = ((16, 512, 2), (16, 8192, 2))

# By name: what makes the program, its quick sizes, and the paper's.
APPLICATIONS = {
    **{
        f"MLP {task}, {shape}": (functools.partial(network, task == "training"), *sizes)
        for task in ("inference", "training")
        for shape, sizes in NETWORKS.items()
    },
    **{
        f"MapReduce, {cores} core{'s' * (cores > 1)}": (map_reduce, (cores, 200_000), (cores, 32_000_000))
        for cores in range(1, os.cpu_count() + 1)
    },
    "2 molecules": (molecules, (2, 500), (2, 10_000)),
    "20 molecules": (molecules, (20, 100), (20, 1000)),
}


@functools.lru_cache(maxsize=1)
def prepared(application, paper_sizes):
    make, quick, full = APPLICATIONS[application]
    function, args = make(*(full if paper_sizes else quick))
    return function, args, jax.jit(function)(*args)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("application", APPLICATIONS)
def test_application(benchmark, request, application, contender):
    measure(benchmark, application, contender, *prepared(application, request.config.getoption("--paper-sizes")))

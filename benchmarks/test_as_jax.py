"""`jax.jit(program.as_jax())` beside `jax.jit` of the original, on programs made of loops.

    pytest benchmarks/test_as_jax.py --benchmark-columns=min,median

Each group has the two side by side. A result, or a gradient, is compared with JAX's before it is timed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxtrans

RANDOM = np.random.default_rng(0)


def predator_and_prey(start):
    """10,000 Runge-Kutta steps of the Lotka-Volterra equations."""

    def slope(state):
        prey, predators = state
        return jnp.stack([prey * (1.1 - 0.4 * predators), predators * (0.1 * prey - 0.4)])

    def step(state, _, h=0.002):
        k1 = slope(state)
        k2 = slope(state + h / 2 * k1)
        k3 = slope(state + h / 2 * k2)
        k4 = slope(state + h * k3)
        return state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return lax.scan(step, start, length=10_000)[0]


def molecules(positions):
    """500 steps of 16 particles down the gradient of a soft pair potential."""

    def energy(positions):
        squares = jnp.sum((positions[:, None] - positions[None]) ** 2, axis=-1)
        return jnp.sum((jnp.sqrt(squares + 0.1) - 1.5) ** 2)

    return lax.fori_loop(0, 500, lambda _, x: x - 2e-4 * jax.grad(energy)(x), positions)


def kalman_filter(readings):
    """Tracks a position and a velocity in the plane through 1,000 readings."""
    move, see = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(belief, reading):
        mean, spread = move @ belief[0], move @ belief[1] @ move.T + 0.01 * jnp.eye(4)
        gain = jnp.linalg.solve(see @ spread @ see.T + 0.5 * jnp.eye(2), see @ spread).T
        mean += gain @ (reading - see @ mean)
        return (mean, spread - gain @ see @ spread), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1]


def orbit_miss(velocity):
    """How far from a goal a satellite ends, after 2,000 leapfrog steps."""

    def step(state, _, h=0.002):
        position, velocity = state
        position += h / 2 * velocity
        velocity -= h * position / (position @ position) ** 1.5
        return (position + h / 2 * velocity, velocity), None

    (position, _), _ = lax.scan(step, (jnp.array([1.0, 0.0, 0.0]), velocity), length=2000)
    return jnp.sum((position - 0.5) ** 2)


WORKLOADS = {
    "rk4": (predator_and_prey, [10.0, 5.0]),
    "molecules": (molecules, RANDOM.normal(size=(16, 3))),
    "kalman": (kalman_filter, RANDOM.normal(size=(1000, 2))),
    "orbit_gradient": (jax.grad(orbit_miss), [0.1, 1.0, 0.2]),
}


@functools.cache
def embedded(name):
    function, argument = WORKLOADS[name]
    return jaxtrans.transpile(function, np.float32(argument), target="cpp").as_jax()


def gradient(function):
    return jax.grad(lambda x: jnp.sum(function(x) ** 2))


@pytest.mark.parametrize("runner", ["jax", "as_jax"])
@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("transformation", [lambda function: function, gradient], ids=["value", "gradient"])
def test_speed(benchmark, transformation, name, runner):
    original, argument = WORKLOADS[name][0], jnp.asarray(np.float32(WORKLOADS[name][1]))
    function = jax.jit(transformation(original if runner == "jax" else embedded(name)))
    got, want = function(argument), jax.jit(transformation(original))(argument)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-3 * np.abs(want).max())
    benchmark.group = f"{name}, {'gradient' if transformation is gradient else 'value'}"
    benchmark(lambda: function(argument).block_until_ready())

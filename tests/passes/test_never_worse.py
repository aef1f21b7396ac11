"""What JAX has right stays right under `stabilize`, and a NaN becomes the true value or stays NaN."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close

import jaxtrans

SEEDS = range(int(os.environ.get("JAXTRANS_EXAMPLES", 24)))
TRANSITIONS = np.float32([[0.9, 0.1, 0], [0, 1, 0], [0.2, 0.3, 0.5]])
WEIGHTS = np.float32([1e-25, 2, 1e20])

UNARY = [
    "jnp.exp(X)",
    "jnp.expm1(X)",
    "jnp.cosh(X)",
    "jax.nn.sigmoid(X)",
    "jnp.exp(-X)",
    "1 + jnp.exp(X)",
    "1 / (1 + jnp.exp(X))",
    "jnp.log(1 + jnp.exp(X))",
    "jnp.log(jnp.abs(X))",
    "jnp.log(jnp.exp(X) @ TRANSITIONS)",
    "jnp.log(jnp.sum(WEIGHTS * jnp.exp(X))) + 0 * X",
    "jnp.exp(X) / jnp.exp(X).sum()",
    "jnp.log(jnp.cumsum(jnp.exp(X)))",
    "jnp.log(jax.nn.sigmoid(X + 1) - jax.nn.sigmoid(X - 1))",
    "jnp.sqrt(X * X + 1)",
    "jnp.take(jnp.exp(X), np.array([2, 0, 5]), fill_value=1.0)",
    "X[::-1] / 2",
    "1 - X",
]
BINARY = [
    "X + Y",
    "X - Y",
    "X * Y",
    "X / Y",
    "jnp.cumsum(jnp.exp(X) * Y) / jnp.cumsum(jnp.exp(X))",
    "jnp.log(jnp.exp(X) + jnp.exp(Y))",
    "jnp.where(X > 0.3, Y, X)",
]


def formula(choose, depth):
    """As text, which a failure shows."""
    if depth == 0:
        return "x"
    first = formula(choose, depth - 1)
    if choose.random() < 0.6:
        return f"(lambda X: {choose.choice(UNARY)})({first})"
    return f"(lambda X, Y: {choose.choice(BINARY)})({first}, {formula(choose, choose.randrange(depth))})"


def stabilized(f, *args):
    return jaxtrans.transpile(f, *args, target="numpy", stabilize=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_formulas_against_float64(seed):
    text, rng = formula(random.Random(seed), 2 + seed % 2), np.random.default_rng(seed)
    f = eval(f"lambda x: {text}")

    @jax.vmap
    def value_and_gradient(x):
        return jnp.concatenate([f(x), jax.grad(lambda x: f(x).sum())(x)])

    x = np.float32(rng.uniform(-1, 1, (240, 3)) * rng.choice([1, 5, 20, 50, 100, 150], (240, 1)))
    # XLA flushes subnormals and NumPy keeps them, so both run on one target.
    plain = jaxtrans.transpile(value_and_gradient, x, target="numpy")(x)
    mended = stabilized(value_and_gradient, x)(x)
    with jax.enable_x64(True):
        wide = jax.jit(value_and_gradient)
        truth, *nearby = (
            np.asarray(wide(np.float64(x) * (1 + 2e-7 * rng.normal(size=x.shape) * k))) for k in (0, 1, 1)
        )
        steps = (wide(np.float64(x) + h) - wide(np.float64(x) - h) for h in 1e-6 * np.eye(3))
        differences = np.stack([step[:, :3].sum(1) / 2e-6 for step in steps], 1)
    with np.errstate(all="ignore"):
        # A sum of the gradient may cancel, so a row shares one scale. An element that rounding decides is left out.
        scale = np.maximum(abs(truth), 1e-2 * np.nanmax(np.where(np.isfinite(truth), abs(truth), 0), 1, keepdims=True))
        scale = np.maximum(scale, 1e-2)
        is_known = np.all([abs(other - truth) < 1e-4 * scale for other in nearby], 0) & (abs(truth) < 1e37).all(
            1, keepdims=True
        )
        # A backward pass can underflow in float64 too.
        is_known[:, 3:] &= abs(differences - truth[:, 3:]) < 1e-3 * scale[:, 3:]
        was_right, is_right = abs(plain - truth) < 1e-4 * scale, abs(mended - truth) < 1e-2 * scale
    is_worse = is_known & ~is_right & (was_right | (np.isnan(plain) & np.isfinite(mended)))
    for row, column in np.argwhere(is_worse):
        found = ", ".join(f"{y[row, column]:.6g}" for y in (plain, mended, truth))
        pytest.fail(f"{text} at {x[row]}: result {column} plain, stabilized and true: {found}")


def test_a_forward_algorithm():
    def step(x):
        return jnp.log(jnp.exp(x) @ TRANSITIONS[:2, :2])

    gradient, x = jax.grad(lambda x: step(step(x)).sum()), np.float32([[-45, 0], [0, 0]])
    assert_close(stabilized(gradient, x)(x), gradient(x), 1e-4)


def test_an_ordinal_likelihood():
    gradient = jax.vmap(jax.grad(lambda x: jnp.log(jax.nn.sigmoid(x + 1) - jax.nn.sigmoid(x - 1))))
    x = np.float32([14, 16, 17.5])
    assert_close(stabilized(gradient, x)(x), -np.ones(3, np.float32), 1e-2)


@pytest.mark.parametrize("exponents", [[-1e9, -1e9, 0], [1e6, 1e7, 1e8]])
def test_a_running_mean_of_threes(exponents):
    def f(x, y):
        return jnp.cumsum(jnp.exp(x) * y) / jnp.cumsum(jnp.exp(x))

    arguments = np.float32(exponents), np.float32([3, 3, 3])
    got = stabilized(f, *arguments)(*arguments)
    assert_close(got[-1], np.float32(3))
    assert_close(np.where(np.isnan(got), 3, got), arguments[1])


def test_the_mean_of_nothing_has_no_value():
    x = np.float32([[np.nan, np.nan], [4, 6]])
    assert_close(stabilized(lambda x: jnp.nanmean(x, 1), x)(x), np.float32([np.nan, 5]))


def test_a_large_closed_over_mask_still_guards():
    others = jnp.asarray(1 - np.eye(20, dtype=np.float32))
    gradient = jax.grad(lambda x: jnp.sum(others * jnp.sqrt((x[:, None] - x) ** 2)))
    x = np.arange(20, dtype=np.float32)
    assert_close(stabilized(gradient, x)(x), 4 * x - 38)


def test_an_exponential_over_a_sum_that_does_not_hold_it():
    def odds(x):
        e = jnp.exp(x)
        return e[0] / e[1:].sum()

    x = np.float32([80, -9, -9, -9])
    np.testing.assert_allclose(stabilized(odds, x)(x), np.exp(89) / 3, rtol=1e-5)

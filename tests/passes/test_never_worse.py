"""What JAX has right stays right under `stabilize`, and a NaN becomes the true value or stays NaN."""

import itertools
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
    "jnp.log(window(X))",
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

# These have singular points where elements are 0, 1 or equal.
SINGULAR = [
    "jnp.linalg.norm(X) * X",
    "jnp.cos(jnp.linalg.norm(X[:2])) + X",
    "jnp.std(X) + X",
    "X / (jnp.sqrt(X * X * 0.5) + 0.5)",
    "jnp.sqrt(X * X + X[::-1])",
    "jnp.sum(X**2) ** 0.5 - X",
    "jnp.log(jnp.linalg.norm(X)) + X",
    "jnp.arccos(jnp.cos(X)) ** 2",
    "jnp.arccos(X / 2 + 0.5) ** 2",
    "X ** jnp.arange(3.0)",
    "jnp.exp(jax.nn.logsumexp(X[:, None] + IMPOSSIBLE, 0))",
    "jnp.exp(jnp.logaddexp(X + IMPOSSIBLE[0], IMPOSSIBLE[1] - X))",
    "jnp.exp(jax.nn.logsumexp(jnp.log(X * X))) + X",
    "(lambda w, v: (v * jnp.tanh(w)) @ v[0])(*jnp.linalg.eigh(jnp.outer(X, X[::-1]) + jnp.diag(X)))",
    "X * X",
    "jnp.sin(X[::-1])",
]
SINGULAR_PAIRS = ["X + Y", "X - Y", "X * Y", "jnp.sqrt(X * X + Y * Y)", "jnp.abs(X) ** Y"]
IMPOSSIBLE = np.float32([[0, -np.inf, -np.inf], [-1, 0.5, -np.inf], [-np.inf, 0, -np.inf]])


def window(x):
    """It is even. In float64, which gives the true values, that keeps it from cancelling beyond 30 or so."""
    x = -abs(x) if x.dtype == np.float64 else x
    return jax.nn.sigmoid(x + 1) - jax.nn.sigmoid(x - 1)


def formula(choose, depth, unary=UNARY, binary=BINARY):
    """As text, which a failure shows."""
    if depth == 0:
        return "x"
    first = formula(choose, depth - 1, unary, binary)
    if choose.random() < 0.6:
        return f"(lambda X: {choose.choice(unary)})({first})"
    return f"(lambda X, Y: {choose.choice(binary)})({first}, {formula(choose, choose.randrange(depth), unary, binary)})"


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


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_formulas_at_singular_points(seed):
    text = formula(random.Random(seed), 2, SINGULAR, SINGULAR_PAIRS)
    f, line = eval(f"lambda x: {text}"), np.float32([1, -0.6, 0.3])
    first, second = (jax.grad, jax.jacfwd)[seed % 2], (jax.grad, jax.jacfwd)[seed // 2 % 2]

    def along(t, x):
        return f(x + t * line) @ np.float32([1, 2, -0.7])

    derivatives = jax.vmap(lambda x: jnp.stack([first(along)(0.0, x), second(first(along))(0.0, x)]))
    x = np.float32(list(itertools.product([0, 1, -0.5], repeat=3)))
    plain, mended = jaxtrans.transpile(derivatives, x, target="numpy")(x), stabilized(derivatives, x)(x)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        values = jax.jit(jax.vmap(along, (None, 0)))
        # A parabola through three points on each side gives the slope and the curvature of that side.
        sides = [
            np.linalg.solve(np.vander(steps, 3, True) / [1, 1, 2], [values(t, np.float64(x)) for t in steps])[1:].T
            for steps in np.outer([1e-4, -1e-4, 2e-4], np.arange(3))
        ]
        is_known = np.logical_and.accumulate(np.ptp(sides, 0) < 3e-3 * np.maximum(abs(sides[0]), 1), 1)
        was_right, is_right = (abs(y - sides[0]) < 1e-2 * np.maximum(abs(sides[0]), 1) for y in (plain, mended))
    is_worse = is_known & ~is_right & (was_right | (~np.isfinite(plain) & np.isfinite(mended)))
    for row, order in np.argwhere(is_worse):
        found = ", ".join(f"{y[row, order]:.6g}" for y in (plain, mended, sides[0]))
        pytest.fail(f"{text} at {x[row]}: derivative {order + 1} plain, stabilized and true: {found}")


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

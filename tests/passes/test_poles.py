"""`stabilize` mends the singular points of roots, angles, powers and log-sums, and leaves the real ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.slopes import differences, second_differences

import jaxtrans

TILT = np.float32([1, -2, 3])
METRIC = np.float32([[2, 1, 0], [1, 3, 0], [0, 0, 1]])
FORBIDDEN = np.float32([[0, -1, -np.inf], [-np.inf, 0, -1], [-np.inf, -np.inf, 0]])
ZEROS, ONES = np.zeros(3, np.float32), np.ones(3, np.float32)


def stabilized(f, *args, target="numpy"):
    return jaxtrans.transpile(f, *args, target=target, stabilize=True)


def coasting(push):
    def step(speed, _):
        return speed + 0.1 * (push - jnp.linalg.norm(speed) * speed), None

    return lax.scan(step, 0 * push, length=4)[0] @ TILT


def after_adam(start):
    """The last element has no gradient in any step."""
    optimizer = optax.adam(0.1)

    def step(state, _):
        weights, moments = state
        updates, moments = optimizer.update(weights * np.float32([1, 2, 0]), moments)
        return (weights + updates, moments), None

    return lax.scan(step, (start, optimizer.init(start)), length=3)[0][0] @ TILT


def kernel_of_distances(scales):
    sites = np.float32([[0, 1, 2], [1, 0, 1], [0, 1, 2]])
    distances = jnp.sqrt(jnp.sum(((sites[:, None] - sites) / scales) ** 2, -1))
    return jnp.sum(jnp.exp(-distances) * METRIC)


def forward_algorithm(log_sum):
    def likelihood(means):
        def step(belief, seen):
            return log_sum(belief[:, None] + FORBIDDEN) - (seen - means) ** 2, None

        return jax.nn.logsumexp(lax.scan(step, jnp.array([0, -jnp.inf, -jnp.inf], means.dtype), TILT)[0])

    return likelihood


def turn(x):
    return jnp.arccos(jnp.clip((jnp.trace(jax.scipy.linalg.expm(jnp.cross(x, jnp.eye(3)))) - 1) / 2, -1, 1))


REMOVABLE = {
    "drag in a loop": (coasting, ONES),
    "adam": (after_adam, ONES),
    "distances": (kernel_of_distances, ONES),
    "cosine of a norm": (lambda x: jnp.cos(jnp.linalg.norm(x)) + x @ TILT, ZEROS),
    "half power": (lambda x: (jnp.sum(x * x) ** 0.5 + 1) * x @ TILT, ZEROS),
    "quadratic form": (lambda x: (jnp.sqrt(x @ METRIC @ x) + 1) * x @ TILT, ZEROS),
    "weighted": (lambda x: (jnp.sqrt(jnp.sum(jnp.exp(x) * x**2)) + 1) * x @ TILT, ZEROS),
    "three-norm": (lambda x: (jnp.linalg.norm(x, 3) + 1) * x @ TILT, ZEROS),
    "in a branch": (lambda x: lax.cond(x[0] < 1, lambda: jnp.linalg.norm(x) * x @ TILT, x.sum) + x[0], ZEROS),
    "checkpoint": (lambda x: (jax.checkpoint(lambda x: jnp.linalg.norm(x))(x) + 1) * x @ TILT, ZEROS),
    "spread": (lambda x: jnp.std(x) ** 3 + x @ TILT, ONES),
    "angle": (lambda x: jnp.mean(jnp.arccos(x[:1] / jnp.linalg.norm(x)) ** 2) + x @ TILT, np.float32([2, 0, 0])),
    "angle of a rotation": (lambda x: turn(x) ** 2 + x @ TILT, ZEROS),
    "hyperbolic distance": (lambda x: jnp.arccosh(1 + x @ x) ** 2 + x @ TILT, ZEROS),
    "powers": (lambda x: jnp.sum(x[:, None] ** jnp.arange(3.0) * METRIC), ZEROS),
    "table of powers": (lambda x: jnp.sum(x ** np.float32([0, 1, 2]) * TILT), ZEROS),
    "logsumexp": (forward_algorithm(lambda x: jax.nn.logsumexp(x, 0)), TILT),
    "nothing to add": (lambda x: jnp.exp(jnp.logaddexp2(x + FORBIDDEN[2], FORBIDDEN[1] - x)) @ TILT, TILT),
    "running log-sum": (lambda x: jnp.exp(lax.cumlogsumexp(x + FORBIDDEN[2])) @ TILT, TILT),
    "logaddexp": (forward_algorithm(lambda x: jnp.logaddexp(jnp.logaddexp(x[0], x[1]), x[2])), TILT),
}


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", REMOVABLE)
def test_a_slope_that_exists_is_found(name, mode):
    f, x = REMOVABLE[name]
    program = stabilized(mode(f), x)
    for point in (x, x + np.float32([0.05, 0.1, 0.07])):
        np.testing.assert_allclose(program(point), differences(f, point), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", ["drag in a loop", "adam", "angle", "powers", "logsumexp", "logaddexp"])
@pytest.mark.parametrize("target", ["python", "cpp"])
def test_on_other_targets(name, target):
    f, x = REMOVABLE[name]
    np.testing.assert_allclose(stabilized(jax.grad(f), x, target=target)(x), differences(f, x), rtol=2e-3, atol=2e-4)


def test_around_jit():
    gradient = jax.grad(jaxtrans.jit(coasting, target="python", stabilize=True))
    np.testing.assert_allclose(gradient(ONES), differences(coasting, ONES), rtol=1e-3)


SMOOTH = ["distances", "cosine of a norm", "angle", "hyperbolic distance", "powers", "logsumexp", "logaddexp"]


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("name", [*SMOOTH, "flat"])
def test_a_second_derivative_is_right_or_stays_nan(name, inner, outer):
    f, x = REMOVABLE.get(name, (lambda x: jnp.linalg.norm(x**2 * np.float32([1, 0, 0])), ZEROS))
    got = stabilized(outer(inner(f)), x)(x)
    is_finite = np.isfinite(got)
    np.testing.assert_allclose(got[is_finite], second_differences(f, x)[is_finite], rtol=2e-3, atol=2e-3)


REAL = {
    "logarithm of a norm": lambda x: jnp.log(jnp.linalg.norm(x)),
    "reciprocal of a norm": lambda x: (2 * jnp.linalg.norm(x)) ** -1.0,
    "root of a norm": lambda x: jnp.sqrt(jnp.linalg.norm(x)),
    "edge of a circle": lambda x: jnp.sum(jnp.sqrt(1 - (x + 1) ** 2)),
    "a linear term": lambda x: jnp.sum(jnp.cos(jnp.sqrt(x**2 + x))),
    "angle": lambda x: jnp.sum(jnp.arccos(1 - x)),
    "opposite angle": lambda x: jnp.sum(jnp.arccos(x - 1) ** 2),
    "log-sum of logarithms": lambda x: jnp.exp(jax.nn.logsumexp(jnp.log(x))),
}


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("name", REAL)
def test_what_is_no_flat_zero_is_not_covered_up(name, mode):
    assert not np.isfinite(stabilized(mode(REAL[name]), ZEROS)(ZEROS)).any()


def test_the_users_own_quotient_keeps_its_nan():
    def f(x):
        return jax.value_and_grad(lambda x: jnp.sum(0.5 / jnp.sqrt(x @ x) * x))(x)[0]

    assert np.isnan(stabilized(f, ZEROS)(ZEROS))


@pytest.mark.parametrize("f", [jax.nn.softmax, lambda x: jax.nn.sigmoid(x - x[::-1])])
def test_the_shares_of_nothing_have_no_value(f):
    nothing = np.float32([-np.inf, -np.inf])
    assert np.isnan(stabilized(f, nothing)(nothing)).all()


def test_a_subgradient_is_listed_as_one():
    program = stabilized(jax.grad(lambda x: jnp.std(x)), ONES)
    np.testing.assert_array_equal(program(ONES), ZEROS)
    assert "subgradient" in program.rewrites[0]


def test_moments_and_logarithms_that_are_arguments():
    def adam(g, v, decay):
        return jnp.sum(g / (jnp.sqrt(decay * v + (1 - decay) * g**2) + 0.5))

    np.testing.assert_allclose(stabilized(jax.grad(adam), ZEROS, ZEROS, 0.9)(ZEROS, ZEROS, 0.9), 2 * ONES)
    rows = np.float32([[0, 0], [-np.inf, -np.inf]])
    gradient = jax.grad(lambda rows: jax.nn.logsumexp(jax.nn.logsumexp(rows, 1)))
    np.testing.assert_allclose(stabilized(gradient, rows)(rows), [[0.5, 0.5], [0, 0]])

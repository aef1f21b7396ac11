"""A finding names the cause in the mathematics' words, and gives only advice that has worked."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from jax import lax

from jaxtrans import find_nan

TILT = np.float32([1, -2, 3])
ZEROS = np.zeros(3, np.float32)
NOTHING = np.float32([-np.inf, -np.inf, -np.inf])


def logarithm(x):
    values, vectors = jnp.linalg.eigh(jnp.eye(3) + jnp.outer(x, TILT))
    return (vectors * jnp.log(values)) @ vectors[0] @ TILT


CAUSES = [
    (logarithm, "repeated eigenvalues", True, True),
    (lambda x: jnp.linalg.svd(jnp.eye(3) + jnp.outer(x, TILT))[0][0, 0] ** 2, "repeated singular values", False, False),
    (lambda x: jnp.cos(jnp.linalg.norm(x)) + x @ TILT, "a norm at zero", True, True),
    (lambda x: jnp.linalg.norm(x) + 0, "a norm at zero", False, True),
    (lambda x: jnp.exp(jax.nn.logsumexp(x + NOTHING)) + x @ TILT, "every input is -inf", True, True),
    (lambda x: jnp.exp(jnp.logaddexp(x + NOTHING, NOTHING + x)) @ TILT, "every input is -inf", True, True),
    (lambda x: jnp.cos(jnp.sqrt(x)) @ TILT, "a square root of zero", True, False),
    (lambda x: jnp.arccos(1 - x) @ TILT, "an angle at the end of its range", False, False),
]


@pytest.mark.parametrize(("f", "cause", "has_slope", "is_mended"), CAUSES)
def test_a_singular_point_is_named(f, cause, has_slope, is_mended):
    finding = find_nan(jax.grad(f), ZEROS)
    assert (finding.kind, finding.cause, finding.has_slope) == ("singular", cause, has_slope)
    assert f"{cause}; the function has {'a' if has_slope else 'no'} slope there" in str(finding)
    assert finding.advice == (
        "--stabilize (stabilize=True) mends it" if is_mended else "Nothing that was tried mends it"
    )


def test_an_edit_that_changes_the_function_is_not_advised():
    def f(x):
        is_positive = x > 0
        return jnp.where(is_positive, jnp.log(jnp.cumsum(x[::-1])[::-1]), 0).sum() + jnp.log(
            jnp.exp(99 * x).sum(keepdims=False)
        )

    assert "replace" not in find_nan(jax.grad(f), np.float32([3, 1, -0.5])).advice


@jax.jit
def two_roots(x):
    first = jnp.where(x > 0, jnp.sqrt(x), 0)
    return jnp.sum(first + jnp.where(x < 0, jnp.sqrt(-x), 0))


def test_several_edits_are_tried_together_and_leave_no_trace():
    code, seen, is_done = two_roots.__wrapped__.__code__, [], threading.Event()

    def watch():
        while not is_done.wait(0.01):
            seen.append(jax.grad(two_roots.__wrapped__)(TILT))

    watcher = threading.Thread(target=watch)
    watcher.start()
    finding = find_nan(jax.grad(two_roots), TILT)
    is_done.set()
    watcher.join()
    assert "jnp.sqrt(jnp.where(x > 0, x, 1.0))" in finding.advice
    assert "jnp.sqrt(jnp.where(x < 0, -x, 1.0))" in finding.advice
    assert two_roots.__wrapped__.__code__ is code
    assert np.isnan([*seen, jax.grad(two_roots)(TILT)]).all()


def test_only_the_users_steps_are_counted():
    def step(target, _):
        solver = optimistix.Newton(1e-4, 1e-4)
        root = optimistix.root_find(lambda y, _: y - jnp.log(target + 0 * y), solver, 1.0, throw=False)
        return root.value, None

    finding = find_nan(lambda x: lax.scan(step, x, length=5)[0], 10.0)
    assert (finding.op, finding.iterations, finding.file) == ("log", (3,), __file__)

"""The simplifier shortens a program, and keeps every bit of its results."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from support.modules import module_of, names_of

from jaxtrans.interpreter.evaluate import evaluate

X = np.float32([[0.0, -0.0, np.inf, 2], [np.nan, -1.5, 3, -np.inf]])
STEPS = [
    lambda x: x * 1,
    lambda x: x + 0.0,
    lambda x: x * 0.0,
    lambda x: -x,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: jnp.concatenate([x, x])[: len(x)],
    lambda x: jnp.pad(x, 1)[1:-1, 1:-1],
    lambda x: jnp.broadcast_to(x[:1], x.shape),
    lambda x: x[jnp.arange(len(x))],
    lambda x: jnp.where(jnp.ones(x.shape, bool), x, 7),
]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: x * 1, []),
        (lambda x: x.T.T.reshape(-1).reshape(x.shape), []),
        (lambda x: (jnp.sin(x), jnp.sin(x), jnp.cos(x))[:2], ["sin"]),
        (lambda x: x + (jnp.float32(2) * 3), ["add"]),
        (lambda x: x + 0.0, ["add"]),
        (lambda x: x * 0.0, ["mul"]),
    ],
)
def test_what_is_left(function, names):
    assert names_of(module_of(function, X)) == names


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_keep_their_bits(seed):
    steps = random.Random(seed).choices(STEPS, k=5)

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    (got,), want = evaluate(module_of(chain, X), X), np.asarray(chain(jnp.asarray(X)))
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[~np.isnan(want)], np.signbit(want)[~np.isnan(want)])

"""The range analysis behind `stabilize`: every value lies in its interval, and what it calls safe is finite."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.modules import module_of

from jaxtrans.passes.stabilize.intervals import Intervals

X = np.float32([-3, -0.5, 0, 0.25, 1, 2])
UNARY = [jnp.exp, jnp.log, jnp.sqrt, jnp.abs, jnp.tanh, jnp.square, jnp.negative, jnp.sin, jnp.flip, jnp.log1p]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, lambda x, y: jnp.where(x > 0, x, y)]


def interval_of(function):
    module = module_of(function, X)
    return Intervals(module)[module.main.body.results[0]]


def formula(luck, depth):
    if depth == 0:
        return luck.choice([lambda x: x, lambda x: jnp.full_like(x, 0.5), jnp.tanh])
    left, right = formula(luck, depth - 1), formula(luck, depth - 1)
    unary, binary = luck.choice(UNARY), luck.choice(BINARY)
    return (lambda x: unary(left(x))) if luck.random() < 0.6 else (lambda x: binary(left(x), right(x)))


@pytest.mark.parametrize("seed", range(30))
def test_random_formulas(seed):
    function = formula(random.Random(seed), 3)
    known, values = interval_of(function), np.asarray(function(jnp.asarray(X)))
    finite = values[np.isfinite(values)]
    assert known.is_unsafe or len(finite) == len(values)
    assert known.is_unsafe or ((known.low - 1e-5 <= finite) & (finite <= known.high + 1e-5)).all()


@pytest.mark.parametrize(
    ("function", "is_unsafe"),
    [
        (lambda x: jnp.log(x * x), True),
        (lambda x: jnp.log(x * x + 1), False),
        (lambda x: jnp.sqrt(jnp.where(x > 0, x, 1)), False),
        (lambda x: jnp.exp(x - x.max()), False),
        (lambda x: jnp.sqrt(jnp.concatenate([x * x, x])), True),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.sqrt(y) + 1, x * x), False),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.sqrt(y) - 1, x * x), True),
        (lambda x: lax.cond(x[0] > 0, jnp.abs, jnp.log, x), True),
    ],
)
def test_what_may_be_nan_or_inf(function, is_unsafe):
    assert interval_of(function).is_unsafe == is_unsafe

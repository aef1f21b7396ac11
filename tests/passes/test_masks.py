"""A zero by construction contributes nothing, and no other zero is taken for one."""

import os
import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import TARGETS, assert_close, normal
from support.slopes import differences

import jaxtrans

X = np.float32([-2, 0.7, -0.4, 3])
GOOD = X > 0
MATRIX = normal(4, 4)


def mended(f, *args, target="numpy"):
    return jaxtrans.transpile(f, *args, target=target, stabilize=True)


def scan_rows(x):
    return lax.scan(lambda total, y: (jnp.where(y > 0, jnp.sin(total * jnp.log(y)), total), total), 1.0, x)[1].sum()


def discarded_carry(x):
    return lax.scan(lambda state, y: (jnp.sqrt(state + y), state), x[3] + 0, x[np.array([1, 3, 0])] * 3)[1].sum()


def pooled(x):
    roots = jnp.where(x > 0, jnp.sqrt(x), -1)
    return lax.reduce_window(roots, -jnp.inf, lax.max, (2,), (2,), "VALID").prod()


# Each discards the logarithms or the roots of the negative elements.
DISCARDING = {
    "where": lambda x: jnp.where(x > 0, jnp.sqrt(x) * x[0], x**2).sum(),
    "nested": lambda x: jnp.where(x < 2, jnp.where(x > 0, jnp.log(x) ** 2, x), jnp.sqrt(x - 2)).sum(),
    "constant mask": lambda x: jnp.where(GOOD, jnp.sqrt(x), 0).mean(),
    "unrolled": lambda x: sum(jnp.where(good, jnp.sqrt(y), y) for good, y in zip(GOOD, x)),
    "select": lambda x: jnp.select([x > 2, x > 0], [jnp.sqrt(x - 2), x**1.5], x).sum(),
    "maximum": lambda x: jnp.sqrt(jnp.maximum(x, 0)).sum(),
    "relu": lambda x: (jax.nn.relu(x) ** 0.3).sum(),
    "clip": lambda x: jnp.arcsin(jnp.clip(x, -1, 1)).sum(),
    "reduce max": lambda x: jnp.max(jnp.cbrt(x * (x > 0)) * x[0] ** 2),
    "slice": lambda x: jnp.sqrt(x)[1::2].prod(),
    "gather": lambda x: (jnp.sqrt(x)[np.array([3, 1, 3])] ** 3).sum(),
    "run-time index": lambda x: (
        jnp.sqrt(x)[jnp.argmax(x)] + lax.dynamic_slice(jnp.sqrt(x), (jnp.argmin(x) + 1,), (1,))[0]
    ),
    "overwritten": lambda x: jnp.sqrt(x).at[::2].set(x[1]).prod(),
    "split": lambda x: jnp.split(jnp.sqrt(jnp.sort(x)), 2)[1].prod(),
    "tril": lambda x: jnp.tril(jnp.sqrt(jnp.sort(x)[:, None] - jnp.sort(x)), -1).sum(),
    "broadcast": lambda x: jnp.where(x > 0, (jnp.sqrt(x)[:, None] * MATRIX * x).sum(1), 0).sum(),
    "rows of a product": lambda x: jnp.where(
        x[:, None] > 0, jnp.tanh(jnp.sqrt(x[:, None] * abs(MATRIX)) @ (MATRIX * x)), 0
    ).sum(),
    "corner of a product": lambda x: (jnp.sqrt(x[:, None] * abs(MATRIX)) @ jnp.sqrt(x * abs(MATRIX)))[1, 3],
    "convolution": lambda x: jnp.convolve(jnp.sqrt(jnp.sort(x)), x[:2], "valid")[2],
    "scatter": lambda x: jnp.zeros(2).at[np.array([0, 1, 0, 1])].add(jnp.sqrt(x))[1],
    "cumsum": lambda x: jnp.cumsum(jnp.sqrt(-jnp.sort(-x)))[1],
    "pooling": pooled,
    "solve": lambda x: jnp.where(
        x > 0, jax.vmap(lambda y: jax.scipy.linalg.solve_triangular(jnp.eye(4) * jnp.sqrt(y), x).sum())(x), 0
    ).sum(),
    "complex": lambda x: jnp.where(x > 0, jnp.exp(1j * jnp.sqrt(x)), 0).real.sum(),
    "mask as a factor": lambda x: ((1 - jnp.eye(4)) * jnp.linalg.norm((x[:, None] - x)[..., None] * X, axis=-1)).sum(),
    "helpers": lambda x: jax.jit(lambda y, x: jnp.where(x > 0, y, 0).sum())(jax.jit(jnp.sqrt)(x), x),
    "checkpoint": lambda x: jnp.where(x > 0, jax.checkpoint(jnp.sqrt)(x), 0).sum(),
    "around a cond": lambda x: jnp.where(x > 0, lax.cond(x[0] < 0, jnp.sqrt, jnp.sin, x), 0).sum(),
    "inside a cond": lambda x: lax.cond(x[0] < 0, lambda y: y[1], jnp.sum, jnp.sqrt(x)),
    "around a scan": lambda x: jnp.where(x > 0, lax.map(jnp.sqrt, x), 0).sum(),
    "around a loop": lambda x: lax.fori_loop(0, 2, lambda _, y: jnp.sqrt(y) * x, x)[1],
    "inside a loop": lambda x: (lambda y: lax.fori_loop(0, 2, lambda i, total: total * y[2 * i + 1], 1.0))(jnp.sqrt(x)),
    "rows": scan_rows,
    "last carry": discarded_carry,
}


@pytest.mark.parametrize("name", DISCARDING)
def test_derivatives_of_every_kind(name):
    f = DISCARDING[name]

    def derivatives(x):
        return jax.grad(f)(x), jax.jacfwd(f)(x), jax.vmap(jax.grad(f))(jnp.stack([x, x]))[1], jax.hessian(f)(x)

    *gradients, hessian = mended(derivatives, X)(X)
    assert_close(list(map(np.float64, gradients)), [differences(f, X)] * 3, 1e-4)
    with jax.enable_x64(True):
        steps = 1e-4 * np.eye(4)
        curvature = np.stack([differences(f, X + h, 1e-4) - differences(f, X - h, 1e-4) for h in steps]) / 2e-4
    assert_close(np.float64(hessian), curvature, 1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_mends_and_lists(target):
    def loss(x):
        return DISCARDING["corner of a product"](x) + discarded_carry(x) + DISCARDING["scatter"](x) + pooled(x)

    program = mended(jax.grad(loss), X, target=target)
    assert_close(np.float64(program(X)), differences(loss, X), 1e-4)
    assert program.check(X)
    assert any(f"{__file__}:{pooled.__code__.co_firstlineno + 1}: 0 * nan -> 0" in line for line in program.rewrites)


@pytest.mark.parametrize("is_given", [True, False])
def test_padding_in_the_data(is_given):
    def loss(w, features, observed, valid):
        valid = valid if is_given else ~jnp.isnan(observed)
        return jnp.where(valid, (jnp.tanh(features @ w) @ w[0] - observed) ** 2, 0).sum()

    features, observed = normal(4, 4, seed=1), np.where(GOOD, X, np.nan)
    padded = np.where(GOOD[:, None], features, np.inf)
    want = jax.grad(loss)(MATRIX, features[GOOD], observed[GOOD], GOOD[GOOD])
    assert_close(mended(jax.grad(loss), MATRIX, padded, observed, GOOD)(MATRIX, padded, observed, GOOD), want)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: jnp.cos(jnp.sqrt(x)), 0.0),
        (lambda x: jnp.sqrt(x) * jnp.sin(jnp.sqrt(x)), 0.0),
        (lambda x: jnp.where(x < 0, jnp.sqrt(x), x), -1.0),
        (lambda x: jnp.where(x < 1, jnp.cos(jnp.sqrt(x)), 0), 0.0),
        (lambda x: jnp.cbrt(x * x * x), 0.0),
        (lambda w: jax.grad(lambda x: w * jnp.cos(jnp.sqrt(x)))(0.0), 1.0),
    ],
)
def test_a_zero_that_is_only_a_value_stays_nan(f, x):
    for derivative in (jax.grad, jax.jacfwd):
        assert np.isnan(mended(derivative(f), x)(x))


class Block(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(9, 8)(tokens)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.Dense(9)(nn.gelu(nn.Dense(8)(nn.relu(nn.LayerNorm()(x)))))


def test_a_transformer_needs_no_guard():
    tokens = np.arange(8).reshape(2, 4)

    def loss(params, tokens, counts):
        chances = jnp.take_along_axis(nn.log_softmax(Block().apply(params, tokens)), tokens[..., None], -1)
        return jnp.where(counts, chances[..., 0], 0).mean()

    arguments = Block().init(jax.random.key(0), tokens), tokens, tokens > 2
    program = mended(jax.grad(loss), *arguments)
    assert program.rewrites == ()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.where(x > 0, x**2, 3 * x),
        lambda x: jnp.tanh(jnp.maximum(x @ MATRIX, 0) @ MATRIX)[:2],
        lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0),
        lambda x: jnp.where(x > 1, jnp.log(x * x + 2) / jnp.sqrt(abs(x) + 2), jnp.exp(jnp.minimum(x, 1))),
        lambda x: jnp.clip(jax.nn.softmax(x), 0.1, 0.9) * x.max(),
    ],
)
def test_no_guard_where_no_nan_can_reach(f):
    gradient = jax.grad(lambda x: f(x).sum())
    program = mended(gradient, X)
    assert program.rewrites == ()
    assert program.source == jaxtrans.transpile(gradient, X, target="numpy").source


def random_masked_function(seed):
    """Steps that make NaN or inf for some elements, among steps that may discard them."""
    choose = random.Random(seed)
    # A bare `log` would not do: JAX gives it a finite slope where it has no value.
    spoilers = [jnp.sqrt, jnp.arcsin, jnp.arccos, lambda y: y**1.5, lambda y: jnp.sqrt(1 - y * y)]
    spoilers.append(lambda y: jnp.log(jnp.sqrt(y)))
    places = choose.sample(range(4), 4)

    def step(x, y):
        spoil, is_kept, order = choose.choice(spoilers), (y > 0.05) & (y < 0.95), jnp.array(places)
        return choose.choice(
            [
                lambda: jnp.where(is_kept, spoil(y), x / 3),
                lambda: jnp.where(is_kept, jnp.tanh(spoil(y)[:, None] * MATRIX @ x), y),
                lambda: jnp.where(is_kept[order], spoil(y)[order] * x, jnp.sin(y)),
                lambda: jnp.where(is_kept, lax.map(spoil, y), 0.5) + x / 9,
                lambda: jnp.where(is_kept, lax.cond(x[0] > 0, spoil, jnp.cos, y), x),
                lambda: jnp.where(is_kept, lax.fori_loop(0, 2, lambda _, z: z * spoil(y), x), x / 2),
                lambda: jnp.sqrt(jnp.clip(y, 0, 2)) + x / 5,
                lambda: jnp.sin(MATRIX @ y),
                lambda: spoil(y).at[order[:2]].set(x[:2]),
                lambda: jnp.cumsum(spoil(y))[places[0]] * x,
            ]
        )()

    state = choose.getstate()

    def function(x):
        choose.setstate(state)
        y = x
        for _ in range(3):
            y = step(x, y)
        return y[jnp.array(places[:3])] @ X[:3]

    return function


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXTRANS_EXAMPLES", 25))))
def test_random_masked_programs_agree_with_differences(seed):
    f = jax.jit(random_masked_function(seed))
    program = mended(lambda x: (jax.grad(f)(x), jax.jacfwd(f)(x)), X)
    for x in np.random.default_rng(seed).uniform(-0.5, 1.3, (6, 4)).astype(np.float32):
        want = differences(f, x)
        for got in program(x):
            if np.isfinite(want).all():
                assert_close(np.float64(got), want, 2e-3)
            else:
                assert not np.isfinite(got).all(), "a value was invented"

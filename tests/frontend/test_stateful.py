"""Functions that change their arguments, or keep Python's numbers static, as Flax NNX and Equinox do."""

import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support.agreement import assert_close, normal

from jaxtrans import TranspileError, UnsupportedError, transpile

X, Y = normal(8, 3), normal(8, 2, seed=1)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))


def training(nnx):
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    return step, model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


@pytest.mark.parametrize("is_jitted", [True, False])
def test_a_step_that_would_lose_its_update_is_refused(nnx, is_jitted):
    step, model, optimizer = training(nnx)
    with pytest.raises(UnsupportedError, match=r"changes model.*in place.*Return what it changes"):
        transpile(nnx.jit(step) if is_jitted else step, model, optimizer, X, Y, target="numpy")


def test_a_step_that_returns_its_update_trains(nnx):
    step, model, optimizer = training(nnx)
    program = transpile(lambda m, o, x, y: (nnx.jit(step)(m, o, x, y), m, o), model, optimizer, X, Y, target="numpy")
    state = nnx.clone((model, optimizer))
    for _ in range(3):
        loss, *state = program(*state, X, Y)
        assert_close(loss, step(model, optimizer, X, Y))


def test_a_model_that_nnx_jit_hands_back_unchanged_is_no_change(nnx):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    with warnings.catch_warnings(action="error"):
        program = transpile(nnx.jit(lambda model, x: model(x)), model, X, target="numpy")
    assert_close(program(model, X), model(X))


def test_a_closed_over_model_in_training_mode_gets_a_hint(nnx):
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(TranspileError, match=r"model\.eval\(\)"):
        transpile(lambda x: model(x), X)


def test_a_change_that_jit_would_drop_too_is_a_warning():
    def count(state, x):
        state["calls"] = state["calls"] + 1
        return 2 * x

    with pytest.warns(UserWarning, match=r"changes state\['calls'\] in place"):
        program = transpile(count, {"calls": 0}, X, target="numpy")
    assert_close(program({"calls": 0}, X), 2 * X)


class Noisy(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    scale: float

    def __call__(self, x, key):
        return self.scale * self.dropout(self.linear(x), key=key)


@pytest.mark.parametrize("wrap", [eqx.filter_jit, lambda step: step])
def test_equinox_keeps_the_floats_of_a_model_static(wrap):
    model, optimizer = Noisy(eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.1), 2.0), optax.adam(0.1)

    def step(model, state, x, key):
        grads = eqx.filter_grad(lambda model: jnp.sum(model(x, key) ** 2))(model)
        updates, state = optimizer.update(grads, state)
        return eqx.apply_updates(model, updates), state

    arguments = model, optimizer.init(eqx.filter(model, eqx.is_array)), X[0], jax.random.key(1)
    got, want = transpile(wrap(step), *arguments, target="numpy")(*arguments), step(*arguments)
    assert_close(*(eqx.filter(result, eqx.is_array) for result in (got, want)))
    assert (got[0].scale, got[0].dropout.p) == (2.0, 0.1)

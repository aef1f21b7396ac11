"""Compiled programs inside JAX."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close, normal

from jaxtrans import ArgumentError, UnsupportedError, transpile


def embedded(function, *arguments, **keywords):
    return transpile(function, *arguments, target="cpp", **keywords).as_jax()


def decay(rates, start, steps):
    def step(state, _):
        state = state - 0.1 * rates["linear"] * state + rates["drift"] * state * state
        return state, state.sum()

    final, totals = jax.lax.scan(step, start, length=5)
    return {"final": final, "steps": steps + 5, "totals": totals}


RATES, START, STEPS = {"linear": normal(3), "drift": np.float32(0.05)}, normal(3, seed=1), np.int32(2)


@functools.cache
def compiled_decay():
    return embedded(decay, RATES, START, STEPS)


def loss_of(function):
    def loss(rates, start):
        result = function(rates, start, STEPS)
        return jnp.sum(result["final"] ** 2) + result["totals"][2]

    return loss


def assert_same_under(transformation, *arguments):
    assert_close(transformation(compiled_decay())(*arguments), jax.jit(transformation(decay))(*arguments))


def test_runs_eagerly_and_under_jit_without_a_python_callback():
    assert_same_under(lambda f: f, RATES, START, STEPS)
    assert_same_under(jax.jit, RATES, START, STEPS)
    text = jax.jit(compiled_decay()).lower(RATES, START, STEPS).as_text()
    assert "jaxtrans_call" in text
    assert "callback" not in text
    assert "while" not in text


def test_nested_vmap_is_one_call():
    def nested(f):
        inner = jax.vmap(f, ({"linear": 1, "drift": None}, None, None))
        return jax.jit(jax.vmap(inner, ({"linear": None, "drift": 0}, 0, None)))

    arguments = ({"linear": normal(3, 4), "drift": 0.1 * normal(2)}, normal(2, 3, seed=2), STEPS)
    assert_same_under(nested, *arguments)
    assert nested(compiled_decay()).lower(*arguments).as_text().count("custom_call") == 1


@pytest.mark.parametrize("size", [0, 1])
def test_vmap_over_few_items(size):
    assert_same_under(lambda f: jax.vmap(f, (None, 0, None)), RATES, normal(size, 3), STEPS)


def test_gradient_is_compiled_too():
    def gradient(f):
        return jax.jit(jax.value_and_grad(loss_of(f), (0, 1)))

    assert_same_under(gradient, RATES, START)
    assert_same_under(lambda f: jax.grad(loss_of(f), (0, 1)), RATES, START)
    assert "while" not in gradient(compiled_decay()).lower(RATES, START).as_text()


def test_gradient_of_vmap_sums_over_shared_arguments():
    def gradient(f):
        return jax.grad(lambda rates, starts: jax.vmap(loss_of(f), (None, 0))(rates, starts).sum(), (0, 1))

    assert_same_under(gradient, RATES, normal(4, 3))
    assert_same_under(lambda f: jax.vmap(jax.grad(loss_of(f), (0, 1)), (None, 0)), RATES, normal(4, 3))


def test_gradient_inside_a_checkpointed_scan():
    def gradient(f):
        def total(rates, start):
            step = jax.checkpoint(lambda state, _: (0.5 * f(rates, state, STEPS)["final"], None))
            return jax.lax.scan(step, start, length=2)[0].sum()

        return jax.grad(total, (0, 1))

    assert_same_under(gradient, RATES, START)


def test_gradient_through_shard_map_sums_over_devices():
    mesh, specs = jax.sharding.Mesh(jax.devices()[:2], ("i",)), (jax.P(), jax.P("i"))

    def gradient(f):
        def total(rates, start):
            return jax.lax.psum(loss_of(f)(rates, start), "i")

        return jax.jit(jax.grad(jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=jax.P()), (0, 1)))

    assert_same_under(gradient, RATES, normal(3 * mesh.size))


def test_linear_transpose():
    function = embedded(lambda x: 2 * x[::-1], START)
    assert_close(jax.linear_transpose(function, START)(START), (2 * START[::-1],))


def test_forward_and_second_derivatives():
    def cubic(x):
        return jnp.sum(x**3) * x[0]

    assert_close(jax.jit(jax.hessian(embedded(cubic, START)))(START), jax.jit(jax.hessian(cubic))(START))


def test_custom_vjp_is_kept():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    assert jax.grad(embedded(lambda x: 5 * clipped(x), 0.0))(2.0) == 1


def test_symbolic_sizes_with_weights():
    table = normal(130, 130)

    def project(x):
        return jnp.repeat(x @ table, 2, axis=0)[:, 0] / x.shape[0]

    function = embedded(project, jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 130"), np.float32))
    for x in (normal(1, 130), normal(7, 130)):
        got, want = (jax.jit(jax.value_and_grad(lambda x, f=f: jnp.sum(f(x) ** 2)))(x) for f in (function, project))
        assert_close(got, want, 1e-4)
    with pytest.raises(ArgumentError, match=r"f32\[batch,130\]"):
        jax.jit(function)(normal(2, 3))


def test_keys_and_float64():
    def noisy(key, scale):
        return jax.random.wrap_key_data(jax.random.key_data(key)[::-1]), scale * jax.random.key_data(key)[1] + 1e-12

    with jax.enable_x64(True):
        function, key = embedded(noisy, jax.random.key(0), 0.0), jax.random.key(3)
        new_key, value = jax.jit(function)(key, 1.0)
        assert (new_key == noisy(key, 1.0)[0], value) == (True, 3 + 1e-12)
        assert jax.grad(lambda scale: function(key, scale)[1])(1.0) == 3


def test_failed_check_raises_its_message():
    function = jax.jit(jax.vmap(embedded(lambda x: eqx.error_if(x, x < 0, "x is negative") + 1, 0.0)))
    np.testing.assert_array_equal(function(np.float32([1, 2])), [2, 3])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="x is negative"):
        function(np.float32([1, -2])).block_until_ready()


def test_refusals():
    with pytest.raises(UnsupportedError, match="cpp target"):
        transpile(jnp.sin, 0.0, target="numpy").as_jax()
    with pytest.raises(UnsupportedError, match="passes"):
        jax.grad(embedded(lambda x: x + x, 0.0, passes=[lambda module: module]))(1.0)

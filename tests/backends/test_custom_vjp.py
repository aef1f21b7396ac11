"""The python target's option `custom_vjp`: an edited backward pass goes back into JAX."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close, normal

import jaxtrans

PARAMS = {"w": normal(3, 4), "b": normal(4, seed=1), "count": np.int32(2)}


def loss(params, x):
    h = x @ params["w"] + params["b"]
    return jnp.where(h > 0, jnp.sqrt(h), h * params["count"]).mean()


def wired(f, *args, **keywords):
    return jaxtrans.transpile(f, *args, options={"custom_vjp": True}, **keywords)


def gradient(f):
    return jax.grad(f, (0, 1), allow_int=True)


@pytest.mark.parametrize("rows", [5, *jax.export.symbolic_shape("n")])
def test_a_stabilized_backward_pass_is_used_under_jit_and_vmap(rows):
    def mended(params, x):
        h = x @ params["w"] + params["b"]
        return jnp.where(h > 0, jnp.sqrt(jnp.where(h > 0, h, 1)), h * 2).mean()

    program, x = wired(loss, PARAMS, jax.ShapeDtypeStruct((rows, 3), np.float32), stabilize=True), normal(5, 3)
    assert all(text in program.source for text in ("def loss_forward(params, x)", "def loss_backward(", ".defvjp("))
    assert program.rewrites and np.isnan(gradient(loss)(PARAMS, x)[1]).any()
    assert_close(jax.jit(gradient(program))(PARAMS, x), gradient(mended)(PARAMS, x))
    batch = normal(2, 5, 3)
    assert_close(*(jax.vmap(jax.grad(f, 1), (None, 0))(PARAMS, batch) for f in (program, mended)))
    assert program.check(PARAMS, x).repairs


def test_an_edit_of_the_backward_pass_is_run_and_verified(tmp_path):
    program = wired(lambda x: jnp.sin(x).sum(), normal(3), name="f")
    path = program.save(tmp_path)
    assert program.verify(path)
    path.write_text(program.source.replace("jnp.cos(x)", "2 * jnp.cos(x)"))
    assert_close(jax.grad(runpy.run_path(str(path))["f"])(normal(3)), 2 * np.cos(normal(3)))
    assert "with its backward pass, as result[1]: differs" in program.verify(path).message


def test_trees_loops_and_results_that_are_not_floats():
    def model(layers, x, key):
        for w, b in layers:
            x = jnp.tanh(x @ w + b) * np.float32([1, 2, 3])
        x, _ = jax.lax.scan(lambda c, row: (jnp.sin(c) * row, None), x[0], x + jax.random.normal(key, x.shape))
        return {"y": x, "best": x.argmax()}

    layers = [(normal(3, 3, seed=k), normal(3, seed=k)) for k in range(6)]
    program = wired(model, layers, normal(2, 3), jax.random.key(0))
    assert "for i in reversed(" in program.source and program.check(layers, normal(2, 3), jax.random.key(1))


def test_what_it_cannot_be_combined_with():
    with pytest.raises(jaxtrans.TranspileError, match="needs floats"):
        wired(lambda k: k + 1, 1)
    with pytest.raises(jaxtrans.TranspileError, match="cannot be combined with passes"):
        wired(jnp.sin, 1.0, passes=[lambda module: module])

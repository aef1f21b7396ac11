"""A shrunk program is small, still fails, and runs by itself."""

import ast
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import normal

import jaxtrans
from jaxtrans.cli import main
from jaxtrans.shrinking.predicates import jit_differs, raises

STEPS = [jnp.tanh, lambda x: x * 0.9, lambda x: x + x[::-1], jnp.sin, lambda x: x - x.mean(), jax.nn.softplus]


def statements(small):
    functions = [node for node in ast.parse(small.source).body if isinstance(node, ast.FunctionDef)]
    return sum(isinstance(node, ast.stmt) for function in functions for node in ast.walk(function)) - len(functions)


def buried(fault, count, seed=0):
    def f(x):
        for place, step in enumerate(random.Random(seed).choices(STEPS, k=count)):
            x = step(fault(x) if place == count // 2 else x)
        return x.sum(), x

    return f


@pytest.mark.parametrize("seed", range(3))
def test_a_nan_in_the_middle_of_a_long_program(seed):
    small = jaxtrans.shrink(buried(lambda x: jnp.log(x - x[3] - 0.1), 300, seed), normal(12, 6))
    assert statements(small) <= 8 and "jnp.log" in small.source
    assert all(np.isfinite(x).all() and x.size == 1 for x in small.args)
    assert np.isnan(small.function(*small.args)).any()


def test_the_script_runs_alone_and_an_edit_is_kept(tmp_path):
    def loss(params, key):
        hidden = jnp.tanh(params["w"] @ jax.random.normal(key, (5,)))
        return jnp.where(hidden > 0, jnp.sqrt(hidden), 0).sum()

    small = jaxtrans.shrink(jax.grad(loss), {"w": normal(4, 5)}, jax.random.key(0))
    path = small.save(tmp_path / "bug.py")
    assert "jaxtrans" not in small.source and f"jax {jax.__version__}" in small.source
    assert "nan" in subprocess.check_output([sys.executable, path], text=True)
    path.write_text("# mine")
    with pytest.raises(jaxtrans.TranspileError, match="not replacing"):
        small.save(path)


def decay(x):
    return jnp.sqrt(x - 0.5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.scan(lambda c, row: (decay(c + row), c), x[0], jnp.zeros((100, 3)) + x / 99, reverse=True),
        lambda x: lax.while_loop(lambda s: s[0] < 40, lambda s: (s[0] + 1, decay(s[1])), (0, x))[1],
        lambda x: lax.cond(x[0, 0] > 0, jax.jit(lambda x: jax.checkpoint(decay)(x - 9)), jnp.sin, x),
    ],
)
def test_loops_branches_and_calls_are_opened(f):
    small = jaxtrans.shrink(f, np.float32([[3, 2, 1]]))
    assert "jnp.sqrt(x)" in small.source and "lax." not in small.source


def test_an_inf_that_is_meant_is_not_the_fault():
    def f(x):
        weights = jax.nn.softmax(x + jnp.where(jnp.arange(4) < 2, 0, -jnp.inf))
        return 1 / weights[3]

    assert "/" in jaxtrans.shrink(f, normal(4)).source.partition("return")[2].splitlines()[0]


@pytest.mark.slow
def test_a_fault_of_the_compiler():
    """Where this JAX compiles it correctly, a failure that depends on the same ops stands in."""

    def f(x):
        for k in range(50):
            x = (x + k) ^ 5
        y = 2 * x
        z = jnp.sort(y.at[1:].set(y[:-1]).reshape(1, 300, -1))
        for k in range(50):
            z = (z - k) ^ 3
        return z

    def has_the_ops(g, *args):
        return all(name in str(jax.make_jaxpr(g)(*args)) for name in ("mul", "scatter", "reshape"))

    x = jnp.arange(21000, dtype=np.int32).reshape(300, 70)
    fails = jit_differs if jit_differs(f, x) else has_the_ops
    small = jaxtrans.shrink(f, x, fails=fails)
    assert fails(small.function, *small.args) and statements(small) <= 12 and len(small.source) < 2000


def test_ops_and_inner_jits_stay_if_the_failure_needs_them():
    @jax.jit
    def inner(x):
        return x * 1.0 + jnp.sin(x)

    def fails(g, *args):
        calls = [eqn for eqn in jax.make_jaxpr(g)(*args).eqns if eqn.primitive.name == "jit"]
        return any("mul" in str(eqn.params["jaxpr"]) for eqn in calls)

    small = jaxtrans.shrink(lambda x: jnp.cos(inner(jnp.exp(x))), normal(3), fails=fails)
    assert "jax.jit(inner)" in small.source and "jnp.cos(x" not in small.source and fails(small.function, *small.args)


def test_an_error_at_run_time():
    eqx = pytest.importorskip("equinox")
    f = buried(lambda x: eqx.error_if(x, x.max() > -9, "too large"), 10)
    small = jaxtrans.shrink(f, normal(3), fails=raises(f, normal(3)))
    assert "= jnp.tanh" not in small.source
    with pytest.raises(Exception, match="too large"):
        jax.block_until_ready(jax.jit(small.function)(*small.args))


def test_an_interrupt_keeps_the_best_so_far():
    calls = iter(range(99))

    def fails(g, *args):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return any(np.isnan(y).any() for y in jax.tree.leaves(g(*args)))

    small = jaxtrans.shrink(buried(lambda x: jnp.log(x - 9), 200), normal(5), fails=fails)
    assert fails(small.function, *small.args) and 4 < statements(small) < 100


def test_bad_input():
    with pytest.raises(jaxtrans.TranspileError, match="does not fail"):
        jaxtrans.shrink(jnp.sin, 1.0)
    with pytest.raises(jaxtrans.TranspileError, match="only a type was given for x"):
        jaxtrans.shrink(decay, jax.ShapeDtypeStruct((), np.float32))


def test_the_command_finds_an_input_and_shows_progress(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "buggy.py").write_text("import jax.numpy as jnp\nf = lambda x: jnp.sin(jnp.log(jnp.tanh(x) * 2)).sum()")
    assert main(["buggy.py", "--arg", "f32[5]", "--shrink"]) == 0
    out, err = capfd.readouterr()
    assert "return jnp.log(x)" in out and "1 left" in err
    assert main(["buggy.py", "--arg", "0.5", "--shrink", "target", "--target", "numpy"]) == 2
    assert "does not fail" in capfd.readouterr().err

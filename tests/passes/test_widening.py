"""`widen=True` makes the examples right, with as little as it can in float64."""

import os
import random
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from support.agreement import TARGETS, assert_close, normal
from support.slopes import differences

import jaxtrans
from jaxtrans.check.recording import record
from jaxtrans.passes.widening import widened

SMALL = np.float32([0.002, 0.01, 0.5])
WEIGHTS = normal(3, 40)


def ratio(x):
    return (1 - jnp.cos(x)) / x**2


def network(x):
    features = ratio(x)
    return jnp.sum(jnp.tanh(features @ WEIGHTS))


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_formula_is_widened(target):
    program = jaxtrans.transpile(jax.grad(network), SMALL, target=target, widen=True)
    assert_close(program(SMALL), np.float32(differences(network, SMALL, 1e-3)), 1e-3, 0)
    assert program.rewrites == (f"{__file__}:{ratio.__code__.co_firstlineno + 1}: float64, in (1 - jnp.cos(x)) / x**2",)
    assert program.check().status == "agrees"


def test_a_right_program_is_left_alone():
    programs = [jaxtrans.transpile(jax.grad(network), SMALL + 1, widen=widen) for widen in (False, True)]
    assert (programs[1].source, programs[1].rewrites) == (programs[0].source, ())


def test_emitted_jax_needs_no_x64_mode():
    namespace = {}
    exec(jaxtrans.transpile(ratio, SMALL, widen=True).source, namespace)
    for function in (namespace["ratio"], jax.jit(namespace["ratio"])):
        assert_close(function(SMALL), np.float32(ratio_exactly(SMALL)))
    assert_close(jax.grad(lambda x: namespace["ratio"](x)[2])(SMALL), jax.grad(lambda x: ratio(x)[2])(SMALL), 1e-4)


def ratio_exactly(x):
    return 2 * np.sin(np.float64(x) / 2) ** 2 / np.float64(x) ** 2


def test_a_custom_vjp_gets_a_wide_backward_pass():
    program = jaxtrans.transpile(ratio, SMALL, widen=True, options={"custom_vjp": True})
    assert_close(jax.grad(lambda x: program(x)[0])(SMALL)[0], -SMALL[0] / 12, 1e-3, 0)


def test_a_carry_stays_wide_through_loops_and_branches():
    def f(rate):
        def step(belief, k):
            return lax.cond(k % 2 == 0, lambda: belief * jnp.exp(-rate), lambda: belief[::-1]), None

        return jnp.log(lax.scan(step, jnp.ones(2), jnp.arange(400))[0]).sum()

    program = jaxtrans.transpile(jax.value_and_grad(f), 1.0, target="numpy", widen=True)
    assert_close(program(1.0), (np.float32(-400), np.float32(-400)))


def test_constants_get_back_their_digits():
    program = jaxtrans.transpile(lambda x: (jnp.sqrt(0.01 + x) - 0.1) / x, 1e-9, target="numpy", widen=True)
    assert_close(program(1e-9), np.float32(5))


@pytest.mark.parametrize(
    ("f", "x", "true"),
    [
        (lambda t: 1 - 0.99999999**t, 1e8, 1 - np.exp(-1)),
        (lambda r: jnp.maximum(1e-77 / r**6, 0.0), 3e-10, 1e-77 / 3e-10**6),
        (lambda p: jnp.log(1 - jnp.clip(p, 1e-9, 1 - 1e-9)), 1, np.log(1e-9)),
        (lambda x: 1 - jnp.cos(x) - x * x / 2, 1e-3, -1e-12 / 24),
    ],
)
def test_what_float32_rounds_to_nothing(f, x, true):
    x = np.float32(x)
    assert jaxtrans.transpile(f, x, target="numpy", widen=True)(x) == pytest.approx(true, rel=1e-3, abs=0)


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_a_special_function_far_in_its_tail(target):
    def tail(x):
        return jnp.log(jax.scipy.special.ndtr(x))

    true = mpmath.npdf(-18) / mpmath.ncdf(-18)
    assert jaxtrans.transpile(jax.grad(tail), -18.0, target=target, widen=True)(-18.0) == pytest.approx(
        float(true), 1e-4
    )
    assert "float64" not in jaxtrans.transpile(tail, -1.0, target=target, widen=True).source


def test_an_argument_that_equals_a_constant_stays_equal():
    x = np.float32([0.1, 0.0999999])
    assert jaxtrans.transpile(lambda x: jnp.sqrt(0.1 - x), x, target="numpy", widen=True)(x)[0] == 0


def test_a_loop_that_float64_would_run_once_more():
    def grown(y):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 0.1, s[1] * 1.1), (y * 0, y))[1]

    assert jaxtrans.transpile(grown, 1.0, target="numpy", widen=True)(1.0) == pytest.approx(1.1**10)


def test_random_numbers_stay_the_same():
    def f(key, x):
        return ratio(x) * jax.random.uniform(key, (3,))

    key = jax.random.key(1)
    for target in ("python", "numpy"):
        got = jaxtrans.transpile(f, key, SMALL, target=target, widen=True)(key, SMALL)
        assert_close(got, np.float32(ratio_exactly(SMALL) * np.asarray(jax.random.uniform(key, (3,)))))


def test_it_says_what_it_lacks():
    with pytest.raises(jaxtrans.TranspileError, match=r"takes values, but only a type was given for x"):
        jaxtrans.transpile(ratio, jax.ShapeDtypeStruct((), np.float32), widen=True)
    with pytest.raises(jaxtrans.TranspileError, match="float64 is not enough"):
        jaxtrans.transpile(ratio, 1e-9, widen=True)
    with pytest.warns(UserWarning, match="result has NaN with any number of digits"):
        jaxtrans.transpile(ratio, 0.0, widen=True)


def test_a_target_without_float64(monkeypatch):
    from jaxtrans_numpy import NumpyBackend

    monkeypatch.setattr(NumpyBackend, "supports", lambda _, op: not any(x.dtype.needs_x64 for x in op.inputs))
    with pytest.raises(jaxtrans.UnsupportedError, match=r"needs float64 .* and this target lacks it"):
        jaxtrans.transpile(ratio, SMALL, target="numpy", widen=True)


@pytest.mark.slow
def test_a_saved_folder_tests_the_true_values(tmp_path):
    program = jaxtrans.transpile(ratio, SMALL, target="cpp", widen=True)
    program.save(tmp_path)
    assert_close(jaxtrans.load(tmp_path)(SMALL), np.float32(ratio_exactly(SMALL)))
    assert_close(record(program._emitted.program).results, [np.float32(ratio_exactly(SMALL))])


@pytest.mark.slow
def test_the_derivative_of_compiled_code_is_widened_too():
    def f(x):
        return jnp.log(jnp.exp(-200 * x))

    program = jaxtrans.transpile(f, 1.0, target="cpp", widen=True)
    assert_close(jax.grad(program.as_jax())(1.0), np.float32(-200))


SMOOTH = ["m.sin(X)", "m.cos(X)", "m.exp(X)", "m.tanh(X)", "m.sqrt(1 + X * X)", "m.log(2 + m.sin(X))", "0.1 * X * X"]
LOSSY = [
    "(F(x + 0.001) - F(x - 0.001)) * 500",
    "(F(x) - F(0 * x)) / x",
    "(F(x) + F(-x) - 2 * F(0 * x)) / x",
    "F(x) + 1e4 - 1e4 * (1 + x)",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXTRANS_EXAMPLES", 8))))
def test_random_smooth_formulas_against_mpmath(seed):
    choose, inner = random.Random(seed), "X"
    for _ in range(2):
        inner = re.sub(r"\bX\b", f"({inner} + {choose.uniform(-1, 1):.2f})", choose.choice(SMOOTH))
    text = f"lambda x: (lambda F: {choose.choice(LOSSY)})(lambda X: {inner})"
    f, exact = eval(text, {"m": jnp}), eval(text, {"m": mpmath})
    x = np.float32([choose.uniform(1, 9) * 10**-k for k in (1, 2, 3)])
    program = jaxtrans.transpile(jax.vmap(jax.value_and_grad(f)), x, target="numpy", widen=True)
    with mpmath.workdps(50):
        points = [mpmath.mpf(float(each)) for each in x]
        true = np.float32(list(map(exact, points))), np.float32([mpmath.diff(exact, each) for each in points])
    assert_close(program(x), true, 2e-4, 0)


@pytest.mark.parametrize("seed", range(6))
def test_any_choice_of_ops_gives_a_valid_program(seed):
    def f(x):
        def step(state, row):
            state = lax.cond(row > 0.005, jax.nn.softplus, jnp.cumsum, state * row)
            return lax.while_loop(lambda y: y.sum() < 3, lambda y: y + jnp.sort(x), state), state.max()

        state, peaks = lax.scan(step, x, x)
        return state + lax.reduce(peaks, 0.0, lambda a, b: a + b + 0 * a, (0,)) + jnp.linalg.solve(jnp.diag(x), x)

    choose = random.Random(seed)
    chosen = {}
    passes = [lambda module: widened(module, lambda op: chosen.setdefault(op, choose.random() < 0.5))]
    program = jaxtrans.transpile(f, SMALL, target=TARGETS[seed % 2], passes=passes)
    assert "float64" in program.source
    assert_close(program(SMALL), f(SMALL))

"""The stabilizing rewrites, against mpmath, at inputs where the plain formulas overflow or cancel."""

import os

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agreement import assert_close

import jaxtrans
from jaxtrans import ir
from jaxtrans.frontend.tracing import trace
from jaxtrans.frontend.translate import translate
from jaxtrans.interpreter.evaluate import evaluate
from jaxtrans.passes.rewrites import listed
from jaxtrans.passes.stabilize import stabilize
from jaxtrans.simplify.simplifier import MaskKeeper

POINTS = np.float32([-200, -80, -20, -1e-3, 0, 1.5, 20, 100, 200])
TINY = np.float32([-1e-10, 1e-20, 3e-6, 0.25])
ROWS = np.float32([[100, 101, 99], [-200, -201, -203], [0.5, -1, 2], [150, 0, -150]])
WEIGHTS = np.float32([0.5, -2, 3])


@pytest.fixture(autouse=True)
def high_precision():
    with mp.workdps(250):
        yield


def stabilized(f, *args):
    """The rewritten function, and the lines that the user would see."""
    traced = trace(f, args)
    module, rewrites = stabilize(translate(traced.jaxpr, "f", traced.signature, builder=MaskKeeper))
    ir.verify(module)
    return (lambda *args: evaluate(module, *args)[0]), list(listed(rewrites))


def assert_stabilized(f, x, want, atol=1e-37):
    """`atol` only lets subnormals pass, unless the test gives another."""
    want = np.array(want, float)
    assert not np.isnan(want).any()
    assert_close(np.float64(stabilized(f, x)[0](x)), want, 3e-6, atol)


def exact(function, points, order=0):
    return [mp.diff(function, mp.mpf(float(x)), order, h=mp.mpf(10) ** -30) for x in points]


def softplus(x, m=jnp):
    return m.log(1 + m.exp(x))


def sigmoid(x, m=jnp):
    return 1 / (1 + m.exp(-x))


def softmax(x):
    return jnp.exp(x) / jnp.sum(jnp.exp(x), axis=-1, keepdims=True)


def scanned(f):
    return lambda xs: jax.lax.scan(lambda total, x: (total + f(x), None), 0.0, xs)[0]


SCALAR = {
    "softplus": softplus,
    "commuted": lambda x, m=jnp: m.log(m.exp(x) + 1),
    "log1p": lambda x, m=jnp: m.log1p(m.exp(x)),
    "scaled": lambda x, m=jnp: 3 * m.log(1 + m.exp(-0.5 * x)),
    "sigmoid": sigmoid,
    "power": lambda x, m=jnp: 2 * (m.exp(-x) + 1) ** -1,
    "float power": lambda x, m=jnp: (1 + m.exp(-x)) ** -1.0,
    "silu": lambda x, m=jnp: x / (1 + m.exp(-x)),
    "log sigmoid": lambda x, m=jnp: m.log(sigmoid(x, m)),
    "log complement": lambda x, m=jnp: m.log(1 - sigmoid(x, m)),
    "nested": lambda x, m=jnp: sigmoid(x, m) * softplus(-x, m),
}


@pytest.mark.parametrize("name", SCALAR)
def test_value_and_gradient(name):
    f = SCALAR[name]
    assert_stabilized(f, POINTS, exact(lambda x: f(x, mp), POINTS))
    assert_stabilized(jax.vmap(jax.grad(f)), POINTS, exact(lambda x: f(x, mp), POINTS, 1))


@pytest.mark.parametrize("f", [softplus, sigmoid])
def test_forward_mode_and_second_derivative(f):
    assert_stabilized(jax.vmap(jax.jacfwd(f)), POINTS, exact(lambda x: f(x, mp), POINTS, 1))
    # The second derivative is a difference of terms that are at most 1.
    assert_stabilized(jax.vmap(jax.grad(jax.grad(f))), POINTS, exact(lambda x: f(x, mp), POINTS, 2), atol=2e-7)


def test_the_softplus_gradient_is_mended_and_listed():
    mended, lines = stabilized(jax.grad(softplus), 1.0)
    assert np.isnan(jax.grad(softplus)(100.0))
    assert (mended(100.0), mended(-200.0)) == (1, 0)
    place = f"{__file__}:{softplus.__code__.co_firstlineno + 1}"
    assert lines == [f"{place}: exp(x) / (1 + exp(x)) -> sigmoid(x), in the gradient of m.exp(x)"]


@pytest.mark.parametrize("target", ["python", "numpy", "cpp"])
def test_every_target_emits_the_repair(target):
    program = jaxtrans.transpile(jax.value_and_grad(softplus), 1.0, target=target, stabilize=True)
    assert (program(100.0), program(-200.0)) == ((100, 1), (0, 0))
    (of_the_line,) = program.rewrites
    assert of_the_line.count("->") == 2
    assert program.check(100.0)


def test_jax_differentiates_the_rewritten_softplus_at_zero():
    mended, _ = stabilized(softplus, 1.0)
    assert (jax.grad(mended)(0.0), jax.grad(jax.grad(mended))(0.0)) == (0.5, 0.25)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, m=jnp: m.log(1 + x),
        lambda x, m=jnp: m.log(x + 1),
        lambda x, m=jnp: m.log(1 - x),
        lambda x, m=jnp: m.exp(x) - 1,
        lambda x, m=jnp: -1 + m.exp(x),
        lambda x, m=jnp: 1 - m.exp(x),
    ],
)
def test_cancellation(f):
    assert_stabilized(f, TINY, exact(lambda x: f(x, mp), TINY))


def exact_softmax(row):
    return [mp.exp(x) / mp.fsum(map(mp.exp, row)) for x in row]


def weighted(values):
    return mp.fdot(WEIGHTS.tolist(), values)


# Functions of one row, in JAX and in mpmath.
VECTOR = {
    "logsumexp": (lambda x: 2 * jnp.log(jnp.sum(jnp.exp(x))), lambda x: 2 * mp.log(mp.fsum(map(mp.exp, x)))),
    "logmeanexp": (lambda x: jnp.log(jnp.mean(jnp.exp(x))), lambda x: mp.log(mp.fsum(map(mp.exp, x)) / 3)),
    "softmax": (lambda x: softmax(x) @ WEIGHTS, lambda x: weighted(exact_softmax(x))),
    "average": (lambda x: jnp.sum(WEIGHTS * jnp.exp(x)) / jnp.exp(x).sum(), lambda x: weighted(exact_softmax(x))),
    "log softmax": (lambda x: jnp.log(softmax(x)) @ WEIGHTS, lambda x: weighted(map(mp.log, exact_softmax(x)))),
    "log nn.softmax": (
        lambda x: jnp.sum(WEIGHTS * jnp.log(jax.nn.softmax(x))),
        lambda x: weighted(map(mp.log, exact_softmax(x))),
    ),
    "picked after": (lambda x: jnp.log(softmax(x))[2], lambda x: mp.log(exact_softmax(x)[2])),
    "picked before": (lambda x: jnp.log(softmax(x)[2]), lambda x: mp.log(exact_softmax(x)[2])),
    "looked up": (lambda x: jnp.log(softmax(x)[jnp.argmin(x)]), lambda x: mp.log(min(exact_softmax(x)))),
}


def exact_gradient(f, row):
    return [exact(lambda t, k=k: f([*row[:k], t, *row[k + 1 :]]), [row[k]], 1)[0] for k in range(len(row))]


@pytest.mark.parametrize("name", VECTOR)
def test_sums_of_exponentials(name):
    f, reference = VECTOR[name]
    values, gradients = list(map(reference, ROWS.tolist())), [exact_gradient(reference, row) for row in ROWS.tolist()]
    # Weights of both signs cancel, so errors are relative to the weights.
    assert_stabilized(f, ROWS[0], values[0], atol=5e-7)
    assert_stabilized(jax.grad(f), ROWS[3], gradients[3], atol=5e-7)
    assert_stabilized(jax.vmap(f, in_axes=1), ROWS.T, values, atol=5e-7)
    assert_stabilized(jax.grad(lambda x: jax.vmap(f)(x).sum()), ROWS, gradients, atol=5e-7)


MIXING = np.float32([[0.2, 0, 0.8], [0.5, 0.5, 0], [0.1, 0.3, 0.6]])
LABELS = np.array([2, 0, 2])


def log_matrix_product(x):
    return jnp.log(jnp.exp(x[:, None] * np.float32([1, 0.9])).T @ jnp.exp(x[:, None] * np.float32([-0.8, 1])))


def in_a_branch_in_a_loop(x):
    return scanned(lambda y: jax.lax.cond(y > 90, lambda: softplus(y), lambda: jnp.log(1 - sigmoid(-y))))(x)


FORMULAS = {
    "constant": lambda x: jnp.log(2 + jnp.exp(x)),
    "two terms": lambda x: jnp.log(0.3 * jnp.exp(x[0]) + 0.7 * jnp.exp(x[1]) + jnp.exp(x[2] / 2)),
    "weights": lambda x: jnp.log(jnp.sum(MIXING[0] * jnp.exp(x))),
    "varying weights": lambda x: jnp.log(jnp.sum(jax.nn.softmax(x / 100) * jnp.exp(x))),
    "floor": lambda x: jnp.log(jnp.exp(x).mean() + 1e-30),
    "vector product": lambda x: jnp.log(MIXING @ jnp.exp(x)),
    "matrix product": lambda x: jnp.log(jnp.exp(jnp.stack([x, x[::-1] / 2 + x.mean() / 2])) @ MIXING.T),
    "weights of a product": lambda x: jnp.log((MIXING + jnp.sin(x) ** 2) @ jnp.exp(jnp.stack([x, 1.1 * x], 1))),
    "product of two": log_matrix_product,
    "attention": lambda x: (lambda e: e @ MIXING / e.sum(1, keepdims=True))(jnp.exp(x + x[:, None] / 9)),
    "selected": lambda x: jnp.log(jnp.where(MIXING > 0, jnp.exp(x), 0).sum(1)),
    "stacked": lambda x: jnp.log(jnp.stack([jnp.exp(x[0]), 2 * jnp.exp(x[1])]).sum()),
    "segments": lambda x: jnp.log(jax.ops.segment_sum(jnp.exp(x), np.array([1, 0, 1]), 2)),
    "running": lambda x: jnp.log(jnp.cumsum(jnp.exp(x))),
    "own numerator": lambda x: jnp.log(jnp.exp(x[1]) / jnp.exp(x).sum()),
    "labels": lambda x: jnp.log(jnp.take_along_axis(softmax(x * MIXING), LABELS[:, None], 1)),
    "one hot": lambda x: jnp.log((softmax(x) * jax.nn.one_hot(1, 3)).sum()),
    "log cosh": lambda x: jnp.log(jnp.cosh(x)),
    "log cosh by hand": lambda x: jnp.log((jnp.exp(x) + jnp.exp(-x)) / 2),
    "tanh": lambda x: (jnp.exp(x) - jnp.exp(-x)) / (jnp.exp(x) + jnp.exp(-x)) * x,
    "tanh of one exp": lambda x: (jnp.exp(2 * x) - 1) / (jnp.exp(2 * x) + 1) * x,
    "sinh by cosh": lambda x: jnp.sinh(x) / jnp.cosh(x) * x,
    "inverse softplus": lambda x: jnp.log(jnp.expm1(jnp.abs(x))),
    "planck": lambda x: x / (jnp.exp(x) - 1),
    "log1p of weights": lambda x: jnp.log1p(jnp.exp(x) @ MIXING[2]),
    "picked complement": lambda x: jnp.log(1 - sigmoid(x)[0]) + jnp.log(1 - jax.nn.sigmoid(x)[jnp.argmax(x)]),
    "other complement": lambda x: (lambda e: jnp.log(1 - e / (1 + e)))(jnp.exp(x)),
    "branch in a loop": in_a_branch_in_a_loop,
}
# These cancel in float64 too.
CANCELLING = {
    "picked complement": lambda x: -jax.nn.softplus(x[0]) - jax.nn.softplus(x.max()),
    "other complement": lambda x: -jax.nn.softplus(x),
    "branch in a loop": lambda x: jnp.where(x > 90, jax.nn.softplus(x), -jax.nn.softplus(-x)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_agree_with_float64(name):
    def everything(x, formulas=FORMULAS):
        def loss(x):
            return jnp.sum(formulas[name](x))

        return jnp.hstack([loss(x), jax.grad(loss)(x), jax.jacfwd(loss)(x)])

    mended = jax.jit(stabilized(everything, ROWS[0])[0])
    for x in (ROWS[0], ROWS[1] / 1.5, ROWS[2]):
        with jax.enable_x64(True):
            want = everything(np.float64(x), FORMULAS | CANCELLING)
        assert_close(np.float64(mended(x)), np.asarray(want), 5e-5)


def test_a_square_matrix_is_summed_along_the_right_axis():
    x = ROWS[:3]
    assert_stabilized(lambda x: jnp.exp(x) / jnp.exp(x).sum(0), x, np.transpose(list(map(exact_softmax, x.T.tolist()))))
    # Here each column is divided by the sum of a row, which is no softmax.
    x = np.float32([[100, 101], [103, 99]])
    assert_stabilized(
        lambda x: jnp.exp(x) / jnp.exp(x).sum(1), x, np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1)
    )


def test_a_change_of_dtype_inside_a_formula():
    def loss(x):
        return jnp.log(jnp.exp(x.astype(jnp.float16)).astype(jnp.float32).sum())

    x = np.float32([20, 21])
    assert_close(stabilized(jax.grad(loss), x)[0](x), jax.nn.softmax(x), 1e-3)


@pytest.mark.parametrize(
    ("f", "twin"),
    [
        (lambda x: jnp.linalg.norm(x) ** 2, lambda x: x @ x),
        (lambda x: (lambda n: 0.5 * n * n)(jnp.linalg.norm(x)), lambda x: 0.5 * x @ x),
        (
            lambda x: jnp.exp(-((jnp.linalg.norm(x[:, None] - x, axis=1, keepdims=True) / 2) ** 2)),
            lambda x: jnp.exp(-((x[:, None] - x) ** 2).sum(1) / 4),
        ),
        (lambda x: ((x @ x) ** 0.5) ** 4 + x, lambda x: (x @ x) ** 2 + x),
        (lambda x: jnp.sqrt(x) ** 2, lambda x: x),
        (scanned(lambda x: jnp.sqrt(x * x) ** 2 + x), lambda x: x * x + x),
    ],
)
def test_the_square_of_a_root(f, twin):
    for derivative in (jax.grad, jax.jacfwd):
        mended, _ = stabilized(derivative(lambda x: f(x).sum()), WEIGHTS)
        for x in (np.zeros(3, np.float32), abs(WEIGHTS)):
            assert_close(mended(x), jax.grad(lambda x: twin(x).sum())(x))


def test_a_root_gets_no_slope_where_it_has_none():
    assert np.isnan(stabilized(jax.grad(lambda x: jnp.sqrt(x) ** 2), 1.0)[0](-1.0))
    assert np.isnan(stabilized(jax.grad(lambda x: jnp.cos(jnp.sqrt(x))), 1.0)[0](0.0))


def test_masked_rows():
    x = np.float32([[-np.inf, -np.inf], [-np.inf, 300], [np.inf, 0]])
    np.testing.assert_array_equal(stabilized(lambda x: jnp.log(jnp.exp(x).sum(1)), x)[0](x), [-np.inf, 300, np.inf])


WRAPPERS = {
    "jit": lambda f: lambda xs: jax.jit(f)(xs).sum(),
    "nested jit": lambda f: lambda xs: jax.jit(lambda x: 1 * jax.jit(f)(x))(xs).sum(),
    "scan": scanned,
    "jit in scan": lambda f: scanned(jax.jit(f)),
    "scan in jit": lambda f: jax.jit(scanned(f)),
    "nested scan": lambda f: lambda xs: scanned(scanned(f))(xs.reshape(3, 3)),
    "fori_loop": lambda f: lambda xs: jax.lax.fori_loop(0, 9, lambda i, total: total + f(xs[i]), 0.0),
    "cond": lambda f: lambda xs: jax.lax.cond(xs[0] < 0, lambda: f(xs).sum(), lambda: jnp.sin(xs).sum()),
    "checkpoint": lambda f: lambda xs: jax.checkpoint(f)(xs).sum(),
}


@pytest.mark.parametrize("f", [softplus, sigmoid])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_gradient_through_control_flow(wrapper, f):
    assert_stabilized(jax.grad(WRAPPERS[wrapper](f)), POINTS, exact(lambda x: f(x, mp), POINTS, 1))


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log softmax"])
def test_gradient_of_sums_in_a_scan(name):
    f, reference = VECTOR[name]
    assert_stabilized(
        jax.grad(scanned(jax.jit(f))), ROWS, [exact_gradient(reference, x) for x in ROWS.tolist()], atol=5e-7
    )


@pytest.mark.parametrize(
    "f",
    [
        jax.nn.softmax,
        jax.nn.log_softmax,
        lambda x: jax.nn.logsumexp(jnp.outer(x, x) @ x + x),
        jax.nn.softplus,
        jax.nn.sigmoid,
        jax.nn.gelu,
        jax.nn.standardize,
        lambda x: jax.nn.silu(x) / jnp.sqrt(x @ x + 1),
        lambda x: (jnp.exp(x) + 1) * jnp.exp(-x * x) + jnp.log(x - 1),
        lambda x: jnp.log(jax.nn.softmax(x) + 1e-6),
    ],
)
def test_other_code_is_left_alone(f):
    assert stabilized(jax.value_and_grad(lambda x: jnp.sum(f(x) * x)), WEIGHTS)[1] == []


def test_a_softmax_of_nothing_has_no_slope():
    gradient = jax.grad(lambda x: jax.nn.softmax(x, where=x > 0) @ x)
    np.testing.assert_array_equal(stabilized(gradient, ROWS[0])[0](-np.ones(3, np.float32)), 0)


STEPS = [
    softplus,
    sigmoid,
    softmax,
    jnp.transpose,
    lambda x: jnp.log(softmax(x)),
    lambda x: x * sigmoid(x) + sigmoid(x.T),
    lambda x: jnp.exp(x) / (1 + jnp.exp(x)) - jnp.exp(x) / 9,
    lambda x: jnp.exp(x) / (1 + jnp.exp(x)).T,
    lambda x: x - jnp.log(jnp.exp(x).sum(0)),
    lambda x: jnp.exp(x) / jnp.exp(x).sum() + jnp.exp(x) / jnp.exp(x).sum(1),
    lambda x: (jnp.exp(x) * x).sum(0) / jnp.exp(x).sum(0) * x,
    lambda x: jnp.log(jnp.exp(x) @ (2 + jnp.sin(x))),
    lambda x: jnp.log(jnp.cumsum(jnp.cosh(x), 1)) / jnp.sqrt((x * x).sum(0)) ** 2,
    lambda x: jax.lax.cond(x[0, 0] > 0, sigmoid, lambda x: 3 * jnp.exp(x), x) / jnp.exp(x).sum(),
    lambda x: (jnp.exp(x) - 1) / (jnp.exp(x) + 1),
    lambda x: jnp.log(softmax(x)[jnp.array([0, 2, 2]), jnp.array([1, 0, 0])]) * x / 4,
]
DERIVATIVES = [jax.grad, jax.jacfwd, lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x.T,))[1]]


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("JAXTRANS_EXAMPLES", 12)), deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=2), st.sampled_from(DERIVATIVES))
def test_rewrites_keep_the_meaning(steps, derivative):
    def f(x):
        for step in steps:
            x = step(x)
        return jnp.sum(jnp.sin(x) * WEIGHTS)

    with jax.enable_x64(True):
        x = np.random.default_rng(0).uniform(-1, 1, (3, 3))
        np.testing.assert_allclose(stabilized(derivative(f), x)[0](x), jax.jit(derivative(f))(x), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_cross_entropies_written_with_jaxs_own_functions(target):
    def loss(z):
        p = jax.nn.sigmoid(z[0])
        return -jnp.log(p[2]) - jnp.log(1 - p)[0] - jnp.log(jax.nn.softmax(z))[0, 2]

    value, gradient = jaxtrans.transpile(jax.value_and_grad(loss), ROWS[3:], target=target, stabilize=True)(ROWS[3:])
    np.testing.assert_allclose(value, 600)
    np.testing.assert_allclose(gradient, [[2, 0, -2]], atol=1e-30)

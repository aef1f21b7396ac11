"""`find_error` knows the true value, names the line that loses it, and is silent about what is right."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support.agreement import normal
from support.slopes import differences

import jaxtrans
from jaxtrans import find_error

TILT = np.float32([1, -2, 3])
ZEROS = np.zeros(3, np.float32)


def line_of(function, offset):
    return getattr(function, "fun", function).__code__.co_firstlineno + offset


def normalized(x):
    squares, mean = jnp.mean(x**2), jnp.mean(x)
    variance = squares - mean**2
    return (x - mean) * lax.rsqrt(jnp.maximum(variance, 0) + 1e-6) @ TILT


def test_a_cancellation_is_blamed_where_the_digits_go():
    x = np.float32([1000.1, 1000.4, 999.7])
    finding = find_error(jax.grad(normalized), x)
    assert (finding.kind, finding.op, finding.file, finding.line) == (
        "cancellation",
        "sub",
        __file__,
        line_of(normalized, 2),
    )
    np.testing.assert_allclose(finding.expected, differences(normalized, x, 1e-3), rtol=1e-4)
    assert finding.advice == "--widen (widen=True) mends it"
    assert find_error(jax.grad(normalized), x - 1000) is None


def one_minus_cosine(x):
    return (1 - jnp.cos(x)) / x**2


@pytest.mark.parametrize(("x64", "x"), [(False, 1e-3), (False, 1e-9), (True, 1e-7), (True, 1e-10)])
def test_the_true_value_is_known_where_float64_is_not_enough(x64, x):
    with jax.enable_x64(x64):
        finding = find_error(jax.value_and_grad(one_minus_cosine), x)
    assert (finding.kind, finding.expression) == ("cancellation", "1 - jnp.cos(x)")
    np.testing.assert_allclose(finding.expected, (0.5, -x / 12), rtol=1e-5)
    assert ("--widen" in finding.advice) == (x == 1e-3)


def test_a_large_float64_program_is_judged_by_its_noise():
    x = np.linspace(1e-8, 2e-8, 10**6)
    with jax.enable_x64(True):
        finding = find_error(one_minus_cosine, x)
        assert find_error(one_minus_cosine, x + 1) is None
    assert (finding.kind, finding.expression) == ("cancellation", "1 - jnp.cos(x)")
    assert np.isnan(finding.expected).all()


def likelihood(rate, steps):
    def step(belief, _):
        return belief * jnp.exp(-rate), None

    return jnp.log(lax.scan(step, jnp.ones_like(rate), length=steps)[0])


@pytest.mark.parametrize("find", [find_error, jaxtrans.find_nan])
@pytest.mark.parametrize(("steps", "advice"), [(200, "--widen (widen=True) mends it"), (900, "float64 is not enough")])
def test_an_underflow_is_blamed_on_its_step(find, steps, advice):
    finding = find(jax.grad(likelihood), 1.0, steps, static_argnums=1)
    assert (finding.kind, finding.line, finding.iterations) == ("underflow", line_of(likelihood, 2), (87,))
    assert finding.becomes_nan.line == line_of(likelihood, 4)
    np.testing.assert_allclose(finding.expected, -steps)
    assert advice in finding.advice


def test_errors_that_add_up():
    finding = find_error(lambda x: lax.fori_loop(0, 3 * 10**4, lambda _, total: total + x, 1e3 * x), 0.1, rtol=1e-5)
    assert (finding.kind, finding.expression) == ("rounding", "total + x")


def test_a_sum_that_is_exact_until_it_stalls():
    finding = find_error(lambda x: lax.scan(lambda s, y: (s + y, None), x[0] * 0, x)[0], jnp.ones(300, jnp.bfloat16))
    assert finding.expression == "s + y"


def turned(rate):
    harmless = jnp.where(rate[0] == 0, 1, jnp.cos(rate[0]))
    size = jnp.sqrt(jnp.where(rate @ rate < 1e-16, 1, rate @ rate))
    is_at_rest = jnp.allclose(rate, 0)
    return harmless * jnp.where(is_at_rest, 0, jnp.sin(size) / size * rate @ TILT)


def test_a_guard_that_zeroes_a_slope():
    finding = find_error(jax.grad(turned), ZEROS)
    assert (finding.kind, finding.line) == ("guard", line_of(turned, 3))
    np.testing.assert_allclose(finding.expected, TILT, rtol=1e-4)
    assert finding.advice == "Nothing that was tried mends it"


def test_kinks_that_cancel():
    finding = find_error(jax.grad(lambda x: (jax.nn.relu(x) - jax.nn.relu(-x)) @ TILT), ZEROS)
    np.testing.assert_allclose(finding.expected, TILT, rtol=1e-4)


@jax.custom_jvp
def cube(x):
    return x**3


cube.defjvps(lambda tangent, _, x: 2 * x**2 * tangent)


def with_a_wrong_rule(weights):
    hidden = jax.nn.relu(weights["first"]) * lax.stop_gradient(weights["first"])
    return hidden.sum() + lax.map(cube, weights["second"][:3]).sum() * 10 + weights["second"].sum()


@pytest.mark.parametrize("size", [3, 500])
def test_a_wrong_rule_beside_a_kink_and_a_stop_gradient(size):
    weights = {"first": np.resize(np.float32([0, 1, -1]), size), "second": normal(size) + 2}
    finding = find_error(jax.jit(jax.value_and_grad(with_a_wrong_rule)), weights)
    assert (finding.kind, finding.op, finding.results) == ("rule", "cube", ("result[1]['second']",))
    assert "0.667 times the slope" in str(finding)
    np.testing.assert_allclose(finding.expected[1]["second"][:3], 30 * weights["second"][:3] ** 2 + 1, rtol=1e-4)
    np.testing.assert_allclose(finding.expected[1]["first"][:3], [0, 1, 0], atol=1e-6)


def test_an_ill_conditioned_problem_is_told_apart():
    hilbert = np.float32(scipy.linalg.hilbert(6))
    assert find_error(jnp.linalg.solve, hilbert, np.ones(6, np.float32)).kind == "ill-conditioned"
    assert find_error(lambda b: jnp.linalg.solve(hilbert, b), normal(6)).kind == "ill-conditioned"
    assert find_error(lambda x: lax.fori_loop(0, 30, lambda _, x: 4 * x * (1 - x), x), 0.3).kind == "ill-conditioned"


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))
SAMPLES = normal(20, 3)
OPTIMUM = np.float32(np.linalg.lstsq(SAMPLES, SAMPLES[:, 0] ** 2)[0])


def bisected(f, x):
    def halve(_, ends):
        middle = sum(ends) / 2
        return jnp.where(f(middle) < 0, middle, ends[0]), jnp.where(f(middle) < 0, ends[1], middle)

    return lax.fori_loop(0, 20, halve, (0 * x, 0 * x + 4))[0]


RIGHT = {
    "a bisection": (lambda a: lax.custom_root(lambda x: x**3 - a, a, bisected, lambda g, y: y / g(1.0)), np.float32(2)),
    "kinks": (lambda x: jnp.sum(abs(x) + jax.nn.relu(x) - 3 * jnp.clip(x, 0, 1)) + x.max(), ZEROS),
    "a jump": (lambda x: jnp.floor(x) @ TILT + jnp.sign(x).sum(), ZEROS),
    "stop_gradient": (lambda x: jnp.sum((x - lax.stop_gradient(x[::-1])) ** 2), TILT),
    "straight through": (lambda x: jnp.sum(straight_through(x) ** 2), TILT + 0.2),
    "a right guard": (lambda x: jnp.where(x == 0, x, jnp.sin(x)) @ TILT, ZEROS),
    "a slope of zero": (lambda x: jax.nn.softmax(x).sum(), TILT),
    "an optimum": (lambda x: jnp.mean((SAMPLES @ x - SAMPLES[:, 0] ** 2) ** 2), OPTIMUM),
    "tiny arguments": (lambda x: jnp.sin(1e9 * x).sum(), TILT * 1e-9),
    "random numbers": (lambda x: jnp.sum(jax.random.normal(jax.random.key(0), (3,)) * x**2), TILT),
    "an implicit solve": (lambda x: jax.scipy.sparse.linalg.cg(jnp.diag(x**2) + 1, TILT)[0].sum(), TILT),
    "complex numbers": (lambda x: jnp.sum(abs(jnp.fft.fft(x)) ** 3), TILT),
    "eigenvectors": (lambda x: jnp.linalg.eigh(jnp.diag(x) + 1)[1][0, 0] ** 2, TILT),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    f, x = RIGHT[name]
    assert find_error(jax.value_and_grad(f), x) is None


@pytest.mark.slow
def test_no_false_alarm_on_a_rejection_sampler():
    assert find_error(jax.grad(lambda a: jax.random.gamma(jax.random.key(0), a).sum()), np.float32([2, 3])) is None


def test_no_false_alarm_on_the_signs_of_vectors_or_on_ties_of_a_floor():
    matrix = np.float32(np.random.default_rng(1).normal(size=(6, 6)))
    assert find_error(lambda m: (jnp.linalg.eigh(m + m.T), jnp.linalg.svd(m[:4])), matrix) is None
    assert find_error(lambda t: jnp.floor(t * 10), np.float32([0.7, 0.9, 0.3, 0.1, 0.6, 0.2, 1.3, 2.3])) is None


def test_no_false_alarm_on_attention_whose_key_bias_has_no_slope():
    model, x = nn.SelfAttention(2), normal(5, 8)
    params = model.init(jax.random.key(0), x)
    assert find_error(jax.grad(lambda params: jnp.sum(nn.relu(model.apply(params, x)) ** 2)), params) is None


def test_an_infinity_that_is_meant():
    assert find_error(lambda x: jax.nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)), TILT) is None


def test_a_hessian():
    finding = find_error(jax.hessian(lambda x: jnp.cos(jnp.linalg.norm(x))), ZEROS)
    assert (finding.kind, finding.has_slope, finding.stabilize_mends) == ("singular", True, False)
    np.testing.assert_allclose(finding.expected, -np.eye(3), atol=1e-4)


def test_the_calls_lead_into_a_library():
    norm = nn.LayerNorm(use_bias=False, use_scale=False)
    finding = find_error(lambda x: norm.apply({}, x), np.float32([1000.1, 1000.4, 999.7]))
    assert (finding.file, finding.expression) == (__file__, "norm.apply({}, x)")
    assert finding.calls[0].startswith(f"{__file__}:{finding.line}: ")
    assert "normalization.py" in finding.calls[-1]


def test_bad_input():
    with pytest.raises(jaxtrans.TranspileError, match="only a type was given for x"):
        find_error(one_minus_cosine, jax.ShapeDtypeStruct((), np.float32))
    with pytest.raises(jaxtrans.TranspileError, match="rtol must lie between"):
        find_error(one_minus_cosine, 1.0, rtol=0)

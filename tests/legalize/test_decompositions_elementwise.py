"""The decompositions of elementwise ops, against lax and against exact values."""

import itertools
from fractions import Fraction

import jax
import mpmath
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close
from support.core_target import on_core, on_jax

import jaxtrans
from jaxtrans.legalize.decompositions import bits, complex_math, elementary, gamma, special

TABLE = {name: f for m in (bits, complex_math, elementary, gamma, special) for name, f in m.DECOMPOSITIONS.items()}
FLOATS = [np.float32, np.float64]
INF, NAN = np.inf, np.nan
EDGES = [-INF, -1e30, -200, -89, -3, -2.5, -1.5, -1, -0.5, -1e-20, -0.0, 0.0, 1e-20, 0.5, 1, 2, 8, 89, 1e30, INF, NAN]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def run(name, *inputs, **attrs):
    return np.asarray(on_core(lambda *xs: TABLE[name](*xs, **attrs), *inputs))


def grid(dtype, *axes):
    return [np.array(column, dtype) for column in zip(*itertools.product(*axes))]


def spread(dtype, low, high, count=150):
    """Values of every magnitude between the two."""
    return np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), count)).astype(dtype)


def exactly(function, *inputs):
    with mpmath.workdps(40):
        return np.array([function(*(mpmath.mpmathify(x.item()) for x in xs)) for xs in zip(*inputs)], inputs[0].dtype)


REAL = """square rsqrt cbrt exp2 logistic tan asin acos atan sinh cosh asinh acosh atanh round erf erfc erf_inv lgamma
digamma bessel_i0e bessel_i1e""".split()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", REAL)
def test_real_function_agrees_with_lax_at_the_edges(name, dtype):
    x = np.array(EDGES, dtype)
    got, want = run(name, x), np.asarray(on_jax(getattr(lax, name), x))
    # XLA flushes subnormals, and its lgamma(1) is not quite 0.
    slack = 10 * np.finfo(dtype).eps if name == "lgamma" else np.finfo(dtype).tiny
    assert_close(got, want, 1e-5 if dtype == np.float32 else 1e-12, slack)
    zeros = (want == 0) & (x == 0)
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


# name: (the exact function, the range of sizes, whether negative arguments count, the error allowed in epsilons)
EXACT = {
    "cbrt": (mpmath.cbrt, (1e-30, 1e30), False, 2),
    "log2": (lambda x: mpmath.log(x, 2), (1e-30, 1e30), False, 3),
    "asin": (mpmath.asin, (1e-5, 1), True, 4),
    "acos": (mpmath.acos, (1e-2, 1), True, 4),
    "sinh": (mpmath.sinh, (1e-8, 89), True, 12),
    "cosh": (mpmath.cosh, (1e-3, 89), True, 6),
    "asinh": (mpmath.asinh, (1e-10, 1e30), True, 6),
    "acosh": (mpmath.acosh, (1, 1e12), False, 6),
    "erf": (mpmath.erf, (1e-2, 7), True, 5),
    "erfc": (mpmath.erfc, (1e-2, 9), True, 50),
    "erf_inv": (mpmath.erfinv, (1e-2, 0.95), True, 8),
    "bessel_i0e": (lambda x: mpmath.besseli(0, x) * mpmath.exp(-abs(x)), (1e-1, 100), True, 16),
    "bessel_i1e": (lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), (1e-1, 100), True, 16),
    "lgamma": (mpmath.loggamma, (1e-3, 1e3), False, 8),
    "digamma": (mpmath.digamma, (1.6, 1e3), False, 8),
}


@pytest.fixture
def exact_lgamma(monkeypatch):
    """The form for versions of JAX whose lgamma(1) is 0. The other form is compared with JAX."""
    monkeypatch.setattr(gamma, "value_in_jax", lambda function, x: 0.0)


def test_lgamma_rounds_like_the_installed_jax_at_its_first_zero():
    one = np.float32([1])
    assert run("lgamma", one) == lax.lgamma(one)


@pytest.mark.usefixtures("exact_lgamma")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", EXACT)
def test_real_function_is_accurate(name, dtype):
    function, sizes, is_signed, epsilons = EXACT[name]
    x = spread(dtype, *sizes)
    x[::2] *= -1 if is_signed else 1
    assert_close(run(name, x), exactly(function, x), epsilons * np.finfo(dtype).eps, 0)


@pytest.mark.usefixtures("exact_lgamma")
@pytest.mark.parametrize("dtype", FLOATS)
def test_gamma_functions_reflect(dtype):
    x = np.random.default_rng(0).uniform(-20, 2, 200).astype(dtype)
    error = 40 * np.finfo(dtype).eps
    assert_close(run("lgamma", x), exactly(lambda x: mpmath.loggamma(x).real, x), error, error)
    assert_close(run("digamma", x), exactly(mpmath.digamma, x), error, error)


def test_erf_inv_follows_jax_into_the_tails():
    x = np.concatenate([1 - spread(np.float32, 6e-8, 1, 5000), -spread(np.float32, 1e-3, 1, 5000)])
    assert_close(run("erf_inv", x), lax.erf_inv(x), 1e-6, 0)
    x = 1 - spread(np.float64, 2e-16, 1, 5000)
    assert_close(run("erf_inv", x), lax.erf_inv(x), 1e-13, 0)


def test_log2_and_exp2_are_exact_on_powers_of_two():
    exponents = np.arange(-120, 120, dtype=np.float32)
    np.testing.assert_array_equal(run("exp2", exponents), 2**exponents)
    np.testing.assert_array_equal(run("log2", 2**exponents), exponents)


PARAMETERS = [-1, 0, 0.5, 3, INF, NAN]
SEVERAL_INPUTS = {
    "igamma": (PARAMETERS, PARAMETERS),
    "igammac": (PARAMETERS, PARAMETERS),
    "igamma_grad_a": (PARAMETERS, PARAMETERS),
    "betainc": (PARAMETERS, PARAMETERS, [-1, 0, 0.3, 1, 2, NAN]),
    "zeta": ([0.5, 1, 2, 2.5, 3, 40, INF, NAN], [-INF, -2, -1.3, 0, 0.5, 1, 30, INF, NAN]),
    "polygamma": ([-1, 0, 0.5, 1, 2, 5, INF, NAN], [-INF, -2, -1.3, -0.0, 0, 0.5, 1, 30, INF, NAN]),
    "clamp": (PARAMETERS, PARAMETERS, PARAMETERS),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", SEVERAL_INPUTS)
def test_function_of_several_inputs_agrees_with_lax_at_the_edges(name, dtype):
    inputs = grid(dtype, *SEVERAL_INPUTS[name])
    assert_close(run(name, *inputs), on_jax(getattr(lax, name), *inputs), 2e-5 if dtype == np.float32 else 1e-11, 0)


def upper_gamma(a, x):
    return mpmath.gammainc(a, x, mpmath.inf, regularized=True)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 3e-7), (np.float64, 1e-11)])
@pytest.mark.parametrize("sizes", [[0.01, 1, 2.5], [700]])
def test_incomplete_functions_converge_where_they_are_slowest(sizes, dtype, rtol):
    a, x = np.array([(a, x) for a in sizes for x in (0.7 * a, a + 0.99, a + 1.01, 1.3 * a + 3)], dtype).T
    assert_close(run("igamma", a, x), exactly(lambda a, x: 1 - upper_gamma(a, x), a, x), rtol, 0)
    assert_close(run("igammac", a, x), exactly(upper_gamma, a, x), rtol, 0)
    slope = exactly(lambda a, x: -mpmath.diff(lambda a: upper_gamma(a, x), a, h=1e-12), a, x)
    assert_close(run("igamma_grad_a", a, x), slope, 3 * rtol, 0)
    a, b, shift = grid(dtype, sizes, [0.1, 4, 900], [0.999, 1.0001])
    x = shift * (a + 1) / (a + b + 2)
    want = exactly(lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True), a, b, x)
    assert_close(run("betainc", a, b, x), want, 10 * rtol, 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeta_is_accurate(dtype):
    x, q = grid(dtype, [1.01, 2, 3.5, 12], [0.01, 1, 7, 100])
    assert_close(run("zeta", x, q), exactly(mpmath.zeta, x, q), 20 * np.finfo(dtype).eps, 0)


COMPLEX = """abs sign conj square sqrt rsqrt exp exp2 expm1 log log1p logistic sin cos tan sinh cosh tanh asin acos atan
asinh acosh atanh""".split()
PARTS = [-7, -1.5, -1, -0.3, -1e-6, -0.0, 0.0, 1e-6, 0.3, 1, 1.5, 7]


def complex_grid(dtype, parts):
    return np.array([complex(x, y) for x in parts for y in parts], dtype)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.complex64, 1e-5), (np.complex128, 1e-10)])
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_function_agrees_with_lax_on_and_off_branch_cuts(name, dtype, rtol):
    z = complex_grid(dtype, PARTS)
    assert_close(run(name, z), on_jax(getattr(lax, name), z), rtol, rtol * 1e-2)


@pytest.mark.parametrize("name", ["sqrt", "log", "log1p", "asin", "acos", "atan", "asinh", "acosh", "atanh", "tanh"])
def test_complex_function_does_not_overflow(name):
    z = complex_grid(np.complex64, [-3e38, -1e20, 1e-25, 0.5, 1e20, 3e38])
    z = z[np.abs(z.imag) < 1] if name == "tanh" else z
    numpy_name = name.replace("a", "arc", 1) if name[0] == "a" else name
    want = z if name == "log1p" else getattr(np, numpy_name)(z.astype(np.complex128)).astype(z.dtype)
    assert_close(run(name, z), exactly(mpmath.log1p, z) if name == "log1p" else want, 2e-6, 0)


@pytest.mark.parametrize("name", ["mul", "div", "pow", "max", "min", "atan2"])
def test_complex_binary_function_agrees_with_lax(name):
    values = complex_grid(np.complex128, [-2.25, 0.0, 0.5, 1] if name != "atan2" else [-2.25, 0.4, 1.1])
    z, w = grid(np.complex128, values, values + (0.01 if name == "atan2" else 0))
    assert_close(run(name, z, w), getattr(lax, name)(z, w), 1e-12, 1e-14)


@pytest.mark.parametrize("name", ["div", "max", "min"])
def test_complex_binary_function_agrees_with_lax_at_the_edges(name):
    values = complex_grid(np.complex64, [-INF, -2, 0, 1e30, INF, NAN])
    z, w = grid(np.complex64, values, values)
    assert_close(run(name, z, w).view(np.float32), np.asarray(getattr(lax, name)(z, w)).view(np.float32), 1e-6, 1e-30)


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge"])
def test_complex_order_is_lexicographic(name):
    z, w = grid(np.complex64, *[complex_grid(np.complex64, [-1, 0, 2])] * 2)
    np.testing.assert_array_equal(run(name, z, w), getattr(z, f"__{name}__")(w))


def test_real_forms_of_core_ops_are_left_to_the_backend():
    x = jax.numpy.ones(2)
    assert TABLE["mul"](x, x) is NotImplemented
    assert TABLE["pow"](x, x) is NotImplemented


@pytest.mark.parametrize("exponent", [-3, -1, 0, 1, 2, 7, 12])
def test_powers_with_integer_exponents(exponent):
    x = np.array(EDGES, np.float64)
    assert_close(run("integer_pow", x, exponent=exponent), lax.integer_pow(x, exponent), 1e-14, 0)
    y = np.full(x.shape, exponent, np.int32)
    assert_close(run("pow", x, y), lax.pow(x, y), 1e-14, 0)


@pytest.mark.parametrize("dtype", [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)])
def test_bit_counts_and_high_products(dtype):
    info = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(info.min, info.max, 200, dtype) >> (np.arange(200) % info.bits).astype(dtype)
    x = np.concatenate([np.array([0, info.max, info.min], dtype), x, np.array([info.min, info.max, 1], dtype)])
    assert_close(run("clz", x), lax.clz(x), 0, 0)
    assert_close(run("population_count", x), lax.population_count(x), 0, 0)
    assert run("mulhi", x, x[::-1]).tolist() == [a * b >> info.bits for a, b in zip(x.tolist(), x[::-1].tolist())]


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
def test_nextafter(dtype):
    values = [-INF, -1, -0.0, 0.0, np.finfo(dtype).smallest_subnormal, 1, np.finfo(dtype).max, INF, NAN]
    x, y = grid(dtype, values, values)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run("nextafter", x, y), np.nextafter(x, y))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("exponent_bits", "mantissa_bits"), [(5, 10), (8, 7), (2, 0), (4, 3), (11, 52), (8, 23)])
def test_reduce_precision(dtype, exponent_bits, mantissa_bits):
    x = np.concatenate([np.array(EDGES, dtype), spread(dtype, 1e-9, 1e9), np.arange(-40, 40, dtype=dtype)])
    got = run("reduce_precision", x, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)
    assert_close(got, lax.reduce_precision(x, exponent_bits, mantissa_bits), 0, 0)


def test_fma_rounds_once():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 600))
    c = np.concatenate([-(a * b)[:200], rng.normal(size=400) * 2.0 ** rng.integers(-60, 60, 400)])
    a, b, c = np.append(a, 1.5e308), np.append(b, 2), np.append(c, -1.4e308)
    want = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c)]
    assert run("fma", a, b, c).tolist() == want
    # The product is a tie in float32, which the tiny addend breaks; float64 would lose it.
    factor = np.float32(1 + 2.0**-12)
    assert run("fma", factor, factor, np.float32(2.0**-80)) == np.float32(1 + 2.0**-11 + 2.0**-23)
    edges = grid(np.float64, *[[-INF, -2, -0.0, 0.0, 3, INF, NAN]] * 3)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run("fma", *edges), edges[0] * edges[1] + edges[2])


def test_bit_counts_of_four_bit_integers():
    x = np.array([-8, -1, 0, 1, 6], jax.numpy.int4)
    assert run("population_count", x).tolist() == [1, 4, 0, 1, 2]
    assert run("clz", x).tolist() == [0, 0, 4, 3, 1]


def test_the_numpy_target_takes_the_same_side_of_each_branch_cut():
    def all_functions(z):
        return jax.numpy.stack([getattr(lax, name)(z) for name in COMPLEX])

    z = complex_grid(np.complex64, PARTS)
    assert_close(jaxtrans.transpile(all_functions, z, target="numpy")(z), on_jax(all_functions, z), 1e-5, 1e-7)

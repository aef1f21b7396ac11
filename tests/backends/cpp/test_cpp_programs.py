"""Whole programs on the cpp target, against JAX. Each is built without warnings and run under ASan and UBSan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close, normal
from support.cpp import cpp, run_sanitized

import jaxtrans

EXTREMES = np.int32([0, 1, -1, 7, 32, -(2**31), 2**31 - 1, -9, 100])
SPECIAL = np.float32([0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan, 3e9, 1e-3])


def integers(a, b):
    small, wide = a.astype(jnp.int8), a.astype(jnp.uint16)
    shifts = lax.shift_left(a, b), lax.shift_right_logical(a, b), lax.shift_right_arithmetic(a, b)
    narrow = small * small, -small, wide * wide, ~wide, wide >= 0, jnp.dot(small, small), small.max()
    return a + b, a * b, abs(a), lax.div(a, b), lax.rem(a, b), a // 3, a**3, a.sum(), a.prod(), shifts, narrow


def floats(x):
    casts = [x.astype(dtype) for dtype in (jnp.int32, jnp.uint8, bool, jnp.bfloat16, jnp.float16, jnp.complex64)]
    powers = [x**exponent for exponent in (0.5, -1.5, 2.0, -3.0, 2.5)]
    halves = x.astype(jnp.bfloat16) * jnp.array([1, 2, 3] * 3, jnp.bfloat16)
    return casts, powers, halves, x.max(), x[:6].min(), x.argmax(), jnp.sort(x), lax.bitcast_convert_type(x, jnp.uint8)


def indexing(x, places):
    windows = lax.dynamic_slice(x, (places[6], places[5]), (3, 4)), lax.dynamic_update_slice(x, x[:2, 1:], places[2:4])
    return x[places], jnp.take(x, places, 1), x.at[places].add(1), x.at[:, places].set(0, mode="clip"), windows


def long_reductions(x):
    cube = x.reshape(7, 1001, 9)
    return x.sum(), x.reshape(-1, 9).sum(0), cube.max((0, 2)), cube.sum(1), cube.argmin(1), jnp.cumsum(x), x @ x


def library(a):
    positive = a @ a.T + jnp.eye(20)
    factors = jnp.linalg.cholesky(positive), jnp.linalg.solve(positive, a), jnp.linalg.eigvalsh(positive)
    return factors, jnp.fft.irfft2(jnp.fft.rfft2(a.round()) ** 2).round(), lax.top_k(a, 3), jnp.argsort(a, 0)[:2]


def transposes(x):
    return x[:, :130].T + x[:130], x.T * 2, jax.nn.softmax(x[:, :10])


def borrowed(x):
    early = jnp.cumsum(x, 0)[::-1]
    late = jnp.cumsum(early[:, ::-1], 1).max(0)
    return late, lax.fori_loop(0, 3, lambda i, y: y.at[i].add(jnp.cumsum(y * x, 0)[::-1].max(0)), x * late)


def particles(x, velocity):
    def step(_, state):
        x, velocity = state
        gap = x[None] - x[:, None]
        velocity += 0.01 * (gap / (1 + (gap**2).sum(-1, keepdims=True))).sum(1) + jnp.roll(x, 1, 0) / 50
        return x + 0.01 * velocity, velocity

    return lax.fori_loop(0, 4, step, (x, velocity)), jnp.abs(x[:, None] - x).max(-1).sum(0)


def phases(z, cut):
    chosen = jnp.where((abs(z) < cut) & jnp.isfinite(z.real), jnp.exp(z) / z, jnp.log(z))
    return chosen, jnp.sqrt(z), jnp.where(z.real > 0, z.imag > 0, z.imag < -1) | (cut < 0)


def angles(x):
    return jnp.sin(x), jnp.cos(x.reshape(4, -1).T), jnp.sin(x[:20]), x % 2.5, jnp.arcsinh(x), jnp.cbrt(x)


def weighted(x):
    return jnp.tanh(x @ normal(3, 9000, seed=1)) * normal(9000, seed=2)


PROGRAMS = [
    (integers, (EXTREMES, EXTREMES[[0, 4, 2, 8, 1, 2, 6, 0, 7]])),
    (floats, (SPECIAL,)),
    (indexing, (normal(10, 12), EXTREMES)),
    (long_reductions, (1 + normal(7 * 1001 * 9),)),
    (library, (normal(20, 30),)),
    (transposes, (normal(144, 144),)),
    (borrowed, (np.int32(5 * normal(100, 96)),)),
    (particles, (normal(19, 3), normal(19, 3, seed=1))),
    (phases, (normal(40) + np.complex64(1j) * normal(40, seed=1), np.float32(1))),
    (angles, (np.float32([*normal(22), 300, -1e20]),)),
    (weighted, (normal(3),)),
]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "arguments"), PROGRAMS, ids=[function.__name__ for function, _ in PROGRAMS])
def test_programs_under_sanitizers(function, arguments, tmp_path):
    want = jax.jit(function)(*arguments)
    assert_close(run_sanitized(cpp(function, *arguments), arguments, want, tmp_path), want)


def test_a_threaded_loop_over_math_functions_keeps_its_outputs_apart():
    def f(x, scale):
        return jnp.tanh(scale * x), jnp.exp(x) + x

    x = np.linspace(-3, 3, 300_001, dtype=np.float32)
    program = cpp(f, x, 0.5)
    assert "jt::parallel_simd" in program.source
    np.testing.assert_allclose(program(x, 0.5), f(x, 0.5), rtol=1e-5, atol=1e-6)


def test_vector_lanes_keep_nan_and_accuracy():
    def f(x, y):
        return x.max(1), x.min(1), x.argmax(1), (x > 0).any(1), jnp.tile(y, 1_000_000).sum()

    x = normal(4, 100)
    x[1, 57], x[2], x[3] = np.nan, -np.inf, np.abs(x[3])
    *extremes, total = cpp(f, x, SPECIAL[:2])(x, np.float32([0.1, 0.7]))
    assert_close(extremes, list(f(jnp.asarray(x), SPECIAL[:2])[:4]), 0)
    assert total == pytest.approx(800_000, rel=3e-6)


@pytest.mark.slow
def test_one_build_serves_every_size(tmp_path):
    def f(w, x):
        def loss(w):
            return jnp.mean(jax.nn.softmax(x @ w, axis=0) ** 2) + jnp.sum(jnp.diff(x, axis=0) ** 2)

        steps = lax.scan(lambda total, row: (total + row, total), jnp.zeros(4), x)[1]
        return jax.value_and_grad(loss)(w), jnp.concatenate([x[1:], steps]).ravel(), jnp.pad(x, 1), jnp.sort(x, 0)

    w = normal(4, 9)
    program = cpp(f, w, jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), jnp.float32))
    for batch in (7, 2500):
        assert_close(program(w, normal(batch, 4)), jax.jit(f)(w, normal(batch, 4)), 1e-4)
    want = jax.jit(f)(w, normal(1, 4))
    assert_close(run_sanitized(program, (w, normal(1, 4)), want, tmp_path, sizes=[1]), want, 1e-4)


@pytest.mark.slow
def test_a_huge_function_is_split():
    def f(x):
        history = []
        for k in range(300):
            x = x[::-1] * 0.5 + x * (0.3 + k / 1000)
            history.append(x[k % 7])
        return x, jnp.stack(history)

    program = jaxtrans.transpile(f, normal(7), target="cpp", structure=False)
    assert "JT_NOINLINE" in program.source
    assert_close(program(normal(7)), f(normal(7)), 1e-4)


def test_zeros_are_dropped_only_on_request():
    def f(x):
        return np.eye(2, dtype=np.float32) @ x

    x = np.float32([np.inf, 2])
    np.testing.assert_array_equal(cpp(f, x)(x), [np.inf, np.nan])
    np.testing.assert_array_equal(cpp(f, x, drop_zeros=True)(x), x)


@pytest.mark.parametrize("has_own_loop", [False, True])
def test_a_function_of_very_many_leaves_is_optimized_only_if_it_has_loops(has_own_loop):
    def scaled(leaves):
        scale = jnp.sum(leaves[0] ** 2) if has_own_loop else leaves[0][0]
        return [leaf * scale for leaf in leaves]

    leaves = [normal(300 + (k == 7), seed=k) for k in range(410)]
    program = cpp(scaled, leaves)
    assert_close(program(leaves), jax.jit(scaled)(leaves))
    assert ("JT_UNOPTIMIZED int subject(" in program.source) != has_own_loop

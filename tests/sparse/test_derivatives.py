"""Sparse Jacobians and Hessians: the pattern covers the dense derivative at every input, and the values agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support.agreement import TARGETS, assert_close, normal

import jaxtrans
from jaxtrans import sparse
from jaxtrans.sparse import graph

SIZE = 12


@jax.custom_jvp
def shifted_slope(x):
    return x**2


shifted_slope.defjvp(lambda x, t: (x[0] ** 2, jnp.roll(x[0] * t[0], 2)))

# From vectors of SIZE to the same. `k` is a small number.
STEPS = {
    "elementwise": lambda x, k: jnp.sin(x) * (k + 1),
    "roll": lambda x, k: x * jnp.roll(x, k),
    "linear": lambda x, k: x - jnp.roll(x, k + 1),
    "reverse": lambda x, k: x[::-1] + jnp.tanh(x),
    "pad": lambda x, k: jnp.pad(jnp.sin(x[k:]), (0, k)),
    "set": lambda x, k: x.at[k].set(x[k + 1] * x[0]),
    "scatter": lambda x, k: x.at[np.array([k, 1, 1])].add(x[5:8] ** 2),
    "gather": lambda x, k: x[np.arange(SIZE) * (k + 2) % SIZE] * x,
    "row sums": lambda x, k: (x.reshape(3, 4) * x.reshape(3, 4).sum(1, keepdims=True)).ravel() / 4,
    "column maxima": lambda x, k: (x.reshape(3, 4) * x.reshape(3, 4).max(0)).ravel(),
    "constant matrix": lambda x, k: jnp.sin(np.eye(SIZE, k=k, dtype=np.float32) @ x),
    "product": lambda x, k: (x.reshape(3, 2, 2) @ x.reshape(3, 2, 2)).ravel() / 2,
    "cumsum": lambda x, k: jnp.sin(jnp.cumsum(x.reshape(4, 3), k % 2)).ravel(),
    "convolve": lambda x, k: jnp.sin(jnp.convolve(x, np.float32([1, 2, 0.5]), "same")),
    "where": lambda x, k: jnp.where(x > 0, x**2, jnp.roll(x, k)),
    "cond": lambda x, k: lax.cond(x[k] > 0, lambda: x * x[::-1], lambda: jnp.roll(x, 1)),
    "scan": lambda x, k: lax.scan(lambda c, r: (jnp.sin(c + r), c * r), x[:3], x.reshape(4, 3), reverse=k > 1)[
        1
    ].ravel(),
    "map": lambda x, k: lax.map(lambda row: row * jnp.sin(row[k % 2]), x.reshape(6, 2)).ravel(),
    "fori": lambda x, k: lax.fori_loop(0, k, lambda i, x: x.at[i].multiply(x[i + 1]), x),
    "sort": lambda x, k: jnp.sort(x.reshape(4, 3) + np.float32([0, 0.013, 0.029]), 1).ravel() * x,
    "index": lambda x, k: x.at[jnp.argmax(x[:4])].add(x[4 + jnp.argmin(x[4:7])] ** 2),
    "stop": lambda x, k: x * lax.stop_gradient(x[::-1]),
    "solve": lambda x, k: x.at[:2].set(jnp.linalg.solve(jnp.tanh(x[2:6]).reshape(2, 2) + 3 * jnp.eye(2), x[:2])),
}
# These have no reverse mode, or no symmetric second derivative.
JACOBIAN_STEPS = STEPS | {
    "while": lambda x, k: lax.while_loop(lambda x: abs(x[k]) > 0.3, lambda x: jnp.roll(x, 3) / 2, x),
    "custom": lambda x, k: shifted_slope(x),
}


def programs(steps):
    return st.lists(st.tuples(st.sampled_from(sorted(steps)), st.integers(0, 3)), min_size=1, max_size=3)


def composed(steps):
    def f(x):
        for name, k in steps:
            x = JACOBIAN_STEPS[name](x, k)
        return x

    return f


def assert_covers(derivative, dense_of, size=SIZE, entries=None, tolerance=2e-4):
    entries, dense_of = entries or jax.jit(derivative), jax.jit(dense_of)
    assert (np.diff(derivative.columns.astype(int) * derivative.shape[0] + derivative.rows) > 0).all()
    for seed in range(4):
        dense = np.array(dense_of(x := normal(size, seed=seed))).reshape(derivative.shape)
        assert_close(entries(x), dense[derivative.rows, derivative.columns], tolerance)
        dense[derivative.rows, derivative.columns] = 0
        assert not dense.any()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(programs(JACOBIAN_STEPS))
def test_jacobians_of_random_programs(steps):
    f = composed(steps)
    assert_covers(sparse.jacobian(f, np.zeros(SIZE, np.float32)), jax.jacfwd(f))


@pytest.mark.slow
@settings(max_examples=10, deadline=None, derandomize=True)
@given(programs(STEPS.keys() - {"stop"}), st.booleans())
def test_hessians_of_random_programs(steps, lower):
    def f(x):
        return jnp.sum(jnp.cos(composed(steps)(x)))

    hessian = sparse.hessian(f, np.zeros(SIZE, np.float32), lower=lower)
    assert_covers(hessian, lambda x: jnp.tril(jax.hessian(f)(x), 0 if lower else SIZE))


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True)
@given(programs(STEPS.keys() - {"cond", "scan", "fori", "solve", "sort", "index"}), st.sampled_from([1, 9, 16]))
def test_random_stages_in_cpp(steps, stages):
    def f(plan):
        rows = plan.reshape(stages, SIZE)
        return jax.vmap(composed(steps))(rows) - jnp.roll(rows, -1, 0)

    jacobian = sparse.jacobian(f, x := normal(stages * SIZE))
    assert_covers(jacobian, jax.jacfwd(f), x.size, jaxtrans.transpile(jacobian, x, target="cpp"))


@pytest.mark.parametrize(
    ("name", "count"),
    [("roll", 24), ("cond", 34), ("while", 48), ("sort", 36), ("custom", 12), ("stop", 12), ("constant matrix", 11)],
)
def test_a_pattern_has_no_needless_entries(name, count):
    jacobian = sparse.jacobian(f := composed([(name, 1)]), normal(SIZE))
    assert len(jacobian.rows) == count
    assert_covers(jacobian, jax.jacfwd(f))


def test_colours_and_modes():
    x = normal(300)
    assert "3 forward colours" in repr(sparse.jacobian(lambda x: x[:-2] * x[1:-1] * x[2:], x))
    assert "1 reverse colours" in repr(sparse.jacobian(lambda x: jnp.sum(x**2), x))
    assert "1 forward and 1 reverse" in repr(sparse.jacobian(lambda x: jnp.append(x**2, x @ x), x))
    assert "2 forward colours" in repr(sparse.hessian(lambda x: x[0] * jnp.sum(x**2), x))


def test_a_rule_for_reverse_mode_only():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.roll(g, 1) * x,))
    assert_covers(sparse.jacobian(f, normal(SIZE)), jax.jacrev(f))


def test_trees_and_several_arguments():
    def f(params, count, x):
        return {"y": params["a"] * x * count, "z": jnp.sin(params["b"])}

    args = {"a": normal(3), "b": normal(2, seed=1)}, 2, normal(3, seed=2)
    jacobian = sparse.jacobian(f, *args, argnums=(0, 2))
    assert (jacobian.shape, jacobian.rows.tolist()) == ((5, 8), [0, 1, 2, 3, 4, 0, 1, 2])
    assert_close(jacobian(*args), np.concatenate([2 * args[2], np.cos(args[0]["b"]), 2 * args[0]["a"]]))
    assert jax.vmap(jacobian, (None, None, 0))(*args[:2], normal(7, 3)).shape == (7, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse.jacobian(lambda n: n * 1.5, 3), "n is i32.. but a sparse|n is i32..,"),
        (lambda: sparse.hessian(jnp.sin, normal(3)), r"one scalar, but .* returns f32\[3\]"),
        (lambda: sparse.jacobian(jnp.sin, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), "f")), "fixed sizes"),
        (lambda: sparse.jacobian(jnp.sin, normal(3), argnums=1), "argnums=1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jaxtrans.TranspileError, match=message):
        call()


def test_a_pattern_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(graph, "MOST_ENTRIES", 1000)
    with pytest.raises(jaxtrans.UnsupportedError, match="1,000"):
        sparse.jacobian(lambda x: x / jnp.sum(x), normal(100))


def dense(derivative, entries):
    matrix = np.zeros(derivative.shape, np.float32)
    matrix[derivative.rows, derivative.columns] = entries
    return matrix


@pytest.mark.parametrize("target", [*TARGETS, pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("size", [7, 200])
def test_an_infinite_entry_spoils_no_other(target, size):
    x = np.where(np.arange(size) == 5, 0, 1).astype(np.float32)
    derivative = sparse.jacobian(lambda x: jnp.sqrt(x[1:]) + x[:-1] ** 2, x)
    want = (np.eye(size - 1, size) * 2 * x + np.eye(size - 1, size, 1) / 2).astype(np.float32)
    want[4, 5] = np.inf
    assert_close(dense(derivative, jaxtrans.transpile(derivative, x, target=target)(x)), want)


@pytest.mark.parametrize("slope", [1.0, -1.0], ids=["straight_through", "reversed"])
def test_a_hessian_under_a_custom_rule_need_not_be_symmetric(slope):
    rounded = jax.custom_jvp(lambda u: jnp.round(u))
    rounded.defjvp(lambda primals, tangents: (jnp.round(primals[0]), slope * tangents[0]))

    def f(x):
        return rounded(x[0]) * x[1] * x[2]

    x = np.float32([1, 2, 3])
    derivative = sparse.hessian(f, x)
    assert_close(dense(derivative, derivative(x)), jax.hessian(f)(x))


def test_a_map_keeps_its_random_numbers():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)

    def f(x):
        return lax.map(lambda pair: pair[0] * jax.random.normal(pair[1]), (x, keys))

    x = np.float32([1, 2, 3])
    derivative = sparse.jacobian(f, x)
    assert_close(dense(derivative, derivative(x)), jax.jacfwd(f)(x))


def test_the_pattern_of_a_long_loop_stays_sparse():
    def bidiagonal(x):
        return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(x[i] * x[i - 1]), x)

    assert len(sparse.jacobian(bidiagonal, np.ones(2002, np.float32)).rows) == 2 * 2002 - 1
    assert len(sparse.jacobian(lambda x: lax.map(jnp.sin, x), np.ones(20_000, np.float32)).rows) == 20_000


def test_a_stencil_in_a_while_loop_is_dense_or_refused():
    def relaxed(x):
        return lax.while_loop(lambda u: u.max() > 1, lambda u: (u + jnp.roll(u, 1)) / 3, x)

    assert len(sparse.jacobian(relaxed, np.ones(300, np.float32)).rows) == 300**2
    with pytest.raises(jaxtrans.UnsupportedError, match=r"test_derivatives.py:\d+: .* not sparse"):
        sparse.jacobian(relaxed, np.ones(30_000, np.float32))

"""Derivatives that read as if a person had derived them."""

import ast
import os
import random
import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import PYTHON_TARGETS, TARGETS, assert_close, assert_matches_jax, normal, source_of
from support.golden_programs import lorenz, misfit, poisson_residual, turn

import jaxtrans

SEEDS = range(int(os.environ.get("JAXTRANS_EXAMPLES", 8)))


def functions(source):
    return {node.name: ast.unparse(node) for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_the_transpose_of_indexing_is_an_update(target):
    for f, args in (misfit, [normal(4), normal(5, 3), normal(5, 3)]), (poisson_residual, [normal(6, 6), normal(4, 4)]):
        assert_matches_jax(jax.grad(f), *args, target=target)
        assert "pad(" not in source_of(jax.grad(f), *args, target=target)


def test_a_rotation_and_a_stencil_agree_with_their_derivations():
    q, points, targets = normal(4), normal(5, 3, seed=1), normal(5, 3, seed=2)
    outer, d_turn = 2 * np.outer(q, q) / (q @ q), 2 * (points @ np.asarray(turn(q)).T - targets).T @ points
    d_outer = np.zeros((4, 4), np.float32)
    d_outer[1:, 1:] = np.triu(d_turn + d_turn.T, 1) + np.diag(np.diag(d_turn) - np.trace(d_turn))
    d_outer[0, 1:] = (d_turn - d_turn.T)[[2, 0, 1], [1, 2, 0]]
    d_q = 2 * ((d_outer + d_outer.T) @ q - np.sum(d_outer * outer) * q) / (q @ q)
    assert_close(
        jaxtrans.transpile(jax.grad(misfit), q, points, targets, target="numpy")(q, points, targets), d_q, 1e-4
    )

    def laplacian(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    u, source = normal(6, 6), normal(4, 4)
    d_u = laplacian(np.pad(2 * (laplacian(u) - source), 2))
    assert_close(jaxtrans.transpile(jax.grad(poisson_residual), u, source, target="numpy")(u, source), d_u, 1e-4)


def test_cpp_adds_no_zeros_in_a_backward_pass():
    source = source_of(jax.grad(misfit), normal(4), normal(20, 3), normal(20, 3), target="cpp")
    assert "d_outer" in source and not re.search(r"\+ 0\.0f;|= 0\.0f [+-]|[ (]1\.0f \*", source)


def random_indexing(rng):
    windows = [
        tuple(
            rng.choice([rng.randrange(size), slice(rng.randrange(size), None, rng.choice([1, 1, 2]))])
            for size in (4, 5)
        )
        for _ in range(rng.randint(2, 6))
    ]
    signs = [rng.choice([-1, 1]) for _ in windows]

    def part(m, window):
        return jnp.sin(m[window[0]][..., window[1]] if window[0] in (0, 1) else m[window]).sum()

    def f(m):
        scaled = m * m[0, 0]
        total = jnp.sum(scaled**2) if signs[0] > 0 else 0
        for window, sign in zip(windows, signs):
            total = total + part(scaled, window) if sign > 0 else total - part(scaled, window) * scaled[1, 2]
        return total

    return f


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_of_random_indexing(seed):
    f = random_indexing(random.Random(seed))
    assert_matches_jax(jax.grad(f), normal(4, 5, seed=seed), target=TARGETS[seed % len(TARGETS)], tol=1e-4)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_a_small_jacobian_lists_its_entries(target, mode):
    state = np.float32([np.inf, 2, 3])
    exact = jaxtrans.transpile(mode(lorenz), state, 28.0, target=target)
    assert "eye" not in exact.source and "[y, x, -2.6666667]" in exact.source
    assert_close(exact(state, 28.0), mode(lorenz)(state, 28.0))
    bare = jaxtrans.transpile(mode(lorenz), state, 28.0, target=target, options={"drop_zeros": True})
    assert "zero" not in functions(bare.source)["jacobian_lorenz"]
    assert_close(bare(state, 28.0), np.float32([[-10, 10, 0], [25, -1, -np.inf], [2, np.inf, -8 / 3]]))


def test_a_jacobian_of_whole_arrays_stays_one():
    source = source_of(jax.jacfwd(lambda x, w: jnp.tanh(w @ x) * x[0]), normal(6), normal(6, 6))
    assert "entries" not in source


OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: a - b,
    lambda a, b: a / b,
    lambda a, b: -a + 2 * b,
    lambda a, b: jnp.sin(a),
    lambda a, b: jnp.sqrt(a) * jnp.cos(b),
    lambda a, b: jnp.where(a > 1, a, b**2),
    lambda a, b: jnp.stack([a, b]).sum(),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_listed_entries_are_nan_and_inf_where_jax_has_them(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(OPERATIONS), rng.randrange(3 + k), rng.randrange(3 + k)) for k in range(rng.randint(3, 5))]

    def f(p):
        values = [p[0], p[1], p[2]]
        for operation, first, second in steps:
            values.append(operation(values[first], values[second]))
        return jnp.array(values[-3:])

    jacobian = rng.choice([jax.jacfwd, jax.jacrev])(f)
    program = jaxtrans.transpile(jacobian, normal(3), target="numpy")
    for _ in range(12):
        p = np.float32([rng.choice([0, 0.5, 0.5, 2, 2, -1.5, np.inf, -np.inf, np.nan]) for _ in range(3)])
        assert_close(program(p), jacobian(p), rtol=1e-4, atol=1e-5)


def field(state, drag):
    velocity = state[2:]
    speed = jnp.linalg.norm(velocity)
    return jnp.concatenate([velocity, np.float32([0, -9.81]) - drag * speed * velocity])


def landing(state, drag):
    def step(state, _):
        half = state + 0.005 * field(state, drag)
        return state + 0.01 * field(half, drag), None

    return lax.scan(step, state, length=20)[0][0]


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_one_backward_function_with_its_factors_and_names(target):
    gradient, args = jax.grad(landing, (0, 1)), (np.float32([0, 0, 3, 4]), np.float32(0.3))
    assert_matches_jax(gradient, *args, target=target)
    found = functions(source_of(gradient, *args, target=target))
    assert [name for name in found if "field" in name] == ["field", "field_backward"]
    assert "0.5 / speed" in found["field_backward"] and "0.5 /" not in found["field"]
    assert "d_drag" in found["grad_landing"]


def test_the_differentiated_function_is_not_split():
    def bend(p):
        tangent = p[1:] - p[:-1]
        length = jnp.linalg.norm(tangent, axis=1)
        unit = tangent / length[:, None]
        return jnp.sum((unit[1:] - unit[:-1]) ** 2) + jnp.sum((length - 1) ** 2) + p[0, 1] ** 2 - p[-1, 0]

    assert "_backward" not in source_of(jax.grad(bend), normal(9, 2))


def test_a_result_that_is_also_a_residual_is_stacked_once():
    def f(x):
        return jnp.sum(lax.scan(lambda x, _: (x * x, x), x, length=3)[1] ** 2)

    assert_matches_jax(jax.grad(f), normal(4), target="numpy")
    assert source_of(jax.grad(f), normal(4)).count("np.empty(") == 1


def test_unpacked_values_keep_their_names():
    def attend(x):
        q, k, v = x.reshape(5, 3, 4).transpose(1, 0, 2)
        return jnp.sum(jax.nn.softmax(q @ k.T) @ v)

    assert all(f"\n    {name} = " in source_of(jax.grad(attend), normal(5, 12)) for name in "qkv")


def test_long_cpp_has_a_heading_for_each_function():
    def gravity(x):
        for k in range(30):
            x = x * (k + 2) - abs(x) ** (k % 5 + 2) if k % 2 else jnp.sin(x) + k
        return x

    def friction(x):
        for k in range(30):
            x = jnp.tanh(x) * x + x**k
        return x

    source = source_of(lambda x: friction(gravity(x)), 1.0, target="cpp")
    assert re.findall(r"// test_derivation.py: .*?(\w+)\n", source) == ["gravity", "friction"]


@pytest.mark.slow
@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_the_users_functions_come_before_a_solvers(target):
    def solved(state, drag):
        term = diffrax.ODETerm(lambda t, y, drag: field(y, drag))
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.05, state, args=drag, max_steps=32).ys[-1, 0]

    args = np.float32([0, 0, 3, 4]), np.float32(0.3)
    assert_matches_jax(jax.grad(solved, (0, 1)), *args, target=target, tol=1e-4)
    found = functions(source_of(jax.grad(solved, (0, 1)), *args, target=target))
    names = [name for name in found if not name.startswith(("_", "field_2"))]
    assert names == ["field", "field_backward", "grad_solved", "diffeqsolve", "diffeqsolve_backward"]
    assert len(found["field_backward"].splitlines()) <= 10

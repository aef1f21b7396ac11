"""Taking arrays apart leaves out the work on known zeros, and changes no result that is not free to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from support.modules import module_of

import jaxtrans
import jaxtrans.sparse
from jaxtrans import loops
from jaxtrans.frontend.marks import UNSIGNED_ZEROS
from jaxtrans.ir import Constant, Type, Value, dtype_of
from jaxtrans.loops import lowering
from jaxtrans.loops.zeros.scalars import ScalarSimplifier
from jaxtrans.loops.zeros.signs import ops_with_unsigned_zeros

Z = np.float32([0.0, -0.0, np.inf, 2, -1.5, 3, 0.5, 1])


def unsigned(x):
    return checkpoint_name(x, UNSIGNED_ZEROS)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda z: unsigned((z + 1) * z), {"add", "mul"}),
        (lambda z: unsigned(-z / (z + 1)), {"neg", "div"}),
        (lambda z: unsigned(jnp.arctan2(z + 1, z)), {"atan2"}),
        (lambda z: (unsigned((z + 1) * z), z + 1), {"mul"}),
        (lambda z: (z + 1) * z, set()),
    ],
)
def test_where_the_sign_of_a_zero_is_free(function, names):
    assert {op.name for op in ops_with_unsigned_zeros(module_of(function, Z).main.body)} == names


def test_the_gradient_of_many_elements_is_scalar_code_with_the_same_bits():
    gradient = jax.grad(lambda z: sum(z[i] * z[(3 * i + 1) % 8] for i in range(7)))
    program = jaxtrans.transpile(gradient, Z, target="cpp")
    assert "for (" not in program.source
    assert program(Z).tobytes() == np.asarray(gradient(jnp.asarray(Z))).tobytes()


def test_a_zero_of_the_users_own_still_makes_nan_in_a_sparse_derivative():
    def f(z):
        return z**2 * jnp.sum(np.float32([1, 0]) * jax.lax.stop_gradient(z[1:3]))

    entries = jaxtrans.sparse.jacobian(f, Z)
    assert np.isnan(entries(Z)).all() and np.isnan(jaxtrans.transpile(entries, Z, target="cpp")(Z)).all()


@pytest.mark.parametrize("seed", range(20))
def test_simplified_scalars_keep_their_bits(seed):
    random = np.random.default_rng(seed)
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative}
    simplifier = ScalarSimplifier(drops_products=False)
    inputs = {Value(Type((), dtype_of("float32"))): grid.ravel() for grid in np.meshgrid(Z, Z)}

    def evaluated(value):
        if op := simplifier.producer(value):
            return arithmetic[op.name](*map(evaluated, op.inputs))
        return np.broadcast_to(value.array, Z.size**2) if isinstance(value, Constant) else inputs[value]

    known = [*inputs.items(), *((Constant(x), np.full(Z.size**2, x)) for x in np.float32([0.0, -0.0, 1, -1, 3]))]
    with np.errstate(all="ignore"):
        for name in random.choice(list(arithmetic), 40):
            values, numbers = zip(*(known[k] for k in random.choice(len(known), arithmetic[name].nin)))
            value, expected = simplifier.elementwise(str(name), *values), arithmetic[name](*numbers)
            is_number = ~np.isnan(expected)
            np.testing.assert_array_equal(evaluated(value), expected)
            np.testing.assert_array_equal(np.signbit(evaluated(value))[is_number], np.signbit(expected)[is_number])
            known.append((value, expected))


def test_a_gather_fills_with_the_zero_that_it_was_given():
    def f(z):
        filled = z.at[np.array([3, 9])].get(mode="fill", fill_value=-0.0)
        return jax.grad(lambda z: sum(z[i] * z[(3 * i + 1) % 8] for i in range(7)))(z), 1 / filled

    np.testing.assert_array_equal(jaxtrans.transpile(f, Z, target="cpp")(Z)[1], [0.5, -np.inf])


@pytest.mark.slow
def test_headings_leave_a_long_stage_in_vector_lanes(lowered, monkeypatch):
    monkeypatch.setattr(lowering, "headings", lambda ops: {len(ops) // 2: "Halfway"})

    def turn(x):
        return jnp.stack([jnp.sin(x[k]) * x[(k + 1) % 6] + x[(k + 2) % 6] * x[k] for k in range(6)])

    def settle(x):
        return jnp.stack([x[k] / (1 + x[(k + 3) % 6] ** 2) for k in range(6)])

    def cost(w):
        return jax.vmap(lambda x: settle(turn(settle(turn(x)))).sum())(w.reshape(32, 6)).sum()

    w = np.ones(192, np.float32)
    body = lowered(jaxtrans.sparse.hessian(cost, w), w).main.body
    stages = [s for s in loops.walk(body) if isinstance(s, loops.For) and len(s.body) > 200]
    assert stages and all(s.simd for s in stages)

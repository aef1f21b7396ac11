"""Taking arrays apart leaves out the work on known zeros, and changes no result that is not free to change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from support.modules import module_of

import jaxtrans
from jaxtrans.frontend.marks import UNSIGNED_ZEROS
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

"""The dependences that are read from a program: none is missed, and known indices and masks rule others out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import normal
from support.modules import module_of

from jaxtrans.sparse.dependence import dependences

X = normal(3, 4)
EXACT = {
    "views": lambda x: x.T[::-1, 1:],
    "a known index": lambda x: x[np.array([2, 0])].at[0, 1].add(x[1, 1]),
    "a known mask": lambda x: jnp.where(np.eye(3, 4) > 0, x, x[::-1]),
    "a product with zeros": lambda x: np.tri(3, dtype=np.float32) @ x,
    "a sum": lambda x: x.sum(0),
    "a running sum": lambda x: lax.cumsum(x, 1, reverse=True),
    "a counted loop": lambda x: lax.fori_loop(0, 2, lambda i, y: y.at[i + 1].add(y[i]), x),
    "a reversed scan": lambda x: lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True),
}
WHOLE_LINES = {
    "a sort": (lambda x: lax.sort(x, 0), np.kron(np.ones((3, 3)), np.eye(4))),
    "a transform": (lambda x: jnp.fft.fft(x).real, np.kron(np.eye(3), np.ones((4, 4)))),
    "any number of steps": (
        lambda x: lax.while_loop(lambda y: y[0, 0] < 0, lambda y: jnp.concatenate([y[1:], y[:1]]), x),
        np.kron(np.ones((3, 3)), np.eye(4)),
    ),
}


def pattern(function):
    return dependences(module_of(function, X), 0).toarray()


@pytest.mark.parametrize("name", EXACT)
def test_the_pattern_is_that_of_the_jacobian(name):
    blocks = [block.reshape(-1, X.size) for block in jax.tree.leaves(jax.jacfwd(EXACT[name])(jnp.asarray(X)))]
    np.testing.assert_array_equal(pattern(EXACT[name]), np.concatenate(blocks) != 0)


@pytest.mark.parametrize("name", WHOLE_LINES)
def test_what_only_a_run_can_tell_mixes_one_axis(name):
    function, want = WHOLE_LINES[name]
    np.testing.assert_array_equal(pattern(function), want != 0)

"""Which result takes the memory of which donated argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxtrans.driver.pipeline import emit, transform
from jaxtrans.driver.registry import backend_class
from jaxtrans.frontend.tracing import trace
from jaxtrans.runtime.outlines import described, from_description, without_original

X = np.ones((4, 3), np.float32)


def emitted(f, *args, donated=None):
    backend, traced = backend_class("numpy")(None), trace(f, args)
    return emit(transform(traced, backend, donated=range(len(args)) if donated is None else donated), backend)


def momentum(w, m):
    m = 0.9 * m + jnp.sin(w @ w.T) @ w
    return m, w - m


CROSSED = {
    "unchanged": lambda x, y: (y, x),
    "updates": lambda x, y: (y.at[0].set(x[0]), x.at[1].add(y[1])),
    "elementwise": momentum,
    "call": lambda x, y: jax.jit(lambda p, q: (p + 1, q.at[0].set(1)))(y, x),
    "cond": lambda x, y: lax.cond(x[0, 0] > 0, lambda: (y + 1, x), lambda: (y, x * 2)),
    "carries": lambda x, y: lax.fori_loop(0, 3, lambda _, c: (c[0] @ c[1].T @ c[1], c[1] + 1), (y, x)),
    "rows": lambda x, y: lax.scan(lambda c, rows: (c, (rows[1] + 1, rows[0] * 2)), 0, (x, y))[1],
    "stacked": lambda x, y: [jnp.stack([row.at[0].set(1) for row in each]) for each in (y, x)],
}


@pytest.mark.parametrize("f", CROSSED.values(), ids=CROSSED)
def test_a_result_takes_the_argument_that_it_is_an_update_of(f):
    assert emitted(f, X, X).lowered.aliases == {0: 1, 1: 0}


def test_the_rest_is_paired_by_type_and_order():
    def f(x, y, z, scale):
        return scale * 2, x.sum(0), x @ x.T @ y, z.sum() * X, y + 1

    assert emitted(f, X, X, X, 2.0).lowered.aliases == {2: 0, 3: 2, 4: 1}
    assert emitted(f, X, X, X, 2.0, donated=[2]).lowered.aliases == {2: 2}
    assert emitted(f, X, X, X, 2.0, donated=()).lowered.aliases == {}


def test_pickles_and_records_keep_the_pairs():
    program = emitted(momentum, X, X)
    assert without_original(program).lowered.aliases == {0: 1, 1: 0}
    assert from_description(described(program))[0].aliases == {0: 1, 1: 0}

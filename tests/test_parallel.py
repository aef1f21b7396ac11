"""pmap, shard_map and their collectives, against JAX on four devices."""

import jax
import numpy as np
import pytest
from parallel_programs import PROGRAMS

import jaxtrans


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted), strict=True)


@pytest.mark.parametrize("target", ["python", "numpy"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_the_result_of_jax(name, target):
    f, args = PROGRAMS[name]()
    assert_same(jaxtrans.transpile(f, *args, target=target)(*args), jax.jit(f)(*args))

"""A program's library is loaded for as long as something can call it, and no longer."""

import gc
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.cpp import cpp

from jaxtrans.cache import cache_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LARGE = np.arange(1 << 20, dtype=np.float32)


def mapped():
    gc.collect()
    return {line for line in Path("/proc/self/maps").read_text().split() if line.startswith(str(cache_folder()))}


def threaded(x):
    return x * 1.75 + 21


@pytest.fixture
def before():
    """What is mapped once the libraries that serve every program are."""
    cpp(lambda x: x + 1, LARGE)(LARGE)
    return mapped()


def test_a_dropped_program_is_unloaded_and_its_results_live_on(before):
    for _ in range(2):
        program = cpp(threaded, LARGE)
        result = program(LARGE)
        assert len(mapped() - before) == 1
        del program
        assert mapped() == before
        np.testing.assert_array_equal(result, threaded(LARGE))


def test_a_library_stays_while_another_program_or_a_bare_call_uses_it(before):
    first, second = cpp(threaded, LARGE), cpp(threaded, LARGE)
    first(LARGE), second(LARGE)
    call = second.__call__
    del first, second
    assert len(mapped() - before) == 1
    np.testing.assert_array_equal(call(LARGE), threaded(LARGE))
    del call
    assert mapped() == before


def test_an_executable_of_xla_outlives_its_program():
    compiled = jax.jit(cpp(lambda x: x - 21, LARGE).as_jax()).lower(LARGE).compile()
    jax.clear_caches()
    gc.collect()
    np.testing.assert_array_equal(compiled(LARGE), LARGE - 21)

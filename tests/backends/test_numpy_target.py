"""The numpy target's memory: what it updates in place, copies, releases and stores."""

import os
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from support.agreement import PYTHON_TARGETS, assert_matches_jax, normal, source_of

import jaxtrans
from jaxtrans.emit.python.constants import array_literal
from jaxtrans.ir import dtype_of


@jax.jit
def write_row(table, i):
    return table.at[i].set(table[i - 1] + 1)


ROW_WRITERS = {
    "plain": lambda i, table: table.at[i].set(table[i - 1] + 1),
    "in a helper": lambda i, table: write_row(write_row(table, i), i),
    "in a branch": lambda i, table: lax.cond(i % 2 == 0, lambda: table.at[i].add(1), lambda: table),
    "in an inner loop": lambda i, table: lax.fori_loop(0, 2, lambda j, t: t.at[i, j].add(1), table),
}


@pytest.mark.parametrize("name", ROW_WRITERS)
def test_a_loop_that_writes_rows_copies_its_table_once(name):
    program = assert_matches_jax(lambda t: lax.fori_loop(0, 50, ROW_WRITERS[name], t), normal(100, 4), target="numpy")
    before, _, loop = program.source.partition(f"\ndef {program.name}(")[2].partition("    for ")
    assert (before.count(".copy()"), loop.count(".copy()")) == (1, 0)


def test_results_share_no_memory_with_arguments_constants_or_each_other():
    table = np.float32([1, 2, 3])

    def f(x):
        y = x + 1
        return x, x[1:], y, y[::-1], jnp.asarray(table), jnp.broadcast_to(x, (2, 3))

    program, x = jaxtrans.transpile(f, table, target="numpy"), normal(3)
    results = [x, *program(x), *program(x)]
    assert all(result.flags.writeable for result in results)
    assert not any(np.shares_memory(a, b) for place, a in enumerate(results) for b in results[:place])


def test_large_temporaries_are_released():
    def f(x):
        for _ in range(12):
            x = jnp.sin(x) + x
        return x

    x = normal(1 << 19)
    program = jaxtrans.transpile(lambda x: jax.jvp(f, (x,), (x,)), x, target="numpy")
    program(x)
    tracemalloc.start()
    program(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * x.nbytes


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_weights_are_found_from_any_working_directory(target, tmp_path):
    weights = normal(40, 40), normal(40, 40, seed=1).astype(jnp.bfloat16)
    program = jaxtrans.transpile(lambda x: (x @ weights[0] @ weights[1]).sum(), normal(40), target=target, name="net")
    program.save(tmp_path / "out")
    assert len(program.source) < 3500
    script = "import sys, net; print(float(net.net([1.0] * 40)), 'jax' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "out")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True).split()
    assert float(printed[0]) == pytest.approx(float((np.ones(40) @ weights[0] @ np.float32(weights[1])).sum()), 1e-4)
    assert printed[1] == str(target == "python")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(arrays(np.float32, (2, 3)) | arrays(np.float64, 20) | arrays(np.float16, 30) | arrays(np.uint64, (2, 9)))
def test_literals_round_trip_exactly(array):
    again = eval(array_literal(array, dtype_of(array.dtype), f"np.{array.dtype}"))
    assert (again.dtype, again.shape) == (array.dtype, array.shape)
    is_number = array == array
    assert again[is_number].tobytes() == array[is_number].tobytes()
    assert np.array_equal(again == again, is_number)


def test_products_reach_blas():
    def attention(q, k):
        return jnp.einsum("bqhd,bkhd->bhqk", q, k)

    q = normal(2, 32, 4, 16)
    assert "einsum" not in source_of(attention, q, q)
    assert_matches_jax(attention, q, q[:, ::-1], target="numpy", tol=1e-4)


def test_a_pad_that_crops_allocates_only_its_result():
    x = normal(10000, 4)
    program = assert_matches_jax(lambda x: lax.pad(x, 1.0, [(0, -9997, 0), (0, 9996, 0)]), x, target="numpy")
    tracemalloc.start()
    result = program(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * result.nbytes and result.base is None


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 5), st.integers(-8, 4), st.integers(-8, 4), st.integers(0, 2))
def test_any_pad_agrees_with_jax(size, low, high, gap):
    assume(low + high + size + max(size - 1, 0) * gap >= 0)
    assert_matches_jax(lambda x: lax.pad(x, 1.0, [(low, high, gap)]), normal(size), target="numpy")


@pytest.mark.parametrize("target", [*PYTHON_TARGETS, "cpp"])
def test_closed_over_weights_keep_keys_that_are_no_identifiers(target):
    p = {f"h.{layer}.attn/w": normal(9, 9, seed=layer) for layer in range(2)}
    source = source_of(lambda x: x @ p["h.0.attn/w"] @ p["h.1.attn/w"], normal(9), target=target).lower()
    assert "h_0_attn_w" in source and "h_1_attn_w" in source

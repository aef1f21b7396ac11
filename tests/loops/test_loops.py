"""The shape of the loop nests: what is fused, stored, copied and threaded."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support.agreement import assert_close, normal

import jaxtrans
from jaxtrans import loops
from jaxtrans.ir import dims
from jaxtrans.loops import indices, traverse
from jaxtrans.loops.writer import Writer
from jaxtrans_cpp import CppBackend


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def statements(block, kind):
    return [statement for statement in loops.walk(block) if isinstance(statement, kind)]


def test_an_elementwise_graph_is_one_loop_without_buffers(lowered):
    def f(x):
        shared = jnp.tanh(x)
        return shared * jnp.exp(shared), shared + 1

    (loop,) = lowered(f, f32(300, 500)).main.body
    assert (loop.stop, loop.simd, loop.threads is not None) == (150_000, True, True)
    assert not statements(loop.body, loops.Allocate)


@pytest.mark.parametrize("shape", [(4, 100_000), jax.export.symbolic_shape("rows, columns")])
def test_shared_values_need_no_workspace_when_rows_are_long(lowered, shape):
    def f(x, bias):
        shared = jnp.exp(x + bias)
        return jnp.tanh(shared), jnp.log1p(shared)

    assert lowered(f, f32(*shape), f32(shape[1])).main.workspace_bytes == 0


def test_softmax_keeps_one_row(lowered):
    main = lowered(jax.nn.softmax, f32(512, 700)).main
    assert (len(main.body), main.workspace_bytes, main.stack_bytes) == (1, 0, 700 * 4)


def test_rearranging_copies_nothing(lowered):
    def f(x):
        return jnp.pad(jnp.concatenate([x.T[::-1], x.reshape(90, 80)[:, ::2].repeat(1, 0)[:, :40]], 1), 1) * 2

    assert not statements(lowered(f, f32(80, 90)).main.body, loops.Allocate)


def test_a_stencil_has_no_test_in_its_loops(lowered):
    body = lowered(lambda x: jnp.roll(x, 1) + jnp.roll(x, -1), f32(1000)).main.body
    assert [(loop.start, loop.stop) for loop in statements(body, loops.For)] == [(1, 999)]


@pytest.mark.parametrize(
    "step",
    [
        lambda i, table: table.at[i].set(table[i - 1] * 2),
        lambda i, table: table.at[i].set(table[i + 1]).at[i + 1].set(table[i]),
        lambda i, table: lax.cond(i % 2 == 0, lambda: table.at[i, 0].add(1), lambda: table),
        lambda i, table: lax.fori_loop(0, i, lambda j, inner: inner.at[j].add(inner[i]), table),
    ],
)
def test_updates_in_a_loop_are_in_place(lowered, step):
    main = lowered(lambda table: lax.fori_loop(0, 99, step, table), f32(100, 50)).main
    assert main.workspace_bytes == 0
    assert len(statements(main.body, loops.Copy)) == 1


def test_a_carry_that_reads_its_neighbours_swaps_buffers(lowered):
    main = lowered(lambda u: lax.fori_loop(0, 9, lambda _, u: u + u[::-1], u), f32(5000)).main
    (loop,) = [statement for statement in main.body if isinstance(statement, loops.For)]
    assert (len(statements(loop.body, loops.Swap)), statements(loop.body, loops.Copy)) == (1, [])


def test_the_workspace_is_reused(lowered):
    def f(x):
        for _ in range(12):
            x = jnp.tanh(x @ x)
        return x

    assert lowered(f, f32(200, 200)).main.workspace_bytes <= 2 * 200 * 200 * 4


def test_an_output_lends_its_memory_until_it_is_written(lowered):
    assert lowered(lambda x: x * jnp.cumsum(x, 0)[::-1].max(0), f32(256, 256)).main.workspace_bytes == 0


@pytest.mark.parametrize("limit", [0, 2000, 20_000])
def test_the_stack_is_bounded(lowered, limit):
    def f(x):
        parts = [jnp.cumsum(x * k) for k in range(2, 40)]
        return sum(part[::-1] * part for part in parts)

    main = lowered(f, f32(200), stack_bytes=limit).main
    on_stack = [s.buffer.bytes for s in statements(main.body, loops.Allocate) if s.offset is None]
    assert limit // 2 <= sum(on_stack) <= limit


def test_threads_need_work_and_permission(lowered):
    def is_threaded(size, **options):
        return lowered(jnp.exp, f32(size), **options).main.body[0].threads is not None

    assert (is_threaded(100), is_threaded(100_000), is_threaded(100_000, threads=False)) == (False, True, False)


def test_a_long_sum_runs_on_threads(lowered):
    body = lowered(lambda x: jnp.exp(x).sum(), f32(500_000)).main.body
    assert statements(body, loops.For)[0].threads is not None


def test_points_that_are_read_often_are_stored_by_columns(lowered):
    def f(x):
        return ((x[:, None] - x) ** 2).sum(-1).max(1)

    (inner,) = [loop for loop in statements(lowered(f, f32(64, 3)).main.body, loops.For) if loops.accumulations(loop)]
    loads = [part for s in inner.body for part in traverse.parts(traverse.operands(s)) if isinstance(part, loops.Load)]
    assert {indices.linear_form(load.offset)[0].get(inner.counter, 0) for load in loads} == {0, 1}


def test_a_sort_of_which_little_is_used_selects(lowered):
    program = lowered(lambda x: (jnp.sort(x)[:3], jnp.argsort(-x)[:5], jnp.sort(x * x)), f32(1000))
    assert [call.callee for call in statements(program.main.body, loops.Call)] == ["smallest", "argsmallest", "sort"]


def test_a_function_called_often_is_lowered_once(lowered):
    @jax.jit
    def polish(x):
        for _ in range(4):
            x = x * jnp.cos(x) + 1
        return x

    program = lowered(lambda x: polish(polish(x) * polish(-x)), f32(3))
    assert [procedure.name for procedure in program.procedures] == ["polish"]


def test_the_plain_target_needs_no_library(monkeypatch):
    def f(x, keys):
        return jnp.sort(x, 0), lax.sort((keys, x[0], x[1]), num_keys=2), x @ x.T, jnp.linalg.inv(x[:5, :5])

    original = CppBackend.__init__

    def plain(backend, options=None):
        original(backend, options)
        backend._target = loops.Target()

    monkeypatch.setattr(CppBackend, "__init__", plain)
    x, keys = normal(21, 37), np.arange(37, dtype=np.int32) % 3
    x[7:9, 8] = np.nan, -np.inf
    program = jaxtrans.transpile(f, x, keys, target="cpp")
    assert not any(word in program.source for word in ("jt::sort", "jt::argsort", "jt::matmul", "jt::lu", "PARALLEL"))
    assert_close(program(x, keys), f(x, keys), 1e-4)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(-3, 3), min_size=5, max_size=5))
def test_what_is_proven_about_an_index_holds(numbers):
    size, writer = dims.variable("n"), Writer(loops.Target())
    row, column = writer.counter(0, size), writer.counter(1, 4)
    a, b, c, d, e = numbers
    index = (a * size + b) * dims.variable(row) + c * dims.variable(column) + d * size + e
    values = [
        dims.substitute(index, {"n": n, row: i, column: j})
        for n, j in itertools.product((1, 2, 7, 50), (1, 2, 3))
        for i in range(n)
    ]
    verdict = indices.is_below(index, 0)
    assert verdict is None or {value < 0 for value in values} == {verdict}
    if a == b == d == 0:
        assert indices.limits(index) == (min(values), max(values))

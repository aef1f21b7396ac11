"""What the scheduler makes of programs of real size: their nests, their memory and their results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close, normal

import jaxtrans
from jaxtrans import loops
from jaxtrans.loops import compiler
from jaxtrans.loops.tiles.schedule import show_schedule
from jaxtrans_cpp import CppBackend


def whole(*shape, seed=0):
    return np.round(2 * normal(*shape, seed=seed))


def integers(high, size):
    return np.random.default_rng(0).integers(high, size=size, dtype=np.int32)


def agrees(function, *arguments, tolerance=0):
    program = jaxtrans.transpile(function, *arguments, target="cpp")
    assert_close(program(*arguments), jax.jit(function)(*arguments), tolerance, tolerance)
    return program.source


def threaded(program):
    return [s for s in loops.walk(program.main.body) if isinstance(s, loops.For) and s.threads is not None]


def use_schedule(schedule, monkeypatch):
    monkeypatch.setattr(CppBackend, "loop_target", dataclasses.replace(CppBackend.loop_target, schedule=schedule))


def halvings(n):
    return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] // 2 + s[0] % 4 // 3, s[1] + 1), (n, 0))[1]


def test_a_vmapped_while_runs_tile_by_tile(lowered):
    starts = integers(10**6, 50_021) - 1000
    (tiles,) = threaded(program := lowered(jax.vmap(halvings), starts))
    assert any(isinstance(s, loops.While) for s in tiles.body) and program.main.workspace_bytes < 1 << 15
    assert "shift_right" in agrees(jax.vmap(halvings), starts)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, k: (jnp.where(x > 0, x - 1, x), k + 1),
        lambda x, k: (x - 1, k),
        lambda x, k: (jnp.where(x > -2, x - 1, x), k),
        lambda x, k: (jnp.where(x > 0, x - 1, x - 2), k),
    ],
)
def test_a_while_whose_items_wait_for_each_other_stays_whole(step, monkeypatch, lowered):
    def f(x):
        return lax.while_loop(lambda s: (s[0] > 0).any(), lambda s: step(*s), (x, 0))

    use_schedule([loops.Tiling(seed, 0, 64) for seed in range(10)], monkeypatch)
    x = np.sort(integers(30, 100_000))
    assert any(isinstance(s, loops.While) for s in lowered(f, x).main.body)
    agrees(f, x)


def test_a_clock_beside_a_batch_is_kept(lowered):
    def f(x):
        return lax.fori_loop(0, 50, lambda _, s: (jnp.where(s[0] > s[1], s[0] - 3, s[0] + 2), s[1] + 0.5), (x, 0.0))

    (tiles,) = threaded(lowered(f, whole(100_003)))
    assert tiles.counter.name == "tile"
    agrees(f, whole(100_003))


def attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 4, -jnp.inf)) @ v


def test_attention_keeps_no_square_matrix(lowered):
    for length in (2048, 8192):
        assert lowered(attention, *[normal(length, 32)] * 3).main.workspace_bytes < 1200 * length
    agrees(attention, *(normal(1500, 32, seed=k) for k in range(3)), tolerance=1e-4)


def test_a_convolution_and_its_gradients_keep_no_whole_patches(lowered):
    def loss(x, kernel):
        return (lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")) ** 2).sum()

    x, kernel = np.sign(whole(8, 48, 48, 16)), np.sign(whole(3, 3, 16, 16, seed=1))
    assert lowered(jax.grad(loss, (0, 1)), x, kernel).main.workspace_bytes < 6 * x.nbytes
    agrees(jax.grad(loss, (0, 1)), x, kernel)


def test_a_stencil_pipeline_keeps_no_whole_stage(lowered):
    def f(x):
        for _ in range(3):
            x = jnp.clip(x[:-2, 1:-1] * x[2:, 1:-1] - x[1:-1, :-2] + x[1:-1, 2:], -9, 9)
        return x

    image = whole(1003, 1100)
    assert lowered(f, image).main.workspace_bytes < image.nbytes / 4
    agrees(f, image)


@pytest.mark.parametrize("segment", [jax.ops.segment_sum, jax.ops.segment_max])
def test_a_long_segment_reduction_runs_on_threads(segment, lowered):
    def f(x, ids):
        return segment(x * 3, ids, 100)

    arguments = whole(300_007), integers(110, 300_007) - 5
    assert threaded(lowered(f, *arguments))[0].counter.name == "tile"
    agrees(f, *arguments)


@pytest.mark.parametrize("order", [np.sort, np.asarray])
def test_sorted_segments_are_reduced_in_a_variable_even_if_they_are_not_sorted(order):
    def segments(start, values, owners):
        updates = (start.at[owners].add, start[:3].at[owners].max, (start * 2).at[owners].min)
        return [update(values, indices_are_sorted=True) * 2 for update in updates]

    values, owners = whole(500), order(integers(60, 500) - 8)
    values[77] = np.nan
    assert agrees(segments, whole(40, seed=1), values, owners).count("float running") == 3


def test_a_few_large_iterations_take_the_threads_only_if_they_share_out_evenly():
    assert "shares_evenly(3)" in agrees(jnp.matmul, whole(3, 90, 100), whole(3, 100, 110, seed=1))


def test_a_product_and_its_transpose_read_the_matrix_once(lowered):
    def f(a, x):
        return (a @ x) @ a

    a, x = np.sign(whole(3001, 1000)), np.sign(whole(1000))
    (tiles,) = threaded(lowered(f, a, x))
    assert [s.callee for s in tiles.body if isinstance(s, loops.Call)] == ["matmul"] * 2
    agrees(f, a, x)


def test_a_thread_has_scratch_beyond_its_stack(lowered):
    rows = normal(40, 5000)
    (loop,) = threaded(lowered(jnp.sort, rows))
    assert loop.scratch.bytes > 1 << 16
    agrees(jnp.sort, rows)


def test_the_gradient_of_a_row_update_costs_a_row(lowered):
    def loss(table, order):
        return (lax.scan(lambda t, i: (t.at[i].set(t[i] - t[i - 1]), None), table, order)[0] ** 2).sum()

    arguments = whole(2000, 32), integers(2000, 300)
    assert lowered(jax.grad(loss), *arguments).main.work < 20 * arguments[0].size
    agrees(jax.grad(loss), *arguments)


def test_rows_of_nine_in_a_loop_are_stored_by_columns():
    def f(x):
        return lax.fori_loop(0, 30, lambda _, x: jnp.clip(x.sum(1, keepdims=True) - jnp.roll(x, 1, 1), -5, 5), x)

    assert "< 9; ++" not in agrees(f, whole(2000, 9))


@pytest.mark.parametrize("rows", [1, 3, 7, 12])
def test_a_few_rows_against_large_weights(rows):
    agrees(jnp.matmul, whole(rows, 301), whole(301, 1109, seed=1))


@pytest.mark.parametrize(("side", "dtype"), [(5, np.float32), (12, np.float64)])
def test_small_factorizations_run_across_lanes(side, dtype):
    def f(a, b):
        lower = jnp.linalg.cholesky(a)
        options = [{"left_side": left, "lower": low, "transpose_a": left == low} for left in (0, 1) for low in (0, 1)]
        solved = [lax.linalg.triangular_solve(a, b if each["left_side"] else b.mT, **each) for each in options]
        return lower, lax.linalg.lu(b), lax.linalg.lu(b.mT), solved, jnp.linalg.solve(a, b)

    b = normal(37, side, 7).astype(dtype)
    a = b @ b.swapaxes(1, 2) + side * np.eye(side, dtype=dtype)
    a[3], b[5, :, 0] = -a[3], 0
    with jax.enable_x64(dtype == np.float64):
        source = agrees(f, a, b, tolerance=3000 * np.finfo(dtype).eps)
    assert all(f"jt::{name}_each(" in source for name in ("cholesky", "lu", "triangular_solve"))


def test_eigenvalues_are_made_without_their_vectors():
    assert "jt::eigenvalues(" in agrees(jnp.linalg.eigvalsh, normal(3, 20, 20), tolerance=1e-4)


def test_a_transform_down_columns_needs_no_transpose():
    assert "jt::fft_columns(" in agrees(
        lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * 2), normal(2, 37, 50), tolerance=1e-4
    )


def test_a_loop_that_is_repeated_for_many_leaves_is_compiled_once():
    def step(rate, weights, gradients):
        return jax.tree.map(lambda w, g: w - rate * g[::-1], weights, gradients)

    weights, gradients = ([whole(100, seed=k + shift) for k in range(40)] for shift in (0, 40))
    assert agrees(step, 0.5, weights, gradients).count("for (") == 1


def test_repeated_loops_may_update_donated_leaves():
    def step(weights, gradients):
        return [w.at[3:].add(g[:-3]) * 2 for w, g in zip(weights, gradients)]

    weights, gradients = ([whole(3000, seed=k + shift) for k in range(20)] for shift in (0, 20))
    want = jax.jit(step)(jax.tree.map(jnp.array, weights), gradients)
    program = jaxtrans.transpile(step, weights, gradients, target="cpp", donate_argnums=0)
    assert_close(program(weights, gradients), want, 0, 0)


def test_a_schedule_can_be_read_changed_and_passed_in(monkeypatch):
    def layers(x, w):
        return (jnp.maximum(x @ w, 0) @ w.T).max(1)

    def source_and_schedule():
        with compiler.observing((stages := []).append):
            return jaxtrans.transpile(layers, *arguments, target="cpp").source, stages[-1].schedule

    arguments = whole(8192, 8), whole(8, 256, seed=1)
    source, (chosen,) = source_and_schedule()
    assert chosen.estimate.net_gain > 0 and "dot max dot reduce_max" in show_schedule([chosen])
    use_schedule([chosen.tiling], monkeypatch)
    assert source_and_schedule()[0] == source
    use_schedule([dataclasses.replace(chosen.tiling, size=1000)], monkeypatch)
    assert "parallel_for({0, 9}" in agrees(layers, *arguments)
    use_schedule([], monkeypatch)
    assert "tile" not in source_and_schedule()[0]


def test_index_tables_are_made_while_translating():
    def lower_triangle(entries):
        return jnp.zeros((30, 30)).at[jnp.tril_indices(30, -1)].set(entries)

    source = agrees(lower_triangle, whole(435)).rpartition("#endif  // JAXTRANS_")[2]
    assert source.count("[435] = {") == 2 and source.count("for (") <= 3


@pytest.mark.parametrize("fill", [-1e30, -np.inf])
def test_attention_skips_the_columns_that_its_mask_blanks(fill, lowered):
    def attention(q, k, v, lengths):
        return jax.nn.softmax(jnp.where(jnp.arange(len(k)) < lengths[:, None], q @ k.T / 4, fill)) @ v

    q, k, v = (normal(length, 32, seed=length) for length in (2000, 1501, 1501))
    lengths = np.minimum(np.arange(2000, dtype=np.int32) - 100, 1501)
    # A blank row has the mean of all, and what is not finite reaches every row. A blank key reaches none.
    v[1400, 3], v[1450, 5], k[1490] = np.inf, np.nan, np.nan
    assert "jt::Index live" in agrees(attention, q, k, v, lengths, tolerance=1e-4)

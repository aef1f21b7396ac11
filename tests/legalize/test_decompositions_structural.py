"""The decompositions of indexing, reductions, windows, convolution and random bits, against lax."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.extend.random import threefry2x32_p
from support.agreement import assert_close
from support.core_target import core_program, on_core, on_jax

import jaxtrans
from jaxtrans.ir.attrs import Window
from jaxtrans.legalize.decompositions import convolution, indexing, random_bits, reductions, windows

examples = settings(max_examples=7, deadline=None, derandomize=True, database=None)
MODES = {"clip": "clip", "drop": "fill"}


def values(shape, dtype=np.float32, seed=0):
    """Small whole numbers, with many ties, on which sums are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def assert_matches_lax(decomposed, original, *inputs, rtol=0.0):
    """Checks the decomposition, and the numpy target's own form of the op."""
    with jax.enable_x64():
        got = [on_core(decomposed, *inputs), jaxtrans.transpile(original, *inputs, target="numpy")(*inputs)]
        want = [on_jax(original, *inputs)] * 2
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), rtol, 0)


@st.composite
def gathers(draw):
    """(operand, indices, dimension numbers, slice sizes)"""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    roles = [draw(st.sampled_from(["collapsed", "window", "window", "batch"])) for _ in shape]
    with_role = lambda role: tuple(axis for axis, r in enumerate(roles) if r == role)  # noqa: E731
    sizes = tuple(draw(st.integers(1, n)) if role == "window" else 1 for n, role in zip(shape, roles))
    starts = tuple(
        a for a in draw(st.permutations(range(len(shape)))) if roles[a] != "batch" and draw(st.integers(0, 3))
    )
    batch = [shape[axis] for axis in with_role("batch")] + draw(st.lists(st.integers(1, 5), max_size=2))
    order = draw(st.permutations(range(len(batch))))
    offsets = sorted(draw(st.permutations(range(len(batch) + roles.count("window"))))[: roles.count("window")])
    paired = tuple(order.index(i) for i in range(roles.count("batch")))
    numbers = (tuple(offsets), with_role("collapsed"), starts, with_role("batch"), paired)
    indices = np.random.default_rng(0).integers(-1, 4, [*(batch[i] for i in order), len(starts)])
    return values(shape), indices.astype(draw(st.sampled_from(["int32", "int8", "uint32"]))), numbers, sizes


@examples
@given(gathers(), st.sampled_from(list(MODES)))
def test_gather(case, bounds):
    operand, indices, numbers, sizes = case
    numbers = lax.GatherDimensionNumbers(*numbers)
    assert_matches_lax(
        lambda x, i: indexing.gather(x, i, **numbers._asdict(), slice_sizes=sizes, bounds=bounds, fill=9),
        lambda x, i: lax.gather(x, i, numbers, sizes, mode=MODES[bounds], fill_value=9),
        operand,
        indices,
    )


@settings(examples, max_examples=12)
@given(gathers(), st.sampled_from(list(MODES)), st.sampled_from(["apply", "set", "add", "sub", "mul", "min", "max"]))
def test_scatter(case, bounds, combine):
    operand, indices, numbers, sizes = case
    shape = jax.eval_shape(lambda: lax.gather(operand, indices, lax.GatherDimensionNumbers(*numbers), sizes)).shape
    numbers = lax.ScatterDimensionNumbers(*numbers)

    def original(x, i, updates):
        if combine == "apply":
            return lax.scatter_apply(x, i, lambda old: 1 - 2 * old, numbers, update_shape=shape, mode=MODES[bounds])
        function = lax.scatter if combine == "set" else getattr(lax, f"scatter_{combine}")
        return function(x, i, updates, numbers, mode=MODES[bounds])

    attrs = {**numbers._asdict(), "bounds": bounds, "combine": combine, "unique": False}
    decomposed = lambda *xs: indexing.scatter(*xs, **attrs, region=lambda old, _: [1 - 2 * old])  # noqa: E731
    assert_matches_lax(decomposed, original, operand.astype(np.int32), indices, values(shape, np.int32, seed=1))


@pytest.mark.parametrize(("shape", "axes"), [((3, 5), (1,)), ((40, 2, 33), (0, 2)), ((0, 2), (0,)), ((3,), ())])
def test_reduce(shape, axes):
    def first_largest(a, i, b, j):
        keep = (a > b) | ((a == b) & (i < j))
        return [jnp.where(keep, a, b), jnp.where(keep, i, j)]

    initial = (np.float32(-np.inf), np.int32(0))
    assert_matches_lax(
        lambda *xs: reductions.reduce(*xs, *map(jnp.asarray, initial), axes=axes, region=first_largest),
        lambda *xs: lax.reduce(xs, initial, lambda a, b: tuple(first_largest(*a, *b)), axes),
        values(shape),
        values(shape, np.int32, seed=1),
    )
    for dtype in (bool, np.int8):
        assert_matches_lax(
            lambda x: reductions.reduce_xor(x, axes=axes), lambda x: lax.reduce_xor(x, axes), values(shape, dtype)
        )


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
@pytest.mark.parametrize(("shape", "axis", "reverse"), [((2, 5), 1, True), ((300, 2), 0, False), ((2, 17), 1, True)])
def test_cumulative(name, shape, axis, reverse):
    x = np.random.default_rng(0).uniform(0.5, 1.6, shape)
    decomposed = reductions.DECOMPOSITIONS[name]
    assert_matches_lax(
        lambda x: decomposed(x, axis=axis, reverse=reverse),
        lambda x: getattr(lax, name)(x, axis, reverse),
        x,
        rtol=1e-12,
    )


def test_long_cumsum_stays_accurate():
    x = np.full(1_000_000, 0.1, np.float32)
    got = on_core(lax.cumsum, x)
    np.testing.assert_allclose(got, np.cumsum(x, dtype=np.float64), rtol=1e-6)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([0, -0.0, np.nan, -np.nan, np.inf, 0, -0.0, -np.inf]),
        values((2, 9), np.uint8),
        values((2, 9), np.int32),
    ],
)
def test_top_k(x):
    assert_matches_lax(lambda x: reductions.top_k(x, k=7, axis=x.ndim - 1), lambda x: lax.top_k(x, 7), x)


@st.composite
def pools(draw, dilated=True):
    shape = draw(st.lists(st.integers(1, 14), min_size=1, max_size=2))

    def each(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in shape)

    gaps = [each(1, 1, 2) if dilated else each(1) for _ in range(2)]
    return values(shape), Window(each(2, 1, 3, 4, 10), each(1, 2, 3, 10), tuple(zip(each(0, 1, 4), each(0, 2))), *gaps)


@examples
@given(pools(), st.sampled_from([("sum", lax.add, 0), ("max", lax.max, -np.inf), ("min", lax.min, np.inf)]))
def test_pooling(case, kind):
    (x, window), (name, combine, identity) = case, kind
    assert_matches_lax(
        lambda x: windows.DECOMPOSITIONS[f"window_{name}"](x, **dataclasses.asdict(window)),
        lambda x: lax.reduce_window(x, np.float32(identity), combine, *dataclasses.astuple(window)),
        x,
    )


@examples
@given(pools())
def test_reduce_window_with_a_start_that_is_no_identity(case):
    x, window = case
    assert_matches_lax(
        lambda x: windows.reduce_window(x, jnp.float32(1), **dataclasses.asdict(window), region=lambda a, b: [a + b]),
        lambda x: lax.reduce_window(x, np.float32(1), lambda a, b: a + b, *dataclasses.astuple(window)),
        x,
    )


@examples
@given(pools(dilated=False), st.booleans(), st.sampled_from([4, np.nan, -np.inf]))
def test_derivatives_of_pooling(case, largest, special):
    x, window = case
    x[x == 4] = special
    start, combine = (-np.inf, lax.max) if largest else (np.inf, lax.min)

    def pool(x):
        return lax.reduce_window(x, np.float32(start), combine, *dataclasses.astuple(window))

    def decomposed(x, tangents, source):
        choice = {"window": window, "largest": largest}
        return windows.select_and_gather_add(tangents, x, **choice), windows.select_and_scatter_add(source, x, **choice)

    def original(x, tangents, source):
        return jax.jvp(pool, [x], [tangents])[1], jax.vjp(pool, x)[1](source)

    assert_matches_lax(decomposed, original, x, values(x.shape, seed=1), values(jax.eval_shape(pool, x).shape, seed=2))


def check_conv(lhs, rhs, strides, padding, lhs_dilation, rhs_dilation, specs, feature_groups=1, batch_groups=1):
    numbers = lax.ConvDimensionNumbers(*specs)
    shared = {"padding": padding, "lhs_dilation": lhs_dilation, "rhs_dilation": rhs_dilation}
    groups = {"feature_groups": feature_groups, "batch_groups": batch_groups}
    assert_matches_lax(
        lambda x, w: convolution.conv(x, w, strides=strides, **shared, **numbers._asdict(), **groups),
        lambda x, w: lax.conv_general_dilated(x, w, strides, *shared.values(), numbers, *groups.values()),
        lhs.transpose(np.argsort(specs[0])),
        rhs.transpose(np.argsort(specs[1])),
    )


@settings(examples, max_examples=12)
@given(st.data())
def test_conv(data):
    def each(*choices):
        return tuple(data.draw(st.sampled_from(choices)) for _ in range(rank))

    rank = data.draw(st.sampled_from([2, 1, 3, 0]))
    feature_groups, batch_groups = data.draw(st.sampled_from([(1, 1), (2, 1), (1, 2)]))
    batch, channels, features = (data.draw(st.integers(1, 2)) for _ in range(3))
    dtype = data.draw(st.sampled_from([np.float32, np.int32]))
    lhs = values((batch * batch_groups, channels * feature_groups, *each(7, 4, 9)), dtype)
    rhs = values((features * feature_groups * batch_groups, channels, *each(2, 1, 4)), dtype, seed=1)
    specs = [tuple(data.draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    padding = tuple(zip(each(0, 2, -1), each(0, 1)))
    check_conv(lhs, rhs, each(1, 2), padding, each(1, 2), each(1, 2), specs, feature_groups, batch_groups)


def test_conv_of_a_batch_that_goes_in_pieces():
    lhs, rhs = values((6, 16, 64, 64)), values((2, 16, 3, 3), seed=1)
    check_conv(lhs, rhs, (1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1), [(0, 1, 2, 3)] * 3)


@pytest.mark.parametrize("shape", [(), (0,), (5, 10), (40_000,)])
def test_threefry(shape):
    words = np.random.default_rng(0).integers(0, 2**32, (4, *shape), np.uint32)
    assert_matches_lax(random_bits.threefry2x32, threefry2x32_p.bind, *words)


@pytest.mark.parametrize("algorithm", ["RNG_DEFAULT", "RNG_PHILOX", "RNG_THREE_FRY"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((), "uint32"),
        ((3, 5, 1), "uint32"),
        ((3, 4, 2), "uint8"),
        ((7,), "uint16"),
        ((3, 3), "uint64"),
        ((0,), "uint32"),
    ],
)
def test_rng_bit_generator(algorithm, shape, dtype):
    # The counter is about to wrap around.
    state = np.uint32([123, 456, 2**32 - 2, 2**32 - 1])
    assert_matches_lax(
        lambda state: random_bits.rng_bit_generator(state, shape=shape, dtype=dtype, algorithm=algorithm),
        lambda state: lax.rng_bit_generator(state, shape, dtype, lax.RandomAlgorithm[algorithm]),
        state.view(np.uint64) if dtype == "uint64" else state,
    )


SYMBOLIC = {
    "cumsum": lambda x: lax.cumsum(x, 0),
    "reduce": lambda x: lax.reduce(x, np.float32(0), lambda a, b: a + b, (0,)),
    "pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID"),
    "pool_gradient": jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 2), "VALID").sum()),
    "conv": lambda x: lax.conv(x[:, None], jnp.ones((2, 1, 3)), (1,), "SAME"),
    "conv_along": lambda x: lax.conv(x.T[None], jnp.ones((2, 6, 3)), (1,), "SAME"),
    "gather": lambda x: jnp.take_along_axis(x, x.astype(int), 1, mode="clip"),
    "scatter": lambda x: jax.vmap(lambda row: row.at[row.astype(int)].add(row))(x),
    "top_k": lambda x: lax.top_k(x, 2)[1],
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes(name):
    program = core_program(SYMBOLIC[name], jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), np.float32))
    x = values((5, 6))
    np.testing.assert_array_equal(program(x), on_jax(SYMBOLIC[name], x))

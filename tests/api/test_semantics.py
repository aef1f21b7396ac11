"""Places where the plain spelling in NumPy or C++ is not what JAX means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from support.agreement import TARGETS, assert_close, assert_matches_jax, normal

import jaxtrans

LOWEST, HIGHEST = -(2**31), 2**31 - 1
SPECIAL = np.float32([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan, 3e9])


def integers(a, b):
    shifts = lax.shift_left(a, b), lax.shift_right_logical(a, b), lax.shift_right_arithmetic(a, b)
    small = a.astype("int8")
    return lax.div(a, b), lax.rem(a, b), a // b, a * a, abs(a), shifts, a**5, lax.clz(a), small.sum(dtype="int8")


def floats(x, y):
    casts = [x.astype(dtype) for dtype in ("int32", "uint8", "bool", "bfloat16")]
    extremes = lax.max(x, y), lax.min(x, y), jax.nn.relu(x), jnp.argmax(x), lax.cummin(x)
    return casts, extremes, jnp.sign(x), x * 0.0, lax.round(x), jnp.round(x), jnp.sort(x), jnp.argsort(y)


def out_of_range(x, i):
    reads = x[i], x.at[i].get(mode="fill"), jnp.take(x, i, axis=1, mode="clip"), x[i[0]], x[i[1], i[2]]
    writes = x.at[i].add(1), x.at[:, i].max(9, mode="clip"), x.at[i[3], 1:].set(0), x.at[i, i].mul(2)
    return reads, writes, lax.dynamic_slice(x, (i[0], i[1]), (2, 2)), lax.dynamic_update_slice(x, x[:2], (i[3], 0))


def huge_indices(x, i):
    rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(x, i[:, None], rows, (1, 3), mode="clip"), lax.dynamic_slice(x, (i[0], i[1]), (2, 2))


def aliases(x, n):
    doubled = 2 * x
    row, turned = doubled[0], doubled.T

    def swap(i, state):
        a, b, last = state
        return b.at[i].set(last), a, b[i]

    def sometimes(i, table):
        return lax.cond(i % 2 == 0, lambda: table.at[i].add(table[i - 1]), lambda: table)

    loops = lax.fori_loop(0, n, swap, (doubled, doubled, row)), lax.fori_loop(0, n, sometimes, x)
    return doubled.at[n].set(0), row, turned, x, loops


def sampling(key, n):
    keys = random.split(key, (2, 2))
    chosen = jnp.where(n > 0, keys[0], keys.T[1])[::-1]
    each = jax.vmap(lambda key: random.bits(key, (3,), "uint16"))(chosen)
    return keys[n], each, random.uniform(random.fold_in(key, n), (3,)), random.permutation(key, 5), random.key(n)


def mutable(x, n):
    ref = jax.new_ref(x)

    def accumulate(i, _):
        ref[i] += ref[i - 1]

    before = ref[0]
    lax.fori_loop(1, n, accumulate, None)
    return before, ref[...]


def uneven_loops(n):
    return jax.vmap(lambda n: lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] // 2, s[1] + 1), (n, 0)))(n)


def nothing(empty, x):
    scanned = lax.scan(lambda total, row: (total + row, row), x, empty)
    return empty.sum(0), empty.T @ empty, jnp.concatenate([empty, x[None]]), scanned, lax.reduce_max(empty, (0,))


def shared_updates(x, i):
    updates = x[0, :2]
    return x[:, 0].at[i].add(updates), x[:, 1].at[i].max(updates, mode="clip")


def loop_in_condition(x):
    return lax.while_loop(lambda v: lax.fori_loop(0, 3, lambda _, u: u * 2, v) < 100, lambda v: v + 1, x)


def half_powers(x, exponent):
    return x**0.5, x**exponent


def overlapping_updates(x):
    square, line = x[:3] + 1, x.ravel() + 1
    return square.at[1].set(square[:, 2]), line.at[1:7].set(line[::2])


def narrow_products(x, y):
    return [jnp.dot(x, y, preferred_element_type=dtype) for dtype in ("float16", "bfloat16", "int32")]


def complex_order(z):
    return jnp.argsort(z), jnp.sort(z[:2]).real, jnp.max(z[:2]).real


TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
CASES = {
    integers: (np.int32([7, -7, 9, LOWEST, HIGHEST, -9]), np.int32([-2, 2, 0, -1, 32, 33])),
    floats: (SPECIAL, np.roll(SPECIAL, 1)),
    out_of_range: (TABLE, np.int32([-1, 5, -7, 4, 1])),
    huge_indices: (TABLE, np.uint32([2**32 - 1, 1, 2**31])),
    aliases: (TABLE, np.int32(3)),
    sampling: (random.key(3), np.int32(1)),
    mutable: (TABLE, np.int32(4)),
    uneven_loops: (np.int32([1, 9, 100]),),
    shared_updates: (TABLE + 1, np.int32([[0, 1], [3, 0], [1, 1]])),
    loop_in_condition: (np.float32(1),),
    half_powers: (np.float32([-np.inf, -0.0, 4, -1]), np.float32(0.5)),
    overlapping_updates: (TABLE,),
    narrow_products: (np.float32([2**17, 1001, -1000, 0.5]), np.float32([2**-17, 1, 1, 6])),
    complex_order: (np.complex64([complex(1, np.nan), 2, complex(0, np.nan)]),),
    nothing: (np.zeros((0, 3), np.float32), TABLE[1]),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_results_are_exactly_those_of_jax(function, target):
    assert_matches_jax(function, *CASES[function], target=target, tol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_conj_takes_real_and_complex_numbers(target):
    assert_matches_jax(lambda x: (lax.conj(x), lax.conj_p.bind(x * 1j)), normal(3), target=target)


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_casts_to_four_bits_saturate(target):
    assert_matches_jax(lambda x: x.astype(jnp.int4).astype("int32"), SPECIAL, target=target, tol=0)


def test_four_bit_integers_wrap():
    def f(x):
        results = x << 2, ~x, x @ x, jnp.maximum(x, 4), lax.cummax(x), lax.div(x, x[::-1]), x * x, -x, x - 1
        return [result.astype("int32") for result in results]

    for dtype in (jnp.int4, jnp.uint4):
        assert_matches_jax(f, np.int8([7, 3, -8, 0]).astype(dtype), target="numpy", tol=0)


@pytest.mark.parametrize("target", ["numpy", "cpp"])
def test_long_float32_sums_keep_their_digits(target):
    def totals(x):
        return x.sum(0), x.cumsum(0)[-1], x.ravel() @ x.ravel()

    assert_matches_jax(totals, np.full((200_000, 2), 0.1, np.float32), target=target, tol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_integer_arguments_have_float0_gradients(target):
    gradient = jax.grad(lambda x, n: (x * n).sum(), (0, 1), allow_int=True)
    assert_matches_jax(gradient, normal(2), np.int32([1, 2]), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_one_program_serves_every_batch_size(target):
    def loss(w, x, y):
        hidden = jnp.tanh(x @ w)
        steps = lax.scan(lambda total, row: (total + row, total), jnp.zeros(3), hidden)[1]
        return jnp.mean((hidden - y) ** 2) + steps.reshape(-1)[::2].sum() / x.shape[0] ** 2

    (batch,) = jax.export.symbolic_shape("batch")
    gradient, w = jax.grad(loss), normal(4, 3)
    examples = [jax.ShapeDtypeStruct((batch, size), np.float32) for size in (4, 3)]
    program = jaxtrans.transpile(gradient, w, *examples, target=target)
    for size in (1, 7, 1000):
        x, y = normal(size, 4), normal(size, 3, seed=1)
        np.testing.assert_allclose(program(w, x, y), jax.jit(gradient)(w, x, y), rtol=1e-3, atol=1e-5)
    with pytest.raises(jaxtrans.ArgumentError, match="batch = 2"):
        program(w, normal(2, 4), normal(3, 3))


@pytest.mark.parametrize("target", TARGETS)
def test_64_bit_counters_and_indices_keep_their_high_bits(target):
    def count(start):
        return lax.fori_loop(start, start + 5, lambda i, total: total + i % 7, 0)

    def update(x, start):
        return lax.dynamic_update_index_in_dim(x, -1.0, start, 0)

    with jax.enable_x64(True):
        assert_matches_jax(count, np.int64(2**60 + 1), target=target, tol=0)
        assert_matches_jax(update, np.zeros(4), np.int64(2**32 + 1), target=target, tol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_symbolic_sizes_may_be_empty_and_their_counters_wrap(target):
    def edges(x):
        wrapped = (jnp.arange(x.shape[0]) * 1000 < 0).sum()
        return lax.pad(x[1:], 0.0, [(1, 1, 1)]), jnp.max(x[1:], initial=-1.0), wrapped

    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    program = jaxtrans.transpile(edges, example, target=target)
    for x in (normal(1), normal(2_200_000)):
        assert_close(program(x), jax.jit(edges)(x), rtol=0)

"""Programs for four devices. Each entry makes a function and its arguments, which hold small whole numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

PROGRAMS = {}
GROUPS = [[3, 0], [1, 2]]


def program(make):
    PROGRAMS[make.__name__] = make
    return make


def numbers(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def mesh(**sizes):
    return Mesh(np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()]), tuple(sizes))


def exchanges(x, axes, groups=None):
    return (
        lax.psum(x, axes, axis_index_groups=groups),
        lax.pmax(x, axes, axis_index_groups=groups),
        lax.pmin(x, axes, axis_index_groups=groups),
        lax.all_gather(x, axes, axis=1, axis_index_groups=groups),
        lax.all_gather(x, axes, axis=1, tiled=True, axis_index_groups=groups),
        lax.all_to_all(x, axes, 0, 1, tiled=True, axis_index_groups=groups),
        lax.all_to_all(x, axes, 1, 0, tiled=True, axis_index_groups=groups),
        lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True, axis_index_groups=groups),
        lax.ppermute(x, tuple(sorted(axes)), [(0, 1)]) + lax.axis_index(axes),
    )


@program
def every_collective():
    def f(x):
        ring = lax.ppermute(x, "i", [(n, (n + 1) % 4) for n in range(4)])
        return exchanges(x, "i"), ring, lax.all_to_all(x, "i", 0, 1), lax.psum_scatter(x, "i"), lax.pmean(x, "i")

    return jax.pmap(f, "i"), (numbers(4, 4, 8),)


@program
def index_groups():
    return jax.pmap(lambda x: exchanges(x, "i", GROUPS), "i"), (numbers(4, 2, 4, dtype=np.int32),)


@program
def two_axes():
    def f(x):
        return [exchanges(x, axes) for axes in ("a", "b", ("b", "a"))]

    mapped = jax.shard_map(f, mesh=mesh(a=2, b=2), in_specs=P("b", "a"), out_specs=P(("b", "a")), check_vma=False)
    return mapped, (numbers(8, 8),)


@program
def partly_replicated():
    def f(x, y, w):
        return lax.psum(x @ y, "b") * w, w + 1, y

    specs = {"in_specs": (P("a", "b"), P("b"), P()), "out_specs": (P("a"), P("b"), P("b", "a"))}
    return jax.shard_map(f, mesh=mesh(a=2, b=2), **specs), (numbers(4, 6), numbers(6, 3), numbers(3))


@program
def nested_maps():
    def outer(x):
        inner = jax.shard_map(
            lambda y: (lax.psum(y, ("a", "b")), y * lax.axis_index("b")),
            in_specs=P(None, "b"),
            out_specs=(P(), P("b")),
            axis_names={"b"},
        )
        return inner(x + 1)

    return jax.shard_map(outer, mesh=mesh(a=2, b=2), in_specs=P("a"), out_specs=(P(), P("a")), axis_names={"a"}), (
        numbers(4, 6),
    )


@program
def named_vmap_in_pmap():
    def f(x):
        return x - lax.psum(x, ("i", "j")) * lax.pmax(x, "j"), lax.pmin(x, "j") + lax.axis_index("j")

    return jax.pmap(jax.vmap(f, axis_name="j"), "i"), (numbers(4, 2, 3),)


@program
def axes_of_pmap():
    def f(x, scale):
        return x * scale, lax.psum(x, "i")

    return jax.pmap(f, "i", in_axes=(1, None), out_axes=(1, None)), (numbers(3, 4, 2), np.float32(2))


@program
def work_around_the_map():
    def f(x, w):
        rows = jax.pmap(lambda row: jnp.sort(row)[:2])(x * w)
        return jnp.sort(rows.ravel())[:3], x.sum()

    return f, (numbers(4, 5), numbers(5, seed=1))


@program
def loops_with_collectives():
    centered = jax.jit(lambda x: x - lax.pmax(x, "i"))

    def f(x, w):
        def step(carry, row):
            shared, own = carry
            return (shared + lax.psum(row, "i"), centered(own) + row), (own, shared)

        scanned = lax.scan(step, (w, w), x, reverse=True)
        passed = lax.fori_loop(0, 3, lambda n, y: lax.ppermute(y, "i", [(0, 1), (1, 2), (3, 0)]) + n, x[0])
        grown = lax.while_loop(lambda y: lax.psum(y.sum(), "i") < 500, lambda y: 2 * y + 1, abs(x))
        chosen = lax.cond(lax.psum(x[0, 0], "i") > 0, lambda: lax.pmin(x, "i"), lambda: x + 1)
        return scanned, passed, grown, chosen

    return jax.pmap(f, "i", in_axes=(0, None)), (numbers(4, 3, 2), numbers(2))


@program
def groups_that_disagree():
    def f(x):
        row = lax.axis_index("a")
        counted = lax.fori_loop(0, row + 1, lambda n, y: lax.psum(y, "b") + x * n, x)
        grown = lax.while_loop(lambda y: lax.psum(y.sum(), "b") < 20 + 200 * row, lambda y: 2 * y + 1, abs(x))
        return counted, grown, lax.cond(row == 1, lambda: lax.pmax(x, "b"), lambda: -x)

    return jax.shard_map(f, mesh=mesh(a=2, b=2), in_specs=P("a", "b"), out_specs=P("a", "b"), check_vma=False), (
        numbers(2, 4),
    )


@program
def keys():
    def f(key):
        own = jax.random.fold_in(key, lax.axis_index("i"))
        return jax.random.randint(own, (3,), 0, 100), lax.all_gather(jax.random.key_data(own), "i")

    return jax.pmap(f, "i"), (jax.random.split(jax.random.key(0), 4),)


@program
def gradient_through_a_map():
    def f(x, w):
        y = lax.all_to_all(x * w, "i", 1, 0, tiled=True) ** 2
        y = lax.psum_scatter(lax.all_gather(y, "i", tiled=True) * w[0], "i", tiled=True)
        return lax.psum((lax.ppermute(y, "i", [(0, 2), (1, 0)]) * y).sum(), "i")

    mapped = jax.shard_map(f, mesh=mesh(i=4), in_specs=(P("i"), P()), out_specs=P())
    return jax.value_and_grad(mapped, (0, 1)), (numbers(4, 4), numbers(4, seed=2))


@program
def map_in_a_loop():
    smooth = jax.pmap(lambda x: x + lax.ppermute(x, "i", [(n, (n + 1) % 4) for n in range(4)]), "i")
    return lambda x: lax.fori_loop(0, 3, lambda _, y: smooth(y) - 1, x), (numbers(4, 2),)


@program
def other_dtypes():
    def f(x):
        narrow = x.astype(jnp.bfloat16), x.astype(jnp.float16), x.astype(jnp.int8), x * (1 + 2j)
        return lax.psum(narrow, "i"), lax.all_gather((*narrow, x > 0), "i"), lax.pmax(x > 2, "i"), lax.psum(x > 0, "i")

    return jax.pmap(f, "i"), (numbers(4, 3),)


@program
def extremes_with_nans():
    x = np.float32([[np.nan, 1, np.nan], [2, np.nan, np.nan], [3, 0, np.nan], [np.inf, -1, np.nan]])
    return jax.pmap(lambda x: (lax.pmax(x, "i"), lax.pmin(x, "i")), "i"), (x,)


@functools.cache
def case(name):
    """The function, its arguments, and JAX's result."""
    f, args = PROGRAMS[name]()
    return f, args, jax.jit(f)(*args)

"""Donated state is updated in its own memory."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close, normal

import jaxtrans

each_target = pytest.mark.parametrize("target", ["numpy", "cpp", pytest.param("torch", marks=pytest.mark.torch)])


def write(cache, row, at):
    return cache.at[at].set(jnp.tanh(row + cache[at - 1]))


def in_scan(caches, row, at):
    def step(cache, offset):
        cache = lax.dynamic_update_slice(cache, (row * cache[0])[None], (at + offset, 0))
        return cache, cache[at]

    cache, rows = lax.scan(step, caches[0], jnp.arange(3))
    return [cache, *caches[1:]], rows


def by_layer(caches, row, at):
    new = []
    for cache in caches:
        new.append(write(cache, row, at))
        row = jnp.sin(new[-1].mean(0)) * 2 + jnp.cos(row)
    return new, row


def arrays_of(target):
    return importlib.import_module("torch").from_numpy if target == "torch" else np.asarray


@each_target
@pytest.mark.parametrize("step", [in_scan, by_layer])
def test_each_cache_keeps_its_memory(target, step):
    caches, row = [normal(300, 70, seed=seed) for seed in range(4)], normal(70)
    want = jax.block_until_ready(jax.jit(step)(caches, row, 5))
    program = jaxtrans.transpile(step, caches, row, 5, target=target, donate_argnames="caches")
    got = jax.tree.map(np.asarray, program(list(map(arrays_of(target), caches)), row, 5))
    assert_close(got, want)
    assert all(map(np.shares_memory, got[0], caches))


@each_target
def test_a_donated_array_that_another_argument_overlaps_is_copied(target):
    def shift(cache, other):
        return cache.at[0].set(7), other[0] + 0.5

    whole = np.zeros((301, 70), np.float32)
    program = jaxtrans.transpile(shift, whole[1:], whole[1:], target=target, donate_argnums=0)
    cache, row = map(np.asarray, program(*map(arrays_of(target), (whole[:-1], whole[:-1][:]))))
    assert (cache[0, 0], row[0], whole.any()) == (7, 0.5, False)


def test_jit_updates_in_place():
    cache, row = jnp.zeros((300, 70)), jnp.ones(70)
    address = cache.unsafe_buffer_pointer()
    new = jaxtrans.jit(write, donate_argnums=0)(cache, row, 5)
    assert new.unsafe_buffer_pointer() == address and cache.is_deleted()
    assert_close(new, write(jnp.zeros((300, 70)), row, 5))

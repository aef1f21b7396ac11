"""A program means the same under any settings of JAX, and says so when a library's version will not do."""

import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.state import discharge
from support.agreement import TARGETS, assert_close, normal

from jaxtrans import UnsupportedError, transpile

KEY = jax.random.key(0)


@pytest.mark.parametrize("target", TARGETS)
def test_each_equation_draws_bits_as_its_context_says(target):
    def draw(key):
        before = jax.random.bits(key, (5,)), jax.random.normal(key, (5,))
        with jax.threefry_partitionable(False):
            inside = jax.random.bits(key, (5,)), jax.random.normal(key, (5,)), jax.random.split(key, 3)
        return before, inside, jax.random.normal(key, (5,))

    assert_close(transpile(draw, KEY, target=target)(KEY), draw(KEY))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("traced_with", [True, False])
def test_bits_are_those_of_the_settings_at_transpiling(target, traced_with):
    def draw(key):
        return jax.random.uniform(key, (5,))

    with jax.threefry_partitionable(traced_with):
        program, want = transpile(draw, KEY, target=target), draw(KEY)
    with jax.threefry_partitionable(not traced_with):
        assert_close(program(KEY), want)
        assert program.check(KEY)


@pytest.mark.parametrize(("traced_with", "run_with"), [("rbg", "rbg"), ("threefry2x32", "rbg")])
def test_a_key_keeps_its_implementation(traced_with, run_with):
    def draw(seed):
        return jax.random.bits(jax.random.key(seed, impl="threefry2x32"), (4,)), jax.random.bits(jax.random.key(seed))

    with jax.default_prng_impl(traced_with):
        program, want = transpile(draw, 3), draw(3)
    with jax.default_prng_impl(run_with):
        assert_close(program(3), want)


@pytest.mark.parametrize("target", TARGETS)
def test_strict_promotion_breaks_neither_decompositions_nor_output(target):
    def spectrum(a, count):
        q, r = jnp.linalg.qr(a)
        centred = a - a.mean(0)[None, :] + jnp.arange(4)[:, None].astype(a.dtype) ** count
        return q @ r, jnp.sort(abs(jnp.linalg.eigvals(a))), centred, jnp.where((a > 0)[:1], a, 0)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        program = transpile(spectrum, normal(4, 4), 2, target=target)
        got, want = program(normal(4, 4), 2), spectrum(normal(4, 4), 2)
    assert_close(got, want, 1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_a_block_in_64_bits_stays_in_64_bits(target):
    def precise(x):
        with jax.enable_x64(True):
            return ((x.astype(jnp.float64) + 1e10) - 1e10).astype(jnp.float32)

    assert_close(transpile(precise, normal(3), target=target)(normal(3)), normal(3))


@pytest.mark.parametrize(
    ("target", "library", "attribute", "old", "need"),
    [("numpy", np, "__version__", "1.26.4", "NumPy 2"), ("python", jax, "__version_info__", (0, 4, 30), "JAX 0.10.2")],
)
def test_a_saved_file_says_which_version_it_needs(tmp_path, monkeypatch, target, library, attribute, old, need):
    path = transpile(lambda u: u * 3 + 200, np.uint8(100), target=target, name="f").save(tmp_path)
    assert runpy.run_path(path)["f"](np.uint8(100)) == 244
    monkeypatch.setattr(library, attribute, old)
    with pytest.raises(ImportError, match=need):
        runpy.run_path(path)


def test_a_missing_private_name_costs_only_its_feature(monkeypatch):
    def accumulate(x):
        total = jax.new_ref(x)
        total[...] += 1
        return total[...]

    monkeypatch.delattr(discharge, "discharge_state")
    with pytest.raises(UnsupportedError, match=r"discharge_state.*tested versions, 0\.10\.2"):
        transpile(accumulate, 1.0)
    assert transpile(jnp.negative, 1.0)(1.0) == -1


def test_importing_needs_no_private_name():
    script = "import jax.extend; del jax._src.state.types.AbstractRef\nimport jaxtrans; jaxtrans.transpile(abs, 1.0)"
    subprocess.run([sys.executable, "-c", script], check=True)

"""What the tests of whole programs share."""

import warnings

import jax
import numpy as np

import jaxtrans

PYTHON_TARGETS = ["python", "numpy"]
TARGETS = [*PYTHON_TARGETS, "cpp"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def plain(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(got, want, tol=1e-5):
    """Equal structure, types and values; with `tol=0`, the signs of zeros too."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(map(plain, jax.tree.leaves(got)), map(plain, jax.tree.leaves(want))):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype == jax.dtypes.float0:
            continue
        if not jax.dtypes.issubdtype(theirs.dtype, np.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        np.testing.assert_allclose(ours, theirs, rtol=tol, atol=tol)
        if tol == 0:
            np.testing.assert_array_equal(*(np.signbit(x.real) & ~np.isnan(x) for x in (ours, theirs)))


def assert_matches_jax(function, *args, target, tol=1e-5):
    """The program gives jitted JAX's results, without a warning and without changing its arguments."""
    program = jaxtrans.transpile(function, *args, target=target)
    given = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, args)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = (jax.jit(program) if target == "python" else program)(*given)
    assert_same(got, jax.jit(function)(*args), tol)
    for after, before in zip(jax.tree.leaves(given), jax.tree.leaves(args)):
        assert not isinstance(before, np.ndarray) or after.tobytes() == before.tobytes()
    return program


def source_of(function, *args, target="numpy", **options):
    return jaxtrans.transpile(function, *args, target=target, **options).source

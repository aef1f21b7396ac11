"""What the tests of whole programs share."""

import warnings

import jax
import numpy as np

import jaxtrans

PYTHON_TARGETS = ["python", "numpy"]
TARGETS = [*PYTHON_TARGETS, "cpp"]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def plain(leaf):
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_close(got, want, rtol=1e-5, atol=None):
    """Equal trees, types and integers, and each float by itself within `atol + rtol * abs(want)`.

    `atol` is `rtol` unless it is given. With `rtol=0` alone, the signs of zeros count too.
    """
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(map(plain, jax.tree.leaves(got)), map(plain, jax.tree.leaves(want))):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype == jax.dtypes.float0:
            continue
        if not jax.dtypes.issubdtype(theirs.dtype, np.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        wide = np.complex128 if np.iscomplexobj(theirs) else np.float64
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol if atol is None else atol)
        if rtol == 0 and atol is None:
            np.testing.assert_array_equal(*(np.signbit(x.real) & ~np.isnan(x) for x in (ours, theirs)))


def assert_close_in_norm(got, want, share):
    """For factorizations, whose errors are bounded by a `share` of the largest element and no better."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), map(np.asarray, jax.tree.leaves(want))):
        assert_close(ours, theirs, 0, share * np.max(abs(theirs), where=np.isfinite(theirs), initial=0))


def assert_matches_jax(function, *args, target, tol=1e-5):
    """The program gives jitted JAX's results, without a warning and without changing its arguments."""
    program = jaxtrans.transpile(function, *args, target=target)
    given = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, args)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        got = (jax.jit(program) if target == "python" else program)(*given)
    assert_close(got, jax.jit(function)(*args), tol)
    for after, before in zip(jax.tree.leaves(given), jax.tree.leaves(args)):
        assert not isinstance(before, np.ndarray) or after.tobytes() == before.tobytes()
    return program


def source_of(function, *args, target="numpy", **options):
    return jaxtrans.transpile(function, *args, target=target, **options).source

"""The linear algebra and FFT decompositions, run by JAX, against the primitives that they stand for."""

import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax import lax
from jax._src.lax.linalg import geqp3, geqrf
from support.agreement import assert_close_in_norm

from jaxtrans.legalize.decompositions import fft, linalg

F32, F64, C64, C128 = np.float32, np.float64, np.complex64, np.complex128
REFERENCES = {
    "cholesky": functools.partial(lax.linalg.cholesky, symmetrize_input=False),
    "eigh": functools.partial(lax.linalg.eigh, symmetrize_input=False),
    "lu_pivots_to_permutation": lambda pivots, size: lax.linalg.lu_pivots_to_permutation(pivots, size),
    "geqrf": geqrf,
    "geqp3": geqp3,
    "svd": lambda a, **fields: lax.linalg.svd_p.bind(a, subset_by_index=None, algorithm=None, **fields),
    "fft": lambda x, kind, lengths: lax.fft(x, lax.FftType[kind.upper()], lengths),
}
SOLVE_FLAGS = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
PLAIN_SOLVE = dict(zip(SOLVE_FLAGS, (True, True, False, False, False)))
BOTH_SIDES = {"compute_left_eigenvectors": True, "compute_right_eigenvectors": True}


@pytest.fixture(autouse=True, scope="module")
def x64():
    with jax.enable_x64():
        yield


def random(shape, dtype):
    real, imag = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().mT


@functools.cache
def compiled(name, **fields):
    function = functools.partial((linalg.DECOMPOSITIONS | fft.DECOMPOSITIONS)[name], **fields)
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def run(name, *inputs, **fields):
    """Our outputs and JAX's, whose types must be the same."""
    reference = functools.partial(REFERENCES.get(name) or getattr(lax.linalg, name), **fields)
    got = [np.asarray(x) for x in jax.tree.leaves(compiled(name, **fields)(*inputs))]
    want = [np.asarray(x) for x in jax.tree.leaves(jax.jit(reference)(*inputs))]
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want]
    return got, want


def assert_near(got, want, ulps=200):
    assert_close_in_norm(got, want, ulps * np.finfo(want.dtype).eps if want.dtype.kind != "i" else 0)


def assert_matches_lax(name, *inputs, **fields):
    for got, want in zip(*run(name, *inputs, **fields)):
        assert_near(got, want)


def assert_orthonormal(q):
    assert_near(adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[-1], dtype=q.dtype), (adjoint(q) @ q).shape))


@pytest.mark.parametrize(("n", "dtype"), [(0, F32), (1, F64), (3, C64), (4, F32), (9, C128), (20, F32)])
def test_cholesky_reads_the_lower_triangle_and_fails_per_matrix(n, dtype):
    a = random((3, n, n), dtype)
    a = np.tril(a @ adjoint(a) + n * np.eye(n, dtype=dtype)) + np.triu(np.full_like(a, np.nan), 1)
    a[1, -1:, -1:] = -1
    assert_matches_lax("cholesky", a)
    # Builds of LAPACK differ in whether a NaN pivot spoils the columns before it. Here it does not.
    want = np.array(lax.linalg.cholesky(a, symmetrize_input=False))
    a[2, -1:, -1:] = want[2, -1:, -1:] = np.nan
    assert_near(np.asarray(compiled("cholesky")(a)), want)


def test_cholesky_update():
    w = random((5,), F32)
    w[0] = 0
    assert_matches_lax("cholesky_update", np.triu(random((5, 5), F32)), w)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((0, 3), F32), ((1, 1), F32), ((4, 3), C64), ((2, 5), F64), ((9, 12), F32), ((11, 8), C128)],
)
def test_lu_also_of_singular_matrices(shape, dtype):
    a = random((3, *shape), dtype)
    a[1, :, 0] = 0
    a[2] = 1
    assert_matches_lax("lu", a)


@pytest.mark.parametrize(("count", "size"), [(0, 0), (0, 2), (3, 4), (8, 9)])
def test_pivots_to_permutation(count, size):
    pivots = np.random.default_rng(0).integers(max(size, 1), size=(5, count), dtype=np.int32)
    assert_matches_lax("lu_pivots_to_permutation", pivots, size=size)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_triangular_solve_ignores_the_other_triangle(flags):
    left_side, lower, transpose = flags
    n = 3 if left_side else 8
    fields = dict(zip(SOLVE_FLAGS, (*flags, left_side != lower, lower != transpose)))
    a = random((2, n, n), C64) + 4 * np.eye(n, dtype=C64)
    a = np.where(np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T, a, np.nan)
    assert_matches_lax("triangular_solve", a, random((2, n, 2) if left_side else (2, 2, n), C64), **fields)


@pytest.mark.parametrize("n", [0, 3, 8])
def test_singular_triangular_solve(n):
    a = random((n, n), F64)
    a[1:2, 1:2] = 0
    assert_matches_lax("triangular_solve", a, random((n, 2), F64), **PLAIN_SOLVE)


@pytest.mark.parametrize(
    ("name", "shapes", "fields"),
    [("cholesky", [(6, 6)], {}), ("lu", [(6, 6)], {}), ("triangular_solve", [(6, 6), (6, 50)], PLAIN_SOLVE)],
)
def test_tiny_matrices_give_straight_line_code(name, shapes, fields):
    function = functools.partial(linalg.DECOMPOSITIONS[name], **fields)
    text = str(jax.make_jaxpr(function)(*(random(shape, F32) for shape in shapes)))
    assert [word for word in ("while", "scan", "gather", "scatter", "dynamic") if word in text] == []


@pytest.mark.parametrize(("n", "dtype"), [(1, F32), (2, C64), (9, F64)])
def test_tridiagonal_solve_pivots_and_fails_per_matrix(n, dtype):
    bands = random((3, 3, n), dtype)
    bands[1, 1, 0] = 0
    bands[:, 2, -1] = 0
    assert_matches_lax("tridiagonal_solve", *bands, random((3, n, 2), dtype), perturb_singular=False)


def test_perturbed_tridiagonal_solve_finds_the_null_vector():
    below, main, above = np.array([[0.0, 1, 1], [1, 2, 1], [1, 1, 0]])
    (got,), (want,) = run("tridiagonal_solve", below, main, above, np.ones((3, 1)), perturb_singular=True)
    assert_near(got / got[0], want / want[0])


@pytest.mark.parametrize(
    ("shape", "dtype", "full", "pivoting"),
    [
        ((0, 3), F32, True, True),
        ((3, 0), F32, True, False),
        ((1, 1), C64, False, False),
        ((7, 4), F32, True, True),
        ((7, 4), C128, False, False),
        ((4, 7), C64, False, True),
    ],
)
def test_qr_has_lapacks_signs(shape, dtype, full, pivoting):
    a = random((3, *shape), dtype)
    a[1] = np.triu(a[1])
    a[2] = 0
    assert_matches_lax("qr", a, full_matrices=full, pivoting=pivoting)


def test_packed_reflectors():
    a = random((2, 6, 4), C64)
    assert_matches_lax("geqrf", a * 1e30)
    assert_matches_lax("geqp3", a, np.array([[0, 0, 0, 0], [0, 1, 0, 1]], np.int32))
    packed, taus = geqrf(a)
    assert_matches_lax("householder_product", packed, taus[:, :3])
    for left, transpose in itertools.product([False, True], repeat=2):
        assert_matches_lax("ormqr", packed, taus, random((2, 6, 6), C64), left=left, transpose=transpose)


@pytest.mark.parametrize(("n", "dtype", "lower"), [(1, F32, True), (6, F64, False), (5, C64, True)])
def test_hessenberg_and_tridiagonal(n, dtype, lower):
    a = random((2, n, n), dtype)
    assert_matches_lax("hessenberg", a)
    assert_matches_lax("tridiagonal", a, lower=lower)


def hard_batch(shape, dtype):
    """Random, of rank one, zero, huge and tiny."""
    a = random(shape, dtype)
    big = float(np.finfo(dtype).max) ** 0.7
    return np.stack([a, np.ones_like(a), np.zeros_like(a), a * big, a / big])


@pytest.mark.parametrize(("n", "dtype", "lower"), [(0, F32, True), (7, C128, False), (40, F32, True)])
def test_eigh(n, dtype, lower):
    a = hard_batch((n, n), dtype)
    got, want = run("eigh", a, lower=lower)
    for vectors, values, their_vectors, their_values in zip(*got, *want):
        assert_near(values, their_values)
        assert_orthonormal(vectors)
        assert_near(vectors * values @ adjoint(vectors), their_vectors * their_values @ adjoint(their_vectors))


@pytest.mark.parametrize(
    ("shape", "dtype", "full"),
    [((0, 2), F32, True), ((9, 5), C64, True), ((4, 7), C128, False), ((30, 30), F32, False)],
)
def test_svd(shape, dtype, full):
    batch = hard_batch(shape, dtype)
    got, want = run("svd", batch, full_matrices=full, compute_uv=True)
    for a, values, u, vh, their_values in zip(batch, *got, want[0]):
        assert_near(values, their_values)
        assert_orthonormal(u)
        assert_orthonormal(adjoint(vh))
        assert_near(u[:, : len(values)] * values @ vh[: len(values)], a)


def assert_eigenvectors(a, values, left, right):
    slack = 200 * np.finfo(a.dtype).eps * np.max(abs(a), initial=0)
    np.testing.assert_allclose(a @ right, right * values, rtol=0, atol=slack)
    np.testing.assert_allclose(adjoint(a) @ left, left * values.conj(), rtol=0, atol=slack)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize(("n", "dtype"), [(0, F32), (8, F64), (5, C64)])
def test_eig_has_lapacks_order(n, dtype):
    a = random((n, n), dtype)
    cycle, defective = np.roll(np.eye(n, dtype=dtype), 1, 0), np.eye(n, k=1, dtype=dtype)
    batch = np.stack([a, np.tril(a), defective, cycle, *hard_batch((n, n), dtype)[1:]])
    got, want = run("eig", np.concatenate([batch, np.full_like(batch[:1], np.nan)]), **BOTH_SIDES)
    assert all(np.isnan(x[-1]).all() for x in got)
    assert_near(got[0][:3], want[0][:3])
    assert_near(abs(got[2][:2]), abs(want[2][:2]))
    for matrix, *results in zip(batch, *got):
        assert_eigenvectors(matrix, *results)


def test_schur():
    a = random((4, 4), F64)
    (form, vectors), (their_form, _) = run("schur", a, compute_schur_vectors=True)
    assert_near(np.diag(form), np.diag(their_form))
    np.testing.assert_array_equal(np.tril(form, -1) != 0, np.tril(their_form, -1) != 0)
    assert_orthonormal(vectors)
    assert_near(vectors @ form @ adjoint(vectors), a)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(arrays(F64, (4, 4), elements=st.integers(-2, 2)))
def test_iterations_converge_on_degenerate_matrices(a):
    with jax.enable_x64():
        form, basis = map(np.asarray, compiled("schur", compute_schur_vectors=True)(a))
        values, u, vh = map(np.asarray, compiled("svd", full_matrices=True, compute_uv=True)(a))
        vectors, eigenvalues = map(np.asarray, compiled("eigh", lower=True)(a + a.T))
    assert_near(basis @ form @ basis.T, a)
    assert not np.tril(form, -2).any()
    assert_near(u * values @ vh, a)
    assert_near(vectors * eigenvalues @ vectors.T, a + a.T)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_iterations_give_nan_for_input_that_is_not_finite(bad):
    a = random((4, 4), F64)
    a[2, 1] = bad
    outputs = [
        *compiled("schur", compute_schur_vectors=True)(a),
        *compiled("svd", full_matrices=True, compute_uv=True)(a),
        *compiled("eigh", lower=True)(a),
    ]
    assert all(np.isnan(x).all() for x in outputs)


@pytest.mark.parametrize(
    ("kind", "lengths", "dtype"),
    [
        ("fft", (1,), C64),
        ("fft", (4096,), C64),
        ("fft", (1009,), C128),
        ("ifft", (3, 34), C128),
        ("rfft", (38,), F32),
        ("rfft", (2, 3, 5), F64),
        ("fft", (0,), C64),
        ("irfft", (4, 18), C128),
        ("irfft", (7,), C64),
        ("irfft", (1,), C64),
    ],
)
def test_fft(kind, lengths, dtype):
    shape = (*lengths[:-1], lengths[-1] // 2 + 1) if kind == "irfft" else lengths
    (got,), (want,) = run("fft", random((2, *shape), dtype), kind=kind, lengths=lengths)
    assert_near(got, want, ulps=10)

"""Linear algebra and FFT, emitted for the python and numpy targets."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close_in_norm

import jaxtrans

targets = pytest.mark.parametrize("target", ["python", "numpy"])


def random(*shape, dtype=np.float32):
    real, imag = np.random.default_rng(1).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_translates(f, *args, target):
    before = [arg.copy() for arg in args]
    assert_close_in_norm(jaxtrans.transpile(f, *args, target=target)(*args), jax.jit(f)(*args), 1e-4)
    for arg, original in zip(args, before):
        np.testing.assert_array_equal(arg, original)


def spectra(a):
    """Vectors are compared by magnitude, since their signs are arbitrary."""
    u, s, vh = lax.linalg.svd(a)
    return (
        lax.linalg.cholesky(a),
        jax.tree.map(abs, lax.linalg.eigh(a, lower=False, symmetrize_input=False)),
        (abs(u), s, abs(vh)),
        lax.linalg.svd(a[..., :2], compute_uv=False, algorithm=lax.linalg.SvdAlgorithm.QR),
        jnp.linalg.eigvals(a),
        jax.tree.map(abs, jnp.linalg.eig(a)),
    )


@targets
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_bad_matrix_gives_nan_and_spares_its_batch(target, dtype):
    a = random(2, 2, 3, 3, dtype=dtype) + 5 * np.eye(3, dtype=dtype)
    a[0, 1] *= -1
    a[1, 0] = np.nan
    assert_translates(spectra, a, target=target)


@targets
def test_cholesky_needs_no_mask_unless_the_primitive_is_bound_directly(target):
    a = np.array([[[4, 9], [1, 3]], [[1, 9], [2, 1]]], np.float32)
    assert_translates(lambda a: lax.linalg.cholesky_p.bind(a), a, target=target)
    assert "where" not in jaxtrans.transpile(jnp.linalg.cholesky, a, target=target).source


@pytest.mark.parametrize("right_shape", [(2,), (4, 1, 2, 3)])
def test_singular_systems_give_inf_and_nan(right_shape):
    a = np.array([[[1, 2], [2, 4]], [[0, 0], [0, 0]], [[0, 1], [0, 2]], [[2, 1], [1, 3]]], np.int32)

    def solutions(a, b):
        """Whether an entry is inf or NaN depends on the BLAS kernel that JAX's CPU gets."""
        return [jnp.where(jnp.isfinite(x), x, jnp.nan) for x in (jnp.linalg.solve(a, b), jnp.linalg.inv(a))]

    assert_translates(solutions, a, random(*right_shape), target="numpy")


@pytest.mark.parametrize(("target", "n"), [("python", 3), ("numpy", 3), ("numpy", 70)])
def test_triangular_solves(target, n):
    def solves(a, b):
        names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
        choices = itertools.product([False, True], repeat=len(names))
        return [lax.linalg.triangular_solve(a, b, **dict(zip(names, flags))) for flags in choices]

    b = random(2, n, n, dtype=np.complex64)
    assert_translates(solves, b / n + 2 * np.eye(n, dtype=np.complex64), b, target=target)


def test_a_singular_triangle_spoils_only_the_rows_that_depend_on_it():
    a, b = random(2, 40, 40) / 40 + np.eye(40, dtype=np.float32), random(2, 40, 1)
    a[0, 38, 38], b[1, 30] = 0, np.nan
    assert_translates(functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True), a, b, target="numpy")


@pytest.mark.parametrize("shape", [(2, 70, 90), (150, 70), (3, 0), (0, 2, 2)])
def test_numpy_lu_in_blocks(shape):
    a = random(*shape)
    a[..., 1:2] = 0
    assert_translates(lax.linalg.lu, a, target="numpy")


def rarer_ops(a):
    packed, taus = jnp.linalg.qr(a, mode="raw")
    square = a[:4]
    return (
        lax.linalg.qr(a),
        lax.linalg.qr(a, pivoting=True, full_matrices=False),
        lax.linalg.householder_product(packed.T, taus),
        lax.linalg.ormqr(packed.T, taus, a.T, left=False, transpose=True),
        lax.linalg.hessenberg(square),
        lax.linalg.tridiagonal(square, lower=False),
        lax.linalg.cholesky_update(jnp.triu(square), a[4]),
        lax.linalg.symmetric_product(a[1:, :2], square, alpha=2.0, beta=0.5),
        lax.linalg.tridiagonal_solve(a[0], a[1], a[2], square),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], 7),
        jnp.diag(lax.linalg.schur(square, compute_schur_vectors=False)[0]),
        jax.tree.map(abs, lax.linalg.eig(square, compute_right_eigenvectors=False)),
    )


@targets
def test_rarer_ops(target):
    assert_translates(rarer_ops, random(5, 4), target=target)


@targets
def test_fourier_transforms(target):
    def transforms(x):
        outputs = []
        for rank in (1, 2, 3):
            lengths = x.shape[-rank:]
            half = lax.fft(x, lax.FftType.RFFT, lengths)
            outputs += [half, lax.fft(half * 1j, lax.FftType.IRFFT, lengths)]
            outputs += [lax.fft(x + 1j, kind, lengths) for kind in (lax.FftType.FFT, lax.FftType.IFFT)]
        return outputs

    assert_translates(transforms, random(2, 3, 4, 5), target=target)


def test_python_keeps_derivatives():
    def loss(a):
        vectors = lax.linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)[1]
        parts = [
            lax.linalg.cholesky(a @ a.T),
            *lax.linalg.eigh(a),
            *lax.linalg.svd(a),
            *lax.linalg.qr(a),
            lax.linalg.lu(a)[0],
            lax.linalg.triangular_solve(a, a.T),
            jnp.fft.rfft(a),
            vectors,
        ]
        return sum(jnp.sum(abs(part + 0j).real ** 3) for part in parts)

    a = random(3, 3) + 3 * np.eye(3, dtype=np.float32)
    assert_close_in_norm(jax.jit(jax.grad(jaxtrans.transpile(loss, a)))(a), jax.jit(jax.grad(loss))(a), 1e-4)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (functools.partial(lax.linalg.eigh, subset_by_index=(0, 1)), "subset_by_index"),
        (functools.partial(lax.linalg.schur, sort_eig_vals=True), "sort_eig_vals"),
    ],
)
def test_what_jax_cannot_run_on_a_cpu_is_refused(f, cause):
    with pytest.raises(jaxtrans.UnsupportedError, match=cause):
        jaxtrans.transpile(f, random(3, 3), target="numpy")

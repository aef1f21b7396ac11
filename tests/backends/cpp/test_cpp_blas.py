"""The runtime's routines on SciPy's BLAS and LAPACK, against JAX, with the scratch that `scratch.py` asks for."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax import lax

from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.codegen import scratch
from jaxtrans_cpp.loading import native

SOURCE = """
#include <string.h>

#include "jaxtrans/fft.h"
#include "jaxtrans/linalg.h"
#include "jaxtrans/matmul.h"

using R = jt::RealOf<T>;
using C = jt::Complex<R>;

// d[0] is the size of the scratch in bytes. The kernel fails if the bytes after it change.
#define KERNEL(name, ...)                                                                        \\
  extern "C" int name(const void* const* in, void* const* out, const int64_t* d, void* scratch) { \\
    const T *a = (const T*)in[0], *b = (const T*)in[1];                                          \\
    const jt::Index m = d[1], n = d[2];                                                          \\
    char* const guard = (char*)memset((char*)scratch + d[0], 7, 4096);                           \\
    jt::name(__VA_ARGS__);                                                                       \\
    return memcmp(guard, guard + 1, 4095) != 0;                                                  \\
  }

KERNEL(matmul, m, n, d[3], a, d[4] ? m : d[3], d[4], b, d[5] ? d[3] : n, d[5], (T*)out[0], n)
KERNEL(cholesky, n, a, (T*)out[0])
KERNEL(lu, m, n, a, (T*)out[0], (int32_t*)out[1], (int32_t*)out[2], scratch)
KERNEL(triangular_solve, m, n, a, b, (T*)out[0], d[3], d[4], d[5], d[6], d[7])
KERNEL(geqrf, m, n, a, (T*)out[0], (T*)out[1], scratch)
KERNEL(householder_product, m, n, d[3], a, b, (T*)out[0], scratch)
KERNEL(eigh, n, a, d[3], (T*)out[0], (R*)out[1], scratch)
KERNEL(svd, m, n, a, d[3], (R*)out[1], (T*)out[0], (T*)out[2], scratch)
KERNEL(singular_values, m, n, a, (R*)out[0], scratch)
KERNEL(fft, m, n, (const C*)a, (C*)out[0], d[3], scratch)

extern "C" bool has_every_routine() {
  for (int i = 0; i < jt::blas::routine_count; ++i) {
    if (!jt::blas::address<T>(jt::blas::Routine(i))) return false;
  }
  return true;
}
extern "C" int blas_threads() { return jt::blas::SingleThreaded::is_possible() ? jt::blas::library.get_threads() : 0; }
"""
TYPES = {np.dtype("float64"): "double", np.dtype("complex64"): "jt::Complex<float>"}
SHAPES = [(4, 9), (40, 40), (70, 20)]
each_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)
each_shape = pytest.mark.parametrize(("m", "n"), SHAPES)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


@functools.cache
def library(dtype):
    source = f'#include "jaxtrans/complex.h"\nusing T = {TYPES[dtype]};\n{SOURCE}'
    return toolchain.build_library({"routines.cpp": source}, ["routines.cpp"], ["-O1"])


def normal(dtype, *shape):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def check(name, arrays, dims, elements, expected):
    expected = [np.asarray(x) for x in jax.tree.leaves(expected)]
    dtype, arrays = arrays[0].dtype, [*arrays, *arrays][:2]
    inputs, outputs = ([(x.shape, x.dtype) for x in group] for group in (arrays, expected))
    size = elements * dtype.itemsize
    kernel = native.load_kernel(library(dtype), name, inputs, outputs)
    for got, want in zip(kernel.call_sized(arrays, [size, *dims], [x.shape for x in expected], size + 4096), expected):
        tolerance = 500 * np.finfo(dtype).eps * np.abs(np.nan_to_num(want)).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


@each_dtype
@pytest.mark.parametrize(("m", "n", "k"), [(130, 170, 190), (49, 300, 60), (16, 200, 100), (1, 900, 1), (900, 1, 3)])
def test_matmul(dtype, m, n, k):
    a, b = normal(dtype, m, k), normal(dtype, k, n)
    for flip_a, flip_b in np.ndindex(2, 2):
        check("matmul", [a.T if flip_a else a, b.T if flip_b else b], [m, n, k, flip_a, flip_b], 0, a @ b)


def test_overlapping_products_leave_the_thread_count_of_blas_alone():
    a = normal(np.dtype("complex64"), 200, 200)
    kernel = native.load_kernel(library(a.dtype), "matmul", [], [])  # It keeps the library loaded.
    handle = ctypes.CDLL(str(library(a.dtype)))
    assert kernel and handle.has_every_routine() & 1
    threads, square = handle.blas_threads(), a @ a
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: check("matmul", [a, a], [200, 200, 200, 0, 0], 0, square), range(30)))
    assert handle.blas_threads() == threads


@each_dtype
@pytest.mark.parametrize("n", [3, 40])
def test_cholesky(dtype, n):
    x = normal(dtype, n, 2 * n)
    a = np.tril(x @ x.conj().T)
    check("cholesky", [a], [n, n], 0, lax.linalg.cholesky(a, symmetrize_input=False))
    check("cholesky", [-a], [n, n], 0, np.tril(np.full_like(a, np.nan)))


@each_dtype
@each_shape
def test_lu_and_qr(dtype, m, n):
    a, k = normal(dtype, m, n), min(m, n)
    for x in (a, a * (np.arange(n) % 3 > 0)):
        check("lu", [x], [m, n], scratch.lu(m, n), lax.linalg.lu(x))
    transposed, taus = map(np.asarray, jax.numpy.linalg.qr(a, mode="raw"))
    factors = transposed.T
    check("geqrf", [a], [m, n], scratch.qr(m, n), (factors, taus))
    arrays = [factors[:, :k], taus]
    check("householder_product", arrays, [m, k, k], scratch.qr(m, k), lax.linalg.householder_product(*arrays))


@each_dtype
def test_triangular_solve(dtype):
    b = normal(dtype, 20, 30)
    for flags in np.ndindex(2, 2, 2, 2, 2):
        left, lower, transpose, conjugate, unit = flags
        side = 20 if left else 30
        a = normal(dtype, side, side) / side + 2 * np.eye(side, dtype=dtype)
        t = np.tril(a) if lower else np.triu(a)
        np.fill_diagonal(t, 1 if unit else t.diagonal())
        t = t.T if transpose else t
        inverse = np.linalg.inv(t.conj() if conjugate else t)
        check("triangular_solve", [a, b], [20, 30, *flags], 0, inverse @ b if left else b @ inverse)


@each_dtype
@pytest.mark.parametrize("n", [1, 3, 30])
@pytest.mark.parametrize("lower", [False, True])
def test_eigh_has_the_signs_of_jax(dtype, n, lower):
    a = normal(dtype, n, n)
    check("eigh", [a], [n, n, lower], scratch.eigh(n), lax.linalg.eigh(a, lower=lower, symmetrize_input=False))


@each_dtype
@each_shape
def test_svd_has_the_signs_of_jax(dtype, m, n):
    a, k = normal(dtype, m, n), min(m, n)
    check("svd", [a], [m, n, True], scratch.svd(m, n, k, m, n), lax.linalg.svd(a))
    check("svd", [a], [m, n, False], scratch.svd(m, n, k, k, k), lax.linalg.svd(a, full_matrices=False))
    check("singular_values", [a], [m, n], scratch.svd(m, n, k), lax.linalg.svd(a, compute_uv=False))


@pytest.mark.parametrize(("rows", "n"), [(1, 1), (1, 30030), (3, 10007), (100, 961), (100, 37), (40, 8192)])
def test_fft(rows, n):
    x = normal(np.dtype("complex64"), rows, n)
    check("fft", [x], [rows, n, False], scratch.fft(rows, n), np.fft.fft(x))
    check("fft", [x], [rows, n, True], scratch.fft(rows, n), np.fft.ifft(x))

"""Times the C++ runtime's products, factorizations and FFT, and a bare call, beside jax.jit.

Run it as `python benchmarks/cpp_runtime.py`. Each figure is the best of several turns, taken alternately.
"""

import functools
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.codegen import scratch
from jaxtrans_cpp.loading import native

SOURCE = """
#include "jaxtrans/fft.h"
#include "jaxtrans/linalg.h"
#include "jaxtrans/matmul.h"

using Complex = jt::Complex<float>;

extern "C" int entry(const void* const* in, void* const* out, const int64_t*, void* scratch) {
  const float *a = (const float*)in[0], *b = (const float*)in[LAST];
  float* const y = (float*)out[0];
  STATEMENT;
  return 0;
}
"""
PRODUCTS = [
    (1024, 1024, 1024, False, False),
    (16, 1024, 1024, False, False),
    (16, 1024, 1024, False, True),
    (1024, 1024, 16, True, False),
    (1, 1024, 1024, False, True),
    (128, 128, 128, False, False),
]
TURNS = 15
# Different operands in turn, as in a deep network, so that they do not stay in the processor's cache.
COPIES = 8


def load(statement: str, function: Callable[..., Any], arrays: Sequence[Any], scratch_bytes: int = 0) -> Any:
    source = SOURCE.replace("STATEMENT", statement).replace("LAST", str(len(arrays) - 1))
    library = toolchain.build_library({"kernel.cpp": source}, ["kernel.cpp"])
    results = jax.tree.leaves(jax.eval_shape(function, *arrays))
    inputs, outputs = ([(x.shape, x.dtype) for x in group] for group in (arrays, results))
    kernel = native.load_kernel(library, "entry", inputs, outputs, (), scratch_bytes, release_gil=bool(arrays[0].ndim))
    return kernel.bind(tuple(range(len(arrays))), 0, kernel)


def compare(name: str, statement: str, function: Callable[..., Any], arrays: Sequence[Any], room: int = 0) -> None:
    ours, jitted = load(statement, function, arrays, room), jax.jit(function)
    expected = jax.tree.leaves(jitted(*arrays))[0]
    np.testing.assert_allclose(ours(*arrays), expected, atol=1e-3 * np.abs(expected).max())
    copies = [[x.copy() for x in arrays] for _ in range(COPIES)]
    sides = [(ours, copies), (lambda *xs: jax.block_until_ready(jitted(*xs)), jax.device_put(copies))]
    best = [float("inf")] * 2
    for _ in range(TURNS):
        for side, (run, operands) in enumerate(sides):
            start = time.perf_counter()
            for operand in operands:
                run(*operand)
            best[side] = min(best[side], (time.perf_counter() - start) / COPIES)
    print(
        f"{name:34} {best[0] * 1e3:9.3f} ms   jax.jit {best[1] * 1e3:9.3f} ms   {best[1] / best[0]:5.2f}x", flush=True
    )


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def main() -> None:
    for m, n, k, flip_a, flip_b in PRODUCTS:
        a, b = normal(*((k, m) if flip_a else (m, k))), normal(*((n, k) if flip_b else (k, n)))
        statement = f"jt::matmul({m}, {n}, {k}, a, {a.shape[1]}, {flip_a:d}, b, {b.shape[1]}, {flip_b:d}, y, {n})"
        dot = functools.partial(lax.dot_general, dimension_numbers=(((1 - flip_a,), (int(flip_b),)), ((), ())))
        compare(f"matmul {m}x{n}x{k} {'NT'[flip_a]}{'NT'[flip_b]}", statement, dot, [a, b])

    x = normal(512, 1024)
    cholesky = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    compare("cholesky 512", "jt::cholesky(512, a, y)", cholesky, [x @ x.T])
    statement = "jt::lu(512, 512, a, y, (int32_t*)out[1], (int32_t*)out[2], scratch)"
    compare("lu 512", statement, lax.linalg.lu, [normal(512, 512)], 4 * scratch.lu(512, 512))

    for rows, n in [(1, 4096), (256, 1024), (64, 1009)]:
        statement = f"jt::fft({rows}, {n}, (const Complex*)a, (Complex*)y, false, scratch)"
        signal = normal(rows, 2 * n).view(np.complex64)
        compare(f"fft {rows}x{n}", statement, jnp.fft.fft, [signal], 8 * scratch.fft(rows, n))
    statement = "jt::rfft(256, 1024, a, (Complex*)y, scratch)"
    compare("rfft 256x1024", statement, jnp.fft.rfft, [normal(256, 1024)], 8 * scratch.fft(256, 1024))

    names = {"x": np.float32(1), "negate": load("*y = -*a", jnp.negative, [np.float32(1)])}
    seconds = min(timeit.repeat("negate(x)", globals=names, number=10_000, repeat=100)) / 10_000
    print(f"{'scalar call':34} {seconds * 1e6:9.3f} us")


if __name__ == "__main__":
    main()

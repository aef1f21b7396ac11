"""The cpp target beside jax.jit on programs shaped like applications, with its share of the machine's limit.

The limit is the longer of two times: the products' operations at the peak rate, and the bytes that must come from
memory or go there at the peak bandwidth. Both peaks are measured here, on all cores. Other arithmetic is not counted,
so a program made of it has no share.
"""

import ctypes
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from contenders import CONTENDERS, Batch, normal, race
from cpp_resources import workspace_bytes
from jax import lax

from jaxtrans_cpp.building.toolchain import available_cores, build_library
from jaxtrans_cpp.loading import pool
from jaxtrans_cpp.loading.libraries import open_library

PEAKS = """
#include "jaxtrans/threads.h"

typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__), aligned(4)));
constexpr long lanes = sizeof(Vector) / 4;

extern "C" long multiply(long steps, float* x) {
  long operations = 0;
  jt::parallel_for({0, jt::thread_count()}, [&](jt::Index) {
    Vector sums[12], factor = Vector{} + x[0];
    for (int i = 0; i < 12; ++i) sums[i] = factor + float(i);
    for (long step = 0; step < steps; ++step) {
      #pragma GCC unroll 12
      for (int i = 0; i < 12; ++i) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < 12; ++i) {
      __atomic_add_fetch(&operations, 2 * lanes * steps + (sums[i][0] < 0), __ATOMIC_RELAXED);
    }
  });
  return operations;
}

extern "C" long stream(long count, float* x) {
  long bytes = 0;
  jt::parallel_for({0, count >> 16}, [&](jt::Index block) {
    const long start = block << 16;
    Vector sums[4] = {};
    for (long i = 0; i < 1 << 14; i += lanes) {
      for (int k = 0; k < 4; ++k) sums[k] += *reinterpret_cast<Vector*>(x + start + (k << 14) + i);
    }
    __atomic_add_fetch(&bytes, (4 << 16) + ((sums[0] + sums[1] + sums[2] + sums[3])[0] < 0), __ATOMIC_RELAXED);
  });
  return bytes;
}
"""


class Application(NamedTuple):
    function: Callable
    args: tuple
    operations: float = 0
    streamed_bytes: float = 0


def integers(high, size, seed=0):
    return np.random.default_rng(seed).integers(high, size=size, dtype=np.int32)


def convolutions():
    def f(x, kernels):
        for kernel in kernels:
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")))
        return x

    kernels = [normal(3, 3, 48, 48, seed=k) / 20 for k in range(2)]
    return Application(f, (normal(8, 48, 48, 48), kernels), 2 * 2 * 8 * 48**2 * 9 * 48**2)


def long_attention():
    def f(q, k, v):
        return jax.nn.softmax(q @ k.mT / 8) @ v

    return Application(f, tuple(normal(2, 3072, 64, seed=k) for k in range(3)), 2 * 2 * 2 * 3072**2 * 64)


def decoding():
    def f(x, layers):
        for weights in layers:
            x = jnp.tanh(x @ weights)
        return x

    layers = [normal(2048, 2048, seed=k) / 45 for k in range(10)]
    return Application(f, (normal(4, 2048), layers), 10 * 2 * 4 * 2048**2, 10 * layers[0].nbytes)


def normal_equations():
    a = normal(8000, 4000)
    return Application(lambda a, x: (a @ x) @ a / 8000, (a, normal(4000)), 4 * a.size, a.nbytes)


def edge_strength():
    def f(image):
        smooth = image[:-2] + 2 * image[1:-1] + image[2:]
        smooth = smooth[:, :-2] + 2 * smooth[:, 1:-1] + smooth[:, 2:]
        return jnp.sqrt((smooth[2:, 1:-1] - smooth[:-2, 1:-1]) ** 2 + (smooth[1:-1, 2:] - smooth[1:-1, :-2]) ** 2)

    return Application(f, (normal(3000, 3000),), 0, 2 * 4 * 3000**2)


def segment_means():
    def f(x, ids):
        return jax.ops.segment_sum(x, ids, 5000) / jax.ops.segment_sum(jnp.ones_like(x), ids, 5000)

    return Application(f, (1 + normal(6_000_000), integers(5000, 6_000_000)), 0, 8 * 6_000_000)


def newton_roots():
    def root(a):
        return lax.while_loop(lambda x: abs(x * x - a) > 1e-4 * a, lambda x: (x + a / x) / 2, a)

    return Application(jax.vmap(root), (np.exp(2 * normal(500_000)),))


def oscillators():
    def run(x, v):
        return lax.fori_loop(0, 200, lambda _, s: (s[0] + 0.01 * s[1], s[1] - 0.01 * s[0] ** 3), (x, v))

    return Application(jax.vmap(run), (normal(300_000), normal(300_000, seed=1)))


def small_systems():
    return Application(jax.vmap(jnp.linalg.solve), (normal(30_000, 7, 7) + 9 * np.eye(7, dtype="f"), normal(30_000, 7)))


def table_updates():
    def loss(table, order):
        return lax.scan(lambda t, i: (t.at[i].set(jnp.tanh(t[i] + t[i // 2])), None), table, order)[0].var()

    return Application(jax.grad(loss), (normal(3000, 96), integers(3000, 500)))


APPLICATIONS = [
    convolutions,
    long_attention,
    decoding,
    normal_equations,
    edge_strength,
    segment_means,
    newton_roots,
    oscillators,
    small_systems,
    table_updates,
]


def peaks():
    """Operations and bytes a second."""
    library, x = open_library(build_library({"peaks.cpp": PEAKS}, ["peaks.cpp"])), np.full(1 << 26, 0.5, np.float32)
    pool.connect(library)

    def rate(function, count):
        function.restype, arguments = ctypes.c_long, (ctypes.c_long(count), ctypes.c_void_p(x.ctypes.data))
        return function(*arguments) / min(timeit.repeat(lambda: function(*arguments), number=1, repeat=20))

    return rate(library.multiply, 10**7), rate(library.stream, x.size)


def spin(is_spinning):
    is_spinning.set()
    while True:
        time.monotonic()


def with_a_busy_core(batches):
    context = multiprocessing.get_context("spawn")
    spinner = context.Process(target=spin, args=[is_spinning := context.Event()], daemon=True)
    spinner.start()
    is_spinning.wait()
    try:
        return tuple(race(*batches))
    finally:
        spinner.kill()


def main():
    speed, bandwidth = peaks()
    print(f"{available_cores()} cores: {speed / 1e9:.0f} GFLOP/s in float32, {bandwidth / 1e9:.0f} GB/s")
    ratios = []
    for make in APPLICATIONS:
        function, args, operations, streamed_bytes = make()
        jit, cpp = (CONTENDERS[name](function, args) for name in ("jit", "cpp"))
        for got, want in zip(*map(jax.tree.leaves, (cpp(), jit())), strict=True):
            np.testing.assert_allclose(got, want, rtol=5e-3, atol=5e-3 * float(np.abs(want).mean()))
        batches = Batch(jit), Batch(cpp)
        (theirs, ours), (theirs_busy, ours_busy) = race(*batches), with_a_busy_core(batches)
        limit = max(operations / speed, streamed_bytes / bandwidth)
        temporaries = jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
        ratios.append(theirs / ours)
        print(
            f"| {make.__name__.replace('_', ' ')} | {theirs * 1e3:.3g} ms | {theirs / ours:.3g}x "
            f"| {theirs_busy / ours_busy:.3g}x | {f'{limit / ours:.0%}' if limit else ''} "
            f"| {workspace_bytes(function, args) / 1e6:.2f} | {temporaries / 1e6:.2f} |",
            flush=True,
        )
    mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
    print(f"geometric mean {mean:.2f}x, median {median:.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

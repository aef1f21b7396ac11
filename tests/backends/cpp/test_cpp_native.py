"""Calls to hand-written kernels, through the compiled caller."""

import collections
import functools
import gc
import os
import resource
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrans.errors import ArgumentError, BuildError, ProgramError
from jaxtrans_cpp.building import toolchain
from jaxtrans_cpp.loading import native

SOURCE = """
#include <string.h>
#include <unistd.h>

#include "jaxtrans/threads.h"

#define KERNEL(name) extern "C" int name(const void* const* in, void* const* out, const int64_t* dims, void* workspace)
#define IN(type, i) static_cast<const type*>(in[i])
#define OUT(type, i) static_cast<type*>(out[i])

// Copies as many bytes as the weight says, and reports where they were.
KERNEL(copy) {
  memcpy(out[0], in[0], *IN(int64_t, 1));
  *OUT(uint64_t, 1) = reinterpret_cast<uintptr_t>(in[0]);
  return 0;
}
KERNEL(scale) {
  for (int i = 0; i < 3; ++i) OUT(float, 0)[i] = IN(float, 0)[i] * *IN(float, 1);
  *OUT(int32_t, 1) = *IN(int32_t, 2) + 1;
  return 0;
}
KERNEL(fail) { return *IN(int32_t, 0); }
KERNEL(fill) {
  float* const staged = static_cast<float*>(workspace);
  jt::parallel_for({0, 1 << 20}, [=](jt::Index i) { staged[i] = *IN(float, 0); });
  memcpy(out[0], staged, 4 << 20);
  return reinterpret_cast<uintptr_t>(workspace) % 64;
}
KERNEL(twice) {
  for (int64_t i = 0; i < 2 * dims[0]; ++i) OUT(float, 0)[i] = IN(float, 0)[i / 2];
  return 0;
}
// Succeeds only if a second call arrives while the first is still running.
KERNEL(meet) {
  static int arrived = 0;
  __atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST);
  for (int i = 0; i < 10000 && __atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < 2; ++i) usleep(1000);
  return __atomic_load_n(&arrived, __ATOMIC_SEQ_CST) < 2;
}
"""
F32, I32 = ((), np.float32), ((), np.int32)
VECTOR = np.array([1, 2, 3], np.float32)
DTYPES = [
    np.dtype(name)
    for name in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16)
]
FELL_BACK = object()


@functools.cache
def library():
    return toolchain.build_library({"kernels.cpp": SOURCE}, ["kernels.cpp"])


def fall_back(*args, **kwargs):
    return FELL_BACK


def copier(shape, dtype):
    size = np.int64(np.prod(shape, dtype=int) * np.dtype(dtype).itemsize)
    return native.load_kernel(library(), "copy", [(shape, dtype)], [(shape, dtype), ((), np.uint64)], [size])


def bound_copier(shape, dtype):
    return copier(shape, dtype).bind((0,), (0, 1), fall_back)


@functools.cache
def scaler():
    return native.load_kernel(library(), "scale", [((3,), np.float32), F32, I32], [((3,), np.float32), I32])


def bound_scaler(fallback=fall_back):
    return scaler().bind(({"x": 0, "rest": [1, None]}, (2,)), {"y": [0], "next": (1, None)}, fallback)


def filler():
    return native.load_kernel(library(), "fill", [F32], [((1 << 20,), np.float32)], workspace_bytes=4 << 20)


def sample(shape, dtype):
    return (np.arange(1, np.prod(shape, dtype=int) + 1) % 5).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (70, 300)], ids=str)
def test_every_dtype_comes_back_unchanged(shape, dtype):
    x = sample(shape, dtype)
    for value in (x, x[()]):
        result, _ = bound_copier(shape, dtype)(value)
        assert type(result) is (np.ndarray if shape else dtype.type)
        assert (result.dtype, result.shape, result.tobytes()) == (dtype, shape, x.tobytes())


def test_numpy_arrays_are_not_copied_even_if_read_only():
    x = sample((2, 3), np.float32)
    x.flags.writeable = False
    result, address = bound_copier(x.shape, x.dtype)(x)
    assert address == x.ctypes.data
    assert result.flags.writeable


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_jax_arrays_are_not_copied_nor_taken_for_another_dtype(dtype):
    with jax.enable_x64():
        x = jax.device_put(sample((2, 3), dtype))
    run = copier(x.shape, dtype) if dtype == ml_dtypes.bfloat16 else bound_copier(x.shape, dtype)
    result, address = run(x)
    assert address == x.unsafe_buffer_pointer()
    np.testing.assert_array_equal(result, x)
    others = [*(set(DTYPES) - {dtype}), ml_dtypes.float8_e5m2, ml_dtypes.int4]
    assert all(bound_copier(x.shape, other)(x) is FELL_BACK for other in others)
    assert bound_copier((3, 2), dtype)(x) is FELL_BACK


def test_deleted_arrays_and_tracers_go_to_the_fallback():
    run, x = bound_copier((3,), np.float32), jnp.array(VECTOR)
    results = []
    jax.eval_shape(lambda tracer: results.append(run(tracer)), x)
    x.delete()
    assert [*results, run(x)] == [FELL_BACK, FELL_BACK]


LAYOUTS = {
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.complex128])
def test_other_layouts_are_converted(layout, dtype):
    x = sample((2, 3), dtype)
    assert bound_copier(x.shape, dtype)(LAYOUTS[layout](x)) is FELL_BACK
    np.testing.assert_array_equal(copier(x.shape, dtype)(LAYOUTS[layout](x))[0], x, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(0.1, "f4"), (0.1, "f8"), (3, "f4"), (-128, "i1"), (2**64 - 1, "u8"), (True, "?"), (1j, "c8"), (0.1, "f2")],
)
def test_python_scalars_take_the_kernels_dtype(value, dtype):
    assert copier((), dtype)(value)[0] == np.dtype(dtype).type(value)


def test_python_floats_suit_bfloat16():
    assert copier((), ml_dtypes.bfloat16)(0.1)[0] == ml_dtypes.bfloat16(0.1)


@pytest.mark.parametrize(
    ("value", "dtype"), [(128, "i1"), (-1, "u8"), (2**70, "i8"), (1.5, "i4"), (1j, "f4"), (2, "?")]
)
def test_scalars_that_do_not_fit_are_refused(value, dtype):
    with pytest.raises(ArgumentError):
        copier((), dtype)(value)


@pytest.mark.parametrize("x", [VECTOR[:2], VECTOR[None], VECTOR.view("i4"), 1.0, None, "abc", [[1], [2, 3]], b"x" * 12])
def test_wrong_arrays_are_refused(x):
    with pytest.raises(ArgumentError, match="array 0"):
        scaler()(x, 2.0, 1)


def test_wrong_count_is_refused():
    with pytest.raises(ArgumentError, match="expected 3 arrays, got 2"):
        scaler()(VECTOR, 2.0)


def test_pytrees_go_in_and_out():
    result = bound_scaler()({"rest": [2.0, None], "x": VECTOR}, (4,))
    assert result.keys() == {"y", "next"}
    assert result["next"] == (5, None)
    assert [y.tolist() for y in result["y"]] == [[2, 4, 6]]


def test_the_fallback_gets_the_call_unchanged():
    run = bound_scaler(lambda *args, **kwargs: (args, kwargs))
    first = {"x": VECTOR, "rest": [2.0, None]}
    assert run(first, (4,), extra=1) == ((first, (4,)), {"extra": 1})
    assert run() == ((), {})
    assert run(collections.OrderedDict(first), (4,))[0][1] == (4,)


WRONG_TREES = st.recursive(
    st.sampled_from([None, "x", 1j, VECTOR[:2], np.zeros(3), object()]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.sampled_from(["x", "rest"]), inner)
    ),
    max_leaves=4,
).filter(lambda tree: tree is not None)


@settings(derandomize=True, deadline=None, database=None)
@given(WRONG_TREES, st.integers(0, 6))
def test_any_wrong_part_goes_to_the_fallback(wrong, place):
    def part(number, right):
        return wrong if number == place else right

    first = part(0, {"x": part(1, VECTOR), "rest": part(2, [part(3, 2.0), part(4, None)])})
    assert bound_scaler()(first, part(5, (part(6, 4),))) is FELL_BACK


@pytest.mark.parametrize("spec", [(0, 1), (0, 1, 1), (0, 1, 3), (0, 1, -1), (0, 1, {2})])
def test_bad_specs_are_refused(spec):
    with pytest.raises((TypeError, ValueError), match=r"position"):
        scaler().bind(spec, 0, fall_back)


def test_many_leaves():
    kernel = native.load_kernel(library(), "fail", [I32] * 200, [], messages=["first"])
    assert kernel.bind((list(range(200)),), None, fall_back)([0] * 200) is None


def test_a_status_becomes_an_exception():
    kernel = native.load_kernel(library(), "fail", [I32], [], messages=["first %s", "second"])
    assert kernel(0) == ()
    for run in (kernel, kernel.bind((0,), None, fall_back)):
        for status, message in [(1, "first %s"), (2, "second"), (3, "status 3"), (-1, "status -1")]:
            with pytest.raises(ProgramError, match=message):
                run(status)


def test_symbolic_sizes():
    kernel = native.load_kernel(library(), "twice", [(("n",), np.float32)], [(("n", 2), np.float32)])
    for n in (0, 1, 3):
        assert kernel.call_sized([VECTOR[:n]], [n], [(n, 2)], 0)[0].tolist() == [[x, x] for x in VECTOR[:n]]
    with pytest.raises(ValueError, match="do not fit"):
        kernel.call_sized([VECTOR], [3], [(3, 1)], 0)
    with pytest.raises(MemoryError):
        kernel.call_sized([VECTOR], [3], [(2**62, 2)], 0)
    with pytest.raises(ValueError, match="call_sized"):
        kernel(VECTOR)


def test_missing_symbol_and_unloadable_library(tmp_path):
    with pytest.raises(BuildError, match="no function 'absent'"):
        native.load_kernel(library(), "absent", [], [])
    with pytest.raises(BuildError, match="cannot load"):
        native.load_kernel(tmp_path / "absent.so", "copy", [], [])


def test_the_gil_is_released():
    kernel = native.load_kernel(library(), "meet", [], []).bind((), (), fall_back)
    with ThreadPoolExecutor(2) as pool:
        assert [call.result() for call in [pool.submit(kernel), pool.submit(kernel)]] == [(), ()]


def test_threads_do_not_share_a_workspace():
    kernel, start = filler(), threading.Barrier(4)

    def work(value):
        start.wait()
        return all((kernel(value)[0] == value).all() for _ in range(8))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [1.0, 2.0, 3.0, 4.0]))


def test_memory_is_reused_only_once_a_result_is_dropped():
    kernel = filler()
    view = kernel(1.0)[0][-5:]
    kernel(2.0)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    addresses = {kernel(3.0)[0].ctypes.data for _ in range(20)}
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 1000  # One fresh result has 1024 pages.
    assert len(addresses) <= 2
    assert view.tolist() == [1] * 5


def test_calls_leak_no_references():
    run, x, y = bound_scaler(), VECTOR.copy(), jnp.array(VECTOR)
    counts = [sys.getrefcount(x), sys.getrefcount(y), sys.getrefcount(x.dtype)]
    for value in [x, y] * 50:
        run({"x": value, "rest": [2.0, None]}, (4,))
        run({"x": value, "rest": [2.0, None]}, ("wrong",))
    del value
    assert [sys.getrefcount(x), sys.getrefcount(y), sys.getrefcount(x.dtype)] == counts


def test_a_cycle_through_the_fallback_is_collected():
    class Owner:
        def fallback(self):
            return FELL_BACK

    owner = Owner()
    owner.run = bound_scaler(owner.fallback)
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


FORK_SCRIPT = """
import os, signal, sys
from jaxtrans_cpp.loading.native import load_kernel
def run(value):
    fill = load_kernel(sys.argv[1], "fill", [((), "f4")], [((1 << 20,), "f4")], workspace_bytes=4 << 20)
    return int(fill(value)[0].min())
run(2.0)
if os.fork() == 0:
    signal.alarm(20)
    os._exit(run(6.0) + run(1.0))
print(os.waitstatus_to_exitcode(os.wait()[1]), run(7.0), "OPENBLAS_THREAD_TIMEOUT" in os.environ)
"""


def test_threaded_kernels_are_loaded_run_and_unloaded_on_both_sides_of_a_fork():
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_THREAD_TIMEOUT"}
    command = [sys.executable, "-c", FORK_SCRIPT, library()]
    result = subprocess.run(command, env={**environment, "OMP_NUM_THREADS": "2"}, capture_output=True, timeout=120)
    assert result.stdout.split() == [b"7", b"7", b"False"], result.stderr

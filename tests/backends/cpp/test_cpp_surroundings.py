"""Compiled programs among hostile flags, floating-point modes, caches, quotas and signals."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.agreement import normal
from support.cpp import compile_files, cpp

from jaxtrans.emit.files import write_files
from jaxtrans_cpp.building import mpi, toolchain
from jaxtrans_cpp.codegen import scratch

COMPILERS = ["g++", pytest.param("clang++", marks=pytest.mark.toolchains)]
FAST_MATH = """-ffast-math; -Ofast; -ffinite-math-only; -funsafe-math-optimizations; -freciprocal-math
    ; -fassociative-math -fno-signed-zeros -fno-trapping-math; -ffast-math -fno-finite-math-only"""


def delicate(x):
    return jnp.exp(x) + jnp.sin(x), (x + 1e7) - 1e7, jnp.isnan(jnp.log(-x)), jnp.tanh(x) / 3


def python(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.split()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cpp(delicate, np.float32([5, 0.3, 20, 1.7] * 8)).save(tmp_path_factory.mktemp("delicate")).parent


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("flags", list(map(str.strip, FAST_MATH.split(";"))))
def test_fast_math_by_hand_is_right_or_does_not_compile(saved, compiler, flags):
    command = [compiler, "-std=c++17", "-O2", *flags.split(), "-I.", "subject.cpp", "subject_example.cpp", "-o", "x"]
    built = subprocess.run(command, cwd=saved, capture_output=True, text=True)
    assert "add -fno-fast-math" in built.stderr if built.returncode else not subprocess.call("./x", cwd=saved)


@pytest.mark.toolchains
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_an_enclosing_project_with_fast_math_gets_right_and_unrolled_code(saved, tmp_path, compiler):
    lines = ["cmake_minimum_required(VERSION 3.21)", "project(outer CXX)", "add_compile_options(-Ofast)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, f"add_subdirectory({saved} inner)"]))
    options = ["-DCMAKE_CXX_FLAGS=-O2 -ffast-math", "-DJAXTRANS_BUILD_EXAMPLES=ON", f"-DCMAKE_CXX_COMPILER={compiler}"]
    subprocess.run(["cmake", "-B", "build", *options], cwd=tmp_path, check=True)
    log = subprocess.check_output(["cmake", "--build", "build", "--verbose"], cwd=tmp_path, text=True)
    subprocess.run([tmp_path / "build/inner/subject_example"], cwd=saved, check=True)
    assert ("max-unroll-times" in log) == (compiler == "g++")


def test_the_users_flags_cannot_change_values(monkeypatch):
    monkeypatch.setenv("JAXTRANS_CXXFLAGS", "-ffinite-math-only -fassociative-math -fno-signed-zeros")
    assert cpp(delicate, normal(32)).check(np.float32([5] * 32))


def test_subnormals_survive_a_call_from_xla():
    counts = python(
        """
        import jax, numpy as np, jaxtrans
        x = np.full(1 << 20, 1e-40, np.float32)
        program = jaxtrans.transpile(lambda x: x * 2, x, target="cpp")
        inside = np.asarray(jax.jit(program.as_jax())(x))
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        program.as_jax()(x)
        print(np.count_nonzero(inside.view(np.int32)), np.count_nonzero(program(x).view(np.int32)))
        """,
        OMP_NUM_THREADS="2",
    )
    assert counts == [str(1 << 20)] * 2


def test_every_thread_rounds_as_its_caller_does(tmp_path):
    cpp(lambda x: x / 3, np.zeros(1 << 20, np.float32)).save(tmp_path / "subject.cpp")
    (tmp_path / "main.cpp").write_text("""
        #include <fenv.h>
        #include "subject.h"
        float x[1 << 20], y[1 << 20];
        int main() {
          for (float& each : x) each = 1;
          subject(x, y, nullptr);
          const float nearest = y[0];
          fesetround(FE_DOWNWARD);
          subject(x, y, nullptr);
          return !(y[0] < nearest && y[0] == y[(1 << 20) - 1]);
        }""")
    compile_files(tmp_path, "-pthread", "main.cpp", "subject.cpp", "-o", "main")
    subprocess.run([tmp_path / "main"], env={"OMP_NUM_THREADS": "2"}, check=True)


def test_as_jax_outlives_the_cache(tmp_path, monkeypatch):
    assert cpp(jnp.negative, 1.0)(1.0) == -1
    monkeypatch.setenv("JAXTRANS_CACHE_DIR", str(tmp_path / "cache"))
    program = cpp(lambda x: x + 12, 1.0)
    assert program(1.0) == 13
    shutil.rmtree(tmp_path / "cache")
    assert jax.jit(program.as_jax())(1.0) == 13


def test_a_bridge_is_built_again_for_other_flags(monkeypatch):
    first = toolchain.build_bridge("ffi", [jax.ffi.include_dir()], [])
    monkeypatch.setenv("CXXFLAGS", "-Djaxtrans_register=renamed")
    second = toolchain.build_bridge("ffi", [jax.ffi.include_dir()], [])
    assert [hasattr(ctypes.CDLL(path), "renamed") for path in (first, second)] == [False, True]


def test_new_and_archived_programs_get_their_threads_without_openmp(tmp_path):
    zipfile.ZipFile(ROOT / "tests/saved/format-2.zip").extractall(tmp_path)
    output = python(
        f"""
        import os, numpy as np, jaxtrans
        x = np.ones((20000, 130), np.float32)
        new, archived = jaxtrans.transpile(lambda x: x * 2, x, target="cpp"), jaxtrans.load({str(tmp_path / "cpp")!r})
        def threads_started_by(call):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            call()
            os._exit(len(os.listdir("/proc/self/task")) - 1)
        for call in lambda: new(x), lambda: archived(dict(gain=1.0), x):
            call()
            print(threads_started_by(call))
        print("libgomp" in open("/proc/self/maps").read())
        """,
        OMP_NUM_THREADS="3",
        OPENBLAS_NUM_THREADS="1",
    )
    assert output == ["2", "2", "False"]


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
        ({}, False),
    ],
)
def test_threads_fit_a_containers_quota(tmp_path, files, is_limited):
    source = '#include "jaxtrans/system.h"\nextern "C" int cores(char* at) { return jt::os::available_cores(at); }'
    library = ctypes.CDLL(toolchain.build_library({"cores.cpp": source}, ["cores.cpp"]))
    write_files(tmp_path, files)
    assert library.cores(bytes(tmp_path)) == (1 if is_limited else len(os.sched_getaffinity(0)))


def test_mpi_is_found_in_a_folder_that_needs_no_flag(tmp_path):
    (tmp_path / "mpi.h").touch()
    wrapper = script(tmp_path / "mpicc", f'[ "$1" = -show ] && echo gcc -lmpi || CPATH={tmp_path} exec gcc "$@"')
    assert mpi._header(wrapper) == tmp_path / "mpi.h"


@pytest.mark.parametrize("limit", [1024, 8192, 11000, 16384])
def test_stack_bytes_bounds_the_arrays_on_the_stack(tmp_path, limit):
    def peaks(x, v):
        y = jnp.exp(x * jnp.cumsum(v) + jnp.cumsum(v * v))
        return (y / y.sum(1, keepdims=True)).max(1)

    program = cpp(peaks, normal(512, 1000), normal(1000), stack_bytes=limit)
    arrays = sum(4 * int(size) for size in re.findall(r"^ *float \w+\[(\d+)\];", program.source, re.MULTILINE))
    header = program.save(tmp_path / "subject.cpp").with_suffix(".h").read_text()
    assert arrays <= int(re.search(r"at most (\d+) bytes", header)[1]) <= limit


def test_sorting_and_its_scratch_agree_on_what_is_short():
    header = (toolchain.RUNTIME / "jaxtrans/sort.h").read_text()
    limit = int(re.search(r"insertion_limit = (\d+)", header)[1])
    assert scratch.sort_bytes(limit, 4) == 16 * limit < scratch.sort_bytes(limit + 1, 4) - 16


@pytest.mark.parametrize("shape", [(), (2,)])
def test_ctrl_c_stops_an_endless_loop(shape):
    lines = python(f"""
        import os, signal, threading, jax, numpy as np, jaxtrans
        signal.signal(signal.SIGINT, signal.default_int_handler)
        settle = lambda x: jax.lax.while_loop(lambda x: x != 0, lambda x: x / 2, x)
        x = np.ones({shape}, np.float32)
        program = jaxtrans.transpile(lambda x: jax.lax.map(settle, x) if x.ndim else settle(x), x, target="cpp")
        program(x)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.alarm(60)
        try:
            program(x * np.nan)
        except KeyboardInterrupt:
            print("stopped", program(x).sum())
    """)
    assert lines == ["stopped", "0.0"]


@pytest.mark.parametrize("form", ["program", pytest.param("module", marks=pytest.mark.toolchains)])
def test_ctrl_c_stops_an_endless_loop_on_every_thread(tmp_path, form):
    lines = python(
        f"""
        import os, signal, subprocess, sys, threading, jax, numpy as np, jaxtrans
        signal.signal(signal.SIGINT, signal.default_int_handler)
        settle = jax.vmap(lambda x: jax.lax.while_loop(lambda x: x[0] != 0, lambda x: jax.numpy.sin(x) / 2, x))
        x = np.ones((4096, 64), np.float32)
        program = jaxtrans.transpile(settle, x, target="cpp", name="settle")
        assert "parallel_for" in program.source
        if {form!r} == "module":
            os.chdir(program.save({str(tmp_path)!r}, example=False).parent)
            configure = ["cmake", "-B", "build", "-DJAXTRANS_PYTHON_MODULE=ON", "-DPython_EXECUTABLE=" + sys.executable]
            for command in configure, ["cmake", "--build", "build"]:
                subprocess.run(command, check=True, stdout=sys.stderr)
            sys.path.insert(0, "build")
            from settle import settle as program
        program(0 * x)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.alarm(30)
        try:
            program(x * np.nan)
        except KeyboardInterrupt:
            print("stopped", program(x).sum())
        """,
        OMP_NUM_THREADS="3",
    )
    assert lines == ["stopped", "0.0"]


@pytest.mark.toolchains
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
@pytest.mark.parametrize(
    ("option", "has_threads"),
    [("-DJAXTRANS_OPENMP=ON", True), ("-DJAXTRANS_OPENMP=OFF", False), ("-DJAXTRANS_THREADS=OFF", False)],
)
def test_a_saved_folder_has_threads_without_openmp(tmp_path, compiler, option, has_threads):
    cpp(lambda x: x / 3, np.zeros(1 << 20, np.float32)).save(tmp_path, example=False)
    options = [option, "-DJAXTRANS_VARIANTS=OFF", "-DBUILD_SHARED_LIBS=ON", f"-DCMAKE_CXX_COMPILER={compiler}"]
    subprocess.run(["cmake", "-B", "build", *options], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=tmp_path, check=True)
    imported = subprocess.check_output(["nm", "-Du", tmp_path / "build/libsubject.so"], text=True)
    assert ("pthread_create" in imported, "omp_" in imported) == (has_threads, False)


def test_a_signal_that_raises_nothing_leaves_the_result_whole():
    def count(n):
        return jax.lax.while_loop(lambda s: s[0] * 2 < n, lambda s: (s[0] + 1, jnp.cos(s[1])), (0, 1.0))[0]

    program, seen = cpp(count, 0), []
    program(0)
    previous = signal.signal(signal.SIGINT, lambda *_: seen.append(True))
    try:
        with subprocess.Popen(["sh", "-c", f"sleep 0.05; kill -INT {os.getpid()}"]):
            steps = program(40_000_000)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (steps, seen) == (20_000_000, [True])

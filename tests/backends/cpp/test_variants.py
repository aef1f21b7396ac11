"""A default build of a saved folder runs on every x86-64, with the widest vectors that each has."""

import itertools
import platform
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import normal
from support.cmake import STRICT, build, run

from jaxtrans import transpile

pytestmark = [
    pytest.mark.toolchains,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one variant"),
]

VARIANTS = ("baseline", "avx2", "avx512")
WITHOUT_AVX, WITH_AVX, WITH_AVX2 = (("qemu-x86_64", "-cpu", cpu) for cpu in ("core2duo", "SandyBridge", "Haswell"))

# What a user might add to a function's file: state, functions for other files, and the standard library.
EDIT = """
#include <algorithm>
#include <vector>

int offset = 0;
static float median = 0;

float middle(std::vector<float> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

extern "C" void remember(const float* values, int count) { median = middle({values, values + count}); }
extern "C" __attribute__((used)) inline float remembered() { return median + float(offset); }

extern "C" const char* variant() {
#if defined(__AVX512F__)
  return "avx512";
#elif defined(__AVX2__)
  return "avx2";
#else
  return "baseline";
#endif
}
"""
APPLICATION = """
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "first.h"
#include "second.h"

extern int offset;
extern "C" void remember(const float* values, int count);
extern "C" float remembered();
extern "C" const char* variant();

int main() {
  std::vector<float> x(160 * 160, 0.01f), y(x.size()), z(x.size()), few = {5, 1, 3};
  std::vector<char> workspace(first_workspace_bytes() + second_workspace_bytes());
  if (first(x.data(), y.data(), workspace.data()) || second(y.data(), z.data(), workspace.data())) return 1;
  remember(few.data(), 3);
  offset = 10;
  std::sort(few.begin(), few.end());
  const auto threads = std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  printf("result: %s %.9g %g %d", variant(), z.back(), remembered() + few[0], int(threads));
}
"""


def own_variant():
    flags = Path("/proc/cpuinfo").read_text().split()
    return "avx512" if "avx512vl" in flags else "avx2" if "avx2" in flags else "baseline"


def edited(path, text):
    path.write_text(path.read_text() + text)


def weak_code(path):
    """The functions of which a linker keeps whichever copy comes first."""
    symbols = (line.split() for line in run("nm", "--defined-only", path).splitlines())
    return {name for _, kind, name in symbols if kind == "W"}


@pytest.mark.parametrize(
    "options",
    [
        ["-DCMAKE_BUILD_TYPE=Debug", "-DJAXTRANS_LIBRARY=both"],
        ["-DCMAKE_CXX_COMPILER=clang++", "-DBUILD_SHARED_LIBS=ON"],
    ],
    ids=["nothing_inlined", "clang_shared"],
)
def test_each_processor_gets_its_variant(options, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    folder, libraries = tmp_path / "saved folder", "both" if "-DJAXTRANS_LIBRARY=both" in options else "first second"
    edited(transpile(lambda x: jnp.tanh(x @ x), normal(160, 160), target="cpp", name="first").save(folder), EDIT)
    transpile(lambda x: jnp.exp(x @ x.T), normal(160, 160), target="cpp", name="second").save(folder)
    (tmp_path / "app.cpp").write_text(APPLICATION)
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.21)
        project(app CXX)
        set(CMAKE_CXX_STANDARD 17)
        add_subdirectory("saved folder" saved)
        add_executable(app app.cpp)
        target_link_libraries(app {libraries})""")
    build(tmp_path, STRICT, *options, variants=True)

    expected = np.exp(160 * np.tanh(160 * 0.01**2) ** 2)
    for emulator, variant in [
        ((), own_variant()),
        (WITHOUT_AVX, "baseline"),
        (WITH_AVX, "baseline"),
        (WITH_AVX2, "avx2"),
    ]:
        chosen, value, state, threads = run(*emulator, tmp_path / "build/app").partition("result:")[2].split()[:4]
        assert (chosen, float(value), state) == (variant, pytest.approx(expected, rel=1e-5), "14")
        assert emulator or threads == "3"

    objects = [next(tmp_path.glob(f"build/saved/variants*/first.{variant}.o")) for variant in VARIANTS]
    symbols = [*map(weak_code, objects), weak_code(tmp_path / "build/CMakeFiles/app.dir/app.cpp.o")]
    assert all(any("sort" in name for name in names) for names in symbols[:3])
    assert not [a & b for a, b in itertools.combinations(symbols, 2) if a & b]
    registers = [[name for name in ("%ymm", "%zmm") if name in run("objdump", "-d", path)] for path in objects]
    assert (registers[0], registers[1], registers[2][-1]) == ([], ["%ymm"], "%zmm")


def test_an_edit_reaches_every_variant_and_initializers_run_once(tmp_path):
    source = transpile(lambda x: 3 * jnp.tanh(x), normal(100), target="cpp", name="f").save(tmp_path)
    build(tmp_path, "-DBUILD_SHARED_LIBS=ON", variants=True)
    example = (tmp_path / "build/f_example", tmp_path / "f_example.bin")
    source.write_text(source.read_text().replace("3.0f", "4.0f"))
    run("cmake", "--build", "build", cwd=tmp_path)
    for emulator in (), WITHOUT_AVX, WITH_AVX2:
        assert "but JAX gives" in run(*emulator, *example, status=1)
    source.write_text(source.read_text().replace("4.0f", "3.0f"))
    edited(source, '#include <stdio.h>\nint greeted = printf("loaded with %g\\n", 1.5);\n')
    assert "only its baseline" in " ".join(run("cmake", "--build", "build", cwd=tmp_path).split())
    assert run(*WITHOUT_AVX, *example).count("loaded with 1.5") == 1


@pytest.mark.parametrize(
    "option", ["-DJAXTRANS_VARIANTS=OFF", "-DJAXTRANS_NATIVE=ON", "-DCMAKE_CXX_FLAGS=-march=nehalem"]
)
def test_a_chosen_processor_is_compiled_for_once(option, tmp_path):
    transpile(jnp.tanh, normal(100), target="cpp", name="f").save(tmp_path, example=False)
    build(tmp_path, option, variants=True)
    assert run("ar", "t", tmp_path / "build/libf.a").split() == ["f.cpp.o"]

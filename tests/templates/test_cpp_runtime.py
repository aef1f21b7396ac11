"""Builds and runs tests/templates through the root CMakeLists.txt, and checks what only a compiler can tell.

With JAXTRANS_EXHAUSTIVE=1 three more builds run: optimized, trying every float; without FMA; and with sanitizers.
"""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

RUNTIME = ROOT / "templates" / "jaxtrans_templates" / "runtime"
# ranks.h needs an MPI, and is compiled by the tests that run on ranks.
HEADERS = sorted(f"jaxtrans/{path.name}" for path in (RUNTIME / "jaxtrans").glob("*.h") if path.name != "ranks.h")
STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fno-exceptions", "-fno-rtti", f"-I{RUNTIME}"]
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"

UNARY = "exp exp2 expm1 log log2 log1p tanh logistic sin cos tan erf erfc rsqrt sinh cosh atan asin acos"
INVERSES = "asinh acosh atanh cbrt"
THIN = "sqrt floor ceil round round_even abs sign"
VECTORIZED = [
    *(f"jt::{name}(x)" for name in f"{UNARY} {INVERSES} {THIN}".split()),
    *(f"jt::{name}(x, y)" for name in ("pow", "atan2", "hypot", "max", "min")),
    "jt::reduce_precision(x, 5, 10)",
    "jt::round_half(float(x))",
    "jt::round_bfloat16(float(x))",
    "jt::from_key(jt::max_key(x))",
]


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not installed")


on_request = pytest.mark.skipif("JAXTRANS_EXHAUSTIVE" not in os.environ, reason="set JAXTRANS_EXHAUSTIVE=1")
each_compiler = pytest.mark.parametrize("compiler", [pytest.param(c, marks=needs(c)) for c in ("g++", "clang++")])


def run(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.mark.slow
@needs("cmake")
@each_compiler
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["-DJAXTRANS_TEST_QUICK=ON"], id="quick"),
        pytest.param([], id="native", marks=on_request),
        pytest.param(["-DJAXTRANS_TEST_NATIVE=OFF", "-DJAXTRANS_THREADS=OFF"], id="baseline", marks=on_request),
        pytest.param([f"-DCMAKE_CXX_FLAGS={SANITIZERS}", "-DCMAKE_BUILD_TYPE=Debug"], id="sanitized", marks=on_request),
    ],
)
def test_cmake_tests_pass(compiler, settings, tmp_path, monkeypatch):
    if settings:
        # Trying every float takes hours, so only the native build does it.
        monkeypatch.delenv("JAXTRANS_EXHAUSTIVE", raising=False)
    run("cmake", "-S", ROOT, "-B", tmp_path, f"-DCMAKE_CXX_COMPILER={compiler}", *settings)
    run("cmake", "--build", tmp_path)
    output = run("ctest", "--test-dir", tmp_path, "--output-on-failure")
    assert f"0 tests failed out of {len(list(ROOT.glob('tests/templates/*.cpp')))}" in output


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 instruction set")
@each_compiler
def test_math_vectorizes(compiler, tmp_path):
    cases = [(real, expression) for real in ("float", "double") for expression in VECTORIZED]
    loops = [
        f"void f{i}({real}* a, {real}* b) {{ JT_SIMD for (int i = 0; i < 4096; ++i) "
        f"{{ [[maybe_unused]] const {real} x = a[i], y = b[i]; a[i] = {expression}; }} }}"
        for i, (real, expression) in enumerate(cases)
    ]
    source = "\n".join(['#include "jaxtrans/half.h"', '#include "jaxtrans/math.h"', *loops])
    (tmp_path / "loops.cpp").write_text(source)
    flags = ["-O3", "-march=haswell", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"]
    remarks = "-Rpass=loop-vectorize" if "clang" in run(compiler, "--version") else "-fopt-info-vec"
    report = run(compiler, *STRICT, *flags, remarks, "-c", "loops.cpp", cwd=tmp_path)
    lines = {int(line) for line in re.findall(r"loops\.cpp:(\d+):.*(?:loop vectorized|vectorized loop)", report)}
    assert [case for line, case in enumerate(cases, 3) if line not in lines] == []


@each_compiler
def test_each_header_stands_alone_and_links_twice(compiler, tmp_path):
    for i, header in enumerate(HEADERS):
        (tmp_path / f"unit{i}.cpp").write_text(f'#include "{header}"\n')
    (tmp_path / "main.cpp").write_text("".join(f'#include "{header}"\n' for header in HEADERS) + "int main() {}\n")
    run(compiler, *STRICT, *tmp_path.glob("*.cpp"), cwd=tmp_path)


@needs("arm-none-eabi-g++")
def test_builds_for_cortex_m(tmp_path):
    headers = [header for header in HEADERS if header != "jaxtrans/system.h"]
    calls = " + ".join([*VECTORIZED, "jt::abs(jt::exp(jt::Complex<T>(x, y)))", "jt::saturate<int32_t>(x)"])
    (tmp_path / "use.cpp").write_text(
        "".join(f'#include "{header}"\n' for header in headers)
        + f"template <class T> T f(T x, T y, T* row, int32_t* order, void* scratch) {{\n"
        f"  jt::sort(row, row, 100, scratch); jt::argsort(row, order, 100, scratch); return {calls}; }}\n"
        + "".join(f"template {t} f({t}, {t}, {t}*, int32_t*, void*);\n" for t in ("float", "double"))
    )
    machine = ["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
    run("arm-none-eabi-g++", *STRICT, *machine, "-O1", "-c", "use.cpp", cwd=tmp_path)
    imported = run("arm-none-eabi-nm", "--undefined-only", "--demangle", "use.o", cwd=tmp_path)
    assert not re.search(r"alloc|operator new|__cxa|__gxx", imported), imported


@on_request
def test_coefficients_are_the_generated_ones():
    expected = run(sys.executable, ROOT / "tools" / "fit_polynomials.py")
    assert (RUNTIME / "jaxtrans" / "coefficients.h").read_text() == expected

"""Saved C++ projects, and the examples that call them. Those that run CMake are marked `toolchains`."""

import os
import runpy
import sys
import sysconfig
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.agreement import normal
from support.cmake import STRICT, build, passed_tests, run
from support.cpp import compile_files

from jaxtrans import transpile

CALLERS = ROOT / "examples" / "callers"
COMMAND = Path(sysconfig.get_path("scripts"), "jaxtrans")

SCALAR = """
    import jax.numpy as jnp
    def f(x):
        return jnp.log1p(jnp.exp(x))
"""
FLAX_MLP = """
    import flax.linen as nn, jax, jax.numpy as jnp
    net = nn.Sequential([nn.Dense(160), nn.tanh, nn.Dense(160), nn.gelu, nn.Dense(1)])
    example_args = (jnp.zeros((4, 8)),)
    weights = net.init(jax.random.key(0), *example_args)
    def f(x):
        return net.apply(weights, x).sum()
"""
KALMAN = """
    import jax, jax.numpy as jnp
    example_args = (jnp.zeros((30, 2)),)
    def f(readings):
        move, see = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)
        def step(belief, reading):
            mean, spread = move @ belief[0], move @ belief[1] @ move.T + 0.01 * jnp.eye(4)
            surprise, variance = reading - see @ mean, see @ spread @ see.T + 0.5 * jnp.eye(2)
            gain = jnp.linalg.solve(variance, see @ spread).T
            cost = surprise @ jnp.linalg.solve(variance, surprise)
            return (mean + gain @ surprise, spread - gain @ see @ spread), cost
        return jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1].sum()
"""


def layer(seed, name):
    table = normal(130, 130, seed=seed) / 10
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 130"), np.float32)
    return transpile(lambda x: jnp.tanh(x @ table), batch, target="cpp", name=name), table


def test_example_takes_every_dtype_and_finds_an_edit(tmp_path):
    def mixed(recording, z, run, flags, count, key):
        return recording * 3.0, z * z, run + run, ~flags, count + 1, jax.random.key_data(key), recording[:0]

    arguments = (normal(3), np.complex64([1j, 2]), jnp.bfloat16(1), np.array([True, False]), 3, jax.random.key(0))
    source = transpile(mixed, *arguments, target="cpp").save(tmp_path)
    compile_files(tmp_path, "-I.", "mixed.cpp", "mixed_example.cpp", "-o", "example")
    assert "13 of 13 values agree" in run("./example", cwd=tmp_path)
    assert "cannot read" in run("./example", "missing.bin", cwd=tmp_path, status=2)
    source.write_text(source.read_text().replace("3.0f", "3.01f"))
    compile_files(tmp_path, "-I.", "mixed.cpp", "mixed_example.cpp", "-o", "example")
    assert "but JAX gives" in run("./example", cwd=tmp_path, status=1)


def test_scipy_minimizes_an_exported_function():
    result = runpy.run_path(str(ROOT / "examples" / "scipy_minimize.py"))["main"]()
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


@pytest.mark.toolchains
def test_optax_fits_the_same_parameters():
    example = runpy.run_path(str(ROOT / "examples" / "optax_scan.py"))
    for found, _ in example["main"]().values():
        assert found == pytest.approx(example["TRUE"], rel=1e-3)


@pytest.mark.toolchains
@pytest.mark.parametrize("model", [SCALAR, FLAX_MLP, KALMAN], ids=["scalar", "flax_mlp", "kalman"])
def test_saved_project_stands_alone(model, tmp_path):
    (tmp_path / "model.py").write_text(textwrap.dedent(model))
    run(COMMAND, "model.py:f", "--grad", "--target", "cpp", "-o", "out", cwd=tmp_path)
    moved = (tmp_path / "out").rename(tmp_path / "moved out")
    build(moved, STRICT)
    assert passed_tests(moved) == 1
    assert (moved / "grad_f.weights").exists() == (model is FLAX_MLP)
    # The compiler's lists of dependencies name every file that the build read.
    made = [path.read_bytes() for path in moved.rglob("*") if path.is_file()]
    assert not any(os.fsencode(place) in data for data in made for place in (ROOT, sysconfig.get_path("purelib")))


@pytest.mark.toolchains
def test_two_projects_link_into_one_program(tmp_path):
    (first, a), (second, b) = layer(1, "first"), layer(2, "second")
    first.save(tmp_path / "one")
    second.save(tmp_path / "two")
    (tmp_path / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.21)
        project(app C CXX)
        add_subdirectory(one)
        add_subdirectory(two)
        add_executable(app app.c)
        target_link_libraries(app first second)""")
    (tmp_path / "app.c").write_text("""
        #include <stdio.h>
        #include <stdlib.h>
        #include "first.h"
        #include "first_weights.h"
        #include "second.h"
        #include "second_weights.h"
        int main(void) {
          float x[130] = {1}, y[130], z[130];
          void* workspace = malloc(first_workspace_bytes(1) + second_workspace_bytes(1));
          if (first(x, y, 1, first_weights(), workspace) || second(y, z, 1, second_weights(), workspace)) return 1;
          for (int i = 0; i < 130; ++i) printf("%.9g ", z[i]);
        }""")
    build(tmp_path)
    np.testing.assert_allclose(np.float32(run(tmp_path / "build/app").split()), np.tanh(np.tanh(a[0]) @ b), atol=1e-5)


@pytest.mark.toolchains
@pytest.mark.parametrize(
    "options",
    [
        ["-DJAXTRANS_LINK_BLAS=ON", "-DJAXTRANS_NATIVE=ON"],
        ["-DCMAKE_CXX_COMPILER=clang++", "-DJAXTRANS_OPENMP=OFF", "-DBUILD_SHARED_LIBS=ON", STRICT],
        ["--toolchain", CALLERS / "aarch64.cmake"],
    ],
    ids=["blas", "clang", "aarch64"],
)
def test_two_programs_share_a_folder(options, tmp_path):
    layer(1, "first")[0].save(tmp_path)
    transpile(lambda m: jnp.linalg.eigh(m + m.T), normal(5, 5), target="cpp", name="modes").save(tmp_path)
    build(tmp_path, *options)
    assert passed_tests(tmp_path) == 2


@pytest.mark.toolchains
def test_python_module_needs_no_jax(tmp_path):
    table = np.arange(130 * 130, dtype=np.float32).reshape(130, 130)

    def scale(options, pairs):
        return {"rows": pairs.reshape(-1, 2) * options["by"][0], "seen": [jnp.asarray(table)[options['"at"'], 1], None]}

    pairs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n,", constraints=["n <= 5000"]), np.float32)
    transpile(scale, {"by": (1.0,), '"at"': 0}, pairs, target="cpp").save(tmp_path)
    build(tmp_path, "-DJAXTRANS_PYTHON_MODULE=ON", f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Debug")
    script = """
        import sys, numpy as np, pytest
        from scale import scale
        result = scale({"by": (2,), '"at"': 3}, pairs=np.arange(8.0)[::2])
        assert result["rows"].tolist() == [[0, 4], [8, 12]] and result["rows"].dtype == np.float32
        assert result["seen"] == [391, None] and type(result["seen"][0]) is np.float32
        for at, pairs, message in [(0, [1, 2, 3], "pairs has the shape"), (0, 1, "pairs has the shape"),
                                   (0.5, [1, 2], "has the dtype float64"), (2**40, [1, 2], "out of range"),
                                   (2**70, [1, 2], "out of range"), ([0], [1, 2], r"shape \\(1,\\).*shape \\(\\)"),
                                   (0, np.ones(10002), "made for n <= 5000, but the arguments have n = 5001"),
                                   (0, np.ma.array([1, 2], mask=[0, 1]), "pairs is a masked array")]:
            with pytest.raises((TypeError, ValueError), match=message):
                scale({"by": (2,), '"at"': at}, pairs)
        for options, message in [({"by": (2, 3), '"at"': 0}, "has 2 items"), ({"by": (2,)}, "options has the keys"),
                                 ({"by": 2, '"at"': 0}, "is of type int"), ([], "takes a dict")]:
            with pytest.raises((TypeError, ValueError), match=message):
                scale(options, [1, 2])
        large = [scale({"by": (by,), '"at"': 0}, np.ones(10000))["rows"] for by in (1, 2, 3)]
        assert [rows.sum() for rows in large] == [10000, 20000, 30000]
        assert "jax" not in sys.modules
    """
    run(sys.executable, "-c", textwrap.dedent(script), cwd=tmp_path / "build")


@pytest.mark.toolchains
def test_add_function_follows_the_python_source(tmp_path):
    (tmp_path / "model.py").write_text("from gain import GAIN\ndef f(x):\n    return GAIN * x\n")
    (tmp_path / "gain.py").write_text("GAIN = 2\n")
    (tmp_path / "app.cpp").write_text(
        '#include <stdio.h>\n#include "gained.h"\nint main() { printf("%g", gained(5)); }'
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.21)
        project(app CXX)
        add_subdirectory("{ROOT}" jaxtrans)
        jaxtrans_add_function(gained model.py:f OPTIONS --no-check DEPENDS gain.py)
        add_executable(app app.cpp)
        target_link_libraries(app gained)""")
    build(tmp_path, f"-DJAXTRANS_EXECUTABLE={COMMAND}")
    assert run(tmp_path / "build/app") == "10"
    assert "Generating gained" not in run("cmake", "build", cwd=tmp_path)
    for file, old, new, expected in [("model.py", "* x", "* x * x", "50"), ("gain.py", "2", "30", "750")]:
        (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
        run("cmake", "--build", "build", cwd=tmp_path)
        assert run(tmp_path / "build/app") == expected
    (tmp_path / "gain.py").write_text("GAIN = None\n")
    assert "model.py" in run("cmake", "build", cwd=tmp_path, status=1)


@pytest.mark.toolchains
@pytest.mark.parametrize(
    ("options", "count"), [([], 3), (["--toolchain", CALLERS / "aarch64.cmake"], 2)], ids=["c_and_fortran", "aarch64"]
)
def test_callers(options, count, tmp_path):
    build(tmp_path, f"-DJAXTRANS_EXECUTABLE={COMMAND}", "-DJAXTRANS_BUILD_EXAMPLES=ON", *options, source=CALLERS)
    assert passed_tests(tmp_path) == count


@pytest.mark.toolchains
def test_controller_links_for_cortex_m_without_a_heap(tmp_path):
    toolchain = CALLERS / "cortex_m" / "toolchain.cmake"
    build(tmp_path, f"-DJAXTRANS_EXECUTABLE={COMMAND}", "--toolchain", toolchain, source=CALLERS)
    firmware = tmp_path / "build" / "firmware"
    symbols = run("arm-none-eabi-nm", firmware)
    assert " T controller\n" in symbols
    assert not [word for word in ("malloc", "sbrk", "_Znwj", "__cxa_", "_Unwind", "_ZTI", " U ") if word in symbols]
    assert "v7E-M" in run("arm-none-eabi-readelf", "-A", firmware)


def settled(x):
    root = jax.lax.while_loop(lambda r: abs(r * r - x).max() > 1e-3, lambda r: (r + x / r) / 2, x)
    return jnp.linalg.eigh(jnp.outer(root, root) + jnp.diag(x))[1], (jnp.exp(x * 1e-4) - 1) * 1e4


def test_the_example_takes_one_compilation_and_can_be_left_out(tmp_path, caplog):
    table = normal(300, 300)
    program = transpile(lambda x: (settled(x), table @ jnp.tile(x, 100)), np.float32([2, 3, 5]), target="cpp", name="f")
    with jax.log_compiles():
        program.save(tmp_path / "with")
        program.save(tmp_path / "without", example=False)
    (compiled,) = [record.message for record in caplog.records if record.message.startswith("Compiling")]
    assert "float32[300,300]" in compiled
    assert not list(tmp_path.glob("without/*example.*"))
    compile_files(tmp_path / "with", "-I.", "f.cpp", "f_weights.cpp", "f_example.cpp", "-o", "example")
    assert "312 of 312 values agree" in run("./example", cwd=tmp_path / "with")

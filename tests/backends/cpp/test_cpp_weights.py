"""Weights as a C program sees them."""

import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import normal
from support.cpp import SANITIZERS, compile_files

from jaxtrans import transpile

X = np.ones(130, np.float32)
PARAMS = {"w": normal(130, 130), "v": normal(130, 130, seed=1), "b": normal(130)}
CALLER = """
#include "whole_weights.h"
#include "part_weights.h"

int main(int argc, char** argv) {
  float x[130], y[130], z[130];
  char workspace[4096];
  for (int i = 0; i < 130; ++i) x[i] = 1;
  void* read = NULL;
  int status = argc > 1 ? part_read_weights(argv[1], &read) : 0;
  if (!status) status = part(x, y, argc > 1 ? read : part_weights(), workspace);
  if (status) return puts(part_message(status)), 1;
  status = whole(x, z, argc > 1 ? read : whole_weights(), workspace);
  free(read);
  if (status) return puts(whole_message(status)), 1;
  printf("%.9g %.9g", (double)y[0], (double)z[0]);
}
"""


def part(x):
    return x @ PARAMS["w"] + PARAMS["b"]


def whole(x):
    return part(x) @ PARAMS["v"]


def output(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert not done.stderr, done.stderr[-3000:]
    return done.stdout


def assert_right(text):
    np.testing.assert_allclose(list(map(float, text.split())), [part(X)[0], whole(X)[0]], rtol=1e-4)


def save_both(folder):
    for function in (part, whole):
        transpile(function, X, target="cpp").save(folder)


def test_a_c_program_gets_a_status_for_a_bad_file(tmp_path):
    save_both(tmp_path)
    (tmp_path / "main.cpp").write_text(CALLER)
    sources = [f"{name}{kind}.cpp" for name in ("whole", "part") for kind in ("", "_weights")]
    compile_files(tmp_path, "-I.", *SANITIZERS, "main.cpp", *sources, "-o", "main")
    assert_right(output("./main", tmp_path / "part.weights", cwd=tmp_path))
    assert_right(output("./main", "whole.weights", cwd=tmp_path))
    # Without the build's word on where the weights are, what is embedded is the link to them.
    assert "missing" in output("./main", cwd=tmp_path)

    good = (tmp_path / "whole.weights").read_bytes()
    files = {
        "missing": [b"", good[:8], PARAMS["w"].tobytes(), b"\xff" * 8 + good[8:]],
        "truncated": [good[:9], good[:100], good[:-1], good.replace(b'offsets":[0,', b'offsets":[4,')],
        "no F32[130] called PARAMS/b": [good.replace(b"PARAMS/b", b"PARAMS/c")],
        "no F32[130,130] called PARAMS/v": [good.replace(b"PARAMS/v", b"PARAMS/u")],
    }
    for message, contents in files.items():
        for data in contents:
            (tmp_path / "bad").write_bytes(data)
            assert message in output("./main", "bad", cwd=tmp_path)
    assert "missing" in output("./main", "no such file", cwd=tmp_path)


def test_the_recorded_example_of_a_large_call_is_small_and_sees_a_written_row(tmp_path):
    def step(cache, row):
        return cache.at[1234].set(jnp.sin(row) * 3.0)

    source = transpile(step, np.zeros((20_000, 50), np.float32), normal(50), target="cpp").save(tmp_path)
    assert (tmp_path / "step_example.bin").stat().st_size < 100_000
    for factor, said in (("3.0f", "values agree"), ("3.01f", "but JAX gives")):
        source.write_text(source.read_text().replace("3.0f", factor))
        compile_files(tmp_path, "-I.", "step.cpp", "step_example.cpp", "-o", "example")
        text = output("./example", cwd=tmp_path)
        assert said in text and ("but JAX gives" in text) == (factor != "3.0f")


@pytest.mark.toolchains
@pytest.mark.parametrize("embeds", [True, False])
def test_cmake_embeds_shared_weights_once_or_not_at_all(tmp_path, embeds):
    save_both(tmp_path / "out")
    (tmp_path / "main.c").write_text(
        CALLER if embeds else CALLER.replace("part_weights()", "0").replace("whole_weights()", "0")
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(app C CXX)\nadd_subdirectory(out)\n"
        "add_executable(app main.c)\ntarget_link_libraries(app PRIVATE whole part)\n"
    )
    output("cmake", "-B", "build", f"-DJAXTRANS_EMBED_WEIGHTS={'AUTO' if embeds else 'OFF'}", cwd=tmp_path)
    output("cmake", "--build", "build", cwd=tmp_path)
    assert_right(output("build/app", *[] if embeds else ["out/part.weights"], cwd=tmp_path))
    mark = PARAMS["w"].tobytes()[:999]
    assert (tmp_path / "build/app").read_bytes().count(mark) == embeds
    assert any(mark in path.read_bytes() for path in tmp_path.glob("build/**/*.*") if path.is_file()) == embeds

"""What the tests of the loop layer and the cpp target share."""

import dataclasses
import random
import subprocess

import jax
import numpy as np

import jaxtrans
from jaxtrans import loops
from jaxtrans_cpp import CppBackend
from jaxtrans_cpp.building import toolchain
from support.agreement import assert_close

WARNINGS = ["-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]

_DRIVER = """
#include <stdio.h>
#include <stdlib.h>

static void* read_exactly(size_t bytes) {
  void* data = malloc(bytes);
  if (fread(data, 1, bytes, stdin) != bytes) abort();
  return data;
}

int main() {
  const size_t input_bytes[] = {%(inputs)s}, output_bytes[] = {%(outputs)s};
  static void *inputs[sizeof input_bytes / sizeof(size_t)], *outputs[sizeof output_bytes / sizeof(size_t)];
  const int64_t sizes[] = {0, %(sizes)s};
  int count = 0;
  for (size_t bytes : input_bytes) inputs[count++] = read_exactly(bytes);
  count = 0;
  for (size_t bytes : output_bytes) outputs[count++] = malloc(bytes);
  %(aliases)s
  void* workspace = malloc(%(name)s_workspace_bytes(%(sizes)s));
  const int status = %(name)s_entry(inputs, outputs, sizes + 1, workspace);
  count = 0;
  for (size_t bytes : output_bytes) fwrite(outputs[count++], 1, bytes, stdout);
  free(workspace);
  return status;
}
"""


def cpp(function, *arguments, **options):
    return jaxtrans.transpile(function, *arguments, target="cpp", name="subject", options=options)


def assert_agrees(function, *arguments, tolerance=1e-5, **options):
    program = cpp(function, *arguments, **options)
    assert_close(program(*arguments), jax.jit(function)(*arguments), tolerance)
    return program


def use_machine(program, seed, monkeypatch):
    """With a tiny cache, any group may be tiled by any size, whatever it costs."""
    luck, schedule = random.Random(seed), None
    if "l2_cache" in program.machine:
        seeds = [number for number in range(300) if luck.random() < 0.8]
        sizes = (1, 2, 3, 4, 5, 8, 16)
        schedule = [loops.Tiling(number, luck.choice([0, 0, 0, 1, 1, 2, 3]), luck.choice(sizes)) for number in seeds]
    target = dataclasses.replace(CppBackend.loop_target, machine=loops.Machine(**program.machine), schedule=schedule)
    monkeypatch.setattr(CppBackend, "loop_target", target)


def compile_files(folder, *arguments, compiler=None):
    command = [*toolchain.find_compiler(compiler).command, "-std=c++17", *WARNINGS, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:3000]


def run_sanitized(program, arguments, want, folder, sizes=(), aliases=(), flags=()):
    """Runs a saved program with every array, and the workspace, in a heap block of exactly its size.

    `aliases` has the positions of each result and argument that get one block.
    """
    program.save(folder / "subject.cpp", overwrite=True)
    weights = [np.fromfile(path, np.uint8) for path in folder.glob("subject.weights")]
    inputs, (results, tree) = [*map(np.asarray, jax.tree.leaves(arguments)), *weights], jax.tree.flatten(want)
    lists = {"inputs": [x.nbytes for x in inputs], "outputs": [y.nbytes for y in results], "sizes": sizes}
    texts = {key: ", ".join(map(str, numbers)) for key, numbers in lists.items()}
    shared = " ".join(f"free(outputs[{k}]), outputs[{k}] = inputs[{given}];" for k, given in aliases)
    driver = _DRIVER % {"name": program.name, "aliases": shared, **texts}
    (folder / "main.cpp").write_text('#include "subject.cpp"\n' + driver)
    compile_files(folder, "-O2", "-pthread", "-fopenmp-simd", *SANITIZERS, *flags, "main.cpp", "-o", "main")
    result = subprocess.run([folder / "main"], input=b"".join(x.tobytes() for x in inputs), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[:3000]
    starts = np.cumsum([0, *lists["outputs"]])
    return tree.unflatten(
        [np.frombuffer(result.stdout[a:b], y.dtype).reshape(y.shape) for a, b, y in zip(starts, starts[1:], results)]
    )

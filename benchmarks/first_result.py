"""From `transpile` to the first result of a new scalar function, beside compiling a trivial pybind11 module."""

import random
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pybind11

import jaxtrans
from jaxtrans_cpp.building.toolchain import find_compiler

MODULE = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(trivial, m) { m.def("same", [](float x) { return x; }); }\n'


def first_result():
    """A random constant keeps the program out of the cache."""
    shift, start = random.random(), time.perf_counter()
    jaxtrans.transpile(jax.grad(lambda x: jnp.log(shift + jnp.exp(x))), 1.0, target="cpp")(1.0)
    return time.perf_counter() - start


def trivial_module():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trivial.cpp").write_text(MODULE)
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        command = [*find_compiler().command, "-std=c++17", "-O2", "-shared", "-fPIC", *includes, "trivial.cpp"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    first_result()
    ours, theirs = sorted(first_result() for _ in range(5))[2], trivial_module()
    print(f"first result {ours:.2f} s, trivial pybind11 module {theirs:.2f} s: {ours / theirs:.3f} of the time")

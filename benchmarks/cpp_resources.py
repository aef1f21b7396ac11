"""What the cpp target makes of two threads, and its workspace beside XLA's temporary memory."""

import ctypes
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
from contenders import normal
from test_kernels import KERNELS

import jaxtrans
from jaxtrans_cpp.building.toolchain import build_library, read_sources


def spiral(x):
    for _ in range(4):
        x = jnp.tanh(jnp.sin(x) + jnp.exp(-x * x))
    return x


def seconds_for_map():
    x = normal(1_000_000)
    program = jaxtrans.transpile(spiral, x, target="cpp")
    return min(timeit.repeat(lambda: program(x), number=1, repeat=30))


def seconds_on(threads):
    """The count of threads is read once, so each count gets a process."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    return float(subprocess.check_output([sys.executable, __file__, "--map"], env=environment))


def workspace_bytes(function, args):
    program = jaxtrans.transpile(function, *args, target="cpp", name="kernel")
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "kernel.cpp"))
        size = ctypes.CDLL(str(build_library(read_sources(Path(folder)), ["kernel.cpp"]))).kernel_workspace_bytes
    size.restype = ctypes.c_size_t
    return size()


def main():
    print(f"two threads are {seconds_on(1) / seconds_on(2):.2f}x as fast as one")
    for name, make in KERNELS.items():
        if name.startswith(("array", "dense")):
            function, args = make()
            theirs = jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
            print(f"{name:28} workspace {workspace_bytes(function, args):>10} bytes, XLA {theirs:>10}")


if __name__ == "__main__":
    print(seconds_for_map()) if "--map" in sys.argv else main()

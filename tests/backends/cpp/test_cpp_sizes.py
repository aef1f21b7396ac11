"""Saved C++ refuses the symbolic sizes that it was not made for."""

import ctypes
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support.cpp import SANITIZERS, compile_files

from jaxtrans import transpile


def vectors(sizes, *constraints):
    return [jax.ShapeDtypeStruct((n,), np.float32) for n in jax.export.symbolic_shape(sizes, constraints=constraints)]


def test_a_refused_call_touches_no_memory(tmp_path):
    def fill(x):
        return lax.dynamic_update_slice(jnp.zeros(8), x, (0,))

    transpile(fill, *vectors("n", "n <= 8"), target="cpp").save(tmp_path / "fill.cpp")
    assert "each at least 1, n <= 8." in (tmp_path / "fill.h").read_text()
    (tmp_path / "main.cpp").write_text("""
        #include <stdio.h>
        #include "fill.h"
        int main() {
          const int64_t sizes[] = {9, 0, INT64_MIN, INT64_MAX};
          for (int64_t n : sizes) puts(fill_message(fill(nullptr, nullptr, n, nullptr)));
          float x[8] = {7}, y[8];
          return fill(x, y, 8, nullptr) != 0 || y[0] != 7;
        }""")
    compile_files(tmp_path, *SANITIZERS, "main.cpp", "fill.cpp", "-o", "main")
    messages = subprocess.run([tmp_path / "main"], capture_output=True, text=True, check=True).stdout.splitlines()
    assert messages[:3] == ["the program was made for n <= 8", *["the size n must be at least 1"] * 2]
    assert "too large" in messages[3]


def test_the_guard_agrees_with_exact_arithmetic(tmp_path):
    def pairs(x, y, z):
        return jnp.sort(x[:, None] * y, axis=0).sum() / x.size + z.sum()

    examples = vectors("n, m, k - 2", "n >= m - 3", "mod(m, 4) == 0", "other >= 7")
    transpile(pairs, *examples, target="cpp").save(tmp_path / "pairs.cpp")
    compile_files(tmp_path, "-shared", "-fPIC", "pairs.cpp", "-o", "pairs.so")
    library = ctypes.CDLL(str(tmp_path / "pairs.so"))
    library.pairs_workspace_bytes.restype = ctypes.c_size_t
    size = st.integers(-2, 12) | st.integers(0, 62).map(lambda bits: 2**bits)

    @settings(derandomize=True, max_examples=400, deadline=None)
    @given(size, size, size)
    def agrees(n, m, k):
        sizes = list(map(ctypes.c_int64, (n, m, k)))
        status, workspace = library.pairs_check_sizes(*sizes), library.pairs_workspace_bytes(*sizes)
        is_allowed = min(n, m) >= 1 and k >= 2 and n >= m - 3 and m % 4 == 0 and n < 2**31
        if not is_allowed or 4 * max(n * m, k) >= 2**63:
            assert status != 0 and workspace == 0
        elif max(n * m, k) <= 2**56:
            assert status == 0 and workspace >= 4 * n

    agrees()

"""The option `device`. Its header runs on the host here, and nvcc compiles it."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close, normal
from support.cmake import build, passed_tests, run
from support.cpp import SANITIZERS, WARNINGS, assert_agrees, cpp
from support.portable_programs import save_sample

import jaxtrans
from jaxtrans.testing import BackendSuite

TABLE = np.linspace(0, 2, 30, dtype=np.float32) ** 2
NVCC = "nvcc", "-std=c++17", "-Werror", "all-warnings"


def energy(strain, stiffness):
    stretches = jnp.linalg.eigvalsh(strain.T @ strain)
    return stiffness * jnp.sum(stretches**1.3) + jnp.interp(strain[0, 0], TABLE, jnp.sin(TABLE))


def save_stress(folder):
    return cpp(jax.grad(energy), normal(3, 3), 2.0, device=True).save(folder, example=False)


@pytest.mark.slow
class TestDevice(BackendSuite):
    target = "cpp"
    options = {"device": True}  # noqa: RUF012


def test_the_check_runs_the_header(tmp_path):
    program = assert_agrees(lambda x: jnp.sort(jnp.sin(x * TABLE)) * 3.0, normal(30), device=True)
    source, header = program.save(tmp_path, example=False), tmp_path / "subject_device.h"
    assert "sin" not in source.read_text()
    header.write_text(header.read_text().replace("3.0f", "3.5f"))
    assert not program.verify(source, normal(30)) and not program.verify(header, normal(30))
    with pytest.raises(jaxtrans.TranspileError, match="edited"):
        program.save(tmp_path, example=False)


def test_each_item_of_a_batch_has_its_own_arrays_workspace_and_status(tmp_path):
    def step(x, gain, shift):
        return jnp.cumsum(jnp.sort(equinox.error_if(x, gain < 0, "negative")) * gain) + shift

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    cpp(step, x, 1.0, 1.0, device=True).save(tmp_path, example=False)
    (tmp_path / "main.cpp").write_text("""
        #include <stdio.h>
        #include <stdlib.h>
        #include "subject_device.h"
        int main() {
          const float x[] = {3, 1, 2, 9, 9, 9, 6, 5, 4}, gains[] = {1, -1, 2}, shift = 100;
          float y[9];
          int statuses[3];
          void* const workspace = malloc(3 * jt::aligned(subject_device_workspace_bytes(3)));
          for (int i = 2; i >= 0; --i) subject_device_item(i, x, gains, jt::for_all(&shift), y, 3, workspace, statuses);
          printf("%g %g %g %g %d %d %d", y[0], y[2], y[6], y[8], statuses[0], statuses[1], statuses[2]);
          free(workspace);
        }""")
    run("g++", "-std=c++17", *WARNINGS, *SANITIZERS, "main.cpp", cwd=tmp_path)
    assert run("./a.out", cwd=tmp_path) == "101 106 108 130 0 1 0"


def test_what_a_thread_cannot_do_is_refused():
    def chatty(x):
        jax.debug.print("{}", x)
        return x

    with pytest.raises(jaxtrans.UnsupportedError, match=r"test_device.py:\d+.*a thread cannot print"):
        cpp(chatty, 1.0, device=True)
    large = normal(600, 600)
    with pytest.raises(jaxtrans.UnsupportedError, match=r"360,000\. Pass them as arguments"):
        cpp(lambda x: large @ x, normal(600), device=True)
    with pytest.raises(jaxtrans.TranspileError, match="device cannot be combined with casadi"):
        cpp(jnp.sin, 1.0, device=True, casadi=True)


def test_a_saved_program_loads(tmp_path):
    save_stress(tmp_path)
    assert_close(jaxtrans.load(tmp_path)(normal(3, 3), 2.0), jax.grad(energy)(normal(3, 3), 2.0), 1e-4)


@pytest.mark.toolchains
def test_the_sample_is_right_on_the_host_and_compiles_for_a_gpu(tmp_path):
    names = save_sample(tmp_path, device=True)
    build(tmp_path)
    assert passed_tests(tmp_path) == len(names)
    run("cmake", "--install", "build", "--prefix", "installed", cwd=tmp_path)
    source = "".join(f"#include <{name}_device.h>\nauto* {name}_start = &{name}_launch<64>;\n" for name in names)
    (tmp_path / "all.cu").write_text(source)
    run(*NVCC, "-Iinstalled/include", "-c", "all.cu", "--keep", cwd=tmp_path)
    kernels = (tmp_path / "all.ptx").read_text().split(".entry")[1:]
    assert len(kernels) == len(names) and all("st." in kernel for kernel in kernels)


@pytest.mark.toolchains
def test_cudas_own_types_and_names(tmp_path):
    cpp(lambda cudaStreamDefault: cudaStreamDefault * 2, np.ones(3, np.float16), device=True).save(tmp_path)
    (tmp_path / "main.cu").write_text("""
        #include <cuda_fp16.h>
        #include "subject_device.h"
        int start(const __half* x, __half* y) { return subject_launch(9, jt::for_all(x), y); }""")
    run(*NVCC, "-ptx", "main.cu", cwd=tmp_path)
    assert "st.global.u16" in (tmp_path / "main.ptx").read_text()


@pytest.mark.toolchains
def test_a_call_that_only_the_host_can_make_is_an_error(tmp_path):
    save_stress(tmp_path)
    (tmp_path / "main.cu").write_text("""
        float on_host(float x);
        #include "subject_device.h"
        __global__ void stresses(const float* strain, float* stress) { subject_device(strain, 2, stress, nullptr); }""")
    run(*NVCC, "-ptx", "main.cu", cwd=tmp_path)
    assert "st.global" in (tmp_path / "main.ptx").read_text()
    header = tmp_path / "subject_device.h"
    header.write_text(header.read_text().replace("  return 0;", "  return int(on_host(stiffness));"))
    assert "on_host" in run("nvcc", "-std=c++17", "-ptx", "main.cu", cwd=tmp_path, status=1)

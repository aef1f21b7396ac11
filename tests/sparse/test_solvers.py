"""Saved sparse derivatives, as SciPy, C and CasADi use them, and code that does no work on known zeros."""

import runpy
import subprocess
import sys

import casadi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import ROOT
from support.agreement import assert_close, normal
from support.cpp import assert_agrees, compile_files, cpp, run_sanitized

import jaxtrans
from jaxtrans import loops
from jaxtrans.loops.compiler import observing


def chain(x):
    return x[:-1] * jnp.sin(x[1:])


def test_the_command_saves_the_pattern_for_scipy(tmp_path):
    (tmp_path / "model.py").write_text("import jax.numpy as jnp\n\ndef chain(x):\n    return x[:-1] * jnp.sin(x[1:])\n")
    options = "model.py --jacobian --sparse --arg f32[400] --target numpy -o out.py".split()
    subprocess.run([sys.executable, "-m", "jaxtrans", *options], cwd=tmp_path, check=True)
    saved, x = runpy.run_path(str(tmp_path / "out.py")), normal(400)
    matrix = scipy.sparse.coo_array((saved["jacobian_chain"](x), (saved["ROWS"], saved["COLUMNS"])), saved["SHAPE"])
    assert_close(matrix.toarray(), jax.jacfwd(chain)(x))


def test_the_header_has_triplets_and_columns(tmp_path):
    cpp(jaxtrans.sparse.jacobian(chain, normal(3)), normal(3)).save(tmp_path / "subject.cpp")
    (tmp_path / "main.cpp").write_text(
        '#include <stdio.h>\n#include "subject.h"\nint main() {\n'
        '  for (int k = 0; k < subject_entry_count; ++k) printf("%d%d ", subject_rows[k], subject_columns[k]);\n'
        '  for (int k = 0; k <= subject_column_count; ++k) printf("%d", subject_column_starts[k]);\n'
        '  printf(" %d", subject_row_count);\n}\n'
    )
    compile_files(tmp_path, "main.cpp", "-o", "main")
    assert subprocess.check_output([tmp_path / "main"], text=True) == "00 01 11 12 0134 2"


def external(function, folder, *args, solver="casadi"):
    cpp(function, *args, **{solver: True}).save(folder / "subject.cpp")
    compile_files(folder, "-shared", "-fPIC", "subject.cpp", "-o", "subject.so")
    return casadi.external("subject", str(folder / "subject.so"))


def test_casadi_gets_the_sparsity(tmp_path):
    found = external(jaxtrans.sparse.jacobian(chain, x := normal(40)), tmp_path, x)(x)
    assert found.nnz() == 78
    assert_close(np.float32(found.full()), jax.jacfwd(chain)(x))


def test_casadi_passes_matrices_by_columns_and_everything_as_doubles(tmp_path):
    def f(a, count, scale):
        return a[:, ::-1].T * count, jnp.sort(a.ravel()) * scale

    args = normal(2, 3), np.int32(3), np.float32(0.5)
    program = cpp(f, *args, casadi=True)
    assert_close(program(*args), jax.jit(f)(*args))
    matrix, column = external(f, tmp_path, *args)(args[0], 3, 0.5)
    assert_close((np.float32(matrix.full()), np.float32(column.full()).ravel()), jax.jit(f)(*args))


def test_casadi_reads_weights(tmp_path):
    table = normal(200, 100)
    assert_close(np.float32(external(lambda x: table @ x, tmp_path, x := normal(100))(x).full())[:, 0], table @ x, 1e-4)


# acados declares the functions itself, and keeps the sizes side by side in a struct.
ACADOS = r"""
#include <stdio.h>
#include <stdlib.h>
extern "C" {
int subject(const double**, double**, int*, double*, void*);
int subject_work(int*, int*, int*, int*);
const int* subject_sparsity_in(int);
const int* subject_sparsity_out(int);
int subject_n_in(void);
int subject_n_out(void);
}
int main() {
  struct { int arguments, unused, results, inputs, integers, doubles, after; } sizes = {0, 7, 0, 7, 0, 0, 7};
  subject_work(&sizes.arguments, &sizes.results, &sizes.integers, &sizes.doubles);
  printf("%d %d %d %d %d\n", sizes.arguments, sizes.results, sizes.after, subject_n_in(), subject_n_out());
  for (int k = 0; k < 3; ++k) printf("%d ", subject_sparsity_in(0)[k]);
  for (int k = 0; k < 13; ++k) printf("%d ", subject_sparsity_out(0)[k]);
  double x[] = {1, 2, 3, 4}, entries[6], *results[] = {entries};
  const double* arguments[] = {x};
  if (subject(arguments, results, nullptr, (double*)calloc(sizes.doubles, sizeof(double)), nullptr)) return 1;
  for (double entry : entries) printf("\n%g", entry);
}
"""


def run_as_acados(folder, prelude="", **options):
    jacobian = jaxtrans.sparse.jacobian(lambda x: x[:-1] * x[1:], normal(4))
    cpp(jacobian, normal(4), **options).save(folder / "subject.cpp")
    (folder / "main.cpp").write_text(prelude + ACADOS)
    compile_files(folder, "main.cpp", "subject.cpp", "-o", "main")
    return subprocess.run([folder / "main"], capture_output=True, text=True)


def test_acados_calls_with_its_own_prototypes(tmp_path):
    sizes, sparsities, *entries = run_as_acados(tmp_path, '#include "subject.h"', acados=True).stdout.splitlines()
    assert sizes == "1 1 7 1 1"
    assert sparsities.strip() == "4 1 1 " + "3 4 " + "0 1 3 5 6 " + "0 0 1 1 2 2"
    assert entries == ["2", "1", "3", "2", "4", "3"]


def test_acados_is_stopped_by_a_library_for_casadi(tmp_path):
    result = run_as_acados(tmp_path, casadi=True)
    assert result.returncode != 0
    assert "acados=True" in result.stderr


def test_casadi_refuses_a_library_for_acados(tmp_path, capfd):
    with pytest.raises(RuntimeError):
        external(chain, tmp_path, normal(4), solver="acados")
    assert "casadi=True" in capfd.readouterr().err
    with pytest.raises(jaxtrans.TranspileError, match="one of the options"):
        cpp(chain, normal(4), casadi=True, acados=True)


def test_what_casadi_cannot_hold():
    with pytest.raises(jaxtrans.UnsupportedError, match="CasADi"):
        cpp(jnp.conj, np.complex64(1j), casadi=True)


@pytest.mark.slow
def test_the_quadrotor_reaches_casadis_optimum():
    ours, theirs = runpy.run_path(str(ROOT / "examples" / "quadrotor_ipopt.py"))["main"](stages=6)
    assert ours[-1, 2] > 0.2
    np.testing.assert_allclose(ours, theirs, atol=1e-7)


def work_of(function, *args, **options):
    stages = []
    with observing(stages.append):
        program = assert_agrees(function, *args, tolerance=1e-4, **options)
    return stages[-1].procedure.work, program.source, stages[-1].procedure


def test_a_dense_jacobian_tests_no_seeds_at_run_time():
    f = jax.jacfwd(lambda x: jnp.stack([jnp.sin(x[i]) * x[(i + 1) % 17] for i in range(17)]))
    assert "==" not in work_of(f, normal(17), drop_zeros=True)[1]


def test_the_gradient_of_many_elements_is_linear():
    def f(size):
        return jax.vmap(jax.grad(lambda z: sum((i + 1) * z[i] ** 2 for i in range(size))))

    assert work_of(f(64), normal(300, 64))[0] < 10 * 300 * 64


def test_stages_run_in_lanes_with_large_angles_too(tmp_path):
    def step(z):
        for _ in range(2):
            z = z + jnp.stack([jnp.sin(z[1]) * z[2], jnp.cos(z[0]) / (2 + z[2] ** 2), z[0] * z[1]])
        return z

    with jax.enable_x64():
        x = normal(21, 3, dtype=np.float64)
        x[5] = 1e9, 0, 0
        jacobian = jaxtrans.sparse.jacobian(jax.vmap(step), x)
        _, source, procedure = work_of(jacobian, x)
        assert "jt::sin_each(24" in source
        assert any(isinstance(s, loops.For) and s.simd and s.stop == 24 for s in loops.walk(procedure.body))
        run_sanitized(cpp(jacobian, x), [x], jacobian(x), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_seeds_in_lanes_are_masked_without_branches(dtype):
    def step(z):
        for _ in range(4):
            z = z + 0.1 * jnp.stack([z[i - 1] * z[i - 3] - z[i - 7] * z[i] for i in range(16)])
        return z

    with jax.enable_x64():
        x = normal(16, dtype=dtype)
        jacobian = jaxtrans.sparse.jacobian(step, x)
        program = assert_agrees(jacobian, x, tolerance=1e-4)
        assert "jt::masked(" in program.source
        assert " ? " not in program.source.partition("JT_SIMD")[2]
        x[3] = np.inf
        assert_close(program(x), jacobian(x), 1e-4)

"""Column-major arrays, the Fortran module, the names of results, and the quick loop through cppimport."""

import re
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import assert_close, normal
from support.cmake import run
from support.cpp import compile_files

import jaxtrans
from jaxtrans.cli import main

TABLE = normal(130, 130)
GRID = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), np.float32)


def strain(grid, F, scale):
    mixed = jnp.asarray(TABLE)[:3, :3] @ F
    return jnp.sum(grid * jnp.arange(grid.shape[1])) * scale, grid[:, :, None] * mixed[0], grid.at[0].add(F[0, 1])


def program(column_major, **keywords):
    options = {"column_major": column_major}
    return jaxtrans.transpile(strain, GRID, normal(3, 3), 1.0, target="cpp", options=options, **keywords)


def test_a_column_major_program_means_the_same_in_python(tmp_path):
    arguments, by_columns = (normal(4, 5), normal(3, 3, seed=1), 2.0), program(True, donate_argnums=0)
    want = strain(jnp.asarray(arguments[0]), *arguments[1:])
    for function in (by_columns, jaxtrans.load(by_columns.save(tmp_path)), jax.jit(by_columns.as_jax())):
        assert_close(function(np.asfortranarray(arguments[0]), *arguments[1:]), want)
    assert "column-major" in (tmp_path / "strain.h").read_text()
    compile_files(tmp_path, "-I.", "strain.cpp", "strain_example.cpp", "-o", "example")
    assert "values agree" in run("./example", cwd=tmp_path)


FORTRAN = """
program caller
  use, intrinsic :: iso_c_binding
  use strain_module
  real :: grid(2, 4), F(3, 3), total, spread(2, 4, 3), shifted(2, 4)
  integer(c_int8_t), allocatable :: weights(:)
  grid = reshape([(real(i), i = 1, 8)], [2, 4])
  F = reshape([(real(i), i = 1, 9)], [3, 3])
  print '(a)', strain_message(strain_read_weights("strain.f90", weights))
  if (strain_read_weights("strain.weights", weights) /= 0) error stop 1
  if (strain_prepare(weights) /= 0) error stop 1
  print '(a)', strain_message(strain(grid, F(:, :2), 2.0, total, spread, shifted, weights))
  if (strain(grid, F, 2.0, total, spread, shifted, weights) /= 0) error stop 2
  print *, total, spread, shifted
end program
"""


@pytest.mark.toolchains
@pytest.mark.parametrize("column_major", [True, False])
def test_fortran_passes_arrays_in_the_shapes_of_jax(column_major, tmp_path):
    program(column_major).save(tmp_path, example=False)
    (tmp_path / "caller.f90").write_text(FORTRAN)
    compile_files(tmp_path, "-I.", "-c", "strain.cpp")
    flags = "-std=f2008", "-Wall", "-Werror", "-fcheck=all"
    run("gfortran", *flags, "strain.f90", "caller.f90", "strain.o", "-lstdc++", "-o", "caller", cwd=tmp_path)
    bad_file, bad_shape, numbers = run("./caller", cwd=tmp_path).split("\n", 2)
    assert "not a safetensors file" in bad_file and "wrong shape" in bad_shape
    grid, matrix = jnp.arange(1.0, 9).reshape(4, 2).T, jnp.arange(1.0, 10).reshape(3, 3).T
    assert_close(np.float32(numbers.split()), np.concatenate([y.T.ravel() for y in strain(grid, matrix, 2.0)]))


def parameters_of(function, *args):
    source = jaxtrans.transpile(function, *args, target="cpp", name="f").source
    return re.findall(r"(\w+)[,)]", re.search(r"int f\(.*?\)", source, re.DOTALL)[0])


def test_results_are_named_for_what_they_are():
    def energy(q, params):
        return jnp.linalg.solve(params["mass"], q) @ q

    args = normal(3), {"mass": normal(3, 3)}
    assert parameters_of(jax.value_and_grad(energy, (0, 1)), *args)[2:-1] == ["value", "d_q", "d_mass"]
    assert parameters_of(jax.jacfwd(energy), *args)[2:-1] == ["jacobian"]
    assert parameters_of(jax.hessian(energy), *args)[2:-1] == ["hessian"]
    assert parameters_of(lambda q: {"q": 2 * q, "speed": q @ q}, args[0])[1:-1] == ["new_q", "speed"]


def test_one_function_gives_the_value_and_both_derivatives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bond.py").write_text("import jax.numpy as jnp\ndef energy(q):\n    return jnp.exp(q @ q)\n")
    flags = "--value-and-grad", "--jacobian", "--hessian", "--arg", "f32[2]"
    assert main(["bond.py", *flags, "--target", "cpp", "-o", "out", "--no-example"]) == 0
    source = (tmp_path / "out/value_jacobian_hessian_energy.cpp").read_text()
    assert source.count("jt::exp(") == 1 and re.search(r"value,[^;{]* jacobian,[^;{]* hessian,", source)
    q = np.float32([0.5, 1])
    value = np.exp(q @ q)
    want = value, 2 * q * value, (4 * np.outer(q, q) + 2 * np.eye(2, dtype=np.float32)) * value
    assert_close(jaxtrans.load("out")(q), want)


@pytest.mark.toolchains
def test_cppimport_builds_again_after_an_edit(tmp_path):
    def scaled(table):
        return {"${no}": table["<%text"] @ jnp.asarray(TABLE) * 3.0}

    options = {"column_major": True}
    source = jaxtrans.transpile(scaled, {"<%text": normal(2, 130)}, target="cpp", options=options).save(tmp_path)
    script = textwrap.dedent("""
        import sys, cppimport, numpy as np
        print(cppimport.imp("scaled_python").scaled({"<%text": np.eye(2, 130)})["${no}"][1, 5])
        assert "jaxtrans" not in sys.modules
    """)
    for factor in (3, 4):
        source.write_text(source.read_text().replace("3.0f", f"{factor}.0f"))
        assert float(run(sys.executable, "-c", script, cwd=tmp_path)) == pytest.approx(factor * TABLE[1, 5])

"""The emitted files, and what a caller in C or Python sees of them."""

import subprocess

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax
from support.agreement import normal
from support.cpp import WARNINGS, assert_agrees, compile_files, cpp

import jaxtrans
from jaxtrans.errors import BuildError, ProgramError


def test_a_scalar_function_is_plain_and_can_be_mended(tmp_path):
    program = cpp(jax.grad(lambda x: jnp.log(1 + jnp.exp(x))), 1.0)
    path = program.save(tmp_path / "subject.cpp")
    assert "float subject(float x);" in (tmp_path / "subject.h").read_text()
    path.write_text(program.source.replace("(float x) {", "(float x) {\n  if (x > 87) return 1;"))
    assert program.verify(path, 100.0)
    path.write_text(program.source.replace("(float x) {", "(float x) {\n  if (x > 1) return 1;"))
    assert not program.verify(path, 2.0)


def test_two_exports_link_into_a_c_program(tmp_path):
    @jax.jit
    def helper(v):
        for _ in range(5):
            v = v * 2 + 1
        return v

    def first(values, scale):
        return helper(values) * scale - helper(-values) + np.float32([1, 2, 3])

    def second(values):
        return helper(values).sum() + helper(values * 2).sum()

    for function, arguments in ((first, (normal(3), 1.0)), (second, (normal(3),))):
        jaxtrans.transpile(function, *arguments, target="cpp").save(tmp_path / f"{function.__name__}.cpp")
    (tmp_path / "main.c").write_text(
        '#include "first.h"\n#include "second.h"\n'
        "int main(void) { float x[] = {0, 1, 2}, y[3], z; "
        "return first(x, 1, y, 0) || second(x, &z, 0) || y[2] != 131 || z != 474 || first_message(1); }\n"
    )
    subprocess.run(["cc", "-std=c99", "-pedantic", *WARNINGS, "-c", "main.c"], cwd=tmp_path, check=True)
    compile_files(tmp_path, "first.cpp", "second.cpp", "main.o", "-o", "main")
    assert subprocess.run([tmp_path / "main"]).returncode == 0


def test_names_and_keys_stay_text():
    def select(int, NAN, workspace, θ, table):
        jt = jnp.sin(int) * NAN
        return {key: value + jt - workspace * θ for key, value in table.items()}

    arguments = (1.0, 2.0, 3.0, normal(9), dict.fromkeys(["*/", "a\nb", "??/", "back\\", '"'], 1.5))
    program = jaxtrans.transpile(select, *arguments, target="cpp")
    assert "int select(" not in program.source
    assert program.check(*arguments)


def test_a_failed_check_is_a_status_and_an_exception():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, v: equinox.error_if(v, v < 0, 'went "below" zero, 100%') - 1, x)

    program = cpp(f, 1.0)
    assert program(5.0) == 2
    with pytest.raises(ProgramError, match='went "below" zero, 100%'):
        program(1.0)


def test_printing(capfd):
    def f(x, n):
        jax.debug.print("x={} n={} first={:.2f} 100%", x, n, x[0, 0])
        return n

    arguments = np.float32([[0.1, 2], [-3, 1e20]]), np.int32(-4)
    cpp(f, *arguments)(*arguments)
    assert capfd.readouterr().out == "x=[[0.1 2.0]\n [-3.0 1e+20]] n=-4 first=0.10 100%\n"


def test_weights_go_to_a_file_that_must_be_there(tmp_path):
    table = normal(50_000)
    program = assert_agrees(lambda x: x * table, 2.0)
    path = program.save(tmp_path / "subject.cpp")
    assert len(program.source) < 3000
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "subject.weights")["table"], table)
    (tmp_path / "subject.weights").unlink()
    with pytest.raises(BuildError, match="needs its weights"):
        program.verify(path)


def test_float0_results():
    f = jax.grad(lambda x, n: jnp.sum(x * n), (0, 1), allow_int=True)
    arguments = normal(2), np.int32([3, 4])
    by_x, by_n = cpp(f, *arguments)(*arguments)
    assert (by_x.tolist(), by_n.dtype, by_n.shape) == ([3, 4], jax.dtypes.float0, (2,))


@pytest.mark.parametrize("options", [{"threads": 2}, {"stack_bytes": -1}, {"drop_zeros": "yes"}])
def test_bad_options_are_named(options):
    with pytest.raises(jaxtrans.TranspileError, match=next(iter(options))):
        cpp(jnp.sin, 1.0, **options)

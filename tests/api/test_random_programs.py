"""Every target against JAX on random programs. JAXTRANS_EXAMPLES=1000 makes it a long run."""

import jax
import pytest
from hypothesis import given
from support.cpp import cpp, run_sanitized
from support.random_programs import examples, programs

import jaxtrans


def transpiled(program, target):
    return jaxtrans.transpile(program.function, *program.arguments, target=target)


@examples(20)
@given(programs)
def test_numpy(program):
    program.assert_matches(transpiled(program, "numpy"))


@examples(8)
@given(programs)
def test_python(program):
    program.assert_matches(jax.jit(transpiled(program, "python")))


@examples(8)
@given(programs)
def test_cpp(program):
    program.assert_matches(transpiled(program, "cpp"))


@pytest.mark.slow
@examples(4)
@given(programs)
def test_cpp_under_sanitizers(tmp_path_factory, program):
    compiled = cpp(program.function, *program.arguments)
    want, folder = jax.jit(program.function)(*program.arguments), tmp_path_factory.mktemp("program")
    program.assert_matches(lambda *arguments: run_sanitized(compiled, arguments, want, folder))

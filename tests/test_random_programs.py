"""Every target against JAX on random programs. JAXTRANS_EXAMPLES=1000 makes it a long run."""

import jax
from hypothesis import given
from random_programs import examples, programs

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

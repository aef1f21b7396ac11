"""Runs functions on the numpy target cut down to the core ops, so that everything else is decomposed."""

from unittest import mock

import jax

import jaxtrans
from jaxtrans_numpy import NumpyBackend

_ARITHMETIC = """abs neg sign floor ceil round_even sqrt exp log log1p expm1 sin cos tanh atan2 pow add sub mul div rem
max min eq ne lt le gt ge and or xor not shift_left shift_right_logical shift_right_arithmetic"""
_ON_COMPLEX = "add sub neg eq ne"
_OTHERS = """where convert bitcast complex real imag reshape broadcast transpose slice rev pad concatenate iota
dimension dynamic_slice update_slice take put reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or
argmax argmin sort dot cond while for call"""


def core_program(function, *inputs):
    supports = NumpyBackend.supports

    def is_core(backend, op):
        is_complex = any(value.dtype.kind == "complex" for value in op.inputs)
        return op.name in f"{_OTHERS} {_ON_COMPLEX if is_complex else _ARITHMETIC}".split() and supports(backend, op)

    with mock.patch.object(NumpyBackend, "supports", is_core):
        return jaxtrans.transpile(function, *inputs, target="numpy")


def on_core(function, *inputs):
    return core_program(function, *inputs)(*inputs)


def on_jax(function, *inputs):
    """Compiled with little optimization, which is most of what a small test costs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*inputs)

"""The IR's dimensions, verifier and printer, and the passes that simplify it."""

import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from support.agreement import normal

import jaxtrans
from jaxtrans import ir
from jaxtrans.ir import dims
from jaxtrans.simplify.hoist import hoist_invariants

F32 = ir.Type((3,), ir.dtype_of("float32"))

OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: (a + b) // 3,
    "%": lambda a, b: a * b % 4,
    "max": lambda a, b: dims.apply("max", a, b),
}
formulas = st.recursive(
    st.integers(-4, 4) | st.sampled_from(["m", "n"]),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
)


def compute(formula, sizes):
    if isinstance(formula, tuple):
        return OPERATIONS[formula[0]](compute(formula[1], sizes), compute(formula[2], sizes))
    return sizes.get(formula, formula)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(formulas, st.integers(1, 9), st.integers(1, 9))
def test_symbolic_dimensions_compute_like_integers(formula, m, n):
    symbolic = compute(formula, {"m": dims.variable("m"), "n": dims.variable("n")})
    assert dims.substitute(symbolic, {"m": m, "n": n}) == compute(formula, {"m": m, "n": n})
    assert dims.parse(str(symbolic)) == symbolic


def test_the_ir_does_not_import_jax():
    script = "import sys, jaxtrans.ir, jaxtrans.backend; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def module_of(function, *args):
    seen = []
    jaxtrans.transpile(function, *args, target="numpy", passes=[lambda module: seen.append(module) or module])
    return seen[0]


def names(function, *args):
    return [op.name for op in module_of(function, *args).walk()]


def with_ops(module, ops):
    return replace(module, main=replace(module.main, body=replace(module.main.body, ops=tuple(ops))))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ops: ops[::-1], "not defined there"),
        (lambda ops: [ops[0], *ops], "defined twice"),
        (lambda ops: [replace(ops[0], name="sine"), ops[1]], "is not an op"),
        (lambda ops: [replace(ops[0], name="add"), ops[1]], "needs 2 inputs"),
        (lambda ops: [replace(ops[0], name="integer_pow"), ops[1]], "attributes of class Exponent"),
        (lambda ops: [replace(ops[0], inputs=(ir.Constant(1.0, F32.dtype),)), ops[1]], "types that do not fit"),
    ],
)
def test_the_verifier_names_what_is_wrong(damage, message):
    module = module_of(lambda x: jnp.exp(jnp.sin(x)), normal(3))
    ir.verify(module)
    with pytest.raises(jaxtrans.TranspileError, match=message):
        ir.verify(with_ops(module, damage(list(module.main.body.ops))))


def test_the_printer_shows_types_names_and_regions():
    def f(x, n):
        return lax.fori_loop(0, n, lambda i, total: total * x, x)

    text = ir.show(module_of(f, normal(3), 2))
    assert "function f(%x: f32[3], %n: i32[]):" in text
    assert "      %0: f32[3] = mul(%total, %x)" in text.replace("%1", "%0")


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: jnp.sin(x) - jnp.sin(x), ["sin", "sub"]),
        (lambda x: x * jnp.sin(x) + jnp.sin(x) * x, ["sin", "mul", "mul"]),
        (lambda x: (jnp.cos(x), x * 1.0)[1] ** 1, []),
        (lambda x: x * (jnp.float32(2) + 3), ["mul"]),
        (lambda x: x + 0.0, ["add"]),
        (lambda x: x * 0.0, ["mul"]),
        (lambda x: x + jnp.ones((2, 3)), ["add", "broadcast"]),
        (lambda x: jnp.stack([x, 2 * x])[1], ["mul"]),
        (lambda x: lax.cond(jnp.float32(1) > 0, jnp.sin, jnp.cos, x), ["sin"]),
        (lambda x: lax.fori_loop(0, 9, lambda i, s: (-s[0], s[1] * s[0]), (x, x))[0], ["for", "neg"]),
        (lambda x: x[jnp.argmax(x)], ["argmax", "take"]),
    ],
)
def test_simplification(function, left):
    assert names(function, normal(3)) == left


def test_an_index_is_trusted_only_if_it_cannot_leave_the_array():
    def bounds(steps):
        module = module_of(lambda x: lax.fori_loop(0, steps, lambda i, s: s + x[i + 1], 0.0), normal(5))
        return next(op.attrs.bounds for op in module.walk() if op.name == "take")

    assert (bounds(4), bounds(5)) == ("inside", "clip")


def test_a_result_that_no_call_uses_leaves_its_function():
    helper = jax.jit(lambda x, y: (jnp.sin(x), jnp.cos(y)))
    module = module_of(lambda x: helper(x, x)[0] + helper(2 * x, np.float32(3) * x)[0], normal(3))
    (function,) = module.functions.values()
    assert (len(function.body.params), [op.name for op in function.body.ops]) == (1, ["sin"])


def test_invariants_leave_their_loop():
    module = module_of(lambda x: lax.fori_loop(0, 9, lambda i, s: s * jnp.exp(x), x), normal(3))
    assert [op.name for op in hoist_invariants(module).main.body.ops] == ["exp", "for"]

"""Where rounding is large, an edit is judged by float64, and the report shows what was tolerated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxtrans

X = np.float32([0.02, 1])


def cancelling(x):
    return (1 - jnp.cos(x)) / x**2


def in_a_while_loop(x):
    return lax.while_loop(lambda state: state[0] < x[1], lambda state: (state[0] + 1, cancelling(x)), (0.0, x))[1]


def with_a_fixed_dtype(x):
    noise = jax.random.uniform(jax.random.key(0), x.shape)
    return cancelling(x.astype(jnp.float32)) + noise / 100


def verify(folder, program, edit, *args):
    """`edit` is an expression in the unedited program's `result` and in `args`."""
    path = program.save(folder)
    path.write_text(f"{program.source}\nold = g\ndef g(*args):\n    result = old(*args)\n    return {edit}\n")
    return program.verify(path, *args)


def transpiled(f, *args, **options):
    return jaxtrans.transpile(f, *args, **{"target": "numpy", "name": "g", **options})


@pytest.mark.parametrize(
    ("f", "change"),
    [(jax.grad(lambda x: (cancelling(x) + x).sum()), 0.1), (in_a_while_loop, 1e-3), (with_a_fixed_dtype, 1e-3)],
)
def test_an_edit_that_is_much_worse_than_jax_differs(tmp_path, f, change):
    program = transpiled(f, X)
    report = verify(tmp_path / "edited", program, f"result + np.float32([{change}, 0])", X)
    assert (report.status, report.path) == ("differs", "result[0]")
    assert "in float64" in report.message
    assert verify(tmp_path / "same", program, "result", X)


def test_a_value_that_rounding_decides_cannot_be_just_anything(tmp_path):
    x = np.float32([1e-4, 1])
    assert verify(tmp_path, transpiled(cancelling, x), "result + np.float32([1e6, 0])", x).status == "differs"


def test_a_tolerated_error_is_reported(tmp_path):
    program = transpiled(cancelling, X)
    report = verify(tmp_path, program, "result + np.float32([1.2e-4, 0])", X)
    assert (report.status, report.path) == ("agrees", "result[0]")
    assert report.error == pytest.approx(2.4e-4, rel=0.05)
    assert "tolerated as rounding: result[0] is" in report.message


def test_another_order_of_summation_is_no_difference(tmp_path):
    x = np.random.default_rng(0).normal(size=(2000, 50)).astype(np.float32)
    x -= x.mean(1, keepdims=True)
    report = verify(tmp_path, transpiled(lambda x: x.sum(1), x), "np.cumsum(args[0][:, ::-1], 1)[:, -1]", x)
    assert report.status != "differs"
    assert "tolerated as rounding" in report.message


def test_another_solver_of_an_ill_conditioned_system_is_no_difference(tmp_path):
    hilbert, ones = np.float32(1 / (1 + np.add.outer(np.arange(5), np.arange(5)))), np.ones(5, np.float32)
    edit = "__import__('scipy.linalg').linalg.solve(*args, assume_a='pos')"
    report = verify(tmp_path, transpiled(jnp.linalg.solve, hilbert, ones), edit, hilbert, ones)
    assert report and "tolerated as rounding" in report.message

"""A repair passes, a cover-up fails, and what cannot be judged is called so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrans

X = np.float32([0, -3, 8])


def masked(x):
    return jnp.where(x < 2, x**2, 4 * jnp.sqrt(x / 2)).sum()


def verified(tmp_path, f, edit, *args):
    """`edit` is an expression in the unedited program's `result` and its last argument `x`."""
    program = jaxtrans.transpile(f, *args, target="numpy", name="g")
    path = program.save(tmp_path)
    path.write_text(
        f"{program.source}\nold = g\ndef g(*args):\n    x, result = args[-1], old(*args)\n    return {edit}\n"
    )
    return program.verify(path, *args)


@pytest.mark.parametrize("derivative", [jax.grad(masked), lambda x: jax.vjp(masked, x)[1](1.0)[0]])
def test_zeroing_a_true_slope_fails(tmp_path, derivative):
    report = verified(tmp_path / "a", derivative, "np.nan_to_num(result)", X)
    assert report.status == "differs"
    assert "result[1] is 0.0 where JAX gives nan, but -6 by the stabilized program" in report.message
    report = verified(tmp_path / "b", derivative, "np.where(x < 2, 2 * x, result)", X)
    assert (report.status, report.repairs) == ("agrees", 2)
    assert "repaired" in report.message and "not judged" not in report.message


def limit(scale, x):
    return scale * jnp.cos(jnp.sqrt(x)).sum()


@pytest.mark.parametrize(
    ("derivative", "edit"),
    [
        (jax.jit(jax.grad(limit, 1)), "np.nan_to_num(result, nan={})"),
        (jax.jacfwd(limit, (0, 1)), "result[0], np.nan_to_num(result[1], nan={})"),
        (
            jax.value_and_grad(lambda s, x: (limit(s, x), x), 1, has_aux=True),
            "result[0], np.nan_to_num(result[1], nan={})",
        ),
    ],
)
def test_differences_judge_what_stabilize_cannot_mend(tmp_path, derivative, edit):
    arguments = np.float32(4), np.float32([0])
    assert "but -2 by differences" in verified(tmp_path / "a", derivative, edit.format(0), *arguments).message
    assert "right by differences" in verified(tmp_path / "b", derivative, edit.format(-2), *arguments).message


@pytest.mark.parametrize("f", [jnp.log, jax.grad(lambda x: jnp.sqrt(x).sum())])
def test_without_a_reference_a_repair_is_not_judged(tmp_path, f):
    report = verified(tmp_path, f, "np.nan_to_num(result)", X)
    assert report and "not judged" in report.message and "repaired:" not in report.message


def test_differences_do_not_judge_a_derivative_that_is_not_the_slope(tmp_path):
    def loss(x):
        return (jnp.cos(jnp.sqrt(x)) + jax.lax.stop_gradient(x)).sum()

    report = verified(tmp_path, jax.grad(loss), "np.nan_to_num(result, nan=-0.5)", np.float32([0, 1, 2]))
    assert report and "not judged" in report.message

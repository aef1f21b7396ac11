"""The older tools' functions, and the example of a user's pass."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

import jaxtrans
from jaxtrans import compat

EXAMPLE = ROOT / "examples" / "invert_chain.py"


def affine(layer, x):
    return {"y": layer["w"] * x + layer["b"], "twice": 2 * x}


LAYER = {"w": 3.0, "b": 1.0}


def run(source, name, *args):
    scope = {}
    exec(source, scope)
    return scope[name](*args)


def test_leaves_in_and_a_flat_tuple_out():
    assert compat.jaxpr2python(affine, LAYER, 1.0)(1.0, 3.0, 5.0) == (10, 16)
    assert compat.python_jaxpr_python(jax.grad(jnp.square), (1.0,))(4.0) == 8


@pytest.mark.parametrize("flag", ["is_python", "is_python_returned"])
def test_source_on_request(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, source = compat.Jaxpr2python(lambda x, y: x - y, 1.0, 1.0, **{flag: True})
    assert function(5.0, 2.0) == run(source, "f", 5.0, 2.0) == 3
    assert jax.grad(function, 1)(5.0, 2.0) == -1
    assert not list(tmp_path.iterdir())


def test_a_module_is_saved_but_an_edit_is_kept(tmp_path):
    jaxpr, path = jax.make_jaxpr(jnp.negative)(1.0), tmp_path / "mine.py"
    compat.from_jaxpr_object_to_python(jaxpr, "mine", tmp_path)
    assert run(path.read_text(), "f", 2.0) == -2
    path.write_text("# edited\n")
    with pytest.raises(jaxtrans.TranspileError, match="not replacing"):
        compat.from_jaxpr_object_to_python(jaxpr, module_name="mine", dir_path=tmp_path)
    with pytest.raises(jaxtrans.TranspileError, match="identifier"):
        compat.from_jaxpr_object_to_python(jaxpr, module_name="../mine", dir_path=tmp_path)


def test_display_wrapped_jaxpr(capsys):
    compat.display_wrapped_jaxpr(jnp.tanh, (1.0,))
    assert " = tanh " in capsys.readouterr().out


def test_sourcerize_keeps_name_and_pytrees():
    assert run(compat.sourcerize(affine)(LAYER, x=1.0), "affine", LAYER, 5.0) == {"y": 16, "twice": 10}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["python", "numpy", "cpp"])
def test_the_example_pass_inverts_a_chain(target):
    def chain(x):
        return 3 / (2 - jnp.exp(jnp.tanh(x)) / 4) + 1

    x = np.float32([-0.5, 0.25, 1])
    program = jaxtrans.transpile(chain, x, target=target, passes=[runpy.run_path(EXAMPLE)["invert"]])
    np.testing.assert_allclose(program(chain(x)), x, rtol=1e-4)
    assert program.check(chain(x))


@pytest.mark.parametrize("f", [jnp.sin, lambda x: x * jnp.exp(x)])
def test_the_example_pass_refuses_the_rest(f):
    with pytest.raises(jaxtrans.UnsupportedError, match="cannot invert"):
        jaxtrans.transpile(f, 1.0, passes=[runpy.run_path(EXAMPLE)["invert"]])


def test_returned_source_holds_large_constants_itself():
    weights, scope = np.arange(300, dtype=np.float32), {}
    exec(compat.sourcerize(lambda x: x * weights)(2.0), scope)
    np.testing.assert_array_equal(scope["function"](2.0), 2 * weights)


def test_source_runs_under_exec_with_separate_locals():
    def wave(x):
        return jax.lax.fori_loop(0, 3, lambda i, x: jax.lax.erf(x) * np.arange(30.0), x).sum()

    x, scope = jnp.ones(30), {}
    exec(compat.sourcerize(jax.grad(wave))(x), {}, scope)
    np.testing.assert_allclose(scope["wave"](x), jax.grad(wave)(x), rtol=1e-5)

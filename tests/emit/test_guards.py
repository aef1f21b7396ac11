"""Saved Python refuses the arguments that a program refuses, with no help from jaxtrans."""

import functools
import importlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import PYTHON_TARGETS, normal

import jaxtrans

each_target = pytest.mark.parametrize("target", [*PYTHON_TARGETS, pytest.param("torch", marks=pytest.mark.torch)])
DTYPES = ("bool", "int8", "uint8", "int32", "uint32", "bfloat16", "float32", "complex64")


def standalone(function, *args, target, name="f", **options):
    """As `python -O` would run it."""
    source, scope = jaxtrans.transpile(function, *args, target=target, name=name, options=options).source, {}
    exec(compile(source, "saved.py", "exec", optimize=1), scope)
    return scope[name]


def spec(shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_a_wrong_shape_is_refused_under_optimization(tmp_path):
    jaxtrans.transpile(jax.grad(lambda x: jnp.mean(x**2)), normal(4), target="numpy", name="g").save(tmp_path)
    command = [sys.executable, "-O", "-c", "import g; g.g([1.0] * 8)"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "ValueError: x has the shape (8,), not (4,)" in result.stderr


@each_target
def test_each_shape_is_checked(target):
    f = standalone(lambda x, scale, unused: jnp.mean(x) * scale, normal(4), 1.0, normal(2), target=target)
    assert f([1, 1, 1, 1], 2, normal(2)) == 2
    for arguments, message in [
        ((normal(8), 1.0, normal(2)), r"x has the shape \(8,\), not \(4,\)"),
        ((normal(4), normal(4), normal(2)), r"scale has the shape \(4,\), not \(\)"),
        ((normal(4), 1.0, 1.0), r"unused has the shape \(\), not \(2,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            f(*arguments)


@each_target
def test_a_function_of_scalars_takes_no_arrays(target):
    with pytest.raises(ValueError, match="x has the shape"):
        standalone(lambda x: jnp.mean(x**2), 1.0, target=target)(normal(3))


@each_target
def test_trees_are_checked(target):
    tree = {"layers": [normal(2), normal(3)], "step": 1, "none": None}
    f = standalone(lambda tree: sum(map(jnp.sum, tree["layers"])) * tree["step"], tree, target=target)
    assert np.isclose(f(tree), normal(2).sum() + normal(3).sum())
    for change, message in [
        ({"layers": [normal(2), normal(1)]}, r"tree\['layers'\]\[1\] has the shape \(1,\), not \(3,\)"),
        ({"layers": [normal(2)]}, r"tree\['layers'\] must have just the items \[0, 1\]"),
        ({"step": 2.7}, r"cannot convert tree\['step'\]"),
        ({"step": 2**32 + 1}, r"tree\['step'\] holds"),
        ({"more": 1.0}, "tree must have just the items"),
    ]:
        with pytest.raises(ValueError, match=message):
            f(tree | change)


@each_target
@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_are_those_of_a_program(target, dtype):
    program = jaxtrans.transpile(lambda x: x, spec((), dtype), target="numpy")
    saved = standalone(lambda x: x.astype("complex64"), spec((), dtype), target=target)
    numbers = [True, 1, -1, 200, 2**31, 2**32 + 1, 2**63, 10**20, 2.0, 2.7, 1j]
    arrays = [np.int64(-1), np.uint64(2**32 + 1), np.array(3, ">i2"), np.ones((), jnp.bfloat16), jnp.float16(1)]
    for given in [*numbers, *arrays, None, "1", np.ma.masked_array(1, True)]:
        try:
            want = program(given)
        except jaxtrans.ArgumentError:
            with pytest.raises(ValueError, match=r"\bx\b"):
                saved(given)
        else:
            assert complex(saved(given)) == complex(want.astype("complex64")), given


@each_target
def test_symbolic_sizes_are_checked(target):
    n, m = jax.export.symbolic_shape("n, m", constraints=["n <= 8", "m >= n"])
    examples = spec((n, 3)), {"pairs": spec((2 * n,)), "odd": spec((2 * m + 1,))}
    f = standalone(lambda x, rest: x.mean() + rest["pairs"].mean() + rest["odd"].mean(), *examples, target=target)

    def run(x, pairs, odd):
        return f(np.ones(x), {"pairs": np.ones(pairs), "odd": np.ones(odd)})

    assert run((8, 3), 16, 17) == run((1, 3), 2, 3) == 3
    for shapes, message in [
        (((9, 3), 18, 19), "needs n <= 8, but n = 9 in x"),
        (((2, 3), 4, 3), r"needs m >= n, but .*m = 1 in rest\['odd'\]"),
        (((0, 3), 0, 3), r"x has the shape \(0, 3\), not \(n, 3\) with sizes >= 1"),
        (((), 2, 3), r"x has the shape \(\), not \(n, 3\)"),
        (((2, 4), 4, 5), r"x has the shape \(2, 4\), not \(2, 3\)"),
        (((2, 3), 1, 5), r"rest\['pairs'\] has the shape \(1,\), not \(4,\)"),
        (((2, 3), 4, 6), r"rest\['odd'\] has the shape \(6,\), not \(5,\)"),
        (((1, 3), 2, 1), r"rest\['odd'\] has the shape \(1,\), not \(2\*m \+ 1,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(*shapes)


def test_a_subclass_does_not_change_what_operators_mean():
    x = normal(2, 2)
    assert (standalone(lambda x: x * (x + 1), x, target="numpy")(x.view(np.matrix)) == x * (x + 1)).all()


def test_guards_work_under_jax_transformations():
    (n,) = jax.export.symbolic_shape("n", constraints=["n <= 8"])
    f = standalone(lambda x, i: x * i, spec((n,)), np.int8(1), target="python")
    assert jax.jit(jax.vmap(f, (None, 0)))(np.ones(2), np.int32([3, 4])).tolist() == [[3, 3], [4, 4]]
    assert jax.export.export(jax.jit(f))(spec((n,)), np.int8(1)).call(np.ones(2, "f"), np.int8(5)).tolist() == [5, 5]
    with pytest.raises(ValueError, match="cannot convert i to int8"):
        jax.jit(f)(np.ones(2), 2.7)
    with pytest.raises(Exception, match="i holds 300, which is no int8"):
        jax.block_until_ready(jax.jit(f)(np.ones(2), 300))
    jax._src.dispatch.runtime_tokens.clear()


def test_keys_are_checked():
    key = jax.random.key(0)
    f = standalone(lambda state: jax.random.key_data(state["key"]), {"key": key}, target="python")
    with pytest.raises(ValueError, match=r"state\['key'\] has the shape \(2,\), not \(\)"):
        f({"key": jax.random.split(key)})


@pytest.mark.torch
@pytest.mark.parametrize("wrapper", ["compile", "export", "vmap", "compiled vmap"])
def test_guards_work_under_torch_transformations(wrapper):
    torch = importlib.import_module("torch")
    (n,) = jax.export.symbolic_shape("n", constraints=["n <= 8"])
    examples = {"x": spec((n,))}, spec((), "int32")
    module = standalone(lambda tree, i: tree["x"] * i, *examples, target="torch", module=True)
    tree, compiled = {"x": torch.ones(2)}, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    shape = (1,) if "vmap" in wrapper else ()
    f = {
        "compile": lambda: compiled(module, dynamic=True),
        "export": lambda: torch.export.export(
            module, (tree, torch.tensor(1)), dynamic_shapes=({"x": {0: torch.export.Dim("n", max=8)}}, None)
        ).module(),
        "vmap": lambda: torch.vmap(module, (None, 0)),
        "compiled vmap": lambda: compiled(torch.vmap(module, (None, 0))),
    }[wrapper]()
    assert f({"x": torch.ones(3)}, torch.full(shape, 5)).ravel().tolist() == [5, 5, 5]
    message = "index" if wrapper == "compiled vmap" else "i holds an integer that is no"
    with pytest.raises((ValueError, IndexError, RuntimeError), match=f"(?i){message}"):
        f(tree, torch.full(shape, 2**32 + 1))


def test_a_python_number_passes_through_custom_vjp():
    """JAX hands it on as a number that has a dtype, but no shape."""
    function = standalone(lambda x, n: x * x * n, 1.0, 1, target="python", custom_vjp=True)
    assert function(3.0, 2) == 18 and jax.grad(function)(3.0, 2) == 12

import collections
import dataclasses
import enum
import functools
import gc
import runpy
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxtrans
from jaxtrans import ArgumentError, TranspileError, transpile
from jaxtrans.frontend.names.programs import function_name, program_name

TARGETS = pytest.mark.parametrize("target", ["python", "numpy"])
Point = collections.namedtuple("Point", "x y")
VECTOR = np.float32([1, 2, 3])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Body:
    mass: float
    fixed: bool
    label: str = dataclasses.field(metadata={"static": True})


def saved_function(program, folder):
    return runpy.run_path(program.save(folder))[program.name]


def affine(params, x, shift=0.0, *, scale=1.0):
    return {"y": (params["w"] * x + shift) * scale, "none": None}


def test_importing_does_not_import_jax():
    code = "import sys, jaxtrans.ir, jaxtrans.ir.sizes, jaxtrans.cli; jaxtrans.targets(); print('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_every_export_exists():
    assert all(getattr(jaxtrans, name).__doc__ for name in jaxtrans.__all__)


@TARGETS
def test_arguments_by_position_or_keyword(target):
    program = transpile(affine, {"w": 0.0}, VECTOR, kwargs={"scale": 0.0, "shift": 0.0}, target=target)
    for result in (program({"w": 2}, VECTOR, 1, scale=3), program(scale=3, shift=1, x=VECTOR, params={"w": 2})):
        assert result["none"] is None
        assert_array_equal(result["y"], np.float32([9, 15, 21]), strict=True)


class Flagged(eqx.Module):
    mass: float
    fixed: bool


@TARGETS
@pytest.mark.parametrize("make", [lambda fixed: Body(2.0, fixed, "ball"), lambda fixed: Flagged(2.0, fixed)])
def test_a_bool_in_a_class_is_traced_as_by_jax(target, make):
    def toggle(body):
        return jnp.where(~body.fixed, body.mass, 0), make(False)

    program = transpile(toggle, make(True), target=target)
    for fixed in (True, False):
        mass, body = program(make(fixed))
        assert mass == jax.jit(toggle)(make(fixed))[0] == (0 if fixed else 2)
        assert ~body.fixed == np.True_


def test_a_skipped_parameter_is_not_misread():
    program = transpile(lambda a, b=1.0, c=2.0: a + 10 * b + 100 * c, 0.0, kwargs={"c": 0.0}, target="numpy")
    assert program(1.0, c=3.0) == 311
    with pytest.raises(ArgumentError, match="unexpected argument at position 1"):
        program(1.0, 3.0)


@TARGETS
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({"w": 1.0},), "missing argument x"),
        (({"w": 1.0}, VECTOR, 1.0), "unexpected argument"),
        (({"v": 1.0}, VECTOR), "params lacks the key 'w'"),
        (({"w": 1.0, "v": 1.0}, VECTOR), "unexpected key 'v'"),
        (([1.0], VECTOR), "params is of type list"),
        (({"w": (1.0,)}, VECTOR), r"params\['w'\] is of type tuple"),
        (({"w": None}, VECTOR), "is None"),
        (({"w": "1.0"}, VECTOR), "of type str"),
        (({"w": 1j}, VECTOR), "complex128"),
        (({"w": 1.0}, VECTOR[:1]), r"x has the shape \(1,\), but the program takes f32\[3\]"),
        (({"w": 1.0}, np.ma.masked_less(VECTOR, 2)), "masked"),
        (({"w": 1.0}, VECTOR.astype(object)), "dtype object"),
    ],
)
def test_wrong_calls(target, args, message):
    with pytest.raises(ArgumentError, match=message):
        transpile(affine, {"w": 0.0}, VECTOR, target=target)(*args)


@TARGETS
def test_integers_are_never_truncated(target):
    program = transpile(lambda n: n + 1, 0, target=target)
    assert_array_equal(program(np.int64(4)), np.int32(5), strict=True)
    for bad in (1.5, 2**31, 2**80, np.uint32(2**31)):
        with pytest.raises(ArgumentError):
            program(bad)


@TARGETS
def test_any_memory_layout_and_precision(target):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    program = transpile(lambda m: m.ravel() * 2, matrix.astype(">f4"), target=target)
    strided = np.repeat(matrix, 2, axis=1)[:, ::2]
    frozen = np.broadcast_to(matrix, matrix.shape)
    for same in (
        np.asfortranarray(matrix),
        matrix.astype(">f4"),
        matrix.astype(float),
        strided,
        frozen,
        jnp.array(matrix),
    ):
        assert_array_equal(program(same), np.float32([0, 2, 4, 6, 8, 10]), strict=True)


@TARGETS
@pytest.mark.parametrize("how", [{"static_argnums": 1}, {"static_argnums": [-1]}, {"static_argnames": "n"}, None])
def test_static_arguments(target, how, tmp_path):
    def head(x, n):
        return x[:n]

    program = transpile(head if how else jax.jit(head, static_argnames="n"), VECTOR, 1, target=target, **(how or {}))
    assert_array_equal(program(VECTOR, n=1), [1])
    assert_array_equal(saved_function(program, tmp_path)(VECTOR), [1])
    for other in (2, 1.0, True):
        with pytest.raises(ArgumentError, match="n is static"):
            program(VECTOR, other)


@pytest.mark.parametrize(
    ("how", "message"),
    [({"static_argnums": 3}, "out of range"), ({"static_argnames": "z"}, "'z'"), ({"static_argnums": 0}, "hashable")],
)
def test_bad_static_arguments(how, message):
    with pytest.raises(TranspileError, match=message):
        transpile(lambda x: x, VECTOR, **how)


@TARGETS
def test_classes_become_dicts_by_field_name(target, tmp_path):
    def push(body, point):
        return Body(body.mass * (1 if body.fixed else 2), body.fixed, body.label), Point(point.y, point.x)

    program = transpile(push, Body(0.0, False, "moon"), Point(0.0, True), target=target)
    assert program(Body(2.0, False, "moon"), Point(3.0, False)) == (Body(4.0, False, "moon"), Point(False, 3.0))
    saved = saved_function(program, tmp_path)
    assert saved({"mass": 2.0}, {"x": 3.0, "y": False}) == ({"mass": 4.0}, {"x": False, "y": 3.0})
    for other, message in ((Body(2.0, True, "moon"), "body.fixed is static"), (Body(2.0, False, "sun"), "structure")):
        with pytest.raises(ArgumentError, match=message):
            program(other, Point(3.0, False))


def test_dict_keys_that_are_not_literals():
    class Side(enum.IntEnum):
        LEFT = 0

    program = transpile(lambda d: {Side.LEFT: d[Side.LEFT] + 1}, {Side.LEFT: 0.0}, target="numpy")
    ((key, value),) = program({Side.LEFT: 1.0}).items()
    assert key is Side.LEFT
    assert value == 2


@TARGETS
def test_a_module_with_functions_for_leaves(target):
    model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    program = transpile(lambda model, x: (model, model(x)), model, VECTOR, target=target)
    returned, y = program(model, VECTOR)
    assert_allclose([y, returned(VECTOR)], [model(VECTOR)] * 2, rtol=1e-5)
    with pytest.raises(ArgumentError, match="activation is static"):
        program(eqx.tree_at(lambda m: m.activation, model, jnp.tanh), VECTOR)


@TARGETS
def test_keys_stay_typed(target):
    key = jax.random.key(7)
    program = transpile(jax.random.split, jax.random.key(0), target=target)
    for same in (key, jax.random.key_data(key)):
        assert (program(same) == jax.random.split(key)).all()
    for bad in (jax.random.key(7, impl="rbg"), 7, jax.random.split(key)):
        with pytest.raises(ArgumentError):
            program(bad)


def test_a_python_program_is_a_jax_function():
    program = transpile(lambda x: jnp.sin(x) * x, 0.0)
    assert_allclose(jax.jit(jax.vmap(jax.grad(program)))(VECTOR), np.cos(VECTOR) * VECTOR + np.sin(VECTOR), rtol=1e-5)
    reference = weakref.ref(other := transpile(jnp.sin, 0.0))
    assert other(0.0) == 0
    del other
    gc.collect()
    assert reference() is None


def test_other_targets_refuse_tracers():
    with pytest.raises(ArgumentError, match=r"tracer.*as_jax"):
        jax.jit(transpile(jnp.sin, 0.0, target="numpy"))(1.0)


@TARGETS
def test_float64_stays_float64(target):
    with jax.enable_x64(True):
        program = transpile(lambda x: x + 1e-12, 0.0, target=target)
    assert_array_equal(program(1.0), np.float64(1 + 1e-12), strict=True)
    assert program.check()
    with pytest.raises(ArgumentError):
        jax.jit(program)(1.0)
    assert not jax.config.jax_enable_x64


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_asking_for_float64_without_x64_warns():
    with pytest.warns(UserWarning, match="single precision"):
        transpile(lambda x: x, jax.ShapeDtypeStruct((), np.float64))


@TARGETS
def test_symbolic_sizes(target):
    (n,) = jax.export.symbolic_shape("n", constraints=["n >= 2"])
    examples = [jax.ShapeDtypeStruct((size,), np.float32) for size in (n, 2 * n)]
    program = transpile(lambda a, b: a.mean() + b[-3], *examples, target=target)
    assert program(VECTOR, np.arange(6.0)) == 5
    assert program.check()
    with pytest.raises(ArgumentError, match="n = 3 from axis 0 of a"):
        program(VECTOR, np.arange(5.0))
    with pytest.raises(ArgumentError, match="n >= 2"):
        program(VECTOR[:1], np.arange(2.0))


@TARGETS
def test_a_jaxpr(target):
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda p: (p["a"] * VECTOR, p["b"] + 1e-12))({"a": 0.0, "b": 0.0})
    flat = transpile(jaxpr, target=target)
    assert flat(2.0, 1.0)[1].item() == 1 + 1e-12
    assert flat.check()
    assert_array_equal(transpile(jaxpr, {"a": 0.0, "b": 0.0}, target=target)({"a": 2.0, "b": 1.0})[0], 2 * VECTOR)
    with pytest.raises(TranspileError, match="takes 2 arrays"):
        transpile(jaxpr, 1.0)


def test_a_python_if_shows_the_line():
    def clip(x):
        return x if x > 0 else 0.0

    with pytest.raises(TranspileError, match=r"(?s)jnp\.where.*test_api.py:\d+: return x if x > 0"):
        transpile(clip, 1.0)


def test_tracers_cannot_leak_in_or_out():
    box = dataclasses.make_dataclass("Box", ["value"])
    with pytest.raises(TranspileError, match="result is of type Box"):
        transpile(lambda x: box(x * 2), 1.0)
    with pytest.raises(TranspileError, match="closes over"):
        jax.grad(lambda y: transpile(lambda x: x * y, 1.0)(1.0))(2.0)


def test_bad_passes():
    with pytest.raises(TranspileError, match="returned a NoneType"):
        transpile(jnp.sin, 1.0, passes=[lambda module: None])


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jax.jit(jax.value_and_grad(affine)), "value_and_grad_affine"),
        (jax.vmap(jax.hessian(affine)), "vmap_hessian_affine"),
        (functools.partial(affine, {}), "affine"),
        (lambda x: x, "function"),
        (eqx.nn.LayerNorm(2), "layer_norm"),
        (jnp.exp, "exp_fn"),
    ],
)
def test_default_names(function, name):
    assert program_name(function_name(function)) == name


def test_names_are_free_everywhere():
    texts = ["class", "int", "np", "main", "sqrtf", "random", "3d", "énergie", "größe", "λ", 'a*/"\nb', "__x__", ""]
    assert " ".join(map(program_name, texts)) == (
        "class_fn int_fn np_fn main_fn sqrtf_fn random_fn fn_3d energie grosse lamda a_b x function"
    )


@settings(derandomize=True)
@given(st.text())
def test_any_text_gives_a_stable_identifier(text):
    name = program_name(text)
    assert name.isascii()
    assert name.isidentifier()
    assert program_name(name) == name


TREES = st.recursive(
    st.floats(-9, 9, width=32) | st.none() | st.just("static"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Point, inner, inner)
        | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(TREES)
def test_any_pytree_goes_in_and_out(tree):
    def negate(tree):
        return jax.tree.map(lambda leaf: leaf if isinstance(leaf, str) else -leaf, tree)

    result = transpile(negate, tree, target="numpy")(tree)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert result == negate(tree)


def test_saving_to_a_folder_or_a_file(tmp_path):
    program = transpile(affine, {"w": 0.0}, VECTOR)
    assert program.save(tmp_path / "new/folder") == tmp_path / "new/folder/affine.py"
    assert program.save(tmp_path / "mine.py").read_text() == program.source
    (tmp_path / "mine.py").write_text("edited")
    with pytest.raises(TranspileError, match="overwrite=True"):
        program.save(tmp_path / "mine.py")
    assert program.save(tmp_path / "mine.py", overwrite=True).read_text() == program.source

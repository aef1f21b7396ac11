"""What the frontend translates, expands and refuses."""

import gc
import importlib
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from support.agreement import PYTHON_TARGETS, TARGETS, assert_close, assert_matches_jax, normal

import jaxtrans
from jaxtrans.frontend import translate, translator, version
from jaxtrans.frontend.rules.primitives import RULES

# JAX takes these out itself, when it is asked to thread mutable arrays through as values.
DISCHARGED = {"new_ref", "empty_ref", "free_ref", "freeze", "get", "swap", "addupdate", "accum_grad_in_ref"}


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def primitive(name, impl=None):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, **_: x)
    if impl:
        made.def_impl(impl)
    return made


def test_each_of_jaxs_primitives_is_handled_or_refused_for_a_reason():
    for module in ("scipy.special", "scipy.linalg", "ad_checkpoint", "experimental.checkify"):
        importlib.import_module(f"jax.{module}")
    modules = [module for module in gc.get_objects() if inspect.ismodule(module)]
    ours = [module for module in modules if vars(module).get("__name__", "").startswith("jax.")]
    primitives = {value for module in ours for value in vars(module).values() if isinstance(value, Primitive)}

    def is_defined(each):
        return any("apply_primitive" not in str(definition) for definition in version.definitions(each))

    assert len(primitives) > 200
    assert {each.name for each in primitives if not is_defined(each)} - RULES.keys() - DISCHARGED == set()


def test_a_parameter_that_no_rule_knows_is_refused():
    jaxpr = jax.make_jaxpr(lambda x: x.sum(0))(normal(3))
    jaxpr.eqns[0].params["skip_nans"] = True
    with pytest.raises(jaxtrans.UnsupportedError, match="reduce_sum with the unknown parameter skip_nans"):
        jaxtrans.transpile(jaxpr, normal(3), target="numpy")


def test_all_that_cannot_be_translated_is_reported_at_once_with_its_line():
    mystery = primitive("mystery")

    def f(x):
        line = next_line()
        y = jax.pure_callback(np.sin, x, x)
        lines.append(line)
        return mystery.bind(y)

    lines = []
    with pytest.raises(jaxtrans.UnsupportedError) as caught:
        jaxtrans.transpile(f, 1.0, target="numpy")
    assert f"test_frontend.py:{lines[0]}: pure_callback" in str(caught.value)
    assert f"test_frontend.py:{lines[0] + 2}: the primitive mystery" in str(caught.value)


def test_what_is_dead_need_not_be_translatable():
    program = jaxtrans.transpile(lambda x: (jax.pure_callback(np.sin, x, x), x + 1)[1], 1.0, target="numpy")
    assert program(2.0) == 3.0


def test_a_callback_with_effects_is_refused_although_it_has_no_result():
    with pytest.raises(jaxtrans.UnsupportedError, match="debug_callback"):
        jaxtrans.transpile(lambda x: (jax.debug.callback(print, x), x)[1], 1.0)


def test_a_ref_from_outside_is_refused():
    counter = jax.new_ref(jnp.zeros(()))

    def f(x):
        counter[...] += x
        return x

    with pytest.raises(jaxtrans.UnsupportedError, match=r"test_frontend.py:\d+: a mutable array"):
        jaxtrans.transpile(f, 1.0)


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_a_foreign_primitive_is_expanded_through_its_implementation(target):
    scaled = primitive("scaled", lambda x, by: jnp.sin(x) * by)
    program = jaxtrans.transpile(lambda x: scaled.bind(x, by=3), 1.0, target=target)
    assert program(0.5) == pytest.approx(3 * np.sin(0.5))


def test_a_user_can_define_a_primitive():
    opaque = primitive("opaque_scaling", lambda x, by: np.asarray(x) * by)
    with pytest.raises(jaxtrans.UnsupportedError, match="register_decomposition"):
        jaxtrans.transpile(lambda x: opaque.bind(x, by=3), 1.0)
    jaxtrans.register_decomposition(opaque, lambda x, by: x[None] * by)
    with pytest.raises(jaxtrans.TranspileError, match=r"gives \[f32\[1\]\], not \[f32\[\]\]"):
        jaxtrans.transpile(lambda x: opaque.bind(x, by=3), 1.0)
    jaxtrans.register_decomposition("opaque_scaling", lambda x, by: x * by)
    assert jaxtrans.transpile(lambda x: opaque.bind(x, by=3), 1.0, target="numpy")(2.0) == 6.0


def test_sparse_matrices():
    dense = np.float32([[4, 1, 0], [0, 3, 0], [1, 0, 2]])
    rows = sparse.BCSR.fromdense(dense)

    def f(matrix, b):
        return matrix @ b, rows @ b, sparse.linalg.spsolve(rows.data, rows.indices, rows.indptr, b)

    assert_matches_jax(f, sparse.BCOO.fromdense(dense), normal(3), target="numpy")


def test_samplers_that_loop():
    def f(key, a):
        return jax.random.gamma(key, a), jax.random.poisson(key, 9 * a)

    assert_matches_jax(f, jax.random.key(0), np.float32([0.5, 2.0]), target="numpy", tol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_error_if_raises_its_message_when_the_program_runs(target):
    def root(x):
        eqx.error_if(x, x > 0, "its result is not used")
        return jnp.sqrt(eqx.error_if(x, x < 0, 'a "negative" input */'))

    program = jaxtrans.transpile(root, 1.0, target=target)
    assert program(4.0) == 2.0
    with pytest.raises(RuntimeError, match='a "negative" input'):
        jax.block_until_ready(program(-4.0))


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_debug_print_prints_in_each_iteration(target, capfd):
    def count(x):
        def step(i, x):
            jax.debug.print("{name} {} of {{two}}: {:.1f}", i, x, name="{step}", ordered=True)
            return 2 * x

        return lax.fori_loop(0, 2, step, x)

    jaxtrans.transpile(count, 1.0, target=target)(1.5)
    jax.effects_barrier()
    assert capfd.readouterr().out == "{step} 0 of {two}: 1.5\n{step} 1 of {two}: 3.0\n"


def nested_loops(depth):
    def level(left, total, x, n):
        return lax.fori_loop(0, n, lambda _, inner: level(left - 1, inner, x, n), total) if left else total + x

    return lambda x, n: level(depth, jnp.float32(0), x, n)


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_loops_may_nest_deeper_than_pythons_own(target):
    assert jaxtrans.transpile(nested_loops(24), 1.0, 1, target=target)(2.5, 1) == 2.5


def test_programs_beyond_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr(translator, "DEEPEST_NESTING", 4)
    with pytest.raises(jaxtrans.UnsupportedError, match="nest more than 4 deep"):
        jaxtrans.transpile(nested_loops(5), 1.0, 1)
    monkeypatch.setattr(translator, "MOST_EQUATIONS", 10)
    with pytest.raises(jaxtrans.UnsupportedError, match="over 10 equations"):
        jaxtrans.transpile(lambda x: sum(jnp.sin(x + k) for k in range(9)), 1.0)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = lax.sin(x)
        return x

    want = np.float32(1)
    for _ in range(3000):
        want = np.sin(want)
    assert_close(jaxtrans.transpile(chain, 1.0, target="numpy")(1.0), want)


def test_a_program_too_large_to_inline_is_refused_before_any_of_it_is(monkeypatch):
    function = jnp.sin
    for _ in range(30):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    monkeypatch.setattr(translate, "apply_rule", None)
    with pytest.raises(jaxtrans.UnsupportedError, match="over 5,000,000 equations"):
        jaxtrans.transpile(function, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))

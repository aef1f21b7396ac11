"""Spans and names, read straight off jaxprs. A name is checked by the value that it is given to."""

import itertools
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.core import Var, jaxprs_in_params

from jaxtrans.frontend.names.source import Sources

CELLS = itertools.count()
X, Y = np.float32([0.3, -0.7, 1.1]), np.float32([0.9, 0.4, -0.2])


def define(source, filename=None, cached=True):
    """The function `f` of a notebook cell, or of a REPL if the text is not `cached`."""
    filename = filename or f"<cell-{next(CELLS)}>"
    if cached:
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"jax": jax, "jnp": jnp}
    exec(compile(source, filename, "exec"), scope)
    return scope["f"]


def named_values(f, *args):
    """(name, value) for each named variable at the top level."""
    closed = jax.make_jaxpr(f)(*args)
    names = Sources().names(closed.jaxpr)
    probe = closed.jaxpr.replace(outvars=list(names), debug_info=closed.jaxpr.debug_info._replace(result_paths=None))
    return list(zip(names.values(), jax.core.eval_jaxpr(probe, closed.consts, *jax.tree.leaves(args))))


def levels(f, *args):
    """(jaxpr, names, spans) for each level, outermost first."""
    sources, pending = Sources(), [jax.make_jaxpr(f)(*args).jaxpr]
    for jaxpr in pending:
        yield jaxpr, sources.names(jaxpr), [sources.span(eqn) for eqn in jaxpr.eqns]
        pending += [inner for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params)]


def parameters(level):
    jaxpr, names, _ = level
    return [names.get(var) for var in jaxpr.invars]


def spring(a, b, rest, stiffness):
    offset = a - b
    distance = jnp.sqrt(offset @ offset)
    stretch = distance - rest
    return 0.5 * stiffness * stretch**2


def test_locals_and_cotangents_of_a_gradient():
    values = named_values(jax.value_and_grad(spring), X, Y, np.float32(0.5), np.float32(3))
    distance = np.linalg.norm(X - Y)
    d_stretch = 3 * (distance - 0.5)
    want = {"offset": X - Y, "distance": distance, "stretch": distance - 0.5, "d_stretch": d_stretch}
    want |= {"d_offset": d_stretch * (X - Y) / distance, "a": X, "b": Y, "rest": 0.5, "stiffness": 3}
    assert sorted(name for name, _ in values) == sorted(want)
    for name, value in values:
        np.testing.assert_allclose(value, want[name], rtol=1e-6)


def test_each_factor_gets_its_own_cotangent():
    def f(x, y):
        left = jnp.sin(x)
        right = jnp.cos(y)
        return jnp.sum(left * right)

    values = dict(named_values(jax.grad(f, (0, 1)), X, Y))
    np.testing.assert_allclose(values["d_left"], np.cos(Y), rtol=1e-6)
    np.testing.assert_allclose(values["d_right"], np.sin(X), rtol=1e-6)
    np.testing.assert_allclose(values["d_x"], np.cos(X) * np.cos(Y), rtol=1e-6)


def test_kinds_of_assignment():
    def helper(u):
        inner = jnp.tanh(u)
        return inner

    def f(x, layer):
        outer = helper(x)
        low, high = outer - 1, outer + 1
        low *= layer["w"]
        first, second, _ = high
        force = jax.grad(lambda z: jnp.sum(z**3))(low)
        total: jax.Array = force.reshape(3, 1).sum()  # A chain of calls over several lines.
        return total * first * second

    values = dict(named_values(f, X, {"w": Y}))
    assert values.keys() == {"x", "w", "inner", "low", "high", "first", "second", "force", "total"}
    np.testing.assert_allclose(values["second"], np.tanh(X[1]) + 1, rtol=1e-6)
    np.testing.assert_allclose(values["force"], 3 * ((np.tanh(X) - 1) * Y) ** 2, rtol=1e-5)


def simulate(x, dt):
    def step(state, t):
        position, velocity = state
        scaled = dt * velocity
        return (position + scaled, velocity - t), None

    (end, speed), _ = jax.lax.scan(step, (x, 2 * x), jnp.arange(3.0))
    return end * speed


def test_loop_parameters_and_results():
    top, body = levels(simulate, X[0], Y[0])
    assert parameters(body) == [None, "position", "velocity", "t"]
    assert [top[1][var] for var in top[0].eqns[-1].invars] == ["end", "speed"]


@pytest.mark.parametrize("limit", [lambda n: 3, lambda n: n])
def test_fori_loop_skips_its_counter(limit):
    def f(n, x):
        def body(i, state):
            a, b = state
            return a * i, b + a

        product, total = jax.lax.fori_loop(0, limit(n), body, (x, x))
        return product, total

    top, *_, body = levels(f, 3, X)
    assert [top[1][var] for var in top[0].outvars] == ["product", "total"]
    assert parameters(body)[-2:] == ["a", "b"]
    assert parameters(body)[0] == "i"


def test_a_part_moved_out_of_a_loop_is_not_named():
    top, *_ = levels(jax.grad(simulate), X[0], 0.1)
    assert "scaled" not in top[1].values()


def test_jitted_helper_under_grad():
    @jax.jit
    def helper(u):
        wave = jnp.sin(u)
        return wave * wave * u

    _, forward, backward = levels(jax.grad(lambda x: helper(x).sum()), X)
    assert [(eqn.primitive.name, forward[1][v]) for eqn in forward[0].eqns for v in eqn.outvars if v in forward[1]] == [
        ("sin", "wave")
    ]
    assert list(backward[1].values()) == ["d_wave"]
    assert not any(span.backward for span in forward[2])
    assert all(span.backward for span in backward[2])


def test_the_insides_of_jax_functions_have_no_names():
    def f(x):
        hidden = jax.nn.softplus(x)
        return hidden.sum()

    _, *nested = levels(jax.grad(f), X)
    assert nested and not any(names for _, names, _ in nested)


def test_span_is_the_exact_expression():
    ((jaxpr, _, spans),) = levels(jax.grad(spring), X, Y, 0.5, 3.0)
    span = next(span for eqn, span in zip(jaxpr.eqns, spans) if eqn.primitive.name == "sqrt")
    assert linecache.getline(span.file, span.line)[span.column : span.end_column] == "jnp.sqrt(offset @ offset)"
    assert (span.function, span.backward, spans[-1].backward) == ("spring", False, True)


def test_the_users_file_beats_a_library():
    library = define("def f(x):\n    out = jnp.sin(x)\n    return out\n", "/env/site-packages/layers.py")

    def f(x):
        mine = library(x)
        return mine

    ((_, names, spans),) = levels(f, X)
    assert (list(names.values()), spans[0].file) == (["x", "mine"], __file__)


def test_without_source_only_parameters_have_names():
    f = define("def f(x):\n    y = jnp.sin(x)\n    return y * y\n", cached=False)
    ((jaxpr, names, spans),) = levels(f, X)
    assert names == {jaxpr.invars[0]: "x"} and isinstance(jaxpr.invars[0], Var)
    assert [span.line for span in spans] == [2, 3]


EXPRESSIONS = [
    "{0} * {1}",
    "{0} + {1}",
    "{0} - 2 * {1}",
    "{0} / (2 + {1} ** 2)",
    "jnp.sin({0})",
    "jnp.tanh({0} * {1})",
    "jax.nn.softmax({0})",
    "jax.nn.relu({0})",
    "jax.nn.gelu({0})",
    "jnp.where({0} > 0, {0}, {1})",
    "jnp.maximum({0}, {1})",
    "jnp.cumsum({0})[::-1]",
    "jax.lax.stop_gradient({0}) * {1}",
    "(lambda u: jnp.exp(-u * u))({0})",
]
TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda x, y: f(x, y)[-1].sum(), (0, 1)),
    "tangent": lambda f: lambda x, y: jax.jvp(lambda x, y: f(x, y)[-1], (x, y), (y, x))[1],
    "linearize": lambda f: lambda x, y: jax.linearize(lambda x, y: f(x, y)[-1], x, y)[1](y, x),
    "hessian": lambda f: jax.hessian(lambda x, y: f(x, y)[-1].sum()),
}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(EXPRESSIONS), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=6),
    st.sampled_from(list(TRANSFORMS)),
)
def test_a_name_always_holds_the_value_of_its_variable(statements, transform):
    names, lines = ["x", "y"], []
    for expression, i, j in statements:
        lines.append(f"    v{len(names)} = {expression.format(names[~(i % len(names))], names[~(j % len(names))])}\n")
        names.append(f"v{len(names)}")
    f = define(f"def f(x, y):\n{''.join(lines)}    return {', '.join(names)}\n")
    want = dict(zip(names, f(X, Y)))
    tangents = jax.jvp(f, (X, Y), (Y, X))[1] if transform == "tangent" else [y.T for y in jax.jacfwd(f)(X, Y)]
    want |= {f"{name}_tangent": tangent for name, tangent in zip(names, tangents)}
    for name, value in named_values(TRANSFORMS[transform](f), X, Y):
        if not name.startswith("d_"):
            np.testing.assert_allclose(value, want[name], rtol=1e-5, atol=1e-6, err_msg=name)

"""The python target's output is JAX code again: it keeps derivatives, precision and 64-bit types."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad
from support.agreement import assert_close, normal, source_of

import jaxtrans


@jax.custom_jvp
def snap(x, steps):
    return jnp.round(x * steps), steps


@snap.defjvp
def snap_jvp(primals, tangents):
    x, steps = primals
    return snap(x, steps), (jnp.sin(x) * tangents[0], np.zeros((), jax.dtypes.float0))


@jax.custom_vjp
def blend(x, y, n):
    return x + n * y, x


blend.defvjp(lambda x, y, n: (blend(x, y, n), y), lambda y, g: (jnp.clip(g[0], -1, 1) + g[1], 7 * y * g[0], None))

reverse = Primitive("reverse_gradient")
reverse.def_impl(lambda x: x)
reverse.def_abstract_eval(lambda x: x)
ad.defjvp(reverse, lambda tangent, x: -tangent)


def iterative_solve(x):
    return jax.scipy.sparse.linalg.cg(lambda v: (2 + x**2) * v, x, maxiter=8)[0]


@eqx.filter_custom_vjp
def scaled(x, scale):
    return x * scale


scaled.def_fwd(lambda perturbed, x, scale: (x * scale, None))
scaled.def_bwd(lambda residuals, cotangent, perturbed, x, scale: 3 * cotangent * scale)


def checked_solve(x):
    def solve(matvec, b):
        solution = b / matvec(jnp.ones(4))
        return eqx.error_if(solution, ~jnp.isfinite(solution), "singular")

    return lax.custom_linear_solve(lambda v: (2 + x**2) * v, x, solve, symmetric=True)


FUNCTIONS = {
    "checked_solve": checked_solve,
    "partly_differentiable": lambda x: scaled(x, 1.0 + jnp.argmax(x)),
    "custom_jvp": lambda x: snap(x, 3)[0] * x,
    "custom_vjp": lambda x: sum(blend(x, 2 * x, 3)) ** 2,
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "checkpoint": jax.checkpoint(jnp.tanh, policy=jax.checkpoint_policies.dots_saveable),
    "kinks": lambda x: jax.nn.relu(x - x[0]) + lax.clamp(jnp.full(4, x[1]), x, 9.0) + jnp.max(x),
    "loops": lambda x: lax.scan(lambda c, r: (c * r, c), 1.0, lax.fori_loop(0, 3, lambda i, v: jnp.sin(v + i), x))[1],
    "clamped_reads": lambda x: x[jnp.int32(x * 9)] + x.at[jnp.int32(x * 9)].get(mode="clip"),
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "SAME"),
    "direct_solve": lambda x: jax.scipy.linalg.solve(jnp.diag(2 + x**2) + 0.1, x),
    "iterative_solve": iterative_solve,
    "foreign": lambda x: reverse.bind(x) * 2,
}


def gradient(function):
    return jax.grad(lambda x: jnp.sum(jnp.cos(function(x))))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_of_the_output_are_those_of_the_original(name):
    function, x = FUNCTIONS[name], normal(4)
    program = jaxtrans.transpile(function, x)
    assert_close(gradient(program)(x), gradient(function)(x), rtol=1e-4)


def test_second_derivatives_go_through_a_rule_that_calls_its_own_function():
    function, x = FUNCTIONS["custom_jvp"], normal(4)
    program = jaxtrans.transpile(function, x)
    assert_close(jax.jacfwd(gradient(program))(x), jax.jacfwd(gradient(function))(x))


@pytest.mark.filterwarnings("error")
def test_a_rule_that_cannot_be_kept_raises_when_it_is_asked_for():
    @jax.custom_jvp
    def fragile(x):
        return 2 * x

    fragile.defjvp(lambda primals, tangents: (float(primals[0]), tangents[0]))
    program = jaxtrans.transpile(lambda x, y: fragile(x) * y, 1.0, 1.0)
    assert program(2.0, 1.0) == jax.grad(program, 1)(2.0, 1.0) == 4.0
    with pytest.raises(NotImplementedError, match="fragile has no derivative here"):
        jax.grad(program)(2.0, 1.0)


def test_a_rule_that_closes_over_an_argument_gives_no_other_gradient():
    def scaled_back(x, scale):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return identity(x)

    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(jaxtrans.transpile(scaled_back, 1.0, 5.0))(1.0, 5.0)


def test_rules_without_end_serve_two_orders_and_refuse_the_third():
    def of_order(order):
        function = jax.custom_jvp(lambda x: x * (order + 1.0))
        function.defjvp(lambda primals, tangents: (function(*primals), of_order(order + 1)(*primals) * tangents[0]))
        return function

    second = jax.grad(jax.grad(jaxtrans.transpile(of_order(0), 1.0)))
    assert second(1.0) == jax.grad(jax.grad(of_order(0)))(1.0) == 3
    with pytest.raises(NotImplementedError, match="order 3 and above"):
        jax.grad(second)(1.0)


def test_the_output_can_be_jitted_and_vmapped():
    function, xs = FUNCTIONS["loops"], normal(5, 4)
    assert_close(jax.jit(jax.vmap(jaxtrans.transpile(function, xs[0])))(xs), jax.vmap(function)(xs))


def test_a_name_is_not_reused_while_a_loop_still_has_to_read_it():
    def f(x):
        def step(i, total):
            scaled = total * x
            return scaled + scaled

        return lax.fori_loop(0, 2, step, x)

    def g(x):
        loops = [f(x)]
        x = jnp.sin(x)
        return loops[0] + x + x

    assert_close(jaxtrans.transpile(g, 1.0)(2.0), g(2.0))


def test_the_gradient_of_pooling_also_scatters_integers():
    def f(source, x):
        window = {"window_dimensions": (2,), "window_strides": (1,), "padding": ((0, 0),)}
        return primitives.select_and_scatter_add_p.bind(source, x, select_prim=lax.ge_p, **window)

    arguments = np.uint16([1, 2, 4]), np.uint16([3, 9, 5, 7])
    assert_close(jaxtrans.transpile(f, *arguments)(*arguments), np.uint16([0, 3, 0, 4]))


def test_precision_and_checkpoints_survive():
    def f(x):
        return FUNCTIONS["checkpoint"](jnp.dot(x, x, precision="highest"))

    again = str(jax.make_jaxpr(jaxtrans.transpile(f, normal(2, 2)))(normal(2, 2)))
    assert "HIGHEST" in again
    assert "dots_saveable" in source_of(f, normal(2, 2), target="python")


def test_a_float64_program_does_not_run_in_float32():
    with jax.enable_x64():
        namespace = {}
        exec(source_of(lambda x: x + 1e-12, np.float64(1), target="python", name="nudge"), namespace)
        assert namespace["nudge"](1.0) > 1
    with pytest.raises(RuntimeError, match="enable_x64"):
        namespace["nudge"](1.0)
    assert not jax.config.jax_enable_x64


def test_a_function_that_only_shares_a_name_with_jaxs_is_not_taken_for_it():
    @jax.jit
    def relu(x):
        return jnp.maximum(x, 0.1 * x)

    assert "jax.nn.relu" not in source_of(lambda x: relu(x) + 1, normal(3), target="python")
    assert "jax.nn.relu(x)" in source_of(lambda x: jax.nn.relu(x) + 1, normal(3), target="python")


def test_derivative_rules_take_symbolic_sizes():
    @jax.custom_vjp
    def average(x):
        return x.mean()

    average.defvjp(lambda x: (x.mean(), x[1:]), lambda rest, g: (jnp.full(rest.shape[0] + 1, 3 * g),))

    def f(x):
        return average(x) + jnp.linalg.slogdet(x[:, None, None] * jnp.eye(4))[1].sum() + (x**0).sum()

    program = jaxtrans.transpile(f, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32))
    for x in (np.float32([2]), np.float32([1, 2, 4])):
        np.testing.assert_allclose(jax.grad(program)(x), jax.grad(f)(x), rtol=1e-5)


def test_a_zeroth_power_has_no_slope_at_zero():
    assert jax.grad(jaxtrans.transpile(lambda x: jax.lax.pow(x, 0), 0.0))(0.0) == 0


def test_a_rule_that_changes_the_value_of_an_identity_is_kept():
    @jax.custom_jvp
    def rounded_in_training(x):
        return x

    rounded_in_training.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))

    def f(x):
        return (rounded_in_training(x) ** 2).sum()

    x = np.float32([0.4, 1.7])
    emitted = jaxtrans.transpile(f, x, target="python")
    np.testing.assert_allclose(jax.grad(emitted)(x), jax.grad(f)(x))

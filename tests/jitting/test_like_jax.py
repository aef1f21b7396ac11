"""Each script runs once with `jax.jit` and once with `jaxtrans.jit`, and must see the same."""

import contextlib
import dataclasses
import functools
import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import checkify, io_callback, jet, sparse
from support.agreement import assert_close, normal

import jaxtrans

X = np.float32([0.5, 2, 3])
SCRIPTS = []


def script(*targets):
    """Transformations are JAX's work on every target, so only scripts about a call itself need them all."""

    def register(function):
        marks = {"torch": pytest.mark.torch}
        SCRIPTS.extend(
            pytest.param(function, target, marks=marks.get(target, ()), id=f"{function.__name__}-{target}")
            for target in targets
        )
        return function

    return register


on_numpy = script("numpy")
on_all = script("cpp", "python", "numpy", "torch")


def energy(x, k):
    return k * jnp.sum(jnp.sin(x) ** 2)


def mesh_of_two(kind=jax.sharding.AxisType.Auto):
    return jax.sharding.Mesh(jax.devices()[:2], ("i",), axis_types=(kind,))


@on_all
def results_are_immutable_jax_arrays(jit):
    w = best = jit(jnp.sin)(X).block_until_ready()
    w -= 1
    return best, w.at[0].set(0)


@on_all
def results_that_are_arguments_constants_or_twins(jit):
    def f(x, unused, same):
        y = x + 1
        return {"twins": (y, y), "same": same, "constant": 2.0, "table": jnp.arange(3), "empty": y[:0], "none": None}

    return jit(f)(X, X, np.int32(3))


@on_all
def keys_and_narrow_and_complex_types(jit):
    def f(key, z, half, flag):
        return jax.random.fold_in(key, 1), z * z, half + half, ~flag

    key, *rest = jit(f)(jax.random.key(1), np.complex64([1 + 2j]), jnp.bfloat16(1.5), True)
    return jax.random.key_data(key), rest


@on_all
def wide_types_while_other_work_is_pending(jit):
    with jax.enable_x64(True):
        pending = jnp.linalg.matrix_power(jnp.eye(300), 8)[0, 0]
        third, shifted, z = jit(lambda x, n, z: (x / 3, n + 1, z / 3))(pending, np.int64(2**40), np.array([1 + 1j]))
        return third == 1 / 3, shifted == 2**40 + 1, z.imag == 1 / 3


@on_all
def closed_over_weights(jit):
    results = []
    for seed in range(2):
        weights = normal(140, 140, seed=seed) / 12
        results.append(jit(lambda x, weights=weights: x @ weights)(np.ones(140, np.float32)))
    return results


@on_all
def donation(jit):
    state = {"cache": jnp.zeros((8, 4)), "count": jnp.zeros(2)}
    kept = jnp.ones(4)
    step = jit(lambda state, row, at: jax.tree.map(lambda x: x.at[at].add(row[0]), state), donate_argnames="state")
    return step(step(state, kept, 1), kept, 0), state["cache"].is_deleted(), kept.is_deleted()


@on_all
def failed_run_time_check(jit):
    checked = jit(lambda x: eqx.error_if(x, x < 0, "x is negative") + 1)
    with pytest.raises(Exception, match="x is negative"):
        checked(-1.0).block_until_ready()
    return checked(1.0)


@on_all
def inside_a_shard_map_with_collectives(jit):
    def centred(x, scale):
        return jnp.sin(x) * scale - lax.pmean(jnp.cos(x).sum(), "i") + lax.axis_index("i")

    mapped = jax.shard_map(jit(centred), mesh=mesh_of_two(), in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    return jax.jit(jax.value_and_grad(lambda x, scale: mapped(x, scale).sum(), (0, 1)))(normal(4), 2.0)


@on_all
def explicitly_sharded_arguments(jit):
    with jax.set_mesh(mesh_of_two(jax.sharding.AxisType.Explicit)):
        x = jax.device_put(normal(4, 2), jax.P("i"))
        y = jit(lambda x: jnp.tanh(x) @ jnp.ones((2, 2)))(x)
        return y, y.sharding.spec == jax.P("i", None)


@script("cpp", "python")
def shardings_as_keywords(jit):
    sharding = jax.NamedSharding(mesh_of_two(), jax.P("i"))
    y = jit(jnp.cumsum, in_shardings=sharding, out_shardings=sharding, keep_unused=True)(normal(4))
    return y, y.sharding == sharding


@script("cpp", "numpy")
def integer_gradients(jit):
    def f(x, n):
        return lax.scan(lambda c, _: ((c[0] * c[1], c[1] + 1), None), (x, n), length=2)[0][0]

    d_x, d_n = jit(jax.grad(f, (0, 1), allow_int=True))(2.0, 3)
    return d_x, d_n.dtype == jax.dtypes.float0, jax.grad(jit(f), (0, 1), allow_int=True)(2.0, 3)[0]


@script("cpp", "python", "numpy")
def gradient_of_a_batch(jit):
    return jax.vmap(jax.value_and_grad(jit(energy), (0, 1)), (0, None))(normal(4, 3), 2.0)


@on_numpy
def static_arguments_keywords_and_weak_types(jit):
    f = jit(
        lambda x, scale, *, power, **rest: (x * scale) ** power + jnp.stack([*rest.values()]), static_argnames=["power"]
    )
    return f(2.0, 3, power=2, b=1.0, a=2.0), f(jnp.bfloat16(2), 3.0, power=3, a=1.0, b=2.0)


@on_numpy
def traces_as_often(jit):
    traces = []

    def f(x):
        traces.append(x.shape)
        return x + 1

    for x in (X, X, X[:2], X):
        jit(f)(x)
    jit(f).clear_cache()
    jit(f)(X)
    return len(traces)


@on_numpy
def looks_like_the_function(jit):
    def documented(x):
        """Doubles."""
        return 2 * x

    documented.tag = 7
    f = jit(documented)
    assert (f.__name__, f.__doc__, f.__wrapped__, f.tag) == ("documented", "Doubles.", documented, 7)
    return f.lower(X).compile()(X), f.eval_shape(X).shape


@on_numpy
def methods_and_partials(jit):
    @dataclasses.dataclass(frozen=True)
    class Spring:
        stiffness: float

        @jit(static_argnums=0)
        def force(self, x):
            return -self.stiffness * x

        def stretch(self, force):
            return force / self.stiffness

    return Spring(2).force(X), Spring(3).force(X), jit(Spring(4).stretch)(X), jit(functools.partial(energy, k=2))(X)


@on_numpy
def errors(jit):
    with pytest.raises(TypeError, match="static_argnums"):
        jit(lambda x, name: x)(X, "relu")
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument x"):
        jit(lambda x: x if x > 0 else -x)(1.0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        jit(lambda x: jnp.log(x) + 1)(-X)


@on_numpy
def with_jit_disabled(jit):
    with jax.disable_jit():
        return jit(lambda x: x if x > 0 else -x)(-1.0)


@on_numpy
def under_checkify(jit):
    def f(x, i):
        checkify.check(x[0] > 0, "not positive")
        return x[i]

    checked = checkify.checkify(jit(f), checkify.all_checks)
    return [checked(x, i)[0].get() is None for x, i in ((jnp.asarray(X), 1), (jnp.asarray(X), 7), (-jnp.asarray(X), 1))]


@on_numpy
def with_references(jit):
    total, calls = jax.new_ref(jnp.zeros(3)), jax.new_ref(0)

    def add(total, x):
        calls[...] += 1
        total[...] += jnp.sin(x)

    for _ in range(2):
        jit(add)(total, X)
    return total[...], calls[...]


@on_numpy
def custom_rules_and_closed_over_tracers(jit):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x + 1, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    return jax.value_and_grad(lambda w: jit(lambda x: 5 * clipped(w * x).sum())(X))(2.0)


@on_numpy
def second_derivatives_inside_a_checkpointed_scan(jit):
    def total(k):
        return lax.scan(jax.checkpoint(lambda x, _: (x * jit(energy)(x, k), None)), X, length=2)[0].sum()

    return jax.hessian(total)(0.5)


@on_numpy
def axis_of_an_outer_vmap(jit):
    return jax.vmap(jit(lambda x: x - lax.pmean(x, "batch")), axis_name="batch")(X)


@on_numpy
def other_interpreters(jit):
    matrix = sparse.BCOO.fromdense(jnp.eye(3))
    return sparse.sparsify(jit(lambda m, x: m @ x))(matrix, X), jet.jet(jit(jnp.exp), (X,), ((X, X),))


@script("cpp", "numpy")
def prints_once_and_through_python(jit):
    def f(x):
        jax.debug.print("x is {}", x, ordered=True)
        return lax.fori_loop(0, 2, lambda i, y: jax.debug.print("step {}", i, ordered=True) or jnp.sin(y), x).sum()

    with contextlib.redirect_stdout(io.StringIO()) as output:
        slope = jax.grad(jit(f))(X)
        jax.effects_barrier()
    assert output.getvalue() == "x is [0.5 2.  3. ]\nstep 0\nstep 1\n"
    return slope


@script("cpp", "python")
def host_callbacks(jit):
    seen = []

    def step(x, _):
        io_callback(seen.append, None, x[0], ordered=True)
        return jnp.cos(jax.pure_callback(np.cumsum, x, jnp.sin(x))), None

    result = jit(lambda x: lax.scan(step, 2 * x, length=3)[0] + 1)(X)
    jax.effects_barrier()
    return result, seen


def kinds(tree):
    return [(isinstance(x, jax.Array), getattr(x, "weak_type", None)) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize(("function", "target"), SCRIPTS)
def test_a_script_sees_the_same(function, target):
    got, want = function(functools.partial(jaxtrans.jit, target=target)), function(jax.jit)
    assert_close(got, want)
    assert kinds(got) == kinds(want)


TRANSFORMATIONS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "grad": lambda f: jax.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1],
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).sum(0),
    "scan": lambda f: lambda x: lax.scan(lambda y, _: (f(y) / 2, None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: x, x),
}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(TRANSFORMATIONS)), min_size=1, max_size=3), st.booleans())
def test_any_stack_of_transformations_agrees_and_leaves_xla_none_of_the_work(names, stabilize):
    def wave(x):
        return jnp.sin(x) * x[::-1]

    ours, theirs = jaxtrans.jit(wave, target="numpy", stabilize=stabilize), jax.jit(wave)
    for name in names:
        ours, theirs = TRANSFORMATIONS[name](ours), TRANSFORMATIONS[name](theirs)
    lowered = jax.jit(ours).lower(X)
    assert "sine" not in lowered.as_text()
    assert_close(lowered.compile()(X), theirs(X), 1e-4)

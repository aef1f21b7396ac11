"""`jaxtrans.jit` beside `jax.jit`."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agreement import TARGETS, assert_close, normal

import jaxtrans
from jaxtrans import jitting


def counted(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        wrapper.traces += 1
        return function(*args, **kwargs)

    wrapper.traces = 0
    return wrapper


def scale(tree, factor=2.0, *, power=1):
    return {name: (x * factor) ** power for name, x in tree.items()}


@pytest.mark.parametrize("target", TARGETS)
def test_trees_keywords_and_static_arguments(target):
    ours = jaxtrans.jit(f := counted(scale), target=target, static_argnames="power")
    theirs, tree = jax.jit(scale, static_argnames="power"), {"b": normal(3), "a": jnp.arange(2.0)}
    calls = [((tree,), {}), ((tree, 3.0), {"power": 2}), ((), {"power": 3, "tree": tree, "factor": 0.5})]
    for args, kwargs in calls * 2:
        assert_close(ours(*args, **kwargs), theirs(*args, **kwargs))
    assert (f.traces, ours.__name__) == (3, "scale")


def add(x, y):
    return x + y


OURS, THEIRS = jaxtrans.jit(add), jax.jit(add)
NUMBERS = [2, 2.5, True, np.float32(1.5), np.int32(4), jnp.asarray(0.5), jnp.float32(3), np.float64(7)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(NUMBERS), min_size=2, max_size=5))
def test_a_call_is_typed_as_in_jax_whatever_came_before(numbers):
    x = np.float16([1, 2])
    for number in numbers:
        assert_close(OURS(x, number), THEIRS(x, number), 0)


def test_settings_choose_the_program():
    third, bits = (
        jaxtrans.jit(lambda x: x / jnp.asarray(3.0, float)),
        lambda seed: jax.random.bits(jax.random.key(seed), 3),
    )
    ours = jaxtrans.jit(bits)
    for is_on in (False, True, False):
        with jax.enable_x64(is_on), jax.threefry_partitionable(is_on):
            assert third(np.float32(1)).dtype == (np.float64 if is_on else np.float32)
        with jax.threefry_partitionable(is_on):
            assert_close(ours(1), bits(1))


def test_static_values_that_compare_equal_differ():
    divide = jaxtrans.jit(lambda x, y: x / y, target="numpy", static_argnums=-1)
    assert [divide(1.0, 0.0), divide(1.0, -0.0)] == [np.inf, -np.inf]
    with pytest.raises(jaxtrans.ArgumentError, match="hashable"):
        divide(1.0, [1])


class Spring:
    stiffness = 3.0

    @jaxtrans.jit(target="numpy", static_argnums=0)
    def force(self, x):
        return -self.stiffness * x

    @jaxtrans.jit(target="numpy")
    def energy(self, x):
        return self.stiffness * x**2 / 2


def test_methods():
    assert Spring().force(2.0) == -6
    with pytest.raises(jaxtrans.ArgumentError, match=r"self is of type Spring.*static_argnums"):
        Spring().energy(2.0)


def test_a_module_with_static_leaves():
    run, x = jaxtrans.jit(lambda model, x: model(x), target="numpy"), normal(2)
    for seed, activation in enumerate([jax.nn.relu, jnp.tanh, jax.nn.relu]):
        model = eqx.nn.MLP(2, 1, 4, 1, activation, key=jax.random.key(seed))
        assert_close(run(model, x), model(x))


def energy(x, k):
    return k * jnp.sum(jnp.sin(x) ** 2)


@pytest.mark.parametrize("target", ["python", "cpp"])
def test_under_jit_vmap_and_grad(target):
    def transformed(f):
        return jax.jit(jax.vmap(jax.grad(f, (0, 1)), (0, None)))(normal(4, 3), 2.0)

    assert_close(transformed(jaxtrans.jit(energy, target=target)), transformed(energy))


def test_a_gradient_is_mended_inside_a_training_loop():
    def loss(w):
        return jnp.sum(jnp.where(w > 0, jnp.sqrt(w), -w))

    gradient, w = jaxtrans.jit(jax.grad(loss), target="python", stabilize=True), jnp.array([-1.0, 4.0])
    assert_close(jax.jit(lambda w: w - gradient(w))(w), np.float32([0, 3.75]))


def test_threads_share_one_program():
    f = jaxtrans.jit(function := counted(energy), target="numpy")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: f(np.ones(1 + k % 2, np.float32), 1.0), range(16)))
    assert function.traces == 2 and results == results[:2] * 8


def test_the_cache_forgets_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(jitting, "_MOST_PROGRAMS", 2)
    f = jaxtrans.jit(function := counted(energy), target="numpy")
    for size in (1, 2, 1, 3, 1, 2):
        f(normal(size), 1.0)
    assert function.traces == 4


def test_a_jitted_function_pickles():
    assert pickle.loads(pickle.dumps(Spring.force)) is Spring.force
    assert pickle.loads(pickle.dumps(jaxtrans.jit(add, target="numpy")))(1, 2) == 3

"""A model that is passed again and again is flattened once, and no change to it is missed."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrans

FLATTENED = []


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Model:
    weights: object
    order: object

    def tree_flatten(self):
        FLATTENED.append(None)
        return (self.weights,), tuple(map(int, self.order))

    @classmethod
    def tree_unflatten(cls, order, children):
        return cls(*children, np.array(order))


def pick(model):
    return model.weights[model.order]


def warmed(model):
    program = jaxtrans.transpile(pick, jax.tree.map(jnp.copy, model), target="cpp")
    assert [program(model).tolist() for _ in range(4)] == [[3, 1]] * 4
    return program


def test_it_is_flattened_once_and_not_kept_alive():
    model = Model(jnp.float32([1, 2, 3]), np.array([2, 0]))
    program, count, weights = warmed(model), len(FLATTENED), weakref.ref(model.weights)
    assert program(model).tolist() == [3, 1] and len(FLATTENED) == count
    del model
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("container", [np.array, list])
@pytest.mark.parametrize(
    "change",
    [lambda model: model.weights.fill(7), lambda model: object.__setattr__(model, "weights", np.float32([4, 5, 6]))],
)
def test_a_change_in_place_is_seen(container, change):
    model = Model(np.float32([1, 2, 3]), container([2, 0]))
    program = warmed(model)
    change(model)
    assert program(model).tolist() == pick(model).tolist() != [3, 1]


@pytest.mark.parametrize("container", [np.array, list])
def test_a_static_value_that_changes_in_place_is_refused(container):
    model = Model(np.float32([1, 2, 3]), container([2, 0]))
    program = warmed(model)
    model.order[0] = 1
    with pytest.raises(jaxtrans.ArgumentError):
        program(model)

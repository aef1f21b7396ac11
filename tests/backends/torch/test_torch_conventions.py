"""What users of PyTorch do to a function or a module."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close, normal

import jaxtrans

pytestmark = pytest.mark.torch

X = normal(2, 4)


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def saved(tmp_path):
    def load(function, *args, **options):
        return jaxtrans.load(jaxtrans.transpile(function, *args, target="torch", options=options).save(tmp_path))

    return load


def as_numpy(tree):
    return jax.tree.map(lambda x: x.detach().numpy(), tree)


def test_autocast_changes_nothing(torch, saved):
    def route(x, w):
        y = jnp.matmul(x, w, precision="highest")
        return y, lax.top_k(y, 2)[1], jnp.signbit(y), jnp.zeros(4).at[x.argmax(1)].add(y[:, 0])

    arguments = X, normal(4, 4, seed=1)
    with torch.autocast("cpu"):
        got = saved(route, *arguments)(*map(torch.tensor, arguments))
    assert_close(as_numpy(got), route(*arguments))


def test_results_share_no_memory(torch, saved):
    table = jnp.arange(1.0, 5.0) ** 1.5

    def f(x):
        total = x.sum()
        views = x, x.T, x[0, 0], lax.stop_gradient(x), jnp.broadcast_to(total, (3,)), x.view(np.int32)
        return x + 1, x + 1, table, total, total, *views, lax.scan(lambda c, _: (c, None), x, length=2)[0]

    function, given = saved(f, X), torch.tensor(X)
    results = function(given)
    for position, result in enumerate(results):
        result.copy_(torch.arange(result.numel()).reshape(result.shape))
        assert_close(as_numpy(results[position + 1 :]), f(X)[position + 1 :])
    assert_close(as_numpy(function(given)), f(X))


def test_a_sum_is_appended():
    assert jaxtrans.transpile(lambda x: jnp.append(x, x.sum()), X, target="torch")(np.ones((2, 4)))[-1] == 8


def test_gradients_of_digamma_and_of_bits(torch, saved):
    def loss(x):
        return jnp.sum(lax.digamma(x) + lax.bitcast_convert_type(x, np.float32))

    x = np.linspace(-4.9, 5.1, 400, dtype=np.float32)
    saved(loss, x)(given := torch.tensor(x, requires_grad=True)).backward()
    with jax.enable_x64(True):
        want = np.float32(lax.polygamma(1.0, np.float64(x)))
    assert_close(given.grad.numpy(), want, 1e-3)


def test_what_autograd_cannot_follow_raises_when_it_is_asked_for(torch, saved):
    rounded = saved(lambda x: lax.reduce_precision(x, 5, 10), 1.0)(torch.tensor(1.0001, requires_grad=True))
    assert rounded.item() == 1
    with pytest.raises(NotImplementedError, match="reduce_precision is computed on bits"):
        rounded.backward()


def network():
    parameters = {"w": jnp.asarray(normal(4, 4)), "type": jnp.asarray(normal(4))}

    @jax.jit
    def layer(x):
        return jnp.tanh(x @ parameters["w"] + parameters["type"] * jnp.arange(4) / 3)

    return lambda batch: jnp.where(jnp.signbit(batch["x"]), layer(layer(batch["x"])), 0.5)


def test_a_module_follows_the_dtype_of_its_parameters(torch, saved):
    module, x = saved(network(), {"x": X}, module=True).double(), torch.tensor(X).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: module({"x": x}), x)
    assert_close(as_numpy(module.float()({"x": x})), network()({"x": X}))


def test_a_module_is_pruned_normalized_and_exported(torch, saved):
    from torch.nn.utils import parametrizations, prune

    module, batch = saved(network(), {"x": X}, module=True), {"x": torch.tensor(X)}
    want = network()({"x": X})
    assert sorted(module.state_dict()) == ["parameters_.type_", "parameters_.w"]
    assert_close(as_numpy(torch.export.export(module, (batch,)).module()(batch)), want)
    parametrizations.weight_norm(module.parameters_, "w")
    assert_close(as_numpy(module(batch)), want)
    prune.l1_unstructured(module.parameters_, "type_", 0.5)
    for _ in range(2):
        module(batch).sum().backward()
    assert module.parameters_.type__orig.grad.count_nonzero() <= 2

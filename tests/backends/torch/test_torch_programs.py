"""Autograd, devices, torch.compile and modules."""

import functools
import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support.agreement import assert_close, normal

import jaxtrans
from jaxtrans.cli import main

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@jax.custom_vjp
def clip_gradient(x, limit):
    return x


clip_gradient.defvjp(lambda x, limit: (x, limit), lambda limit, g: (jnp.clip(g, -limit, limit), None))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * jnp.cos(primals[0])))
INDICES = np.int32([2, 0, 7, -1, 2, -9])
TABLE = normal(4, 300)


def positive(x):
    return x @ x.T + jnp.eye(4)


FUNCTIONS = {
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "custom_vjp": lambda x: clip_gradient(3 * x, 0.5) ** 2,
    "custom_jvp": lambda x: rounded(2 * x) * x,
    "activations": lambda x: [f(x) for f in (jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.elu, jax.nn.softmax)],
    "special": lambda x: [f(x * x + 0.1) for f in (jnp.cbrt, lax.erf, lax.lgamma, lax.digamma, jnp.round, jnp.i0)],
    "layer_norm": lambda x: nn.LayerNorm().apply({"params": {"scale": x[0], "bias": x[1]}}, x),
    "take": lambda x: (x[INDICES], x.at[INDICES].get(mode="fill", fill_value=0), x[x[0].argmax()]),
    "put": lambda x: [getattr(x.at[INDICES], how)(jnp.tile(x[:3], (2, 1)) ** 2) for how in ("set", "add", "max")],
    "windows": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (x.argmin(), 1), (2, 2)) ** 2, (1, 3)),
    "pooling": lambda x: (nn.max_pool(x[..., None], (2, 2), padding="SAME"), nn.avg_pool(x[..., None], (2, 3))),
    "convolution": lambda x: lax.conv_transpose(x[None, ..., None], x[:2, :3, None, None], (2, 1), "SAME"),
    "reductions": lambda x: (x.prod(0), x.max(1), jnp.cumprod(x, 1), jnp.sort(x), lax.top_k(x, 2)[0], x.std()),
    "scan": lambda x: lax.scan(lambda h, row: (jnp.tanh(h + row), h * row), x[0], x, reverse=True),
    "solves": lambda x: (jnp.linalg.solve(positive(x), x), jnp.linalg.cholesky(positive(x)), jnp.linalg.det(x)),
    "spectra": lambda x: (jnp.linalg.eigvalsh(positive(x)), jnp.linalg.svdvals(x), abs(jnp.fft.rfft2(x))),
    "random": lambda x: x * jax.random.normal(jax.random.key((x[0, 0] > 0).astype(int)), x.shape),
    "constants": lambda x: (x @ TABLE + jnp.arange(300), jnp.pad(x, 1, constant_values=2), jnp.stack([x[0, 0], 1.0])),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def scalar(name):
    def loss(x):
        return sum(jnp.sum(jnp.sin(y + 1)) for y in jax.tree.leaves(FUNCTIONS[name](x)))

    return loss


def saved(function, folder, *args, **keywords):
    return jaxtrans.load(jaxtrans.transpile(function, *args, target="torch", **keywords).save(folder))


@each_function
def test_autograd_gives_the_gradient_of_jax(name, torch):
    x, loss = normal(4, 4), scalar(name)
    value = jaxtrans.transpile(loss, x, target="torch")(given := torch.tensor(x, requires_grad=True))
    value.backward()
    assert_close((value.detach().numpy(), given.grad.numpy()), jax.jit(jax.value_and_grad(loss))(x), 1e-3)


def test_a_custom_rule_has_a_second_derivative(torch):
    x, loss = normal(4, 4), scalar("custom_jvp")
    hessian = torch.autograd.functional.hessian(jaxtrans.transpile(loss, x, target="torch"), torch.tensor(x))
    assert_close(hessian.numpy(), jax.hessian(loss)(x), 1e-4)


@each_function
def test_it_stays_on_the_device_of_its_arguments(name, torch):
    results = jaxtrans.transpile(FUNCTIONS[name], normal(4, 4), target="torch")(torch.empty(4, 4, device="meta"))
    assert {leaf.device.type for leaf in jax.tree.leaves(results)} == {"meta"}


@each_function
def test_it_compiles_as_one_graph(name, torch, tmp_path):
    function, x = saved(scalar(name), tmp_path, normal(4, 4)), torch.tensor(normal(4, 4), requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))


def test_edges_where_pytorch_differs():
    def f(a, b):
        chosen = jnp.where(a > 0, a, jnp.finfo(a.dtype).min)
        return lax.max(a, b), lax.min(a, b), jax.nn.relu(a), chosen, lax.argmax(a, 0, np.uint32), 49 / (a + 49)

    a, b = np.float32([0, -0.0, 1]), np.float32([-0.0, 0, 2])
    assert_close(jaxtrans.transpile(f, a, b, target="torch")(a, b), f(a, b), 0)


def test_the_least_float_as_a_fill_value():
    def f(x, places):
        return jnp.take(x, places, fill_value=float(np.finfo(np.float32).min))

    arguments = normal(3), np.int32([1, 7])
    assert_close(jaxtrans.transpile(f, *arguments, target="torch")(*arguments), f(*arguments), 0)


def test_tensors_are_checked_like_arrays(torch):
    program = jaxtrans.transpile(lambda tree: tree["x"] * tree["n"], {"x": normal(2), "n": 1}, target="torch")
    assert type(program({"x": normal(2), "n": 2})) is np.ndarray
    assert program({"x": torch.ones(2, dtype=torch.float64), "n": 2}).dtype == torch.float32
    for wrong in ({"x": torch.ones(3), "n": 1}, {"x": normal(2), "n": torch.tensor(0.5)}):
        with pytest.raises(jaxtrans.ArgumentError):
            program(wrong)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 8)(tokens)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x))))
        return nn.Dense(20)(x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_module_trains_as_with_optax(wrap, torch, tmp_path):
    tokens = np.arange(12, dtype=np.int32).reshape(2, 6)
    variables, sgd = jax.jit(Transformer().init)(jax.random.key(0), tokens), optax.sgd(0.1)
    predict = wrap(functools.partial(Transformer().apply, variables))
    model = saved(lambda tokens: predict(tokens), tmp_path, tokens, options={"module": True})
    names = dict(model.named_parameters())
    assert len(names) == len(jax.tree.leaves(variables)) and "variables.params.Dense_3.bias" in names

    @jax.jit
    @jax.value_and_grad
    def loss_of(variables):
        return optax.softmax_cross_entropy_with_integer_labels(Transformer().apply(variables, tokens), tokens).mean()

    optimizer, given = torch.optim.SGD(model.parameters(), 0.1), torch.tensor(tokens)
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(given).mT, given.long())
        loss.backward()
        optimizer.step()
        want, gradient = loss_of(variables)
        variables = optax.apply_updates(variables, sgd.update(gradient, sgd.init(variables))[0])
        assert_close(loss.detach().numpy(), want, 1e-4)
    assert model.to("meta")(given.to("meta")).is_meta


def test_verify_tells_the_target_from_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tripling.py").write_text("def triple(x):\n    return 3 * x\n")
    assert main(["tripling.py", "--target", "torch", "-o", "out.py"]) == 0
    assert main(["tripling.py", "--verify", "out.py"]) == 0
    (tmp_path / "out.py").write_text((tmp_path / "out.py").read_text().replace("3.0", "4.0"))
    assert main(["tripling.py", "--verify", "out.py"]) == 1

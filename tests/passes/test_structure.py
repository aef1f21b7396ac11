"""The user's functions and loops come back, the output does not grow with depth, and no bit of a result changes."""

import functools
import os
import random
import re
import runpy

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support.agreement import PYTHON_TARGETS, TARGETS, assert_close, normal, source_of

import jaxtrans
from jaxtrans.ir import Builder, Span, Type, Value
from jaxtrans.ir.types import F32
from jaxtrans.passes.structure.loops import _with_rows_at_their_users


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
        return x + nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(10, 8)(tokens)
        for _ in range(self.depth):
            x = Block()(x)
        return nn.Dense(10)(x)


def random_like(tree):
    seeds = iter(range(9999))
    return jax.tree.map(lambda x: normal(*x.shape, seed=next(seeds)) / 3 if hasattr(x, "shape") else x, tree)


def transformer(depth):
    model, tokens = Transformer(depth), np.arange(6, dtype=np.int32).reshape(2, 3)
    return model.apply, random_like(jax.eval_shape(model.init, jax.random.key(0), tokens)), tokens


def transformer_gradient(depth):
    apply, *args = transformer(depth)
    return jax.grad(lambda params, tokens: jnp.tanh(apply(params, tokens)).mean()), *args


def closed_over(depth):
    apply, params, tokens = transformer(depth)
    return functools.partial(apply, params), tokens


def equinox_training(depth):
    model, optimizer = (
        random_like(eqx.filter_eval_shape(eqx.nn.MLP, 3, 2, 24, 2 * depth, key=jax.random.key(0))),
        optax.adam(0.1),
    )
    params, static = eqx.partition(model, eqx.is_array)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)

    def step(params, state, x):
        grads = jax.grad(lambda params: (jax.vmap(eqx.combine(params, static))(x) ** 2).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    return step, params, optimizer.init(params), normal(5, 3)


def recurrence(depth):
    def cell(params, state, x):
        return jnp.tanh(params["w"].T @ state + params["u"] @ x) * jax.nn.sigmoid(2 * params["b"])

    def loss(params, xs):
        state, outputs = xs[0], []
        for x in xs:
            state = cell(params, state, x)
            outputs.append(state.sum())
        return jnp.stack(outputs) @ xs[:, 0]

    return jax.grad(loss, (0, 1)), {"w": normal(3, 3), "u": normal(3, 3, seed=1), "b": normal(3)}, normal(12 * depth, 3)


def leapfrog(depth):
    def simulate(u, rows):
        before = u * 0.9
        for step in range(20 * depth):
            before, u = u, 2 * u - before + 0.01 * (jnp.roll(u, 1) - u) * jnp.cos(0.1 * step) + rows[step] / 99
            rows = rows.at[step].set(u)
        return rows

    return simulate, normal(20), normal(20 * depth, 20)


MODELS = [transformer, transformer_gradient, closed_over, equinox_training, recurrence, leapfrog]


@pytest.mark.parametrize("make", MODELS)
def test_python_output_does_not_grow_and_keeps_every_bit(make):
    f, *args = make(4)
    program, flat = (jaxtrans.transpile(f, *args, target="numpy", structure=flag) for flag in (True, False))
    assert_close(program(*args), flat(*args), 0)
    assert_close(jaxtrans.transpile(f, *args)(*args), program(*args), 1e-3)
    assert len(source_of(*make(11))) < 1.1 * len(program.source) < len(flat.source)
    assert max(map(len, program.source.splitlines())) <= 120


@pytest.mark.slow
@pytest.mark.parametrize("make", [transformer_gradient, closed_over, recurrence, leapfrog])
def test_cpp_has_the_loops_too(make):
    f, *args = make(4)
    program = jaxtrans.transpile(f, *args, target="cpp")
    assert_close(program(*args), jaxtrans.transpile(f, *args, target="numpy")(*args), 1e-3)
    assert source_of(*make(8), target="cpp").count("for (") <= program.source.count("for (")
    assert "// test_structure.py:" in program.source


def test_a_gradient_has_the_modules_and_a_loop_in_each_direction():
    source = source_of(*transformer_gradient(3))
    assert source.index("def block(params, x, mask)") < source.index("def block_backward(params, residuals")
    for text in ('block(params[f"Block_{i}"], x_2, mask)', "in reversed(range(3))", 'params["LayerNorm_0"]'):
        assert text in source
    assert source.count("def layer_norm(") == 1 and "def apply(variables, tokens)" in source_of(*transformer(1))


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_a_wrong_shape_names_the_leaf(tmp_path, target):
    apply, variables, tokens = transformer(3)
    saved = runpy.run_path(str(jaxtrans.transpile(apply, variables, tokens, target=target).save(tmp_path)))["apply"]
    variables["params"]["Block_2"]["Dense_1"]["bias"] = normal(1)
    with pytest.raises(
        ValueError, match=r"variables\['params'\]\['Block_2'\]\['Dense_1'\]\['bias'\] has the shape \(1,\)"
    ):
        saved(variables, tokens)


@pytest.mark.parametrize("target", TARGETS)
def test_symbolic_sizes(target):
    def layer(w, x):
        return jnp.tanh(x @ w) / x.shape[0] + x.mean(0)

    def f(layers, x):
        return functools.reduce(lambda x, w: layer(w, x), layers, x).sum()

    layers, (rows,) = [normal(8, 8, seed=k) / 3 for k in range(32)], jax.export.symbolic_shape("n")
    program = jaxtrans.transpile(jax.grad(f), layers, jax.ShapeDtypeStruct((rows, 8), np.float32), target=target)
    assert re.sub("//.*", "", program.source).count("tanh(") <= 3  # The first and the last layer may be peeled.
    assert_close(program(layers, normal(3, 8)), jax.grad(f)(layers, normal(3, 8)), 1e-4)


def test_steps_that_only_look_alike_are_not_merged():
    def f(x):
        for step in range(12):
            x = jnp.sin(x).sum(step % 2, keepdims=True) * (x if step != 7 else x.T) + (-0.0 if step == 3 else 0.0)
        return x

    assert jaxtrans.transpile(f, normal(3, 3), target="numpy").check(normal(3, 3))


@pytest.mark.parametrize("target", PYTHON_TARGETS)
def test_library_functions_are_one_call_and_agree_on_unsorted_input(target):
    def f(x, grid):
        table = x.reshape(4, 5)
        found = jnp.searchsorted(grid, x), jnp.searchsorted(grid, x, side="right"), jnp.interp(x, grid, grid**2)
        return (
            found,
            jnp.median(table, 1),
            jnp.cov(table),
            table.var(0, ddof=1),
            table.std(),
            table.mean(1),
            jnp.diff(table, 2, 0),
        )

    program = jaxtrans.transpile(f, normal(20), normal(7), target=target)
    assert all(f"np.{name}(" in program.source for name in ("median", "cov", "var", "std", "mean", "diff"))
    x, grid = np.float32([np.nan, -0.0, 0, np.inf] * 5), np.float32([-np.inf, -1, 0, 0, 2, np.inf, np.nan])
    assert program.check() and program.check(x, grid)


def test_a_residual_of_a_scan_keeps_its_name():
    source = source_of(jax.grad(lambda x: jax.lax.scan(lambda c, _: (jnp.sin(jnp.sqrt(c)), None), x, length=5)[0]), 1.0)
    assert "row_" not in source and "= cosine_rows[i]" in source


def random_function(seed):
    """Python loops, in and around helpers, with odd steps, lags, tables and lists."""
    choose = random.Random(seed)

    def helper(layer, x, scale):
        hidden = jnp.tanh(x @ layer["w"] + layer["b"])
        return x * scale + jnp.where(jnp.arange(3) > 0, hidden, 0.5)

    def pair(layers, x, k):
        return helper(layers[k], helper(layers[k - 1], x, 0.5), 0.25) / 2

    def inner_loop(x, rows):
        for k in range(4):
            x = jnp.sin(x) * rows[k] + jnp.cos(x + k)
        return x

    steps = [
        lambda s, k: helper(s["layers"][k], s["x"], 0.9**k),
        lambda s, k: pair(s["layers"], s["x"], k),
        lambda s, k: inner_loop(s["x"], s["rows"]),
        lambda s, k: s["x"] + s["rows"][5 - k] * (0.1 * k),
        lambda s, k: jnp.sin(s["x"] - s["seen"][-2]),
        lambda s, k: s["x"].at[k % 3].add(s["seen"][0][0]),
        lambda s, k: s["x"] if k != 2 else -s["x"],
        lambda s, k: jax.lax.cond(s["x"][0] > 0, jnp.sin, lambda x: x * s["layers"][k]["b"], s["x"]),
        lambda s, k: jax.lax.scan(lambda x, row: (helper(s["layers"][k], x, 0.3) * row, None), s["x"], s["rows"][:2])[
            0
        ],
        lambda s, k: s["x"] + jax.random.normal(jax.random.fold_in(jax.random.key(1), k), (3,)) / 9,
    ]
    loops = [
        (choose.sample(steps, choose.randint(1, 3)), choose.choice([range(6), range(1, 6), range(5, -1, -1)]))
        for _ in "ab"
    ]
    keeps_all, differentiates = choose.random() < 0.4, choose.random() < 0.7

    def function(layers, rows):
        state = {"layers": layers, "rows": rows, "x": rows[0], "seen": [rows[1], rows[2]]}
        for body, counts in loops:
            for k in counts:
                for step in body:
                    state["x"] = step(state, k)
                state["seen"].append(state["x"])
        return jnp.stack(state["seen"]) if keeps_all else state["x"]

    def train(layers, rows):
        value, grads = jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))(layers, rows)
        return value, grads[1], jax.tree.map(lambda p, g: p - 0.1 * g, layers, grads[0]) if keeps_all else grads[0]

    return train if differentiates else function


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXTRANS_EXAMPLES", 16))))
def test_random_loops_and_helpers_keep_every_bit(seed, monkeypatch):
    f, args = (
        random_function(seed),
        ([{"w": normal(3, 3, seed=k), "b": normal(3, seed=k)} for k in range(6)], normal(6, 3)),
    )
    want = jaxtrans.transpile(f, *args, target="numpy", structure=False)(*args)
    assert_close(jaxtrans.transpile(f, *args, target="numpy")(*args), want, 0)
    monkeypatch.setattr("jaxtrans_cpp.CppBackend.flat_ops", 1)
    assert_close(jaxtrans.transpile(f, *args, target="cpp" if seed % 2 else "python")(*args), want, 2e-3)


def test_rows_of_one_view_may_be_used_in_any_order():
    b = Builder()

    def build(x):
        b.span = Span("model.py", 1)
        grid = b.reshape(x, (4, 3))
        *rows, total = [b.slice_axis(grid, 0, k, k + 1) for k in range(4)]
        for row in reversed(rows):
            total = b.elementwise("add", total, row)
        return [total]

    flat = b.region([Value(Type((12,), F32))], build)
    moved = _with_rows_at_their_users(flat)
    assert [op.name for op in moved.ops] == ["reshape", "slice", "slice", "add", "slice", "add", "slice", "add"]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("sizes", [(1, 2, 3, 4), (3, 3, 3, 3)])
@pytest.mark.parametrize("op", [lambda x, k: jax.lax.reduce_precision(x, 8, 2 * k), jax.lax.integer_pow])
def test_ops_with_other_attributes_stay_apart(op, sizes, target):
    def f(leaves):
        return [jnp.tanh(op(x * 0.5 + 0.1, k)) * 2 + x for k, x in enumerate(leaves, 2)]

    leaves = [normal(size, seed=seed) for seed, size in enumerate(sizes)]
    assert_close(jaxtrans.transpile(f, leaves, target=target)(leaves), f(leaves))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("mode", "indices"), [("clip", [99, 105]), ("drop", [99, -1])])
@pytest.mark.parametrize("steps", [1, 8])
def test_distinct_indices_that_land_on_one_place_do_not_add(steps, mode, indices, target):
    def f(total, indices, updates):
        for each in updates:
            total = total + jnp.zeros(100).at[indices].set(jnp.abs(each) * each, unique_indices=True, mode=mode)
        return total

    args = np.zeros(100, np.float32), np.int32(indices), [np.ones(2, np.float32)] * steps
    assert jaxtrans.transpile(f, *args, target=target)(*args)[-1] == steps

"""Weights are data: one file holds them all, and the source does not depend on them."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agreement import TARGETS, assert_close, normal

import jaxtrans
from jaxtrans.weights_file import WeightsFile

ALL_TARGETS = [*TARGETS, pytest.param("torch", marks=pytest.mark.torch)]
X = normal(2, 130)
FILLS = {
    "zeros": lambda shape, seed: np.zeros(shape),
    "ones": lambda shape, seed: np.ones(shape),
    "steps": lambda shape, seed: np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5,
    "same": lambda shape, seed: abs(normal(*shape)),
    "random": lambda shape, seed: abs(normal(*shape, seed=seed)) / 4,
}


def checkpoint(fills, array=jnp.asarray):
    fills, seeds = iter(fills), iter(range(1, 99))

    def leaf(*shape, dtype=np.float32):
        return array(np.array(FILLS[next(fills)](shape, next(seeds)), dtype))

    layers = [{"w": leaf(8, 8), "b": leaf(8), "variance": leaf(8)} for _ in range(3)]
    return {"layers": layers, "embed": leaf(130, 130), "gain": leaf(), "order": leaf(8, dtype=np.int32), "c": leaf(2)}


def network(params):
    def block(layer, x):
        return jnp.tanh((x @ layer["w"].T + layer["b"][None]) / np.sqrt(np.asarray(layer["variance"]) + np.float32(1)))

    def net(x):
        x = (x @ params["embed"])[:, params["order"]] / 100
        for layer in params["layers"]:
            x = block(layer, x)
        return x * params["gain"], params["c"]

    return net


def trained(seed=0, **options):
    return jax.tree.map(lambda x: x + seed, checkpoint(["random"] * 13, **options))


def weights_of(main):
    return main.with_suffix(".weights" if main.suffix == ".cpp" else ".safetensors")


def save(function, folder, target="numpy", name="net", **options):
    return jaxtrans.transpile(function, X, target=target, name=name, **options).save(folder, example=False)


def result_of(main):
    return jax.tree.map(np.asarray, jaxtrans.load(main)(X))


@pytest.mark.parametrize("target", [*TARGETS, "torch"])
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(list(FILLS)), min_size=13, max_size=13), st.booleans(), st.booleans())
def test_the_source_does_not_depend_on_the_checkpoint(target, fills, is_numpy, stabilize):
    def source(params):
        net = network(params)
        gradient = jax.value_and_grad(lambda x: net(x)[0].sum())
        return jaxtrans.transpile(gradient, X, target=target, stabilize=stabilize).source

    array = np.asarray if is_numpy else jnp.asarray
    assert source(checkpoint(fills, array)) == source(checkpoint(["random"] * 13, array))


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_a_trained_file_replaces_a_fresh_one(tmp_path, target):
    fresh = save(network(checkpoint(["zeros"] * 13, np.asarray)), tmp_path / "fresh", target)
    net = network(checkpoint(["random"] * 13, np.asarray))
    shutil.copy(weights_of(save(net, tmp_path / "trained", target)), weights_of(fresh))
    assert_close(result_of(fresh), jax.jit(net)(X))


@pytest.mark.parametrize("target", ["numpy", "cpp"])
@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_each_array_is_stored_under_its_own_name(tmp_path, target, array):
    params = checkpoint(["zeros", "ones"] * 7, array)
    stored = safetensors.numpy.load_file(weights_of(save(network(params), tmp_path, target)))
    for path, leaf in jax.tree.leaves_with_path(params):
        name = "params/" + jax.tree_util.keystr(path, simple=True, separator="/")
        # NumPy takes the root of the variance, so that is what the file holds.
        assert name.endswith("variance") or stored[name].tolist() == leaf.tolist()


def test_arrays_that_jax_narrows_keep_their_names(tmp_path):
    table, order = np.zeros((130, 130)), np.zeros(8, np.int64)
    stored = safetensors.numpy.load_file(weights_of(save(lambda x: (x @ table)[:, order], tmp_path)))
    assert (stored["table"].dtype, stored["order"].dtype) == (np.float32, np.int32)


@pytest.mark.parametrize("target", ["numpy", "cpp"])
def test_files_from_the_safetensors_library(tmp_path, target):
    w, b = normal(130, 130), normal(130)
    main = save(lambda x: x @ w + b, tmp_path, target)
    arrays = {"w": 2 * w, "b": -b, "another": np.ones(3, np.int8)}
    safetensors.numpy.save_file(arrays, weights_of(main), metadata={"note": '"b":{"dtype":"F32"'})
    assert_close(result_of(main), X @ (2 * w) - b, 1e-4)
    for wrong in ({"w": w}, {"w": w, "b": b[None]}, {"w": w, "b": b.view(np.int32)}, {"w": w, "ab": b}):
        safetensors.numpy.save_file(wrong, weights_of(main))
        with pytest.raises(jaxtrans.TranspileError, match=r"another model's.* no F32\[130\] called b"):
            jaxtrans.load(main)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_a_truncated_file_is_refused(tmp_path, target):
    w, b = normal(130, 130), normal(130)
    main = save(lambda x: x @ w + b, tmp_path, target)
    whole = weights_of(main).read_bytes()
    for damaged in (whole[:-1], whole[:1000], whole[:20], whole[:8], b"", w.tobytes()):
        weights_of(main).write_bytes(damaged)
        with pytest.raises(jaxtrans.TranspileError, match=r"truncated|not a safetensors file"):
            jaxtrans.load(main)


def test_tied_weights_do_not_pass_for_separate_ones(tmp_path):
    def model(layers):
        return lambda x: x @ layers[0] @ layers[1]

    tied = save(model([normal(130, 130)] * 2), tmp_path / "tied")
    shutil.copy(weights_of(save(model(list(normal(2, 130, 130))), tmp_path / "separate")), weights_of(tied))
    with pytest.raises(jaxtrans.TranspileError, match="another model's"):
        jaxtrans.load(tied)


def test_what_a_pass_has_seen_cannot_be_replaced(tmp_path):
    old, new = (save(network(trained(k)), tmp_path / str(k), passes=[lambda module: module]) for k in (0, 1))
    shutil.copy(weights_of(new), weights_of(old))
    with pytest.raises(jaxtrans.TranspileError, match="another model's"):
        jaxtrans.load(old)


@pytest.mark.parametrize("target", ["numpy", "cpp"])
def test_a_jaxpr_has_weights_without_names(tmp_path, target):
    fresh, new = (jax.make_jaxpr(network(params))(X) for params in (checkpoint(["ones"] * 13), trained()))
    main = save(fresh, tmp_path / "fresh", target)
    shutil.copy(weights_of(save(new, tmp_path / "new", target)), weights_of(main))
    assert_close(result_of(main), network(trained())(X))


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_weights_of_every_kind(target):
    kinds = ["bool", "int8", "uint32", "float16", "bfloat16", "complex64", "complex128", "float64"]
    with jax.enable_x64(True):
        table = {f'é "{kind}"/\\': jnp.arange(3).astype(kind) for kind in kinds}
        scalars, large = (
            [jnp.ones((), kind) for kind in ("bfloat16", "complex128", "int32")],
            jnp.asarray(normal(17000)),
        )

        def function(index):
            total = jax.lax.fori_loop(0, index, lambda _, total: total + 1, scalars[2])
            return [x[index] for x in (*table.values(), large)], scalars, total

        program = jaxtrans.transpile(function, 2, target=target)
        for _ in range(2):
            assert_close(program(2), jax.jit(function)(2), 0)


@pytest.mark.parametrize("target", ["numpy", "cpp", pytest.param("torch", marks=pytest.mark.torch)])
def test_no_call_changes_a_weight(target):
    table = normal(17000)
    want = table.copy()
    program = jaxtrans.transpile(lambda x: (jnp.asarray(table).at[3].add(x), table, table[None]), 1.0, target=target)
    table[:] = 0
    for _ in range(2):
        changed, same, view = map(np.asarray, program(1.0))
        assert changed[3] == want[3] + 1 and same.tolist() == view[0].tolist() == want.tolist()
        same[:] = view[:] = 7


def test_a_small_program_needs_no_file(tmp_path):
    small = normal(130)
    main = save(lambda x: x * small + np.zeros((300, 1, 1)), tmp_path, "cpp")
    assert not weights_of(main).exists()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.text("aé/. ", min_size=1), st.tuples(st.sampled_from("?bHfdF"), st.integers(0, 33))))
def test_any_file_is_aligned_and_is_read_by_the_library(types):
    arrays = {name: np.arange(size).astype(code) for name, (code, size) in types.items()}
    data = bytes(WeightsFile(arrays))
    assert_close(safetensors.numpy.load(data), arrays, 0)
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert all((start + header[name]["data_offsets"][0]) % x.itemsize == 0 for name, x in arrays.items())


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.sets(st.sampled_from(["a0", "a1", "a2", "a3", "a03", "a5", "a0_1", "a1_1", "a2_1", "a1_0", "b"]), min_size=4))
def test_numbered_names_share_a_line_and_are_all_read(names):
    params = {name: normal(99, seed=seed) for seed, name in enumerate(sorted(names))}

    def f(x):
        return [x * params[name] for name in params]

    program = jaxtrans.transpile(f, normal(99), target="numpy")
    assert_close(program(normal(99)), f(normal(99)))
    assert "{0.." in program.source or not {"a0", "a1", "a2"} <= names


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("width", [130, 90])
def test_closures_of_one_function_keep_their_own_weights(target, width):
    def linear(before, after, seed):
        weights = jnp.asarray(normal(before, after, seed=seed) / 11)
        return lambda x: jnp.tanh(x @ weights)

    first, second, third = linear(130, 130, 1), linear(130, width, 2), linear(width, 130, 3)

    def net(x):
        return third(second(first(x)))

    assert_close(jaxtrans.transpile(net, X, target=target)(X), net(X), 1e-4, 1e-4)

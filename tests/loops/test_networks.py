"""Products and convolutions on the runtime's kernels, with weights that are prepared or not.

JAXTRANS_SEEDS=0:1000 makes the random networks a long run.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.agreement import assert_close, assert_close_in_norm, normal
from support.cpp import run_sanitized, use_machine
from support.random_networks import RandomNetwork

import jaxtrans
from jaxtrans_cpp import CppBackend

LONG_RUN = os.environ.get("JAXTRANS_SEEDS")
SEEDS = range(*map(int, LONG_RUN.split(":"))) if LONG_RUN else range(1, 15)


def cpp(function, *arguments):
    return jaxtrans.transpile(function, *arguments, target="cpp", name="subject")


def own_code(program):
    return program.source.rpartition("#endif  // JAXTRANS_")[2]


def conv(x, kernel, stride=1, **options):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout, **options)


@pytest.mark.parametrize("seed", [*SEEDS, *([] if LONG_RUN else [pytest.param(20, marks=pytest.mark.slow)])])
def test_random_network(seed, monkeypatch, tmp_path):
    monkeypatch.setattr(CppBackend, "stores_weights", lambda self, sizes: True)
    monkeypatch.setattr(CppBackend, "flat_ops", 0 if seed % 3 else CppBackend.flat_ops)
    with jax.enable_x64(RandomNetwork(seed).dtype == "float64"):
        network = RandomNetwork(seed)
        use_machine(network, seed, monkeypatch)
        program, want = cpp(network.function, *network.types), jax.jit(network.function)(*network.arguments)
        assert_close(program(*network.arguments), want, 0, 0)
        if seed % 20 == 0:
            # The weights are not prepared here, and the vectors have another width.
            width = f"-DJAXTRANS_VECTOR_BYTES={[0, 64, 16][seed // 20 % 3]}"
            got = run_sanitized(program, network.arguments, want, tmp_path, network.sizes, flags=[width, "-Wno-psabi"])
            assert_close(got, want, 0, 0)
    if seed % 50 == 0:
        jax.clear_caches()


KERNEL = normal(3, 3, 131, 41, seed=1) / 34


@pytest.fixture(scope="module", params=[48, 131])
def winograd(request):
    """A program, its function, and images."""
    kernel, x = KERNEL[:, :, : request.param].copy(), normal(2, 21, 18, request.param)

    def layer(x):
        return conv(x, kernel)

    program = cpp(layer, x)
    assert f"jt::winograd_convolve({2 if request.param == 48 else 4}," in own_code(program)
    return program, layer, x


def test_winograd_is_within_the_tolerance_of_the_check(winograd):
    program, layer, x = winograd
    assert_close_in_norm(program(x), layer(x), 3e-6)
    assert program.check().status == "agrees"


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1e6, 1e30])
def test_winograd_keeps_an_outlier_to_its_own_windows(winograd, outlier):
    program, layer, x = *winograd[:2], winograd[2].copy()
    x[1, 9, 6, 5] = outlier
    got, want = np.array(program(x)), np.array(layer(x))
    assert_close_in_norm(got, want, 3e-6)
    got[1, 8:11, 5:8] = want[1, 8:11, 5:8] = 0
    assert_close(got, want, 1e-5)


def test_winograd_gives_exact_zeros_and_ties_where_the_image_is_flat(winograd):
    program, x = winograd[0], winograd[2].copy()
    x[0, 3:10, 2:9], x[1, 3:13, 2:13] = 0, x[0, 0, 0]
    y = program(x)
    assert not y[0, 4:9, 3:8].any() and (y[1, 4:12, 3:12] == y[1, 4, 3]).all()


@pytest.mark.parametrize("change", [np.round, lambda k: np.where(k > 3.5, np.inf, k)])
def test_whole_or_infinite_weights_are_convolved_directly(change):
    x, kernel = np.round(normal(2, 30, 30, 32)), change(normal(3, 3, 32, 32, seed=2) * 1.1)
    program = cpp(conv, x, kernel)
    assert "jt::winograd_kernel(" in own_code(program)
    assert_close_in_norm(program(x, kernel), conv(x, kernel), 0 if change is np.round else 1e-6)


def test_the_highest_precision_is_direct():
    assert "winograd" not in own_code(cpp(lambda x: conv(x, KERNEL, precision="highest"), normal(2, 21, 18, 131)))


def test_a_network_with_its_channels_first_is_transposed_only_at_its_ends():
    kernels = [normal(40, 40, 3, 3, seed=k) / 20 for k in range(2)]

    def network(x):
        for k, kernel in enumerate(kernels):
            x = jnp.tanh(lax.conv(x, kernel, (k + 1, k + 1), "SAME") + kernel[:, :1, 0, :1])
        return x

    x = normal(1, 40, 30, 30)
    program = cpp(network, x)
    assert_close(program(x), network(x), 1e-4)
    assert own_code(program).count("+ 900 * ") + own_code(program).count("[900 * ") == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("rows", [1, 50])
def test_narrow_weights_are_never_widened_in_memory(dtype, rows, lowered):
    weights, x = jnp.asarray(normal(300, 500) * 9, dtype), normal(rows, 300, seed=1)

    def layer(x, weights=weights):
        return x @ weights.astype(x.dtype)

    for arguments in (x,), (x, weights):
        program = lowered(layer, *arguments)
        assert program.main.workspace_bytes == 0 and all(b.dtype.name == dtype for b in program.constants)
        assert_close_in_norm(cpp(layer, *arguments)(*arguments), layer(x), 1e-5)


@pytest.mark.parametrize("size", [1e36, 1e-25])
def test_a_sum_that_is_scaled_afterwards_has_the_range_of_its_terms(size):
    weights, scales = jnp.asarray(normal(300, 70) * 40, "int8"), jnp.asarray(abs(normal(70, seed=2)) * 1e-4)
    x = normal(9, 300, seed=1) * np.float32(size)

    def layer(x):
        return x @ (weights.astype(x.dtype) * scales)

    program = cpp(layer, x)
    assert "matmul_packed" in own_code(program)
    assert_close_in_norm(program(x) / np.float32(size), layer(x) / np.float32(size), 1e-5)


def test_what_follows_from_weights_is_not_part_of_a_call(lowered):
    base, down, up, variance = normal(200, 200), normal(200, 4, seed=1), normal(4, 200, seed=2), abs(normal(200)) + 1
    base, down, up, variance = map(jnp.asarray, (base, down, up, variance))

    def adapted(x):
        return (x @ (base + down @ up)) * lax.rsqrt(variance)

    x = normal(3, 200)
    program = lowered(adapted, x)
    assert [y.size for y in program.derivation.outputs] in ([40_000, 200], [200, 40_000])
    assert program.main.work < 2 * x.size * 200
    assert_close_in_norm(cpp(adapted, x)(x), adapted(x), 1e-5)


@pytest.mark.parametrize("length", [1, 63, 700, 2049])
def test_attention_of_a_symbolic_length_runs_in_tiles(length, lowered):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T / 4) @ v

    types = [jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), 16), np.float32)] * 3
    workspace = lowered(attention, *types).main.workspace_bytes
    assert jaxtrans.ir.dims.substitute(workspace, {"n": 100_000}) < 2000 * 100_000
    arguments = [normal(length, 16, seed=k) for k in range(3)]
    assert_close(cpp(attention, *types)(*arguments), attention(*arguments), 1e-4)

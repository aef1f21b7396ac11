"""Programs that use every header of the runtime between them, and that a GPU's thread can run too."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxtrans
from support.agreement import normal

KERNELS = [normal(3, 3, 32, 32, seed=1) / 17, normal(3, 3, 1, 32, seed=2) / 3, normal(3, 3, 32, 8, seed=3) / 17]
HEAD = jnp.asarray(normal(512, 40, seed=4) / 22, jnp.bfloat16)
# The C library has these names too.
time, y1 = np.linspace(0, 1, 70, dtype=np.float32) ** 2, normal(70, seed=5)


def network(images):
    for kernel, stride in zip(KERNELS, (1, 1, 2)):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 32 // kernel.shape[2]}
        images = jax.nn.relu(lax.conv_general_dilated(images, kernel, (stride, stride), "SAME", **options))
    return jax.nn.softmax(images.reshape(-1, 512) @ HEAD.astype(jnp.float32))


def factorizations(matrix, many):
    symmetric = matrix @ matrix.T + jnp.eye(len(matrix))
    spectra = jnp.linalg.eigvalsh(symmetric), jnp.linalg.svd(matrix, compute_uv=False)
    return spectra, jnp.linalg.cholesky(symmetric), jnp.linalg.inv(many + 6 * jnp.eye(5))


def signals(x):
    waves = jnp.sin(x * 300 + time) * jnp.exp(y1) + lax.erf(x) + jnp.arctan2(x, y1)
    return jnp.tanh(jnp.fft.fft(waves[0]) / 50), jnp.sort(x[:3]), waves.sum(0), x.astype(jnp.float16)[1]


def integers(key, counts):
    def halve(state):
        return state[0] // 2, state[1] + 1

    steps = jax.vmap(lambda n: lax.while_loop(lambda state: state[0] > 0, halve, (n, 0))[1])(counts)
    return jax.random.bits(key, (9,)), steps, lax.clz(counts), lax.population_count(counts)


def guarded(x):
    return lax.map(lambda row: jnp.cos(equinox.error_if(row, row[0] > 1e30, "too large")).sum(), x)


def printing(x):
    jax.debug.print("x is {}", x)
    return x + 1


def save_sample(folder, device=False):
    """Gives the programs' names."""
    cases = [
        (network, normal(2, 16, 16, 32)),
        (factorizations, normal(40, 40) / 6, normal(64, 5, 5)),
        (signals, normal(900, 70)),
        (integers, jax.random.PRNGKey(1), np.arange(50, dtype=np.int32) * 977),
        (guarded, normal(300, 200)),
        *([] if device else [(printing, normal(3))]),
    ]
    for function, *arguments in cases:
        jaxtrans.transpile(function, *arguments, target="cpp", options={"device": device}).save(folder)
    if not device:
        jaxtrans.transpile(jnp.cumprod, normal(5), target="cpp", name="solver", options={"casadi": True}).save(folder)
    return sorted(path.stem for path in folder.glob("programs/*.cmake"))

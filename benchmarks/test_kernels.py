"""The cpp target beside jax.jit, on small functions, loops, large arrays, sorts and products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contenders import measure, normal
from jax import lax


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


def rotate(quaternion, vector):
    twice = 2 * jnp.cross(quaternion[1:], vector)
    return vector + quaternion[0] * twice + jnp.cross(quaternion[1:], twice)


def regulator(gains, start):
    """The cost of balancing a pendulum for 2,000 steps."""

    def step(state, _):
        torque = jnp.tanh(-gains @ state)
        speed = state[1] + 0.005 * (jnp.sin(state[0]) + 3 * torque)
        return jnp.stack([state[0] + 0.005 * speed, speed]), state @ state + 0.1 * torque**2

    return lax.scan(step, start, length=2000)[1].sum()


def riccati(a, b):
    def step(_, cost):
        gain = jnp.linalg.solve(jnp.eye(2) + b.T @ cost @ b, b.T @ cost @ a)
        return jnp.eye(4) + a.T @ cost @ (a - b @ gain)

    return lax.fori_loop(0, 500, step, jnp.eye(4))


def forward_algorithm(transition, emissions):
    def step(belief, emission):
        return jax.nn.logsumexp(belief[:, None] + transition, axis=0) + emission, None

    return lax.scan(step, emissions[0], emissions[1:])[0]


def layer_norm(x, scale):
    centered = x - x.mean(-1, keepdims=True)
    return scale * centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-5)


def wave(height):
    def step(_, state):
        before, now = state
        around = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2]
        return now, 2 * now - before + jnp.pad(0.2 * (around - 4 * now[1:-1, 1:-1]), 1)

    return lax.fori_loop(0, 50, step, (height, height))[1]


def attention(q, k, v):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 8) @ v


def classifier_loss(weights, x):
    return jnp.mean(jax.nn.logsumexp(jax.nn.relu(x @ weights[0]) @ weights[1], axis=1))


KERNELS = {
    "small: softplus gradient": lambda: (jax.grad(softplus), (1.5,)),
    "small: rotation Jacobian": lambda: (jax.jacrev(rotate), (normal(4), normal(3))),
    "loop: controller gradient": lambda: (jax.grad(regulator), (np.float32([3, 1]), np.float32([0.3, 0]))),
    "loop: Riccati iteration": lambda: (riccati, (normal(4, 4) / 3, normal(4, 2))),
    "loop: hidden Markov model": lambda: (forward_algorithm, (normal(8, 8), normal(1000, 8))),
    "array: softplus gradient": lambda: (jax.vmap(jax.grad(softplus)), (normal(1_000_000),)),
    "array: GELU gradient": lambda: (jax.vmap(jax.grad(jax.nn.gelu)), (normal(1_000_000),)),
    "array: layer norm": lambda: (layer_norm, (normal(2048, 512), normal(512))),
    "array: wave equation": lambda: (wave, (normal(400, 400),)),
    "sort: median": lambda: (jnp.median, (normal(300_001),)),
    "sort: ranks": lambda: (jnp.argsort, (normal(100, 2000),)),
    "dense: attention": lambda: (attention, tuple(normal(8, 256, 64, seed=k) for k in range(3))),
    "dense: classifier gradient": lambda: (
        jax.grad(classifier_loss),
        ([normal(784, 512) / 28, normal(512, 10) / 22], normal(256, 784)),
    ),
}


@pytest.mark.parametrize("contender", ["jit", "cpp"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel(benchmark, kernel, contender):
    function, args = KERNELS[kernel]()
    measure(benchmark, kernel, contender, function, args, jax.jit(function)(*args))

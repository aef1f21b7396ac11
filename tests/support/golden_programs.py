"""The programs whose output is kept in golden/."""

import jax
import jax.numpy as jnp
from jax import lax


def softplus(x):
    return jnp.log(1 + jnp.exp(x))


def bond_energy(a, b, rest, stiffness):
    offset = a - b
    distance = jnp.sqrt(offset @ offset)
    stretch = distance - rest
    return 0.5 * stiffness * stretch**2


def loss(layers, x, y):
    for layer in layers:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    error = x - y
    return jnp.mean(error**2)


def train(layers, x, y):
    value, grads = jax.value_and_grad(loss)(layers, x, y)
    return jax.tree.map(lambda weight, grad: weight - 0.1 * grad, layers, grads), value


def smooth(readings, rate):
    def step(level, reading):
        level = level + rate * (reading - level)
        return level, level

    return lax.scan(step, readings[0], readings)[1]


def newton_root(a):
    guess = lax.cond(a > 1, lambda: a / 2, lambda: jnp.float32(1))
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, guess)


def diffuse(heat, source):
    def step(_, heat):
        bend = heat[:-2] - 2 * heat[1:-1] + heat[2:]
        return heat.at[1:-1].add(0.25 * bend).at[source].add(1.0)

    return lax.fori_loop(0, 100, step, heat)


@jax.jit
def normalize(x):
    centered = x - x.mean(axis=1, keepdims=True)
    return centered / jnp.sqrt((centered**2).sum(axis=1, keepdims=True))


def noisy_fit(key, design, target):
    noise = jax.random.normal(key, target.shape)
    design = jax.nn.relu(normalize(design))
    return jnp.linalg.solve(design.T @ design, design.T @ normalize(target + noise))


def turn(q):
    outer = 2 * q[:, None] * q / (q @ q)
    return jnp.array(
        [
            [1 - outer[2, 2] - outer[3, 3], outer[1, 2] - outer[0, 3], outer[1, 3] + outer[0, 2]],
            [outer[1, 2] + outer[0, 3], 1 - outer[1, 1] - outer[3, 3], outer[2, 3] - outer[0, 1]],
            [outer[1, 3] - outer[0, 2], outer[2, 3] + outer[0, 1], 1 - outer[1, 1] - outer[2, 2]],
        ]
    )


def misfit(q, points, targets):
    error = points @ turn(q).T - targets
    return jnp.sum(error**2)


def poisson_residual(u, source):
    error = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1] - source
    return jnp.sum(error**2)


def lorenz(state, rho):
    x, y, z = state
    return jnp.array([10 * (y - x), x * (rho - z) - y, x * y - 8 / 3 * z])


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


LAYERS = [{"w": f32(32, 32), "b": f32(32)}] * 3

PROGRAMS = {
    "softplus": (jax.grad(softplus), [f32()], ["python", "cpp"]),
    "bond": (jax.value_and_grad(bond_energy), [f32(3), f32(3), f32(), f32()], ["numpy", "cpp"]),
    "train": (train, [LAYERS, f32(16, 32), f32(16, 32)], ["numpy"]),
    "smooth": (smooth, [f32(100), f32()], ["python", "numpy", "cpp"]),
    "newton": (newton_root, [f32()], ["python", "numpy", "cpp"]),
    "diffuse": (diffuse, [f32(500), 3], ["python", "numpy"]),
    "fit": (noisy_fit, [jax.random.key(0), f32(8, 3), f32(8, 3)], ["python"]),
    "rotation": (jax.grad(misfit), [f32(4), f32(20, 3), f32(20, 3)], ["numpy"]),
    "stencil": (jax.grad(poisson_residual), [f32(66, 66), f32(64, 64)], ["python", "numpy"]),
    "lorenz": (jax.jacfwd(lorenz), [f32(3), f32()], ["numpy", "cpp"]),
}

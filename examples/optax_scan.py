"""Fits an oscillator with Optax. One line swaps its slow scan for compiled C++, and the loop stays as it is."""

import time

import jax
import jax.numpy as jnp
import optax

import jaxtrans

TRUE = {"stiffness": 4.0, "damping": 0.3}
GUESS = {"stiffness": 3.5, "damping": 0.6}


def simulate(parameters):
    """The positions of a damped Duffing oscillator, by 2,000 Runge-Kutta steps."""

    def slope(state):
        position, speed = state
        force = -parameters["stiffness"] * position - position**3 - parameters["damping"] * speed
        return jnp.stack([speed, force])

    def step(state, _, h=0.005):
        k1 = slope(state)
        k2 = slope(state + h / 2 * k1)
        k3 = slope(state + h / 2 * k2)
        k4 = slope(state + h * k3)
        return state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), state[0]

    return jax.lax.scan(step, jnp.array([1.0, 0.0]), length=2000)[1]


def fit(simulate, observed, steps=300):
    """The fitted parameters, and the seconds that the steps took after compiling."""
    optimizer = optax.adam(0.02)

    @jax.jit
    def update(parameters, state):
        gradient = jax.grad(lambda parameters: jnp.mean((simulate(parameters) - observed) ** 2))(parameters)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state

    parameters = jax.tree.map(jnp.float32, GUESS)
    parameters, state = jax.block_until_ready(update(parameters, optimizer.init(parameters)))
    start = time.perf_counter()
    for _ in range(steps):
        parameters, state = update(parameters, state)
    return jax.tree.map(float, parameters), time.perf_counter() - start


def main():
    fast_simulate = jaxtrans.transpile(simulate, GUESS, target="cpp").as_jax()
    observed = simulate(TRUE)
    return {"jax": fit(simulate, observed), "jaxtrans": fit(fast_simulate, observed)}


if __name__ == "__main__":
    for name, (found, seconds) in main().items():
        print(f"{name:9} {seconds:.3f} s  stiffness {found['stiffness']:.4f}  damping {found['damping']:.4f}")

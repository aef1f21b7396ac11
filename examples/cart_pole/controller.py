"""A cart-pole, and a controller that plans ahead with JAX's derivatives. Run it to save both for index.html.

python controller.py && emcmake cmake -S out -B build && cmake --build build && python -m http.server
"""

import jax
import jax.numpy as jnp

import jaxtrans

CART_MASS, POLE_MASS, POLE_LENGTH, GRAVITY, MOST_FORCE = 1.0, 0.2, 0.8, 9.81, 25.0
TICK, PLAN_STEP, HORIZON = 0.02, 0.05, 30


def slope(state, force):
    """The state is the cart's position, the pole's angle from upright, and their speeds."""
    _, angle, speed, spin = state
    sine, cosine = jnp.sin(angle), jnp.cos(angle)
    push = force + POLE_MASS * sine * (POLE_LENGTH * spin**2 - GRAVITY * cosine)
    acceleration = push / (CART_MASS + POLE_MASS * sine**2)
    return jnp.stack([speed, spin, acceleration, (GRAVITY * sine - acceleration * cosine) / POLE_LENGTH])


def advance(state, force, seconds=TICK):
    return state + seconds * slope(state + seconds / 2 * slope(state, force), force)


def force_of(command):
    return MOST_FORCE * jnp.tanh(command)


def residuals(plan, state, target):
    """The sum of their squares is the plan's cost."""

    def step(state, command):
        position, angle, speed, spin = state = advance(state, force_of(command), PLAN_STEP)
        # A far target must not be worth dropping the pole.
        offset = jnp.arcsinh(position - target)
        return state, jnp.stack([offset, 5 * jnp.sin(angle / 2), 0.3 * speed, 0.2 * spin, command])

    return jax.lax.scan(step, state, plan)[1].ravel()


def control(state, target, plan):
    """Improves the plan by a few steps of Gauss and Newton's method, and gives its first force."""

    def improve(_, plan):
        errors, jacobian = residuals(plan, state, target), jax.jacfwd(residuals)(plan, state, target)
        direction = jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ errors)
        candidates = plan - jnp.array([0, 0.03, 0.1, 0.3, 1])[:, None] * direction
        costs = jax.vmap(lambda candidate: jnp.sum(residuals(candidate, state, target) ** 2))(candidates)
        return jnp.nan_to_num(candidates[jnp.nanargmin(costs)])

    plan = jax.lax.fori_loop(0, 5, improve, plan)
    return {"force": force_of(plan[0]), "plan": plan}


if __name__ == "__main__":
    tilted = jnp.array([0.0, 0.1, 0.0, 0.0])
    jaxtrans.transpile(lambda state, force: advance(state, force), tilted, 0.0, target="cpp", name="advance").save(
        "out"
    )
    jaxtrans.transpile(control, tilted, 0.0, jnp.zeros(HORIZON), target="cpp").save("out")

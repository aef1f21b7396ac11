"""The JAX functions that the programs in this folder call."""

import jax
import jax.numpy as jnp

TIME_STEP = 0.05
MOST_TORQUE = 6.0


def misfit(curve, points):
    """The mean squared error of `height * exp(-rate * t)` at points (t, y)."""
    height, rate = curve
    errors = height * jnp.exp(-rate * points[:, 0]) - points[:, 1]
    return jnp.mean(errors**2)


def cost(torques, state):
    """How far an inverted pendulum strays from upright, and how much torque that takes."""

    def advance(state, torque):
        angle, speed = state
        speed += TIME_STEP * (9.81 * jnp.sin(angle) + torque)
        angle += TIME_STEP * speed
        return jnp.stack([angle, speed]), angle**2 + 0.1 * speed**2 + 1e-3 * torque**2

    return jax.lax.scan(advance, state, torques)[1].sum()


def controller(plan, state):
    """Model-predictive control: the torque to apply now, and the plan to start from at the next step."""

    def improve(_, plan):
        return jnp.clip(plan - 2.0 * jax.grad(cost)(plan, state), -MOST_TORQUE, MOST_TORQUE)

    plan = jax.lax.fori_loop(0, 20, improve, plan)
    torque, next_plan = plan[0], jnp.append(plan[1:], 0.0)
    return torque, next_plan

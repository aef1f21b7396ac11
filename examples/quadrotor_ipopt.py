"""Flies a quadrotor to a target with IPOPT. Every function and derivative comes from one library that jaxtrans writes.

Run it as `python examples/quadrotor_ipopt.py [STAGES]`. It needs CasADi, whose wheel has IPOPT, and g++.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import casadi
import jax
import jax.numpy as jnp
import numpy as np

import jaxtrans

STATES, ROTORS, SECONDS_PER_STAGE = 13, 4, 0.1
MASS, GRAVITY, ARM, YAW_PER_THRUST, INERTIA = 0.9, 9.81, 0.15, 0.015, (0.008, 0.009, 0.015)
# A stage is position, velocity, attitude quaternion, body rates, and the thrust of each rotor.
HOVER = np.array([0] * 6 + [1] + [0] * 6 + [MASS * GRAVITY / ROTORS] * ROTORS)
TARGET = HOVER + np.pad([1.0, -0.5, 0.8], (0, len(HOVER) - 3))
WEIGHTS = np.array([4.0] * 3 + [0.5] * 3 + [1.0] * 4 + [0.1] * 3 + [0.2] * ROTORS)
QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}


def rates(state, u, stack):
    """`stack` is that of JAX or of CasADi, so that both can differentiate the same model."""
    w, x, y, z, p, q, r = (state[k] for k in range(6, STATES))
    lift = (u[0] + u[1] + u[2] + u[3]) / MASS
    up = 2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)
    turning = -x * p - y * q - z * r, w * p + y * r - z * q, w * q + z * p - x * r, w * r + x * q - y * p
    torques = ARM * (u[1] - u[3]), ARM * (u[2] - u[0]), YAW_PER_THRUST * (u[0] - u[1] + u[2] - u[3])
    spins = [(INERTIA[k - 2] - INERTIA[k - 1]) * pair for k, pair in enumerate((q * r, r * p, p * q))]
    return stack(
        [state[3], state[4], state[5], lift * up[0], lift * up[1], lift * up[2] - GRAVITY]
        + [0.5 * part for part in turning]
        + [(torque + spin) / inertia for torque, spin, inertia in zip(torques, spins, INERTIA)]
    )


def advance(stage, stack=jnp.stack):
    """One step of the midpoint rule."""
    state, u = stage[:STATES], stage[STATES:]
    return state + SECONDS_PER_STAGE * rates(state + SECONDS_PER_STAGE / 2 * rates(state, u, stack), u, stack)


def cost(plan):
    return jnp.sum(WEIGHTS * (plan.reshape(-1, len(HOVER)) - TARGET) ** 2)


def defects(plan):
    stages = plan.reshape(-1, len(HOVER))
    return (jax.vmap(advance)(stages[:-1]) - stages[1:, :STATES]).ravel()


def lagrangian(plan, cost_weight, multipliers):
    return cost_weight * cost(plan) + multipliers @ defects(plan)


def build_library(folder, stages):
    plan, multipliers = np.tile(HOVER, stages), np.zeros((stages - 1) * STATES)
    functions = {
        "cost": (cost, plan),
        "gradient": (jax.grad(cost), plan),
        "defects": (defects, plan),
        "jacobian": (jaxtrans.sparse.jacobian(defects, plan), plan),
        "hessian": (jaxtrans.sparse.hessian(lagrangian, plan, 1.0, multipliers, lower=True), plan, 1.0, multipliers),
    }
    sources = [
        jaxtrans.transpile(*call, target="cpp", name=name, options={"casadi": True}).save(folder / f"{name}.cpp")
        for name, call in functions.items()
    ]
    library = str(folder / "quadrotor.so")
    subprocess.run(["g++", "-std=c++17", "-O2", "-shared", "-fPIC", *sources, "-o", library], check=True)
    return {name: casadi.external(name, library) for name in functions}


def solver_of(library):
    plan, none = casadi.MX.sym("plan", library["cost"].size1_in(0)), casadi.MX.sym("none", 0)
    weight, multipliers = casadi.MX.sym("weight"), casadi.MX.sym("multipliers", library["defects"].size1_out(0))
    f, g = library["cost"](plan), library["defects"](plan)
    upper = library["hessian"](plan, weight, multipliers).T
    derivatives = {
        "grad_f": casadi.Function("grad_f", [plan, none], [f, library["gradient"](plan)]),
        "jac_g": casadi.Function("jac_g", [plan, none], [g, library["jacobian"](plan)]),
        "hess_lag": casadi.Function("hess_lag", [plan, none, weight, multipliers], [upper]),
    }
    options = {**QUIET, **derivatives, "calc_lam_p": False, "no_nlp_grad": True}
    return casadi.nlpsol("ours", "ipopt", {"x": plan, "f": f, "g": g}, options)


def casadis_own_solver(stages):
    plan = casadi.SX.sym("plan", len(HOVER), stages)
    f = sum(casadi.dot(WEIGHTS, (plan[:, k] - TARGET) ** 2) for k in range(stages))
    g = casadi.vcat([advance(plan[:, k], casadi.vcat) - plan[:STATES, k + 1] for k in range(stages - 1)])
    return casadi.nlpsol("theirs", "ipopt", {"x": casadi.vec(plan), "f": f, "g": g}, QUIET)


def solve(solver, stages):
    low, high = np.full((2, stages, len(HOVER)), [[[-np.inf]], [[np.inf]]])
    low[:, STATES:], high[:, STATES:] = 0, 2 * HOVER[STATES:]
    low[0, :STATES] = high[0, :STATES] = HOVER[:STATES]
    found = solver(x0=np.tile(HOVER, stages), lbx=low.ravel(), ubx=high.ravel(), lbg=0, ubg=0)
    status, steps = solver.stats()["return_status"], solver.stats()["iter_count"]
    print(f"{solver.name()}: {status} in {steps} iterations, cost {float(found['f']):.8f}")
    return np.array(found["x"]).reshape(stages, -1)


def main(stages=20):
    with tempfile.TemporaryDirectory() as folder, jax.enable_x64():
        ours = solve(solver_of(build_library(Path(folder), stages)), stages)
    return ours, solve(casadis_own_solver(stages), stages)


if __name__ == "__main__":
    ours, theirs = main(*map(int, sys.argv[1:]))
    print(f"It ends at {ours[-1, :3].round(3)}, and the plans differ by at most {abs(ours - theirs).max():.0e}")

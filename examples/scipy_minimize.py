"""Exports a value and its gradient as NumPy, and hands the saved file to scipy.optimize.minimize."""

import runpy
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxtrans


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def main():
    start = np.zeros(6)
    # SciPy's line searches and stopping rules expect double precision.
    with jax.enable_x64(True):
        program = jaxtrans.transpile(jax.value_and_grad(rosenbrock), start, target="numpy")
    with tempfile.TemporaryDirectory() as folder:
        # From here on, only NumPy is needed.
        value_and_gradient = runpy.run_path(str(program.save(folder)))[program.name]
    return scipy.optimize.minimize(value_and_gradient, start, jac=True, method="BFGS")


if __name__ == "__main__":
    print(main())

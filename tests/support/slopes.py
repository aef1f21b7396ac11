"""True derivatives, from differences in float64."""

import jax
import numpy as np


def differences(f, x, step=1e-6):
    """The Jacobian, with the axes of `x` last."""
    with jax.enable_x64(True):
        x, f = np.float64(x), jax.jit(f)
        steps = step * np.eye(x.size).reshape(-1, *x.shape)
        columns = np.stack([(np.asarray(f(x + h)) - np.asarray(f(x - h))) / (2 * step) for h in steps], -1)
    return columns.reshape(columns.shape[:-1] + x.shape)


def second_differences(f, x, step=1e-4):
    """The Hessian of a scalar function, from its values alone."""
    with jax.enable_x64(True):
        x, f = np.float64(x), jax.jit(f)
        steps = step * np.eye(x.size).reshape(-1, *x.shape)
        rows = [[f(x + h + k) - f(x + h - k) - f(x - h + k) + f(x - h - k) for k in steps] for h in steps]
        return np.reshape(rows, x.shape * 2) / (4 * step**2)

"""The numpy target's gradient of a stencil, beside that of the checkout whose folder is the argument."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from contenders import Batch, normal

EMIT = """
import sys, jax, numpy as np, jaxtrans

def residual(u, source):
    error = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1] - source
    return (error**2).sum()

n = int(sys.argv[1])
print(jaxtrans.transpile(jax.grad(residual), np.ones((n + 2, n + 2), "f"), np.ones((n, n), "f"), target="numpy").source)
"""


def gradient_from(checkout, size):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), str(checkout / "backends")])}
    command = [sys.executable, "-c", EMIT, str(size)]
    namespace = {}
    exec(subprocess.run(command, env=environment, cwd=checkout, capture_output=True, check=True).stdout, namespace)
    return namespace["grad_residual"]


if __name__ == "__main__":
    for size in 32, 128, 512, 2048:
        args = normal(size + 2, size + 2), normal(size, size)
        gradients = [gradient_from(folder.resolve(), size) for folder in (Path(__file__).parents[1], Path(sys.argv[1]))]
        np.testing.assert_allclose(*(gradient(*args) for gradient in gradients), atol=1e-4)
        ours, theirs = (Batch(lambda gradient=gradient, args=args: gradient(*args)) for gradient in gradients)
        ratios = [theirs.seconds_per_call() / ours.seconds_per_call() for _ in range(15)]
        print(f"{size} x {size}: {statistics.median(ratios):.2f}x as fast (worst {min(ratios):.2f}x)")

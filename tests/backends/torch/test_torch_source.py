"""What needs no PyTorch."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.agreement import normal

import jaxtrans


def test_it_reads_like_pytorch():
    def f(images, kernel, a):
        return jax.nn.softmax(jax.lax.conv(images, kernel, (1, 1), "SAME")), jnp.linalg.solve(a, jax.nn.gelu(a))

    source = jaxtrans.transpile(f, normal(1, 2, 5, 5), normal(2, 2, 3, 3), normal(2, 2), target="torch").source
    assert all(name in source for name in ("torch.softmax(", "F.conv2d", "torch.linalg.solve", "F.gelu("))
    assert {line.split()[1].partition(".")[0] for line in source.splitlines() if line.startswith("import ")} == {
        "functools",
        "numpy",
        "torch",
    }


def test_running_without_pytorch_says_so(monkeypatch):
    program = jaxtrans.transpile(jnp.sin, 1.0, target="torch")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jaxtrans.MissingToolError, match="pip install torch"):
        program(1.0)


def test_a_dtype_that_pytorch_lacks_is_refused():
    with pytest.raises(jaxtrans.UnsupportedError, match="test_torch_source"):
        jaxtrans.transpile(lambda x: x.astype(jnp.float8_e4m3fn), 1.0, target="torch")


def test_weights_that_cannot_be_told_apart_are_refused():
    first, second = np.zeros(3), np.zeros(3)
    with pytest.raises(jaxtrans.UnsupportedError, match="first and second"):
        jaxtrans.transpile(lambda x: jnp.sin(x + first) + second, normal(3), target="torch", options={"module": True})

"""What `stabilize`, `widen` and `find_error` cost. Run it as `python benchmarks/mending.py`."""

import statistics
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from contenders import Batch, normal, on_jax

import jaxtrans


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens, features=0):
        x, mask = nn.Embed(100, 32)(tokens) + features, nn.make_causal_mask(tokens)
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(32)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return -jnp.take_along_axis(nn.log_softmax(nn.Dense(100)(x)), tokens[..., None], -1).mean()


MODEL, TOKENS = Transformer(), np.arange(32, dtype=np.int32).reshape(2, 16)


def with_a_formula_in_front(params, x):
    return MODEL.apply(params, TOKENS, (1 - jnp.cos(x)) / x**2)


def pairwise_energy(points):
    distances = jnp.sqrt(((points[:, None] - points) ** 2).sum(-1))
    return jnp.where(jnp.eye(len(points), dtype=bool), 0, jnp.exp(-distances) / distances).sum()


def ogden_energy(F):
    squares = jnp.linalg.eigvalsh(F.T @ F)
    return jnp.sum(squares**0.65 / 1.3 - jnp.log(squares) / 2)


def slowdown(function, *args, target="python", **remedy):
    """Beside the program without the remedy, on the same target."""
    programs = [jaxtrans.transpile(function, *args, target=target, **options) for options in (remedy, {})]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(programs[0](*args)))
    calls = [on_jax(jax.jit(f), args) if target == "python" else lambda f=f: f(*args) for f in programs]
    ours, theirs = map(Batch, calls)
    ratios = [ours.seconds_per_call() / theirs.seconds_per_call() for _ in range(25)]
    return f"{statistics.median(ratios):.2f}x (worst {max(ratios):.2f}x), with {len(programs[0].rewrites)} lines listed"


def seconds(action):
    start = time.perf_counter()
    result = jax.block_until_ready(action())
    return time.perf_counter() - start, result


if __name__ == "__main__":
    params, gradient = MODEL.init(jax.random.key(0), TOKENS), jax.grad(MODEL.apply)
    first_call, _ = seconds(lambda: jax.jit(gradient)(params, TOKENS))
    search, finding = seconds(lambda: jaxtrans.find_error(gradient, params, TOKENS))
    print(f"find_error, transformer: {search / first_call:.1f}x its first call of {first_call:.1f} s; found {finding}")
    angles = np.float32(np.random.default_rng(0).uniform(0.002, 0.02, (2, 16, 32)))
    for target in ("python", "cpp"):
        print(
            f"widen, transformer, {target}:",
            slowdown(jax.grad(with_a_formula_in_front, (0, 1)), params, angles, target=target, widen=True),
        )
    print("stabilize, transformer:", slowdown(gradient, params, TOKENS, stabilize=True))
    print("stabilize, pairwise energy:", slowdown(jax.grad(pairwise_energy), normal(1000, 3), stabilize=True))
    for state, strain in (("strained", 0.1), ("at rest", 0)):
        elements = np.eye(3, dtype=np.float32) + strain * normal(1000, 3, 3)
        print(
            f"stabilize, elastic tangents, {state}:",
            slowdown(jax.vmap(jax.hessian(ogden_energy)), elements, target="cpp", stabilize=True),
        )

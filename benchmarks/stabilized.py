"""What `stabilize=True` costs under jax.jit. Run it as `python benchmarks/stabilized.py`."""

import statistics

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from contenders import Batch, normal, on_jax

import jaxtrans


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(100, 32)(tokens), nn.make_causal_mask(tokens)
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(32)(nn.gelu(nn.Dense(128)(nn.LayerNorm()(x))))
        return -jnp.take_along_axis(nn.log_softmax(nn.Dense(100)(x)), tokens[..., None], -1).mean()


def energy(points):
    distances = jnp.sqrt(((points[:, None] - points) ** 2).sum(-1))
    return jnp.where(jnp.eye(len(points), dtype=bool), 0, jnp.exp(-distances) / distances).sum()


def slowdown(function, *args):
    program = jaxtrans.transpile(function, *args, stabilize=True)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.jit(program)(*args)))
    ours, theirs = (Batch(on_jax(jax.jit(f), args)) for f in (program, function))
    ratio = statistics.median(ours.seconds_per_call() / theirs.seconds_per_call() for _ in range(25))
    return f"{ratio:.2f}x the original's time, with {len(program.rewrites)} rewrites"


if __name__ == "__main__":
    model, tokens = Transformer(), np.arange(32, dtype=np.int32).reshape(2, 16)
    print("transformer:", slowdown(jax.grad(model.apply), model.init(jax.random.key(0), tokens), tokens))
    print("pairwise energy:", slowdown(jax.grad(energy), normal(1000, 3)))

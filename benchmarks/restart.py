"""A new process's first training step of a Flax transformer, with warm disk caches, beside `jax.jit`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxtrans

WIDTH, LAYERS, VOCABULARY = 64, 4, 100


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(num_heads=4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(x)


def first_step(library):
    """Seconds from the function to its result. They include the imports that jaxtrans puts off."""
    model, optimizer, tokens = Transformer(), optax.adam(1e-3), jnp.zeros((4, 32), jnp.int32)
    params = jax.tree.map(jnp.zeros_like, jax.eval_shape(model.init, jax.random.key(0), tokens))
    state = jax.block_until_ready(optimizer.init(params))

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, tokens), tokens).mean()

    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    start = time.perf_counter()
    jax.block_until_ready(library.jit(step)(params, state))
    return time.perf_counter() - start


def in_a_new_process(library, caches):
    """The seconds of the first step, and of the whole process."""
    environment = {
        **os.environ,
        "JAXTRANS_CACHE_DIR": f"{caches}/jaxtrans",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    start = time.perf_counter()
    done = subprocess.run([sys.executable, __file__, library], env=environment, check=True, capture_output=True)
    return float(done.stdout), time.perf_counter() - start


def main():
    with tempfile.TemporaryDirectory() as caches:
        _, *rounds = [[in_a_new_process(library, caches) for library in ("jax", "jaxtrans")] for _ in range(6)]
    for place, label in enumerate(["first step", "whole process"]):
        theirs, ours = (statistics.median(times[place] for times in side) for side in zip(*rounds))
        print(f"{label}: jax.jit {theirs:.2f} s, jaxtrans.jit {ours:.2f} s, {ours / theirs:.2f} times as long")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_step({"jax": jax, "jaxtrans": jaxtrans}[sys.argv[1]]))
    else:
        main()

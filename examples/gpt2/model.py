"""GPT-2 in JAX, with a cache of keys and values. `prefill` reads a prompt, and `decode` adds one token."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import safetensors.flax
from jax import lax

CHUNK = 16
"""How many tokens `prefill` takes at a time."""


def load(folder):
    """The parameters and the configuration in a folder that is laid out as on Hugging Face."""
    config = json.loads(Path(folder, "config.json").read_text())
    arrays = safetensors.flax.load_file(Path(folder, "model.safetensors"))
    arrays = {name.removeprefix("transformer."): array for name, array in arrays.items()}

    def pair(name):
        return {"weight": arrays[f"{name}.weight"], "bias": arrays[f"{name}.bias"]}

    def layer(name):
        parts = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
        return {part: pair(f"{name}.{part}") for part in parts}

    layers = [layer(f"h.{number}") for number in range(config["n_layer"])]
    return {"wte": arrays["wte.weight"], "wpe": arrays["wpe.weight"], "h": layers, "ln_f": pair("ln_f")}, config


def empty_cache(config):
    """By layer: the keys, and the values, of each head at each position."""
    heads = config["n_head"]
    return jnp.zeros((config["n_layer"], 2, heads, config["n_positions"], config["n_embd"] // heads))


def dense(p, x):
    return x @ p["weight"] + p["bias"]


def normalize(p, x):
    centered = x - x.mean(-1, keepdims=True)
    return centered * lax.rsqrt(jnp.mean(centered**2, -1, keepdims=True) + 1e-5) * p["weight"] + p["bias"]


def attend(queries, keys, values, positions):
    scores = jnp.einsum("hqd,hkd->hqk", queries, keys) / queries.shape[-1] ** 0.5
    is_earlier = jnp.arange(keys.shape[1]) <= positions[:, None]
    return jnp.einsum("hqk,hkd->qhd", jax.nn.softmax(jnp.where(is_earlier, scores, -jnp.inf)), values)


def transform(params, cache, tokens, start):
    """The last layer's output for tokens that stand at `start`, and the cache with their keys and values."""
    positions = start + jnp.arange(len(tokens))
    x = params["wte"][tokens] + params["wpe"][positions]
    for number, layer in enumerate(params["h"]):
        mixed = dense(layer["attn.c_attn"], normalize(layer["ln_1"], x))
        mixed = mixed.reshape(len(tokens), 3, cache.shape[2], -1).transpose(1, 2, 0, 3)
        cache = lax.dynamic_update_slice(cache, mixed[None, 1:], (number, 0, 0, start, 0))
        attended = attend(mixed[0], cache[number, 0], cache[number, 1], positions)
        x += dense(layer["attn.c_proj"], attended.reshape(x.shape))
        x += dense(layer["mlp.c_proj"], jax.nn.gelu(dense(layer["mlp.c_fc"], normalize(layer["ln_2"], x))))
    return x, cache


def prefill(params, cache, tokens, start):
    """Enters `CHUNK` tokens in the cache. Padding does no harm: its rows are overwritten before a token sees them."""
    return transform(params, cache, tokens, start)[1]


def decode(params, cache, token, position):
    """Enters one token in the cache, and gives the likeliest next one."""
    x, cache = transform(params, cache, token[None], position)
    logits = params["wte"] @ normalize(params["ln_f"], x[0])
    return jnp.argmax(logits), cache


def generate(prefill, decode, cache, prompt, count):
    """The next `count` tokens, from two steps that already have their parameters. main.cpp does the same."""
    *known, token = prompt
    for start in range(0, len(known), CHUNK):
        cache = prefill(cache, jnp.array((known[start:] + [0] * CHUNK)[:CHUNK]), start)
    for position in range(len(known), len(known) + count):
        token, cache = decode(cache, int(token), position)
        yield int(token)

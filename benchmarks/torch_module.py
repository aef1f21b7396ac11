"""A Flax transformer exported as an nn.Module, beside the same model written in PyTorch. It needs Flax and PyTorch."""

import functools
import tempfile

import flax.linen as linen
import jax
import numpy as np
import torch
from contenders import Batch, race
from torch import nn
from torch.nn.functional import gelu, scaled_dot_product_attention

import jaxtrans

HEADS, DEPTH, WORDS = 4, 4, 100


class FlaxLayer(linen.Module):
    @linen.compact
    def __call__(self, x):
        attend = linen.MultiHeadDotProductAttention(HEADS, use_bias=False, name="attention")
        x += attend(linen.LayerNorm(name="first")(x), mask=linen.make_causal_mask(x[..., 0]))
        wide = linen.Dense(4 * x.shape[-1], name="up")(linen.LayerNorm(name="second")(x))
        return x + linen.Dense(x.shape[-1], name="down")(linen.gelu(wide))


class FlaxModel(linen.Module):
    width: int

    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(WORDS, self.width, name="words")(tokens)
        for k in range(DEPTH):
            x = FlaxLayer(name=f"layer_{k}")(x)
        return linen.Dense(WORDS, name="head")(linen.LayerNorm(name="last")(x))


def linear(params, inner_axes=1):
    kernel = np.array(params["kernel"])
    layer = nn.Linear(1, 1, bias="bias" in params)
    layer.weight.data = torch.tensor(kernel.reshape(np.prod(kernel.shape[:inner_axes]), -1).T.copy())
    if "bias" in params:
        layer.bias.data = torch.tensor(np.array(params["bias"]))
    return layer


class TorchLayer(nn.Module):
    def __init__(self, params, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        self.query, self.key, self.value = (linear(params["attention"][name]) for name in ("query", "key", "value"))
        self.out, self.up, self.down = (
            linear(params["attention"]["out"], 2),
            linear(params["up"]),
            linear(params["down"]),
        )

    def forward(self, x):
        y = self.first(x)
        heads = [each(y).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        x = x + self.out(scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.second(x)), approximate="tanh"))


def main():
    for batch, length, width in [(2, 16, 32), (8, 128, 256)]:
        tokens, model = np.arange(batch * length, dtype=np.int32).reshape(batch, length) % WORDS, FlaxModel(width)
        variables = jax.jit(model.init)(jax.random.key(0), tokens)
        program = jaxtrans.transpile(
            functools.partial(model.apply, variables), tokens, target="torch", options={"module": True}
        )
        with tempfile.TemporaryDirectory() as folder:
            exported = jaxtrans.load(program.save(folder))
        params = variables["params"]
        written = nn.Sequential(
            nn.Embedding.from_pretrained(torch.tensor(np.array(params["words"]["embedding"])), freeze=False),
            *(TorchLayer(params[f"layer_{k}"], width) for k in range(DEPTH)),
            nn.LayerNorm(width, 1e-6),
            linear(params["head"]),
        )
        calls = [functools.partial(each, torch.tensor(tokens)) for each in (exported, written)]
        torch.testing.assert_close(calls[0](), calls[1](), rtol=1e-3, atol=1e-3)
        ours, theirs = race(*map(Batch, calls))
        print(f"{batch} x {length} tokens, width {width}: {ours / theirs:.2f} times the time of {theirs * 1e3:.3g} ms")


if __name__ == "__main__":
    main()

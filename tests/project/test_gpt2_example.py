"""examples/gpt2, on a small model with random weights."""

import functools
import importlib
import json

import jax
import pytest
import safetensors.numpy
from support import ROOT
from support.agreement import normal
from support.cmake import build, run

EXAMPLE = ROOT / "examples" / "gpt2"
WIDTH, LAYERS, POSITIONS = 32, 2, 64
LETTERS = "abcdefghijklmnopqrstuvwxyz"
TOKENS = [*LETTERS, "\u0120", "th", "the", "\u0120the", "<|endoftext|>"]


def write_model(folder):
    """As Hugging Face lays it out. The end of the text is never the likeliest token."""
    shapes = {"wte.weight": (len(TOKENS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    shapes |= {"ln_f.weight": (WIDTH,), "ln_f.bias": (WIDTH,)}
    parts = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    parts |= {"mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    for layer in range(LAYERS):
        for part, shape in parts.items():
            shapes |= {f"h.{layer}.{part}.weight": shape, f"h.{layer}.{part}.bias": shape[-1:]}
    arrays = {f"transformer.{name}": normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays["transformer.wte.weight"][-1] = 0
    safetensors.numpy.save_file(arrays, folder / "model.safetensors")
    config = {"n_layer": LAYERS, "n_head": 4, "n_embd": WIDTH, "n_positions": POSITIONS}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(TOKENS)}))


@pytest.mark.slow
def test_the_executable_writes_the_text_that_jax_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    export, model = importlib.import_module("export"), importlib.import_module("model")
    write_model(tmp_path)
    export.export(tmp_path, tmp_path / "out")
    assert (tmp_path / "out/prefill.weights").stat().st_size < 1000
    build(tmp_path, f"-DEXPORTED={tmp_path / 'out'}", source=EXAMPLE)

    # It is longer than one chunk.
    pieces = ["the", *"\u0120quick\u0120brown\u0120fox\u0120and", "\u0120the"]
    params, config = model.load(tmp_path)
    steps = [jax.jit(functools.partial(step, params)) for step in (model.prefill, model.decode)]
    tokens = model.generate(*steps, model.empty_cache(config), list(map(TOKENS.index, pieces)), 12)
    prompt, continuation = ("".join(part).replace("\u0120", " ") for part in (pieces, (TOKENS[k] for k in tokens)))
    assert run("build/generate", "out", prompt, 12, cwd=tmp_path) == f"{prompt}{continuation}\n"

"""Saves GPT-2 as two C++ programs that share one weights file, with the tables of its tokenizer.

python export.py [MODEL] [FOLDER]

MODEL is a name on Hugging Face, which needs `pip install huggingface_hub`, or a folder that is laid out like one there.
"""

import functools
import json
import sys
import unicodedata
from pathlib import Path

import jax.numpy as jnp
import model

import jaxtrans


def fetch(name):
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors", "vocab.json"]))


def programs(params, config):
    """`prefill` and `decode`. Each closes over the parameters, and updates the cache in place."""
    cache, tokens = model.empty_cache(config), jnp.zeros(model.CHUNK, jnp.int32)
    return [
        jaxtrans.transpile(functools.partial(step, params), cache, example, 0, target="cpp", donate_argnums=0)
        for step, example in ((model.prefill, tokens), (model.decode, 0))
    ]


def vocabulary(source):
    """The bytes of each token. vocab.json writes a byte that is not printable as a letter from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    bytes_of = {chr(byte): byte for byte in printable} | {chr(256 + k): byte for k, byte in enumerate(others)}
    numbers = json.loads((source / "vocab.json").read_text(encoding="utf-8"))
    return [bytes(map(bytes_of.get, token)) for token in sorted(numbers, key=numbers.get)]


def character_classes():
    """Each code point at which the class changes, and to what: Letter, Number, Space or Other."""
    last = None
    for point in range(sys.maxunicode + 1):
        major = unicodedata.category(chr(point))[0]
        is_space = major == "Z" or chr(point) in "\t\n\v\f\r\x85"
        if (kind := "S" if is_space else major if major in "LN" else "O") != last:
            yield point, (last := kind)


def export(name="distilbert/distilgpt2", folder=None):
    source, folder = fetch(name), Path(folder or Path(__file__).with_name("out"))
    prefill, decode = programs(*model.load(source))
    # decode reads every array, so the file that they share is decode.weights.
    for program in decode, prefill:
        program.save(folder)
    (folder / "tokens.txt").write_text("".join(f"{token.hex()}\n" for token in vocabulary(source)))
    (folder / "classes.txt").write_text("".join(f"{point} {kind}\n" for point, kind in character_classes()))


if __name__ == "__main__":
    export(*sys.argv[1:])

"""examples/gpt2 with real weights: its executable's tokens a second, beside `jax.jit` with a donated cache.

It needs huggingface_hub and CMake. python benchmarks/gpt2.py [MODEL]
"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt2"
sys.path.insert(0, str(EXAMPLE))

import export  # noqa: E402
import model  # noqa: E402

PROMPT, PROMPT_WORDS = "The quick brown fox", [b"The", b" quick", b" brown", b" fox"]
FEW, MANY = 10, 110


def build(name, folder):
    start = time.perf_counter()
    export.export(name, folder / "out")
    size = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    share = size / (folder / "out/decode.weights").stat().st_size
    print(f"exported in {time.perf_counter() - start:.1f} s; the folder is {share:.3f} times its weights")
    for command in (["-S", EXAMPLE, "-B", "build", f"-DEXPORTED={folder / 'out'}"], ["--build", "build", "-j2"]):
        subprocess.run(["cmake", *command], cwd=folder, check=True, capture_output=True)


def in_cpp(folder, count):
    command = [folder / "build/generate", folder / "out", PROMPT, str(count)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def in_jax(source):
    (params, config), vocabulary = model.load(source), export.vocabulary(source)
    steps = [functools.partial(jax.jit(step, donate_argnums=1), params) for step in (model.prefill, model.decode)]

    def generate(count):
        tokens = model.generate(*steps, model.empty_cache(config), list(map(vocabulary.index, PROMPT_WORDS)), count)
        return b"".join([*PROMPT_WORDS, *(vocabulary[token] for token in tokens), b"\n"])

    return generate


def seconds(generate, count):
    start = time.perf_counter()
    generate(count)
    return time.perf_counter() - start


def main(name="distilbert/distilgpt2"):
    with tempfile.TemporaryDirectory() as folder:
        build(name, Path(folder))
        sides = {"jax.jit": in_jax(export.fetch(name)), "C++": functools.partial(in_cpp, Path(folder))}
        assert sides["jax.jit"](MANY) == sides["C++"](MANY), "the texts differ"
        rounds = [{(side, n): seconds(sides[side], n) for side in sides for n in (FEW, MANY)} for _ in range(3)]
    best = {key: min(each[key] for each in rounds) for key in rounds[0]}
    # The difference leaves out the time to read the weights.
    theirs, ours = ((MANY - FEW) / (best[side, MANY] - best[side, FEW]) for side in sides)
    print(f"tokens a second: jax.jit {theirs:.1f}, C++ {ours:.1f} ({ours / theirs:.2f}x); the texts are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A saved folder's ES module under Node.js, beside the native program on one thread. It needs Emscripten.

The native call reads its arguments where they lie, and so does `inPlace`. A plain call copies them, and its results.
"""

import functools
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
from contenders import Batch, race
from test_kernels import KERNELS

import jaxtrans

# It writes out the results, and then answers each line with the seconds of one call of that kind.
WORKER = """
import fs from "node:fs";
import readline from "node:readline";

const name = process.argv[2];
const run = (await (await import(`./build/${name}.mjs`)).default())[name];
const read = (file) => new Uint8Array(fs.readFileSync(file)).buffer;
const revived = (key, value) => (value?.file ? new globalThis[value.kind](read(value.file)) : value);
const values = JSON.parse(fs.readFileSync(`${name}.json`, "utf8"), revived);
console.log(JSON.stringify(run(...values), (key, value) => (ArrayBuffer.isView(value) ? [...value] : value)));
for await (const line of readline.createInterface({ input: process.stdin })) {
  const [call, given] = line === "inPlace" ? [run.inPlace, run.place(...values)] : [run, values];
  const start = performance.now();
  let calls = 0;
  for (; performance.now() < start + 30; ++calls) call(...given);
  console.log((performance.now() - start) / 1000 / calls);
}
"""


class UnderNode:
    def __init__(self, folder, name, args):
        def described(path, leaf):
            array, file = np.asarray(leaf), f"{name}{jax.tree_util.keystr(path)}.bin"
            array.tofile(folder / file)
            return {"file": file, "kind": f"{array.dtype.name.capitalize()}Array"} if array.ndim else array.item()

        (folder / f"{name}.json").write_text(json.dumps(jax.tree.map_with_path(described, args)))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(["node", "worker.mjs", name], cwd=folder, text=True, **pipes)
        self.numbers = np.array(jax.tree.leaves(json.loads(self.process.stdout.readline())))

    def timer(self, kind):
        def seconds_per_call():
            print(kind, file=self.process.stdin, flush=True)
            return float(self.process.stdout.readline())

        return SimpleNamespace(seconds_per_call=seconds_per_call)


def compare(workloads):
    """`workloads` has a function and its arguments for each title."""
    os.environ["OMP_NUM_THREADS"] = "1"
    programs = [
        jaxtrans.transpile(f, *args, target="cpp", name=f"work{k}") for k, (f, args) in enumerate(workloads.values())
    ]
    with tempfile.TemporaryDirectory() as name:
        folder, ratios = Path(name), []
        for program in programs:
            program.save(folder, example=False)
        (folder / "worker.mjs").write_text(WORKER)
        for command in (["emcmake", "cmake", "-B", "build"], ["cmake", "--build", "build", "-j2"]):
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        for program, (title, (_, args)) in zip(programs, workloads.items()):
            module = UnderNode(folder, program.name, args)
            with module.process:
                expected = np.concatenate([np.ravel(y) for y in jax.tree.leaves(program(*args))])
                np.testing.assert_allclose(module.numbers, expected, atol=2e-3 * np.abs(expected).max())
                batch = Batch(functools.partial(program, *args))
                native, *web = race(batch, module.timer("inPlace"), module.timer("plain"))
            ratios.append([seconds / native for seconds in web])
            print(f"| {title} | {native * 1e3:.3g} ms | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f} |", flush=True)
    for kind, column in zip(["in place", "with copies"], zip(*ratios)):
        mean, median = statistics.geometric_mean(column), statistics.median(column)
        print(f"{kind}: {mean:.2f} times as long in geometric mean, median {median:.2f}, worst {max(column):.2f}")


if __name__ == "__main__":
    compare({title: make() for title, make in KERNELS.items() if title.startswith(("loop", "array", "dense"))})

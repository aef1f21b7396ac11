"""A saved folder as ES modules, in Node.js and in a browser."""

import collections
import functools
import http.server
import json
import os
import re
import shutil
import sys
import threading

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.agreement import normal
from support.cmake import build, run

import jaxtrans

pytestmark = pytest.mark.toolchains


def model(seed):
    w = normal(130, 130, seed=seed) / 11

    def layer(settings, x):
        y = jnp.tanh(x @ w) * settings["gain"] + settings["shifts"][0]
        return {"y": y, "__proto__": (y.sum(), [y.argmax(), None])}

    return layer


def kinds(flag, mask, small, wide, z, half):
    jax.debug.print("wide is {}", wide)
    return ~flag, ~mask, equinox.error_if(small, small == 7, 'a "seven"') + 1, wide * 2, z * 1j, half * 2


def symbolic(shape):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)


def save_layer(folder, seed, name="layer"):
    settings = {"gain": 1.0, "shifts": [normal(130)]}
    jaxtrans.transpile(model(seed), settings, symbolic("n, 130"), target="cpp", name=name).save(folder, example=False)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    save_layer(folder / "out", 1), save_layer(folder / "out", 1, "twin"), save_layer(folder / "retrained", 2)
    grid = jaxtrans.transpile(lambda x: x.sum(0), symbolic("rows, 2 * pairs"), target="cpp", name="grid")
    grid.save(folder / "out", example=False)
    keyed = collections.OrderedDict([(1, 1.0), ("1", 1.0)])
    jaxtrans.transpile(lambda d: d[1] - d["1"], keyed, target="cpp", name="then").save(folder / "out", example=False)
    with jax.enable_x64():
        arguments = True, np.ones(2, bool), np.int8(1), 1, np.complex64(1), np.ones(1, np.float16)
        jaxtrans.transpile(kinds, *arguments, target="cpp").save(folder / "out", example=False)
    build(folder, source="out", variants=True, launcher=["emcmake"])
    return folder


def in_node(folder, script):
    """What the script shows, with typed arrays as lists and errors as their text."""
    head = """
        import fs from "node:fs";
        const load = async (name, sources) => (await (await import(`./build/${name}.mjs`)).default(sources))[name];
        const plain = (_, x) => (ArrayBuffer.isView(x) ? [...x] : typeof x === "bigint" ? `${x}n` : x);
        const show = async (make) => console.log(JSON.stringify(await (async () => make())().catch(String), plain));
        const settings = { gain: 2, shifts: [new Float32Array(130).fill(1)] };
        const rows = (n) => Float32Array.from({ length: 130 * n }, (_, i) => (i % 7) / 8);
    """
    lines = run("node", "--input-type=module", "-e", head + script, cwd=folder).splitlines()
    return [line if line.startswith("wide is") else json.loads(line) for line in lines]


def assert_is_layer(got, seed, n):
    x = np.float32(np.arange(130 * n) % 7 / 8).reshape(n, 130)
    want = model(seed)({"gain": 2.0, "shifts": [np.ones(130, np.float32)]}, x)
    np.testing.assert_allclose(got["y"], np.ravel(want["y"]), atol=1e-5)
    total, (place, nothing) = got["__proto__"]
    assert total == pytest.approx(float(want["y"].sum()), rel=1e-4) and nothing is None
    assert got["y"][place] == max(got["y"])


def test_trees_symbolic_sizes_and_shared_weights(built):
    script = """
        const [layer, twin] = [await load("layer"), await load("twin")], first = layer(settings, rows(2));
        await show(() => layer(settings, rows(3000)));
        await show(() => first);
        await show(() => twin(settings, rows(1)));"""
    for got, n in zip(in_node(built, script), (3000, 2, 1), strict=True):
        assert_is_layer(got, 1, n)


def test_other_weights_are_used_and_broken_ones_refused(built):
    script = """
        const bytes = fs.readFileSync("retrained/layer.weights");
        for (const weights of ["../retrained/layer.weights", bytes, bytes.subarray(0, 9999), "absent"]) {
          await show(async () => (await load("layer", { weights }))(settings, rows(1)));
        }"""
    by_url, by_bytes, truncated, absent = in_node(built, script)
    assert_is_layer(by_url, 2, 1), assert_is_layer(by_bytes, 2, 1)
    assert "truncated" in truncated and "absent" in absent


def test_calls_in_place(built):
    script = """
        const layer = await load("layer"), placed = layer.place(settings, new Float32Array(260));
        placed[1].set(rows(2));
        await show(() => layer.inPlace(...placed));
        const twice = layer(settings, layer(settings, rows(2)).y);
        await show(() => [twice.y, layer.inPlace(settings, layer.inPlace(settings, rows(2)).y).y]);"""
    once, (copied, in_place) = in_node(built, script)
    assert_is_layer(once, 1, 2)
    assert copied == in_place


def test_every_kind_of_number_and_a_failed_check(built):
    script = """
        const kinds = await load("kinds"), rest = [2n ** 60n + 1n, Float32Array.of(1, 2), Uint16Array.of(0x3c00)];
        for (const small of [127, 7, 128, 1.5]) await show(() => kinds(true, Uint8Array.of(1, 0), small, ...rest));
        await show(() => kinds(true, Uint8Array.of(2, 0), 1, ...rest));"""
    printed, results, _, *errors = in_node(built, script)
    assert printed == f"wide is {2**60 + 1}"
    assert results == [False, [0, 1], -128, f"{2**61 + 2}n", [-2, 1], [0x4000]]
    for error, text in zip(errors, ['a "seven"', "does not fit int8", "small must be a scalar", "0 or 1"], strict=True):
        assert text in error


def test_names_that_javascript_would_misread(built):
    script = """const { then_function } = await (await import("./build/then.mjs")).default();
        await show(() => then_function({ 1: 5, "'1'": 3 }));"""
    assert in_node(built, script) == [2]


def test_arguments_are_guarded(built):
    calls = {
        "layer(settings)": "TypeError: layer takes (settings, x), but got 1",
        "layer({ gain: 1 }, rows(1))": 'settings must be an object with the keys ["gain","shifts"]',
        "layer({ gain: 1, shifts: [] }, rows(1))": 'settings["shifts"] must be an array of 1 items',
        "layer({ ...settings, gain: '1' }, rows(1))": "settings['gain'] must be a scalar",
        "layer(settings, new Float64Array(130))": "x must be a Float32Array, for f32[n,130], not a Float64Array",
        "layer(settings, new Float32Array(131))": "RangeError: x has 131 elements, but f32[n,130] has 260 for n = 2",
        "layer(settings, new Float32Array(0))": "x has 0 elements",
        "layer(settings, new Float32Array(0), { n: 0 })": "RangeError: n = 0: ",
        "grid(new Float32Array(12))": "do not tell the size",
        "grid(new Float32Array(12), { columns: 2 })": "grid has no size columns",
    }
    script = 'const [layer, grid] = [await load("layer"), await load("grid")];'
    script += "".join(
        f"await show(() => {call});" for call in [*calls, "grid(new Float32Array(12).fill(1), { rows: 3 })"]
    )
    *errors, sums = in_node(built, script)
    assert sums == [3] * 4
    for error, text in zip(errors, calls.values(), strict=True):
        assert text in error


def test_typescript_knows_the_trees(built):
    source = """
        import load from "./build/layer.mjs";
        const { layer } = await load({ weights: new Uint8Array(0) });
        const x = new Float32Array(130);
        export const y: Float32Array = layer({ gain: 1, shifts: [x] }, x, { n: 1 }).y;
    """
    command = "tsc", "--strict", "--noEmit", "--module", "nodenext", "--target", "es2022", "main.mts"
    (built / "main.mts").write_text(source)
    run(*command, *built.glob("build/*.d.ts"), cwd=built)
    (built / "main.mts").write_text(source.replace("gain: 1", "gain: true"))
    assert "'boolean' is not assignable" in run(*command, cwd=built, status=2)


# Chromium dumps a page once it has loaded, so an image holds that up until ten seconds have been simulated. Its virtual
# time would not do: that can run out while WebAssembly compiles in the background.
_WAIT_FOR_TEN_SECONDS = """<img hidden src="/held"><script>
    setInterval(() => /After \\d\\d/.test(document.querySelector("output").textContent) && fetch("/release"), 100);
</script>"""


class HoldingHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/release":
            self.server.released.set()
        elif self.path == "/held":
            self.server.released.wait(timeout=120)
        super().do_GET()


def test_the_cart_pole_is_balanced_in_a_browser(tmp_path):
    shutil.copytree(ROOT / "examples/cart_pole", tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["build", "out"])
    run(sys.executable, "controller.py", cwd=tmp_path)
    build(tmp_path, source="out", variants=True, launcher=["emcmake"])
    index = tmp_path / "index.html"
    index.write_text(index.read_text() + _WAIT_FOR_TEN_SECONDS)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --window-size=900,620""".split()
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    handler = functools.partial(HoldingHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.released = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        page = run("chromium", *flags, "--dump-dom", f"--screenshot={tmp_path / 'page.png'}", address)
        server.shutdown()
    status = re.search(r"<output>After ([\d.]+) s: position (\S+) m, angle (\S+)°", page)
    assert status, page[-2000:]
    seconds, position, degrees = map(float, status.groups())
    assert seconds >= 10 and abs(position) < 0.05 and abs(degrees) < 1

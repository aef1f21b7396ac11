import os
import pty
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from support import ROOT

from jaxtrans import TranspileError
from jaxtrans.cli import main
from jaxtrans.cli.specs import SpecReader

SOFTPLUS = str(ROOT / "examples/softplus.py")
MODEL = """\
import jax.numpy as jnp

print("loading")

def energy(x, k, *, power=2.0):
    return k * jnp.sum(x**power)

def branch(x):
    if x > 0:
        return x
    return -x
"""
SQUARE = "def f(x):\n    return x * x\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder that has model.py, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)

    def run(*words):
        try:
            code = main(words)
        except SystemExit as exit:
            code = exit.code
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        return code, *capfd.readouterr()

    return run


@pytest.fixture
def emitted(cli):
    """The function that the command prints."""

    def run(*words):
        code, out, err = cli(*words, "--target", "numpy", "--name", "emitted")
        assert code == 0, err
        exec(out, namespace := {})
        return namespace["emitted"]

    return run


@pytest.mark.parametrize("flag", ["--help", "--version", "--list-targets"])
def test_quick_flags_do_not_import_jax(flag):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "jaxtrans", flag], capture_output=True, text=True)
    assert done.returncode == 0
    assert done.stdout
    assert not [line for line in done.stderr.splitlines() if line.endswith((" jax", " numpy"))]


def test_only_the_source_goes_to_stdout(cli):
    code, out, err = cli("energy")
    assert code == 0
    assert "def energy(x, k, power)" in out
    assert "loading" not in out
    assert all(text in err for text in ("loading", "f32 scalars", "agrees with JAX"))
    assert "\x1b" not in out + err


def test_a_terminal_gets_colour_and_devices_are_set(tmp_path):
    (tmp_path / "m.py").write_text(
        "import jax, os\nos.system('echo noise')\nf = lambda x: x * (1000 + jax.device_count())"
    )
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "jaxtrans", "m.py", "--devices", "3", "--no-check"]
    subprocess.run(command, stdout=writer, cwd=tmp_path, env={"TERM": "xterm", "PATH": os.defpath}, check=True)
    shown = os.read(reader, 10000).decode()
    assert "\x1b[" in shown
    assert "1003" in shown
    assert "noise" not in shown


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--grad"], [6, 12]),
        (["--grad", "--wrt", "k"], 5),
        (["--value-and-grad", "--wrt", "1"], (15, 5)),
        (["--jacobian", "--wrt", "x"], [6, 12]),
        (["--hessian"], [[6, 0], [0, 6]]),
    ],
)
def test_derivatives(emitted, flags, expected):
    assert_allclose(emitted("energy", "--arg", "k=1.0", "--arg", "f32[2]", *flags)(np.float32([1, 2]), 3.0), expected)


@pytest.mark.parametrize("size", ["2", "batch"])
def test_vmap_comes_after_differentiation(emitted, size):
    specs = ["--arg", "[1.0, 2.0]", "--arg", "f32[]", "--arg", "power=2.0"]
    function = emitted("energy", *specs, "--grad", "--wrt", "k", "--wrt", "power", "--vmap", size)
    by_k, by_power = function(np.float32([[1, 2], [1, 3]]), np.float32([1, 1]), np.float32([2, 3]))
    assert_allclose([by_k, by_power], [[5, 28], [4 * np.log(2), 27 * np.log(3)]], rtol=1e-5)


def test_x64_is_scoped(emitted):
    assert emitted(SOFTPLUS, "--x64", "--arg", "f64[]")(1.0).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("f32[3,4]", "float32[3,4]"),
        (" float32[3, 4] ", "float32[3,4]"),
        ("bf16", "bfloat16[]"),
        ("i32[batch,2*n]", "int32[batch,2*n]"),
        ("key", "key<fry>[]"),
        ("key<fry>[2]", "key<fry>[2]"),
        ("-1e-3", -0.001),
        ("-inf", -np.inf),
        ("true", True),
        ("[[1, 2]]", "int64[1,2]"),
        ("{'f32': u8[2], 'b': (1, 'same', None)}", {"f32": "uint8[2]", "b": (1, "same", None)}),
    ],
)
def test_specs(spec, expected):
    def show(leaf):
        return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]" if hasattr(leaf, "shape") else leaf

    assert jax.tree.map(show, SpecReader().read(spec)) == expected


def test_arrays_from_files(cli, emitted):
    Path("m.py").write_text("def f(x, p):\n    return x * p['w']\n")
    np.save("x.npy", np.ones(2, ">f4"))
    np.savez("p.npz", w=np.float32(1))
    assert_allclose(emitted("m.py", "--arg", "x.npy", "--arg", "p=p.npz")(np.float32([1, 2]), {"w": 3.0}), [3, 6])
    np.save("x.npy", np.array([{}]))
    code, _, err = cli("m.py", "--arg", "x.npy", "--arg", "p.npz")
    assert code == 2
    assert "never unpickles" in err


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import numpy\nexample_args = (numpy.ones(2),)\n" + SQUARE, "example_args: x: f32[2]"),
        ("example_args = {'x': 1}\n" + SQUARE, "example_args: x: i32[]"),
        ("def f(x: 'f32[5]', n: int): return x * n", "annotations: x: f32[5], n: i32[]"),
        ("from __future__ import annotations\ndef f(x: 'f32[5]', n: int): return x * n", "x: f32[5], n: i32[]"),
        ("from jaxtyping import Array, Float\ndef f(x: Float[Array, 'n 2']): return x", "x: f32[n,2]"),
        ("def f(x=1.5, steps=2): return sum(x for _ in range(steps))", "defaults: x: f32[]\n"),
    ],
)
def test_examples_without_arg(cli, source, told):
    Path("m.py").write_text(source)
    code, _, err = cli("m.py", "--no-check")
    assert code == 0
    assert told in err


@pytest.mark.parametrize(
    ("files", "reference"),
    [
        ({"m.py": b"\xef\xbb\xbf" + SQUARE.replace("\n", "\r\n").encode()}, "f"),
        ({"m.py": b"# coding: latin-1\n# caf\xe9\n" + SQUARE.encode()}, "f"),
        ({"mon modèle.py": "def énergie(é):\n    return é * é\n".encode()}, "mon modèle.py:énergie"),
        ({"src/m.py": b"from sibling import f", "src/sibling.py": SQUARE.encode()}, "src/m.py:f"),
        ({"p/__init__.py": b"", "p/m.py": b"from .n import f", "p/n.py": SQUARE.encode()}, "p/m.py:f"),
        ({"p/__init__.py": b"", "p/m.py": SQUARE.encode()}, "p.m:f"),
        ({"random.py": SQUARE.encode()}, "random.py"),
        ({"m.py": SQUARE.encode(), "script.py": b"raise SystemExit", "bad.py": b"def f(:"}, "f"),
        ({"m.py": b"class M:\n    def g(self, x): return x * x\nnet = M()"}, "m.py:net.g"),
    ],
)
def test_source_files_as_users_save_them(emitted, files, reference):
    for name, data in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)
    assert emitted(reference, "--no-check")(3.0) == 9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a function"),
        (["missing.py:f"], "no such file: missing.py"),
        (["missing.module:f"], "no such file or module"),
        (["model.py:g"], "no function 'g'; it has energy, branch"),
        (["model.py:jnp"], "not a function"),
        (["model.py"], "several public functions"),
        (["nowhere"], "defines a function 'nowhere'"),
        (["f"], "a.py:f, b.py:f"),
        (["syntax.py:f"], "syntax.py:1"),
        (["raises.py:f"], "raises.py:1: import no_such_module"),
        (["exits.py:f"], "exits when it is imported"),
        (["wide.py:f"], "UTF-16"),
        (["branch"], "model.py:9: if x > 0:"),
        (["energy", "--target", "rust"], "cpp, numpy, python"),
        (["energy", "--arg", "1.0"], "missing a required argument: 'k'"),
        (["energy", "--arg", "z=1.0"], "no argument is called 'z'"),
        (["branch", "--arg", "f33[2]"], "unknown dtype 'f33'"),
        (["branch", "--arg", "f32[2"], "bad --arg"),
        (["branch", "--arg", "f32[-1]"], "not a shape"),
        (["branch", "--arg", "f32[1.5]"], "not a shape"),
        (["branch", "--arg", "f32[in]"], "is a keyword"),
        (["branch", "--arg", "f64[2]"], "needs --x64"),
        (["branch", "--arg", "[1, [2]]"], "one length"),
        (["branch", "--arg", "open('x', 'w')"], "bad --arg"),
        (["branch", "--arg", "no.npy"], "no such file: no.npy"),
        (["energy", "--wrt", "x"], "--wrt needs"),
        (["energy", "--grad", "--wrt", "7"], "x (0), k (1)"),
        (["energy", "--vmap", "-2"], "bad --vmap"),
        (["a.py", "--grad", "--arg", "f32[2]"], "scalar-output"),
        (["a.py", "--no-check", "-o", "model.py"], "--force"),
        (["a.py", "--no-check", "-o", "model.py/out"], "cannot save"),
        (["a.py", "--verify", "no.py"], "no such file"),
        (["a.py", "--verify", "syntax.py"], "syntax.py"),
    ],
)
def test_bad_input(cli, words, message):
    sources = {"a": SQUARE, "b": SQUARE, "syntax": "def g(:", "raises": "import no_such_module", "exits": "exit(0)"}
    for name, source in sources.items():
        Path(f"{name}.py").write_text(source)
    Path("wide.py").write_text(SQUARE, encoding="utf-16")
    code, out, err = cli(*words)
    assert (code, out) == (2, "")
    assert message in err
    assert "Traceback" not in err
    assert "unexpected" not in err
    assert Path("model.py").read_text() == MODEL


def test_finding_an_error_and_widening(cli):
    Path("lossy.py").write_text("import jax.numpy as jnp\n\ndef f(x):\n    return (1 - jnp.cos(x)) / x**2\n")
    code, out, err = cli("lossy.py", "--arg", "0.003", "--find-error")
    assert (code, out) == (1, "") and "lossy.py:4" in err
    assert cli("lossy.py", "--arg", "0.003", "--find-error", "0.1")[0] == 0
    assert cli("lossy.py", "--arg", "1.0", "--grad", "--find-error")[0] == 0
    for flag in ("--find-error", "--widen"):
        code, _, err = cli("lossy.py", "--arg", "f32[3]", flag)
        assert code == 2 and "takes values" in " ".join(err.split())
    assert cli("lossy.py", "--arg", "0.003", "--widen", "--target", "numpy", "-o", "wide.py")[0] == 0
    assert runpy.run_path("wide.py")["f"](0.003) == pytest.approx(0.5, 1e-5)


def test_mending_a_gradient(cli):
    common = [SOFTPLUS, "--grad"]
    for arguments in (["--arg", "100.0"], []):
        code, _, err = cli(*common, *arguments, "--find-nan")
        assert code == 1
        assert "softplus.py:" in err
    assert cli(*common, "--arg", "1.0", "--find-nan")[0] == 0
    assert cli(*common, "--target", "numpy", "-o", "out")[0] == 0
    path = Path("out/grad_softplus.py")
    source = path.read_text()
    for threshold, expected in ((3, 1), (87, 0)):
        path.write_text(source.replace("(x):\n", f"(x):\n    if x > {threshold}: return 1.\n", 1))
        assert cli(*common, "--verify", str(path))[:2] == (expected, "")
    assert cli(*common, "--stabilize", "-o", "out")[0] == 2
    code, _, err = cli(*common, "--stabilize", "-o", "out", "--force")
    assert code == 0
    assert "stabilized:" in err
    assert runpy.run_path(path)["grad_softplus"](100.0) == 1


def test_output_in_the_folder_does_not_make_a_name_ambiguous(cli):
    assert [cli("energy", "--no-check", "-o", ".")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("what", ["jaxpr", "ir"])
def test_show(cli, what):
    code, out, _ = cli(SOFTPLUS, "--show", what)
    assert code == 0
    assert "exp" in out
    assert ("lambda" in out) == (what == "jaxpr")


def test_weights_on_stdout_are_explained(cli):
    Path("m.py").write_text("import numpy as np\nw = np.random.default_rng(0).random(9999)\ndef f(x): return x * w")
    code, _, err = cli("m.py", "--no-check")
    assert code == 0
    assert ".safetensors; -o saves both" in err


def test_without_a_compiler_the_source_is_still_emitted(tmp_path):
    command = [sys.executable, "-m", "jaxtrans", SOFTPLUS, "--target", "cpp"]
    done = subprocess.run(command, env={"PATH": str(tmp_path), "HOME": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0
    assert "float softplus(float x)" in done.stdout
    assert "not checked" in done.stderr


@pytest.mark.parametrize("target", ["python", "numpy"])
def test_bench(cli, target, monkeypatch):
    monkeypatch.setattr("jaxtrans.cli.bench._SECONDS_PER_ROUND", 0.001)
    code, _, err = cli("energy", "--target", target, "--bench", "--no-check")
    assert code == 0
    assert err.count("per call") == 2


def test_the_outputs_suffix_chooses_the_target(cli):
    cli("model.py:energy", "--no-check", "-o", "energy.cpp")
    assert 'extern "C"' in Path("energy.cpp").read_text()


@pytest.mark.parametrize("init", ["from .model import f", "", None])
def test_a_file_in_a_package_may_be_imported_by_the_package(emitted, init):
    Path("pkg").mkdir()
    if init is not None:
        Path("pkg/__init__.py").write_text(init)
    Path("pkg/util.py").write_text("def g(x):\n    return x + 1\n")
    Path("pkg/model.py").write_text("from .util import g\n\ndef f(x):\n    return 2 * g(x)\n")
    assert emitted("pkg/model.py:f")(2.0) == 6


def test_no_example_is_recorded_on_request(cli):
    assert cli("model.py:energy", "--target", "cpp", "-o", "out", "--no-example")[0] == 0
    assert Path("out/energy.cpp").exists() and not Path("out/energy_example.cpp").exists()


def test_arguments_from_safetensors_and_from_the_module(cli):
    Path("layer.py").write_text("import numpy as np\nbatch = np.ones((4, 2), 'f')\ndef f(p, x): return x @ p['w']\n")
    safetensors.numpy.save_file({"w": np.ones((2, 3), jax.numpy.bfloat16)}, "p.safetensors")
    code, out, _ = cli("layer.py:f", "--arg", "p.safetensors", "--arg", "x=batch", "--show", "ir")
    assert code == 0 and "bf16[2,3]" in out and "f32[4,2]" in out
    Path("p.safetensors").write_text("no tensors")
    for spec, message in [("p.safetensors", "cannot read"), ("absent", "example_args")]:
        code, _, err = cli("layer.py:f", "--arg", spec)
        assert code != 0 and message in err


def test_a_difference_in_bfloat16_mentions_rounding(cli):
    Path("square.py").write_text(SQUARE)
    assert cli("square.py", "--arg", "bf16[4]", "-o", "out.py")[0] == 0
    Path("out.py").write_text(Path("out.py").read_text().replace("return ", "return 1 + "))
    assert "computes in bfloat16" in cli("square.py", "--arg", "bf16[4]", "--verify", "out.py")[2]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "int8", "bool"])
def test_safetensors_of_any_dtype(tmp_path, dtype):
    array = np.array([[0, 1], [1, 0]]).astype(dtype)
    safetensors.numpy.save_file({"w": array}, tmp_path / "p.safetensors")
    read = SpecReader().read(str(tmp_path / "p.safetensors"))["w"]
    assert (read.dtype, read.tolist()) == (array.dtype, array.tolist())


def test_a_float8_file_is_an_argument(cli):
    Path("m.py").write_text("def f(p):\n    return p['w'].astype('float32') * 2\n")
    safetensors.numpy.save_file({"w": np.ones(3).astype("float8_e4m3fn")}, "p.safetensors")
    code, out, _ = cli("m.py", "--arg", "p.safetensors")
    assert code == 0 and "float8_e4m3fn" in out


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    whole, header = safetensors.numpy.save({"w": np.ones(4)}), b'{"w":{"dtype":"F4","shape":[2],"data_offsets":[0,1]}}'
    np.savez_compressed(tmp_path / "packed.npz", w=np.arange(999))
    packed = (tmp_path / "packed.npz").read_bytes()
    np.save(tmp_path / "narrow.npy", np.ones(2).astype("bfloat16"))
    files = {
        "empty.safetensors": b"",
        "short.safetensors": whole[:-1],
        "noise.safetensors": whole[::-1],
        "float4.safetensors": len(header).to_bytes(8, "little") + header + b"\0",
        "packed.npz": packed[:60] + bytes(40) + packed[100:],
        "narrow.npy": (tmp_path / "narrow.npy").read_bytes(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(TranspileError, match=f"cannot read .*{name}"):
            SpecReader().read(str(tmp_path / name))

import sys

import pytest

import jaxtrans
from jaxtrans.cli import main

PLUGIN = """
from jaxtrans.backend import Backend, Output

class Doubling(Backend):
    interface_version = 1
    suffix = ".txt"
    default_options = {"label": "plain", "factor": 2, "loud": False}

    def supports(self, op):
        return op.name == "mul"

    def emit(self, module):
        return Output(repr(sorted(self.options.items())))

    def load(self, module, path):
        return lambda x: x * self.options["factor"]

class Future(Doubling):
    interface_version = 999

class Unfinished(Backend):
    interface_version = 1
"""
ENTRIES = """
[jaxtrans.backends]
doubling = sample_plugin:Doubling
future = sample_plugin:Future
unfinished = sample_plugin:Unfinished
stranger = sample_plugin:Output
broken = broken_plugin:Backend
numpy = broken_plugin:Backend
"""


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    (tmp_path / "sample_plugin.py").write_text(PLUGIN)
    (tmp_path / "broken_plugin.py").write_text("raise SystemExit('needs a GPU')")
    info = tmp_path / "sample_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sample-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRIES)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("sample_plugin", None)


def test_listing_imports_no_plugin():
    assert {"doubling", "broken", "python", "numpy", "cpp"} <= set(jaxtrans.targets())
    assert "sample_plugin" not in sys.modules


@pytest.mark.parametrize("target", ["doubling", "numpy"])
def test_a_broken_plugin_harms_no_other(target):
    assert jaxtrans.transpile(lambda x: x + x, 1.0, target=target)(4.0) == 8.0


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("broken", "failed to load.*needs a GPU"),
        ("future", "version 999.*upgrade"),
        ("unfinished", "does not define emit, load, supports"),
        ("stranger", "not a subclass"),
        ("fortran", "unknown target 'fortran'.*cpp, doubling"),
    ],
)
def test_unusable_targets(target, message):
    with pytest.raises(jaxtrans.TranspileError, match=message):
        jaxtrans.transpile(lambda x: x, 1.0, target=target)


def test_command_line_options_and_exit_codes(tmp_path, capsys):
    model = tmp_path / "twice.py"
    model.write_text("def f(x):\n    return x + x\ndef g(x):\n    return x - 1\n")
    common = [f"{model}:f", "--target", "doubling", "--option"]
    assert main([*common, "label=3", "--option", "loud=true"]) == 0
    assert capsys.readouterr().out == "[('factor', 2), ('label', '3'), ('loud', True)]\n"
    assert main([*common, "factor=3", "-o", str(tmp_path / "out")]) == 1
    assert "differs from JAX" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert [main([*common, bad]) for bad in ("factor=many", "loud=2", "colour=red", "factor")] == [2] * 4
    assert main([f"{model}:g", "--target", "doubling"]) == 3
    assert "twice.py:4" in capsys.readouterr().err

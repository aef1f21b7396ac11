"""The ready-made suite on the built-in targets, and the example plugin as a third party would install it."""

import ast
import dataclasses
import os
import re
import subprocess
import sys
import tomllib
from typing import get_args

import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT

from jaxtrans import UnsupportedError, loops, testing, transpile
from jaxtrans.loops import compiler, traverse
from jaxtrans.testing.cases import CASES
from jaxtrans_cpp import CppBackend
from jaxtrans_numpy import NumpyBackend

PLUGIN = ROOT / "examples" / "jaxtrans-js"
PUBLIC = {"jaxtrans.backend", "jaxtrans.emit.names", "jaxtrans.emit.templates", "jaxtrans.errors", "jaxtrans.ir"}


@pytest.mark.toolchains
class TestPython(testing.BackendSuite):
    target = "python"


@pytest.mark.toolchains
class TestNumpy(testing.BackendSuite):
    target = "numpy"


@pytest.mark.toolchains
class TestCpp(testing.BackendSuite):
    target = "cpp"


@pytest.fixture
def with_plugin(tmp_path):
    """Runs Python where the plugin is installed, with the entry points that it declares."""
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    record = tmp_path / "jaxtrans_js-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0\n")
    for group, entries in project["entry-points"].items():
        lines = [f"[{group}]", *(f"{name} = {value}" for name, value in entries.items())]
        (record / "entry_points.txt").write_text("\n".join(lines))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(PLUGIN)])}

    def run(*arguments):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=PLUGIN, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
        return result.stdout

    return run


def test_plugin_is_listed(with_plugin):
    assert "js" in with_plugin("-m", "jaxtrans", "--list-targets").split()


@pytest.mark.toolchains
def test_plugin_passes_its_own_tests(with_plugin):
    assert "skipped" not in with_plugin("-m", "pytest", "-q", "-p", "no:cacheprovider")


def test_plugin_is_small_and_uses_only_the_public_interface():
    files = [path for path in PLUGIN.rglob("*") if path.suffix in (".py", ".js", ".mjs", ".jinja", ".toml")]
    assert sum(len(path.read_text().splitlines()) for path in files) <= 500
    imported = set()
    for path in PLUGIN.glob("jaxtrans_js/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names}
    used = {name for name in imported if name.startswith("jax") and not name.startswith("jaxtrans_js")}
    assert {name.rpartition(".")[0] for name in used - {"jaxtrans.loops"}} == PUBLIC
    assert not [name for name in used if "._" in name]


def test_suite_catches_a_wrong_answer_and_an_undeclared_refusal(monkeypatch):
    suite, cases = TestNumpy(), {case.name: case for case in CASES}
    suite.test_agrees_with_jax(cases["scalars"])
    monkeypatch.setattr(NumpyBackend, "load", lambda *_: lambda x, n, flag: -x)
    with pytest.raises(AssertionError, match="differs"):
        suite.test_agrees_with_jax(cases["scalars"])
    monkeypatch.setattr(NumpyBackend, "supports", lambda *_: False)
    with pytest.raises(UnsupportedError):
        suite.test_agrees_with_jax(cases["float16"])
    suite.lacks = {"narrow_floats"}
    suite.test_agrees_with_jax(cases["float16"])


def features(procedure):
    """The kinds of node in a procedure, and their special forms."""
    for statement in loops.walk(procedure.body):
        for node in (statement, *traverse.parts(traverse.operands(statement))):
            yield type(node).__name__
            yield from re.findall(r"(floordiv|mod|min|max)\(", str(traverse.index_in(node)))
        forms = {key: getattr(statement, key, None) for key in ("within", "scratch", "prelude", "reverse", "otherwise")}
        yield from (key for key, value in forms.items() if value)
        if isinstance(statement, loops.Call):
            yield from ["failing callee"] * statement.callee.can_fail
            yield from ("pointer offset" for x in statement.arguments if isinstance(x, loops.Pointer) and x.offset)


def test_suite_reaches_every_node_that_a_plugin_can_meet(monkeypatch, capfd):
    monkeypatch.setattr(CppBackend, "loop_target", loops.Target())
    seen, suite = set(), TestCpp()
    with compiler.observing(lambda stage: stage.name == compiler.LAST_STAGE and seen.update(features(stage.procedure))):
        for case in (case for case in CASES if case.needs in (None, "symbolic_sizes") and case.name != "library"):
            transpile(case.function, *case.types(), target="cpp")
        suite.test_failed_check_raises_its_message("callee")
        suite.test_takes_the_mark_of_a_backward_pass()
        suite.test_prints_or_refuses_to(capfd)
    nodes = {node.__name__ for node in (*get_args(loops.Statement), *get_args(loops.Expression))}
    forms = {"within", "scratch", "prelude", "reverse", "otherwise", "failing callee", "pointer offset"}
    assert seen == {*nodes, *forms, "Pointer", "floordiv", "mod", "min", "max"}


def test_an_argument_that_no_op_touches_is_offered_to_the_backend(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "supports", lambda _, op: all(x.dtype.name != "float16" for x in op.inputs))
    with pytest.raises(UnsupportedError, match=r"z: an array of the type f16\[3\]"):
        transpile(lambda z: z, np.zeros(3, np.float16), target="numpy")


@pytest.mark.parametrize("total", [jnp.sum, lambda x: jnp.cumsum(x)[-1], lambda x: x.reshape(-1, 2).sum(0)[0] * 2])
def test_a_long_sum_is_accurate_without_float64(monkeypatch, total):
    monkeypatch.setattr(CppBackend, "loop_target", dataclasses.replace(CppBackend.loop_target, float64=False))
    x = np.full(1 << 22, 0.1, np.float32)
    program = transpile(total, x, target="cpp")
    assert "double" not in program.source
    np.testing.assert_allclose(program(x), x.sum(dtype=np.float64), rtol=3e-5)

"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import re
import runpy
import shlex
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.docs import blocks, run_readme

import jaxtrans

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def keeping(functions):
    return lambda f, *args, **kwargs: functions.append(f) or jaxtrans.transpile(f, *args, **kwargs)


def test_the_readmes_examples(tmp_path):
    run_readme(tmp_path)
    assert (tmp_path / "slope" / "CMakeLists.txt").exists()


@pytest.mark.parametrize(
    "name", ["api", "compat", "device", "passes", "sparse", pytest.param("torch", marks=pytest.mark.torch)]
)
def test_the_example_that_opens_a_page(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = blocks(ROOT / "docs" / f"{name}.md", "python")[0]
    assert "assert " in script
    exec(script, {})


@pytest.mark.parametrize("number", range(3), ids=["nnx", "linen", "equinox"])
def test_a_models_recipe(number, tmp_path, monkeypatch):
    if number == 0:
        # Flax 0.12.12 cannot import NNX under JAX 0.12.2.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(tmp_path)
    shared, *recipes = blocks(ROOT / "docs" / "models.md", "python")
    exec(
        shared + recipes[number].replace("jaxtrans.transpile(", "transpile("),
        scope := {"transpile": keeping(kept := [])},
    )
    np.testing.assert_allclose(jaxtrans.load("predict")(scope["x"]), kept[0](scope["x"]), rtol=1e-5)


def test_the_dialect_in_the_manual(monkeypatch):
    exec(blocks(ROOT / "docs" / "backends.md", "python")[-1], scope := {})
    monkeypatch.setattr("jaxtrans.api.backend_class", lambda target: scope["Xp"])

    def f(tree):
        return jax.lax.fori_loop(0, 3, lambda i, x: jnp.maximum(jnp.sin(x), x.sum() / 9), tree["x"])

    program = jaxtrans.transpile(f, {"x": np.ones(4, np.float32)}, target="xp")
    assert "xp.maximum(" in program.source and program.check()


@pytest.mark.slow
def test_the_walk_through(tmp_path):
    page = ROOT / "docs" / "mending-a-gradient.md"
    layer, solid, moduli, model, training = blocks(page, "python")
    for name, source in {"layer": layer, "solid": solid, "model": model}.items():
        (tmp_path / f"{name}.py").write_text(source)

    def run(transcript):
        command, _, shown = transcript.partition("\n")
        done = subprocess.run([sys.executable, "-m", *shlex.split(command)[1:]], cwd=tmp_path, capture_output=True)
        said = done.stderr.decode().replace(f"{tmp_path}/", "")
        assert shown in said
        return done.returncode, said

    *transcripts, verify, shrink = blocks(page, "console")
    for transcript in (*transcripts, shrink):
        assert run(transcript)[0] == ("--find-" in transcript)
    for script in (moduli, training):
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert "return jnp.sqrt(x)" in (tmp_path / "bug.py").read_text()
    source, faulty = (tmp_path / "grad.py").read_text(), r"np.where\(mask, product, 0.0\) \* \(\s*0.5 / root\s*\)"
    (tmp_path / "grad.py").write_text(re.sub(faulty, "np.where(mask, product * (0.5 / root), 0.0)", source))
    code, said = run(verify)
    assert code == 0 and "repaired" in said


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_coverage_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "coverage_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/coverage_table.py"

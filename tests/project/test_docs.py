"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_readmes_examples(tmp_path):
    model, script = blocks(ROOT / "README.md", "python")
    (tmp_path / "model.py").write_text(model)
    command, _, shown = blocks(ROOT / "README.md", "console")[0].partition("\n")
    printed = subprocess.check_output([sys.executable, "-m", *shlex.split(command)[1:]], cwd=tmp_path, text=True)
    assert printed.endswith(shown)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "slope" / "CMakeLists.txt").exists()


@pytest.mark.parametrize("name", ["api", "compat", "passes"])
def test_the_example_that_opens_a_page(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = blocks(ROOT / "docs" / f"{name}.md", "python")[0]
    assert "assert " in script
    exec(script, {})


def test_the_edit_in_the_walk_through_is_a_repair(tmp_path):
    model, edited = blocks(ROOT / "docs" / "mending-a-gradient.md", "python")
    (tmp_path / "model.py").write_text(model)
    (tmp_path / "grad.py").write_text(f"import numpy as np\n\n\n{edited}")
    command = [sys.executable, "-m", "jaxtrans", "model.py", "--grad", "--target", "numpy", "--verify", "grad.py"]
    assert "repaired" in subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_coverage_page_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "coverage_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/coverage_table.py"

"""The package works once it is installed, away from this checkout."""

import os
import subprocess
import sys
import venv
import zipfile

import pytest
from support import ROOT
from support.docs import run_readme

pytestmark = pytest.mark.toolchains

MODEL = "import jax.numpy as jnp\n\n\ndef softplus(x):\n    return jnp.log(1 + jnp.exp(x))\n"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--quiet", *arguments)


def wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(path).namelist()}
    assert all(name.startswith("jaxtrans") for name in top_level)
    return path


def git_url(folder):
    """A repository of the files as they are now, whether or not the checkout is one."""
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@test"]
    run("git", "init", "--quiet", "--bare", folder)
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--message", "Snapshot", cwd=ROOT)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_all_targets_run_when_installed(source, tmp_path):
    site = tmp_path / "site"
    pip("install", "--no-deps", "--target", site, source(tmp_path / "source"))
    (tmp_path / "model.py").write_text(MODEL)
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    packages = "jaxtrans, jaxtrans_python, jaxtrans_numpy, jaxtrans_cpp, jaxtrans_templates"
    where = run(sys.executable, "-c", f"import {packages}; print({packages})", **options)
    assert where.count(str(site)) == 5
    for target in ("python", "numpy", "cpp"):
        assert "grad_softplus(" in run(
            sys.executable, "-m", "jaxtrans", "softplus", "--grad", "--target", target, **options
        )
    run_readme(tmp_path, options["env"])


def test_a_saved_numpy_file_needs_numpy_alone(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    run(sys.executable, "-m", "jaxtrans", "softplus", "--grad", "--target", "numpy", "-o", "out", cwd=tmp_path)
    venv.create(tmp_path / "bare", with_pip=True)
    python = tmp_path / "bare" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "numpy")
    script = "from grad_softplus import grad_softplus; print(grad_softplus(0.0))"
    assert run(python, "-c", script, cwd=tmp_path / "out").strip() == "0.5"

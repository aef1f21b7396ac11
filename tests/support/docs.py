"""The examples in the manual."""

import re
import shlex
import subprocess
import sys

from support import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_readme(folder, environment=None):
    *uses, model = blocks(ROOT / "README.md", "python")
    (folder / "model.py").write_text(model)
    command, _, shown = blocks(ROOT / "README.md", "console")[0].partition("\n")
    printed = subprocess.check_output(
        [sys.executable, "-m", *shlex.split(command)[1:]], cwd=folder, env=environment, text=True
    )
    assert printed.endswith(shown)
    subprocess.run([sys.executable, "-c", "".join(uses)], cwd=folder, env=environment, check=True)

"""Starts real MPI ranks, with a time limit."""

import importlib.util
import os
import subprocess
import sys

import pytest

from jaxtrans.spmd.job import find_programs

SECONDS = 300

needs_mpi = pytest.mark.skipif(
    not (find_programs("mpiexec") and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and an MPI"
)


def launch(ranks, *command, cwd, **environment):
    sharing = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe", "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    process = subprocess.Popen(
        [find_programs("mpiexec")[0], "-n", str(ranks), *command],
        cwd=cwd,
        env={**os.environ, **sharing, "OMP_NUM_THREADS": "1", **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        out, errors = process.communicate(timeout=SECONDS)
    except subprocess.TimeoutExpired:
        process.terminate()  # Unlike a kill, it lets mpiexec end the ranks.
        pytest.fail(f"the ranks hang:\n{process.communicate()[1]}")
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)


def run_script(ranks, script, cwd, **environment):
    (cwd / "driver.py").write_text(script)
    return launch(ranks, sys.executable, "driver.py", cwd=cwd, **environment)


def assert_succeeds(result):
    assert result.returncode == 0, result.stderr[-4000:]

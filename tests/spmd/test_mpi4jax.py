"""Programs written with mpi4jax, on real ranks."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from support.mpi import assert_succeeds, launch, needs_mpi


@pytest.mark.slow
@needs_mpi
@pytest.mark.skipif(not importlib.util.find_spec("mpi4jax"), reason="needs mpi4jax")
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_call_of_mpi4jax_on_every_target(tmp_path, ranks):
    script = Path(__file__).with_name("mpi4jax_ranks.py")
    path = os.pathsep.join([str(script.parents[1]), os.environ.get("PYTHONPATH", "")])
    assert_succeeds(launch(ranks, sys.executable, "-m", "mpi4py", script, cwd=tmp_path, PYTHONPATH=path))

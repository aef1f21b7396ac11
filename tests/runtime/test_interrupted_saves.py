"""A save is stopped before each of its changes to the folder in turn, with no chance to clean up."""

import contextlib
import itertools
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from support.saving import states_during

import jaxtrans

X = np.ones(20, np.float32)
W = np.random.default_rng(0).normal(size=(20, 20)).astype(np.float32)


def model(weights, shift, name="model"):
    return jaxtrans.transpile(lambda x: x @ weights + shift, X, target="numpy", name=name)


def run(folder, name="model"):
    """As a user without jaxtrans would."""
    return runpy.run_path(str(folder / f"{name}.py"))[name](X).tolist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def versions():
    return model(W, 1.0), model(2 * W, 5.0), model(3 * W, 7.0)


def test_no_state_is_a_mixture_and_each_can_be_saved_over(tmp_path, monkeypatch, versions):
    old, new, _ = versions
    old.save(tmp_path / "out")
    states = states_during(new.save, tmp_path / "out", monkeypatch)
    assert len(states) > 4
    for state, program in zip(states, itertools.cycle(versions)):
        if (state / "model.py").exists():
            assert run(state) in (old(X).tolist(), new(X).tolist())
        else:
            with pytest.raises(jaxtrans.TranspileError, match="interrupted"):
                jaxtrans.load(state)
        program.save(state)
        assert run(state) == program(X).tolist()


def test_the_next_save_leaves_no_trace_of_the_interrupted_one(tmp_path, monkeypatch, versions):
    old, new, _ = versions
    old.save(tmp_path / "out")
    for state in states_during(new.save, tmp_path / "out", monkeypatch):
        new.save(state)
        assert contents(state) == contents(tmp_path / "out")


def test_an_edit_after_an_interruption_is_kept(tmp_path, monkeypatch, versions):
    old, new, _ = versions
    old.save(tmp_path / "out")
    for state in states_during(new.save, tmp_path / "out", monkeypatch):
        (state / "model.py").write_text("mine")
        with pytest.raises(jaxtrans.TranspileError, match="edited"):
            new.save(state)
        assert (state / "model.py").read_text() == "mine"


def test_ctrl_c_twice_in_a_row(tmp_path, monkeypatch, versions):
    versions[0].save(tmp_path)
    replace = os.replace

    def interrupted(source, target):
        replace(source, target)
        if not os.path.basename(target).startswith("."):
            raise KeyboardInterrupt

    for program in versions[1:]:
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            program.save(tmp_path)
    versions[0].save(tmp_path)
    assert run(tmp_path) == versions[0](X).tolist()


def test_stale_bytecode_does_not_meet_new_weights(tmp_path, versions):
    for program in versions[:2]:
        os.utime(program.save(tmp_path), (0, 0))
        command = [sys.executable, "-E", "-c", "import model; print(model.model([1.0] * 20).tolist())"]
        assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == str(program(X).tolist())

"""Programs that an earlier release saved still verify, and are still known as unedited."""

import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT
from support.agreement import TARGETS, assert_close

import jaxtrans

ARCHIVES = sorted((ROOT / "tests/saved").glob("*.zip"))
TABLE = (np.arange(130 * 130, dtype=np.float32).reshape(130, 130) % 7 - 3) / 130


def stored(settings, x):
    """The archives were made from this function, so it must not change."""
    return {"y": jnp.tanh(x @ TABLE) * settings["gain"], "size": jnp.mean(x**2)}


def program_for(target):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 130"), np.float32)
    return jaxtrans.transpile(stored, {"gain": 2.0}, x, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_an_archived_program_verifies_and_can_be_saved_over(archive, target, tmp_path):
    zipfile.ZipFile(archive).extractall(tmp_path)
    program = program_for(target)
    (main,) = (path for path in (tmp_path / target).glob("stored.*") if path.suffix in (".py", ".cpp"))
    assert program.verify(main, {"gain": 0.5}, TABLE[:5])
    assert program.save(main).read_text() == program.source


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_an_archived_program_loads(archive, target, tmp_path):
    zipfile.ZipFile(archive).extractall(tmp_path)
    if (archive.stem, target) == ("format-1", "cpp"):
        with pytest.raises(jaxtrans.TranspileError, match="Save the function again"):
            jaxtrans.load(tmp_path / target)
    else:
        assert_close(jaxtrans.load(tmp_path / target)({"gain": 0.5}, TABLE[:5]), stored({"gain": 0.5}, TABLE[:5]))


def test_a_program_still_loads_after_a_newer_one_is_saved_beside_it(tmp_path):
    zipfile.ZipFile(ARCHIVES[-1]).extractall(tmp_path)
    jaxtrans.transpile(lambda x: x + 1, TABLE[0], target="cpp", name="newer").save(tmp_path / "cpp", example=False)
    assert "microkernel.h" in (tmp_path / "cpp/jaxtrans/contraction.h").read_text()
    loaded = jaxtrans.load(tmp_path / "cpp/stored.cpp")
    assert_close(loaded({"gain": 0.5}, TABLE[:5]), stored({"gain": 0.5}, TABLE[:5]))

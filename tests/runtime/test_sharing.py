"""The programs of one model share a weights file, and no save changes what another program computes."""

import functools
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agreement import assert_close, normal
from support.saving import states_during

import jaxtrans

X = normal(130)
USES = {"whole": "abc", "same": "abc", "front": "ab", "back": "bc", "last": "c"}


@functools.cache
def program(name, seed, target="numpy"):
    params = {key: normal(130, 130, seed=10 * seed + number) / 10 for number, key in enumerate("abc")}
    return jaxtrans.transpile(
        lambda x: functools.reduce(lambda x, key: x @ params[key], USES[name], x), X, target=target, name=name
    )


def large_files(folder):
    return {
        path.name: round(path.stat().st_size / 130**2 / 4) for path in folder.iterdir() if path.stat().st_size > 6e4
    }


def assert_hold(folder, seeds, target="numpy"):
    for name, seed in seeds.items():
        made = program(name, seed, target)
        assert_close(jaxtrans.load(folder / f"{name}.{'cpp' if target == 'cpp' else 'py'}")(X), made(X), 0)


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["whole", "same"], {"whole.safetensors": 3}),
        (["whole", "last"], {"whole.safetensors": 3}),
        (["last", "back", "whole"], {"whole.safetensors": 3}),
        (["front", "back"], {"back.shared.safetensors": 3}),
        (["front", "back", "whole"], {"whole.safetensors": 3}),
        (["front", "last"], {"front.safetensors": 2, "last.safetensors": 1}),
    ],
)
def test_each_array_is_stored_once_and_retraining_keeps_the_names(tmp_path, names, files):
    for seed in (0, 1):
        for name in names:
            program(name, seed).save(tmp_path)
        assert large_files(tmp_path) == files
        assert_hold(tmp_path, dict.fromkeys(names, seed))
        assert all(file in (tmp_path / "pyproject.toml").read_text() for file in files)


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(list(USES)), st.integers(0, 1)), min_size=3, max_size=8))
def test_no_save_changes_another_program(saves):
    with tempfile.TemporaryDirectory() as folder:
        for count, (name, seed) in enumerate(saves, 1):
            assert program(name, seed).save(folder).read_text() == program(name, seed).source
            assert_hold(Path(folder), dict(saves[:count]))


@pytest.mark.parametrize(
    ("before", "name", "seed"), [(["whole", "front", "back"], "whole", 1), (["back", "last"], "whole", 0)]
)
def test_an_interrupted_save_breaks_no_other_program(tmp_path, monkeypatch, before, name, seed):
    for each in before:
        program(each, 0).save(tmp_path / "out")
    others = {each: 0 for each in before if each != name}
    for state in states_during(program(name, seed).save, tmp_path / "out", monkeypatch):
        assert_hold(state, others)
        program(name, seed).save(state)
        assert_hold(state, {**others, name: seed})
        for each in others:
            program(each, 1).save(state)
        assert_hold(state, dict.fromkeys(others, 1))


def test_a_program_that_gives_up_its_weights_leaves_them_to_the_others(tmp_path):
    for name in ("whole", "last"):
        program(name, 0).save(tmp_path)
    jaxtrans.transpile(lambda x: -x, X, target="numpy", name="whole").save(tmp_path)
    assert large_files(tmp_path) == {"last.safetensors": 1}
    assert_hold(tmp_path, {"last": 0})


def test_a_file_that_the_user_copied_in_serves_all_and_is_kept(tmp_path):
    for name in ("back", "last"):
        program(name, 0).save(tmp_path / "old")
    program("back", 1).save(tmp_path / "new")
    copied = Path(shutil.copy(tmp_path / "new/back.safetensors", tmp_path / "old"))
    with pytest.raises(jaxtrans.TranspileError, match=r"back\.safetensors: edited"):
        program("back", 0).save(tmp_path / "old")
    program("whole", 1).save(tmp_path / "old")
    assert copied.read_bytes() == (tmp_path / "new/back.safetensors").read_bytes()
    assert_hold(tmp_path / "old", {"back": 1, "last": 1, "whole": 1})


def test_compiled_programs_share_too(tmp_path):
    for name in ("last", "back"):
        program(name, 0, "cpp").save(tmp_path, example=False)
    assert large_files(tmp_path) == {"back.weights": 2}
    assert_hold(tmp_path, {"last": 0, "back": 0}, "cpp")

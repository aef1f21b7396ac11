import json
import warnings

import jax
import jax.numpy as jnp
import pytest

from jaxtrans import TranspileError, transpile
from jaxtrans.runtime.saving import save_files


def save(folder, text, overwrite=False, main="f.py"):
    save_files(folder, main, {main: text, "lib/weights.bin": text.encode()}, overwrite=overwrite)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_its_own_files_are_replaced(tmp_path):
    save(tmp_path, "one")
    save(tmp_path, "two")
    save(tmp_path, "three", main="g.py")
    assert (tmp_path / "f.py").read_text() == "two"
    assert (tmp_path / "lib/weights.bin").read_text() == "three"


def test_saving_is_deterministic(tmp_path):
    save(tmp_path / "a", "one")
    save(tmp_path / "b", "other")
    save(tmp_path / "b", "one")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("edited", ["f.py", "lib/weights.bin"])
def test_an_edit_stops_the_whole_save(tmp_path, edited):
    save(tmp_path, "one")
    (tmp_path / edited).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(TranspileError, match=f"{edited}.*--force"):
        save(tmp_path, "two")
    assert contents(tmp_path) == before
    save(tmp_path, "two", overwrite=True)
    assert (tmp_path / edited).read_text() == "two"


@pytest.mark.parametrize(
    "damage", [lambda _: "{", lambda _: "[]", lambda text: json.dumps({**json.loads(text), "format": 4})]
)
def test_an_unreadable_record_vouches_for_nothing(tmp_path, damage):
    save(tmp_path, "one")
    record = tmp_path / ".f.py.jaxtrans"
    record.write_text(damage(record.read_text()))
    with pytest.raises(TranspileError, match="not replacing"):
        save(tmp_path, "two")


def test_an_unchanged_file_keeps_its_time(tmp_path):
    save(tmp_path, "one")
    before = (tmp_path / "f.py").stat()
    save(tmp_path, "one")
    after = (tmp_path / "f.py").stat()
    assert (before.st_ino, before.st_mtime_ns) == (after.st_ino, after.st_mtime_ns)


def test_a_failed_write_leaves_the_old_files(tmp_path):
    save_files(tmp_path, "f.py", {"f.py": "one"}, overwrite=False)
    (tmp_path / "lib").write_text("a file where a folder is needed")
    before = contents(tmp_path)
    with pytest.raises(TranspileError, match="cannot save"):
        save(tmp_path, "two")
    assert contents(tmp_path) == before


def test_links_and_permissions_survive(tmp_path):
    save(tmp_path, "one")
    (tmp_path / "f.py").rename(tmp_path / "real.py")
    (tmp_path / "real.py").chmod(0o750)
    (tmp_path / "f.py").symlink_to("real.py")
    save(tmp_path, "two")
    assert (tmp_path / "real.py").read_text() == "two"
    assert (tmp_path / "real.py").stat().st_mode & 0o777 == 0o750


def test_files_stay_inside_the_folder(tmp_path):
    with pytest.raises(TranspileError, match="outside"):
        save_files(tmp_path / "out", "f.py", {"../f.py": ""}, overwrite=True)


def test_other_line_endings_are_no_edit(tmp_path):
    save(tmp_path, "one\n")
    (tmp_path / "f.py").write_bytes(b"one\r\n")
    save(tmp_path, "two\n")
    assert (tmp_path / "f.py").read_text() == "two\n"


def dynamics(state, force):
    return jnp.sin(state) * force


@pytest.mark.parametrize("target", ["numpy", "cpp"])
def test_another_function_of_the_same_name_does_not_replace_the_first(tmp_path, target):
    def save_jacobian(argnums, **options):
        return transpile(jax.jacfwd(dynamics, argnums), 1.0, 2.0, target=target, **options).save(tmp_path)

    with warnings.catch_warnings(action="error"):
        first = save_jacobian(0).read_text()
        path = save_jacobian(0)
    with pytest.raises(TranspileError, match=r"argnums=0.*argnums=1.*--name"):
        save_jacobian(1)
    assert save_jacobian(1, name="by_force") != path
    assert path.read_text() == first


def test_files_that_a_program_no_longer_has_are_removed_unless_edited(tmp_path):
    save_files(tmp_path, "f.py", {"f.py": "one", "f.npz": b"old", "notes": "ours"}, overwrite=False, is_whole=True)
    (tmp_path / "notes").write_text("mine")
    save_files(tmp_path, "f.py", {"f.py": "two"}, overwrite=False, is_whole=True)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["f.py", "notes"]

"""The disk cache stays within its limit, and takes nothing that is in use."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxtrans import cache
from jaxtrans.errors import TranspileError

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRANS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAXTRANS_CACHE_BYTES", str(9 * MEGABYTE // 2))
    return tmp_path


def entry(recipe, size=MEGABYTE):
    return cache.cached_file("file", recipe, lambda work: (work / "file").write_bytes(bytes(size)))


def an_hour_passes(folder):
    for path in folder.rglob("*"):
        os.utime(path, (time.time(), path.stat().st_mtime - 3600))


def test_the_least_recently_used_go_first(folder):
    paths = {}
    for name in "abcdae":
        paths[name] = entry(name)
        an_hour_passes(folder)
    assert [name for name, path in paths.items() if path.exists()] == ["a", "d", "e"]
    assert entry("b").stat().st_size == MEGABYTE


def test_any_history_stays_within_the_limit(folder):
    choose = random.Random(0)
    for _ in range(60):
        recipe = choose.randrange(20)
        assert entry(recipe, recipe * 100_000).exists()
        assert sum(path.stat().st_size for path in folder.rglob("file")) <= 9 * MEGABYTE // 2
        an_hour_passes(folder)


def test_what_was_just_handed_out_stays_even_beyond_the_limit():
    paths = [entry(number) for number in range(6)]
    assert all(path.exists() for path in paths)


def test_an_entry_that_is_used_while_it_is_being_evicted_stays(folder, monkeypatch):
    used = entry("used", 4 * MEGABYTE)
    an_hour_passes(folder)
    list_entries = cache._entries
    monkeypatch.setattr(cache, "_entries", lambda folder: (list_entries(folder), entry("used"))[0])
    entry("new")
    assert used.exists()
    assert entry("used", 1).stat().st_size == 4 * MEGABYTE


def test_a_long_build_is_not_evicted(folder):
    def build(work):
        (work / "file").write_bytes(bytes(5 * MEGABYTE))
        an_hour_passes(folder)
        with ThreadPoolExecutor() as other:
            other.submit(entry, "other").result()

    assert cache.cached_file("file", "long", build).stat().st_size == 5 * MEGABYTE


def test_other_files_in_the_folder_are_left_alone(folder):
    own = [folder / "notes" / "sha256", folder / ("0" * 32) / "data"]
    for path in own:
        path.parent.mkdir()
        path.write_bytes(bytes(5 * MEGABYTE))
    an_hour_passes(folder)
    entry("new", 5 * MEGABYTE)
    assert all(path.exists() for path in own)


def test_a_damaged_ledger_is_counted_again(folder):
    old = entry("old", 4 * MEGABYTE)
    an_hour_passes(folder)
    (folder / "bytes-in-entries").write_bytes(b"\xff")
    entry("new")
    assert not old.exists()


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("JAXTRANS_CACHE_BYTES", "2 GB")
    with pytest.raises(TranspileError, match=r"JAXTRANS_CACHE_BYTES.*'2 GB'"):
        entry("any")

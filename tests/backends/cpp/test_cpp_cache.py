"""The build cache, and what happens when a compiler is missing or fails."""

import ctypes
import subprocess
import sys

import pytest

from jaxtrans.cache import cached_file
from jaxtrans.errors import BuildError, MissingToolError, TranspileError
from jaxtrans_cpp.building import toolchain

# Says when it starts to build, and finishes once its input closes.
BUILDER = """
import sys
from jaxtrans.cache import cached_file
def build(folder):
    (folder / "file").write_text("half")
    print("building", flush=True)
    sys.stdin.read()
    (folder / "file").write_text("whole")
print("started", flush=True)
print(cached_file("file", "recipe", build).read_text())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache"
    monkeypatch.setenv("JAXTRANS_CACHE_DIR", str(folder))
    return folder


def start_builder():
    process = subprocess.Popen(
        [sys.executable, "-c", BUILDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout.readline() == "started\n"
    return process


def cached_text(text, recipe="recipe"):
    return cached_file("file", recipe, lambda folder: (folder / "file").write_text(text))


def constant(value, name="value.cpp", **options):
    return toolchain.build_library({name: f'extern "C" int step() {{ return {value}; }}'}, [name], **options)


def step(library):
    return ctypes.CDLL(str(library)).step()


def test_a_recipe_is_built_once():
    assert cached_text("first").read_text() == cached_text("second").read_text() == "first"
    assert cached_text("second", "another recipe").read_text() == "second"


@pytest.mark.slow
def test_parallel_processes_build_once():
    first = start_builder()
    assert first.stdout.readline() == "building\n"
    others = [start_builder() for _ in range(3)]
    assert [process.communicate(timeout=60)[0] for process in [first, *others]] == ["whole\n"] * 4


def test_a_killed_build_leaves_no_trace(cache):
    with start_builder() as process:
        assert process.stdout.readline() == "building\n"
        process.kill()
    assert cached_text("rebuilt").read_text() == "rebuilt"
    assert not list(cache.glob("*/build-*"))


DAMAGE = {
    "truncated": lambda path: path.write_text("fir"),
    "altered": lambda path: path.write_text("First"),
    "missing": lambda path: path.unlink(),
    "no checksum": lambda path: path.with_name("sha256").unlink(),
    "bad checksum": lambda path: path.with_name("sha256").write_bytes(b"\xff"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(damage):
    DAMAGE[damage](cached_text("first"))
    assert cached_text("second").read_text() == "second"


def test_an_unusable_cache_folder_is_done_without(cache):
    cache.write_text("the user's file")
    assert cached_text("first").read_text() == "first"
    assert cache.read_text() == "the user's file"


def test_source_and_flags_choose_the_library(monkeypatch):
    first = constant(1)
    built = first.stat().st_mtime_ns
    assert (constant(1), first.stat().st_mtime_ns) == (first, built)
    assert [step(first), step(constant(2)), step(constant("N", flags=["-DN=3"]))] == [1, 2, 3]
    for value in (4, 5):
        monkeypatch.setenv("JAXTRANS_CXXFLAGS", f"-DN={value}")
        assert step(constant("N")) == value


def test_several_sources_with_awkward_names():
    files = {
        "math.h": "int part();",
        "-o $(x) é.cpp": '#include <math.h>\n#include "math.h"\nextern "C" int step() { return part() + lround(1.2); }',
        "sub/@part.cpp": "int part() { return 5; }",
    }
    assert step(toolchain.build_library(files, list(files)[1:])) == 6


def test_a_file_cannot_leave_the_build_folder():
    with pytest.raises(TranspileError, match="outside"):
        constant(1, "../value.cpp")


def test_a_failed_build_shows_the_error_and_is_not_kept(cache):
    with pytest.raises(BuildError, match=r"(?s)building value.cpp failed.*error.*undeclared_name"):
        constant("undeclared_name")
    assert not list(cache.rglob("*.so"))


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(MissingToolError, match=r"'no-such-compiler' was not found.*apt install"):
        constant(1)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MissingToolError, match=r"no C\+\+ compiler was found"):
        constant(1)


@pytest.mark.parametrize(("command", "message"), [("false", "--version` failed"), ("'g++", "cannot read")])
def test_a_command_that_is_no_compiler(command, message):
    with pytest.raises(BuildError, match=message):
        constant(1, compiler=command)


def test_a_flag_that_the_compiler_refuses_is_left_out(tmp_path):
    wrapper = tmp_path / "compiler"
    wrapper.write_text('#!/bin/sh\nfor flag; do [ "$flag" = -fno-thread-jumps ] && exit 1; done\nexec c++ "$@"\n')
    wrapper.chmod(0o755)
    flags = toolchain.supported_flags(toolchain.find_compiler(str(wrapper)))
    assert "-fopenmp-simd" in flags
    assert "-fno-thread-jumps" not in flags
    assert step(constant(8, compiler=str(wrapper))) == 8

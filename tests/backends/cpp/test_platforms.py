"""One saved folder, built for each platform. Its programs use every header of the runtime."""

import contextlib
import re
import subprocess
from types import SimpleNamespace

import pytest
from support import ROOT
from support.cmake import STRICT, build, passed_tests, run
from support.portable_programs import save_sample

from jaxtrans_cpp.building.toolchain import RUNTIME

pytestmark = pytest.mark.toolchains

CALLERS = ROOT / "examples/callers"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    return SimpleNamespace(folder=folder, names=save_sample(folder))


def test_the_sample_uses_every_header_but_those_for_mpi_and_gpus(sample):
    unused = {path.name for path in RUNTIME.glob("*/*.h") if not (sample.folder / "jaxtrans" / path.name).exists()}
    assert unused == {"ranks.h", "launch.h"}


# A pragma otherwise tells Clang that conditions are joined with & on purpose.
@pytest.mark.parametrize(("compiler", "style"), [("g++", ""), ("clang++", "-Wno-bitwise-instead-of-logical")])
def test_standard_cpp_with_no_extension(sample, tmp_path, compiler, style):
    flags = f"{STRICT} -pedantic-errors -DJAXTRANS_STANDARD {style}"
    settings = "-DCMAKE_CXX_STANDARD=17", "-DCMAKE_CXX_EXTENSIONS=OFF"
    build(tmp_path, f"-DCMAKE_CXX_COMPILER={compiler}", flags, *settings, source=sample.folder)
    assert passed_tests(tmp_path) == len(sample.names)


def test_no_extension_is_left_in_the_standard_form(sample):
    """-pedantic-errors lets those pass whose names start with two underscores."""
    for name in [*(f"{program}.cpp" for program in sample.names), "network_example.cpp"]:
        options = "-std=c++17", "-E", "-pthread", "-DJAXTRANS_STANDARD", "-fdirectives-only"
        is_ours, ours = False, []
        for line in run("g++", *options, name, cwd=sample.folder).splitlines():
            if marker := re.match(r'# \d+ "(.)', line):
                is_ours = marker[1] not in "/<"
            elif is_ours and not line.lstrip().startswith("//"):
                ours.append(line)
        assert len(ours) > 100
        assert not [line for line in ours if re.search(r'(?<!")\b__|_Pragma|#pragma|\basm\b', line)]


@contextlib.contextmanager
def wine(prefix, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(prefix))
    monkeypatch.setenv("WINEDEBUG", "-all")
    # It would offer to download these, or wait in a debugger.
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winedbg.exe=")
    try:
        yield
    finally:
        subprocess.run(["wineserver", "--kill"], check=False)


@pytest.mark.parametrize("flags", [STRICT, f"{STRICT} -march=native"], ids=["baseline", "native"])
def test_windows(sample, tmp_path, monkeypatch, flags):
    build(tmp_path, "--toolchain", CALLERS / "mingw.cmake", flags, source=sample.folder, variants=True)
    assert b"pthread_create" in (tmp_path / "build/libsignals.a").read_bytes()
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with wine(tmp_path / "wine", monkeypatch):
        assert passed_tests(tmp_path) == len(sample.names)


def test_webassembly(sample, tmp_path):
    build(tmp_path, STRICT, source=sample.folder, variants=True, launcher=["emcmake"])
    assert passed_tests(tmp_path) == len(sample.names)


def test_macos_links_with_threads_and_weights(sample, tmp_path):
    build(tmp_path, "--toolchain", CALLERS / "macos.cmake", STRICT, source=sample.folder, variants=True)
    executable = (tmp_path / "build/network_example").read_bytes()
    # The magic number of a 64-bit Mach-O file, and its code for ARM.
    assert executable[:8] == bytes.fromhex("cffaedfe0c000001") and b"_pthread_create" in executable
    assert b"_network_weights\0" in (tmp_path / "build/libnetwork.a").read_bytes()

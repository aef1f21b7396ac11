"""Finds the C++ compiler, learns which flags it takes, and builds shared libraries with it."""

import dataclasses
import functools
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jaxtrans_templates
from jaxtrans.errors import BuildError, MissingToolError
from jaxtrans_cpp.cache import cached_file

TEMPLATES = Path(jaxtrans_templates.__file__).parent
RUNTIME = TEMPLATES / "runtime"

_COMPILER_NAMES = ("c++", "g++", "clang++")
_INSTALL_HINT = (
    "Install g++ or clang++ (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "macOS: xcode-select --install), or name a compiler in the CXX environment variable."
)
_REQUIRED_FLAGS = ("-std=c++17", "-O3", "-fPIC", "-DJAXTRANS_CONNECT_BLAS")
# Of each group, the first flag that the compiler takes is used.
_OPTIONAL_FLAGS = (
    ("-march=native", "-mcpu=native"),
    ("-mprefer-vector-width=512",),
    ("-fno-math-errno",),
    ("-fno-trapping-math",),
    # GCC otherwise copies the code after each special case of a math function, and a SIMD loop runs every copy.
    ("-fno-thread-jumps",),
    # A math function is one long chain of dependent steps. These make GCC interleave four iterations, as Clang does.
    ("-funroll-loops",),
    ("--param=max-unroll-times=4",),
    ("--param=max-unrolled-insns=600",),
    ("--param=max-average-unrolled-insns=600",),
    ("-fschedule-insns",),
    ("-fsched-pressure",),
    ("-fopenmp", "-fopenmp-simd"),
    # These three keep a kernel's names to itself: one process may load many kernels called `f`, or one called `step`.
    ("-fno-semantic-interposition",),
    ("-fno-gnu-unique",),
    ("-Wl,-Bsymbolic",),
)
_PROBE_SOURCE = """
#ifdef _OPENMP
#include <omp.h>
int threads() { return omp_get_max_threads(); }
#endif
inline constexpr int needs_cpp17 = 17;
"""
_LIBRARY = "kernel.so"
_CPU_FIELDS = re.compile(r"^(?:model name|flags|Features|CPU implementer|CPU part|cpu|isa)\s*:.*$", re.MULTILINE)
_ERROR_LINE = re.compile(r"\berror\b|undefined reference|cannot find")
_SHOWN_LINES = 15
_SHOWN_COLUMNS = 240


@dataclasses.dataclass(frozen=True)
class Compiler:
    """A compiler's command, and the text in which it states its version."""

    command: tuple[str, ...]
    version: str


def find_compiler(command: str | None = None) -> Compiler:
    """The compiler that `command` names, else the one in $CXX, else the first usual one on the PATH."""
    chosen = _split(command or os.environ.get("CXX", ""), "the compiler's command")
    for name, *arguments in [chosen] if chosen else [[name] for name in _COMPILER_NAMES]:
        if path := shutil.which(name):
            return _identify((os.path.abspath(path), *arguments))
    problem = f"the C++ compiler {chosen[0]!r} was not found" if chosen else "no C++ compiler was found"
    raise MissingToolError(f"{problem}. {_INSTALL_HINT}")


@functools.cache
def supported_flags(compiler: Compiler) -> tuple[str, ...]:
    """The flags of every kernel, less those that this compiler refuses."""

    def probe(folder: Path) -> None:
        (folder / "flags.json").write_text(json.dumps(_probe_flags(compiler, folder)))

    recipe = [compiler.command, compiler.version, _REQUIRED_FLAGS, _OPTIONAL_FLAGS, _cpu()]
    return tuple(json.loads(cached_file("flags.json", recipe, probe).read_text()))


def build_library(
    files: Mapping[str, str], sources: Sequence[str], flags: Sequence[str] = (), compiler: str | None = None
) -> Path:
    """Compiles `sources`, which are among `files` (text by relative path), to a shared library in the cache."""
    found = find_compiler(compiler)
    all_flags = [*supported_flags(found), *flags, *_split(os.environ.get("JAXTRANS_CXXFLAGS", ""), "JAXTRANS_CXXFLAGS")]

    def build(folder: Path) -> None:
        write_files(files, folder)
        _compile(found, [f"./{source}" for source in sources], all_flags, folder)

    recipe = [dict(files), list(sources), read_sources(RUNTIME), found.command, found.version, all_flags, _cpu()]
    return cached_file(_LIBRARY, recipe, build)


def read_sources(folder: Path) -> dict[str, str]:
    """The text of each C++ file under `folder`, by relative path."""
    paths = (path for path in folder.rglob("*") if path.suffix in (".h", ".cpp"))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def write_files(files: Mapping[str, str], folder: Path) -> None:
    """Writes each text to its relative path under `folder`."""
    for name, text in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise BuildError(f"the file name {name!r} leads out of the build folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def run_build(command: Sequence[str], folder: Path, subject: str, environment: Mapping[str, str] | None = None) -> None:
    """Runs one step of building `subject`; a failure becomes a BuildError with the first errors."""
    result = _run(command, folder, environment)
    if result.returncode:
        raise BuildError(
            f"building {subject} failed (exit status {result.returncode}):\n{_first_errors(result.stdout)}"
        )


def _run(
    command: Sequence[str], folder: Path | None = None, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_MESSAGES": "C", **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None


def _first_errors(output: str) -> str:
    lines = output.splitlines()
    first = next((i for i, line in enumerate(lines) if _ERROR_LINE.search(line)), max(0, len(lines) - _SHOWN_LINES))
    return "\n".join(line[:_SHOWN_COLUMNS] for line in lines[first : first + _SHOWN_LINES])


def _split(text: str, origin: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BuildError(f"cannot read {origin}, {text!r}: {error}") from None


@functools.cache
def _identify(command: tuple[str, ...]) -> Compiler:
    result = _run([*command, "--version"])
    if result.returncode:
        raise MissingToolError(f"`{shlex.join(command)} --version` failed. {_INSTALL_HINT}")
    return Compiler(command, result.stdout)


def _probe_flags(compiler: Compiler, folder: Path) -> list[str]:
    (folder / "probe.cpp").write_text(_PROBE_SOURCE)
    command = [*compiler.command, *_REQUIRED_FLAGS, "-shared", "probe.cpp", "-o", "probe.so"]

    def takes(*flags: str) -> bool:
        return _run([*command, "-Werror", *flags], folder).returncode == 0

    chosen = [group[0] for group in _OPTIONAL_FLAGS]
    if not takes(*chosen):
        run_build(command, folder, f"an empty C++17 library with {compiler.command[0]}")
        chosen = [flag for group in _OPTIONAL_FLAGS if (flag := next(filter(takes, group), ""))]
    return [*_REQUIRED_FLAGS, *chosen]


def _compile(compiler: Compiler, sources: list[str], flags: list[str], folder: Path) -> None:
    # With -iquote, a kernel's own `math.h` does not hide the system's.
    includes = ["-iquote", ".", f"-I{RUNTIME}"]
    compile_flags = [flag for flag in flags if not flag.startswith(("-Wl,", "-l", "-L"))]

    def compile_one(source: str) -> str:
        run_build([*compiler.command, *includes, *compile_flags, "-c", source, "-o", f"{source}.o"], folder, source[2:])
        return f"{source}.o"

    with ThreadPoolExecutor(_available_cores()) as pool:
        objects = list(pool.map(compile_one, sources))
    run_build([*compiler.command, "-shared", *objects, *flags, "-o", _LIBRARY], folder, "the library")


def _available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _cpu() -> list[str]:
    """What -march=native depends on, since machines of different kinds may share a home folder."""
    if sys.platform == "darwin":
        return [platform.machine(), _run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]).stdout]
    try:
        fields = sorted(set(_CPU_FIELDS.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        fields = []
    return [platform.machine(), *(fields or [platform.node()])]

"""Finds the C++ compiler, learns which flags it takes, and builds shared libraries with it.

A saved project builds with CMake instead, since its user expects that, while a call from Python must need no more than
a compiler. Both read their flags from `cmake/compiler_flags.txt`.
"""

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

import joblib

from jaxtrans.cache import cached_file
from jaxtrans.emit.files import digest, write_files
from jaxtrans.errors import BuildError, MissingToolError
from jaxtrans.progress import stage
from jaxtrans_templates import TEMPLATES

RUNTIME = TEMPLATES / "runtime"

_IS_WINDOWS = sys.platform == "win32"
_COMPILER_NAMES = ("c++", "g++", "clang++")
_INSTALL_HINT = (
    "Install g++ or clang++ (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++; "
    "macOS: xcode-select --install; Windows: MinGW-w64, as MSVC only builds a saved folder), "
    "or name a compiler in the CXX environment variable."
)
_REQUIRED_FLAGS = ("-std=c++17", "-fPIC")
_KERNEL_FLAGS = ("-O3", "-DJAXTRANS_CONNECT_BLAS", "-DJAXTRANS_CONNECT_THREADS", "-DJAXTRANS_INTERRUPTIBLE")
_SHARED_FLAGS = [
    line.split()
    for line in (TEMPLATES / "cmake/compiler_flags.txt").read_text(encoding="utf-8").splitlines()
    if line and not line.startswith("#")
]
_LAST_FLAGS = [flag for kind, *group in _SHARED_FLAGS if kind == "always" for flag in group]
# Of each group, the first flag that the compiler takes is used.
_OPTIONAL_FLAGS = [
    *(group for kind, *group in _SHARED_FLAGS if kind != "windows" or _IS_WINDOWS),
    # These three keep a kernel's names to itself: one process may load many kernels called `f`, or one called `step`.
    ["-fno-semantic-interposition"],
    ["-fno-gnu-unique"],
    ["-Wl,-Bsymbolic"],
    # These two shorten a small build by a quarter. The default linker spends most of its time reading libstdc++.
    ["-pipe"],
    ["-fuse-ld=gold", "-fuse-ld=lld"],
]
# For a library whose missing symbols are those of the process that loads it.
LATE_BINDING_FLAGS = ["-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else []
# Python does not look on the PATH for what a DLL needs, such as MinGW's own libraries.
_LINK_FLAGS = ["-shared", *(["-static"] if _IS_WINDOWS else [])]
_PROBE_SOURCE = "inline constexpr int needs_cpp17 = 17;\n"
_LIBRARY = "kernel.pyd" if _IS_WINDOWS else "kernel.so"
_ARCHIVE = "routines.a"
_CPU_FIELDS = re.compile(r"^(?:model name|flags|Features|CPU implementer|CPU part|cpu|isa)\s*:.*$", re.MULTILINE)
_ERROR_LINE = re.compile(r"\berror\b|undefined reference|cannot find")
_SHOWN_LINES = 15
_SHOWN_COLUMNS = 240


@dataclasses.dataclass(frozen=True)
class Compiler:
    """A compiler's command, and the text in which it states its version."""

    command: tuple[str, ...]
    version: str


def available_cores() -> int:
    """The cores that this process may run on, or fewer if its container has a quota."""
    return int(joblib.cpu_count())


def find_compiler(command: str | None = None) -> Compiler:
    """The compiler that `command` names, else the one in $CXX, else the first usual one on the PATH."""
    text = command or os.environ.get("CXX", "")
    chosen = [text] if os.path.isfile(text) else _split(text, "the compiler's command")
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

    recipe = [compiler.command, compiler.version, _OPTIONAL_FLAGS, _cpu()]
    return (*_REQUIRED_FLAGS, *_KERNEL_FLAGS, *json.loads(cached_file("flags.json", recipe, probe).read_text()))


def build_library(
    files: Mapping[str, str],
    sources: Sequence[str],
    flags: Sequence[str] = (),
    compiler: str | None = None,
    routines: Mapping[str, str] | None = None,
) -> Path:
    """Compiles `sources`, which are among `files` (text by relative path), to a shared library in the cache.

    It is linked with what it needs of `routines`, which are sources that many libraries share.
    """
    found = find_compiler(compiler)
    return _build(found, files, sources, _kernel_flags(found, flags), routines=routines)


def _kernel_flags(compiler: Compiler, flags: Sequence[str] = ()) -> list[str]:
    return sorted([*supported_flags(compiler), *flags, *_flags_in("JAXTRANS_CXXFLAGS")], key=_LAST_FLAGS.__contains__)


def _archive(compiler: Compiler, sources: Mapping[str, str]) -> Path:
    flags = _kernel_flags(compiler)

    def build(folder: Path) -> None:
        with stage("Building the runtime, once for this machine"):
            write_files(folder, sources)
            objects = _objects(compiler, list(sources), flags, folder)
            _run_build([_archiver(compiler), "rcs", _ARCHIVE, *objects], folder, "the runtime")

    return cached_file(
        _ARCHIVE, [dict(sources), _runtime_digest(), compiler.command, compiler.version, flags, _cpu()], build
    )


def _archiver(compiler: Compiler) -> str:
    """The one that came with the compiler, which need not be on the PATH."""
    return _run([*compiler.command, "-print-prog-name=ar"]).stdout.strip()


def build_bridge(name: str, includes: Sequence[str], versions: Sequence[str], link_flags: Sequence[str] = ()) -> Path:
    """Builds the templates' folder `name`, which joins kernels to Python or to XLA. `versions` are of `includes`."""
    files = read_sources(TEMPLATES / name)
    flags = [*_REQUIRED_FLAGS, "-O2", *(f"-I{folder}" for folder in includes), *LATE_BINDING_FLAGS, *link_flags]
    sources = [name for name in files if name.endswith(".cpp")]
    return _build(find_compiler(), files, sources, [*flags, *_flags_in("CXXFLAGS")], versions)


def _build(
    compiler: Compiler,
    files: Mapping[str, str],
    sources: Sequence[str],
    flags: list[str],
    versions: Sequence[str] = (),
    routines: Mapping[str, str] | None = None,
) -> Path:
    def build(folder: Path) -> None:
        write_files(folder, files)
        objects = _objects(compiler, sources, flags, folder)
        objects += [str(_archive(compiler, routines))] if routines else []
        _run_build([*compiler.command, *_LINK_FLAGS, *objects, *flags, "-o", _LIBRARY], folder, "the library")

    recipe = [dict(files), sources, _runtime_digest(), compiler.command, compiler.version, flags, versions, _cpu()]
    return cached_file(_LIBRARY, recipe, build)


@functools.cache
def _runtime_digest() -> str:
    return digest(json.dumps(read_sources(RUNTIME), sort_keys=True))


def read_sources(folder: Path) -> dict[str, str]:
    """The text of each C++ file under `folder`, by relative path."""
    paths = (path for path in folder.rglob("*") if path.suffix in (".h", ".cpp"))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _run_build(command: Sequence[str], folder: Path, subject: str) -> None:
    """Runs one step of building `subject`; a failure becomes a BuildError with the first errors."""
    result = _run(command, folder)
    if result.returncode:
        raise BuildError(
            f"building {subject} failed (exit status {result.returncode}):\n{_first_errors(result.stdout)}"
        )


def _run(command: Sequence[str], folder: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env={**os.environ, "LC_MESSAGES": "C"},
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
        # There, a backslash is part of a path, and escapes nothing.
        return shlex.split(text.replace("\\", "\\\\") if _IS_WINDOWS else text)
    except ValueError as error:
        raise BuildError(f"cannot read {origin}, {text!r}: {error}") from None


@functools.cache
def _identify(command: tuple[str, ...]) -> Compiler:
    result = _run([*command, "--version"])
    if result.returncode:
        raise MissingToolError(f"`{shlex.join(command)} --version` failed. {_INSTALL_HINT}")
    return Compiler(command, result.stdout)


def _flags_in(variable: str) -> list[str]:
    return _split(os.environ.get(variable, ""), variable)


def _probe_command(compiler: Compiler, folder: Path) -> list[str]:
    (folder / "probe.cpp").write_text(_PROBE_SOURCE)
    return [*compiler.command, *_REQUIRED_FLAGS, "-O3", "-shared", "probe.cpp", "-o", "probe.so"]


def _takes(compiler: Compiler, folder: Path, *flags: str) -> bool:
    return _run([*_probe_command(compiler, folder), "-Werror", *flags], folder).returncode == 0


def _probe_flags(compiler: Compiler, folder: Path) -> list[str]:
    takes = functools.partial(_takes, compiler, folder)
    if takes(*(first := [group[0] for group in _OPTIONAL_FLAGS])):
        return first
    _run_build(_probe_command(compiler, folder), folder, f"an empty C++17 library with {compiler.command[0]}")
    return [flag for group in _OPTIONAL_FLAGS if (flag := next(filter(takes, group), ""))]


def _objects(compiler: Compiler, sources: Sequence[str], flags: list[str], folder: Path) -> list[str]:
    # With -iquote, a kernel's own `math.h` does not hide the system's.
    command = [*compiler.command, "-iquote", ".", f"-I{RUNTIME}"]
    command += [flag for flag in flags if not flag.startswith(("-Wl,", "-l", "-L", "-fuse-ld="))]

    def compile_one(source: str) -> str:
        _run_build([*command, "-c", f"./{source}", "-o", f"./{source}.o"], folder, source)
        return f"./{source}.o"

    with ThreadPoolExecutor(available_cores()) as pool:
        return list(pool.map(compile_one, sources))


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

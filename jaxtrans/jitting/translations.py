"""Transpiles a part, and keeps its source on disk, so that a new process translates nothing again."""

import functools
import hashlib
import importlib.util
import json
import pkgutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxtrans.backend import Backend
from jaxtrans.cache import cached_file
from jaxtrans.driver.pipeline import Emitted, emit, transform
from jaxtrans.frontend.fingerprints import fingerprint
from jaxtrans.frontend.marks import Mark
from jaxtrans.frontend.settings import Settings
from jaxtrans.frontend.tracing import trace
from jaxtrans.ir import Module
from jaxtrans.jitting.parts import Part
from jaxtrans.progress import stage
from jaxtrans.runtime.calling import runs_in_x64
from jaxtrans.runtime.outlines import described, from_description

_ARCHIVE = "translation.zip"
_DESCRIPTION = ".description.json"
# What translation calls, beside jaxtrans itself.
_LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes")


class LoadedPart(NamedTuple):
    module: Module
    function: Callable[..., Any]
    """What the backend's `load` gave."""
    settings: Settings
    """Those that the function must be called under."""


def load_part(part: Part, mark: Mark, backend: Backend) -> LoadedPart:
    """Builds and loads the source of `part`, which is taken from the cache if it is there."""
    digest = fingerprint(part.jaxpr)
    if digest is None:
        emitted = _transpile(part, mark, backend)
        with stage(f"Building {mark}"):
            return LoadedPart(emitted.lowered, emitted.load(), Settings.current(enable_x64=runs_in_x64(emitted)))

    def store(folder: Path) -> None:
        _write_archive(_transpile(part, mark, backend), folder / _ARCHIVE)

    recipe = [digest, part.donated, str(mark), repr(mark.request), _jax_settings(), _software(type(backend))]
    return _load_archive(cached_file(_ARCHIVE, recipe, store), backend)


def _transpile(part: Part, mark: Mark, backend: Backend) -> Emitted:
    with stage(f"Translating {mark}"):
        traced = trace(part.jaxpr, name=str(mark))
        with traced.settings.applied():
            stabilize = mark.request.stabilize
            program = transform(traced, backend, stabilize=stabilize, donated=part.donated, fixed_weights=True)
            return emit(program, backend)


def _write_archive(emitted: Emitted, path: Path) -> None:
    with emitted.on_disk() as main_file, zipfile.ZipFile(path, "w") as archive:
        archive.writestr(_DESCRIPTION, json.dumps({**described(emitted), "x64": runs_in_x64(emitted)}))
        for file in main_file.parent.rglob("*"):
            archive.write(file, file.relative_to(main_file.parent))


def _load_archive(path: Path, backend: Backend) -> LoadedPart:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(prefix="jaxtrans-") as folder:
        archive.extractall(folder)
        description = json.loads(archive.read(_DESCRIPTION))
        module, _ = from_description(description)
        with stage(f"Building {module.main.name}"):
            loaded = backend.load(module, Path(folder, module.main.name + backend.suffix))
    return LoadedPart(module, loaded, Settings.current(enable_x64=description["x64"]))


def _jax_settings() -> dict[str, str]:
    """All of them, since a decomposition that is traced during translation may consult any."""
    return {name: str(value) for name, value in jax.config.values.items() if isinstance(value, int | float | str)}


@functools.cache
def _software(backend: type[Backend]) -> list[str]:
    """The versions of the libraries, and a hash of each package of jaxtrans and of the backend, edited or not."""
    packages = {module.name for module in pkgutil.iter_modules() if module.name.startswith("jaxtrans")}
    packages |= {"jaxtrans", backend.__module__.partition(".")[0]}
    return [sys.version, *map(metadata.version, _LIBRARIES), *map(_package_digest, sorted(packages))]


def _package_digest(name: str) -> str:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    folders = map(Path, spec.submodule_search_locations or ())
    files = [path for folder in folders for path in sorted(folder.rglob("*.*")) if path.suffix != ".pyc"]
    digest = hashlib.sha256()
    for path in filter(Path.is_file, [Path(spec.origin), *files]):
        digest.update(path.read_bytes())
    return digest.hexdigest()

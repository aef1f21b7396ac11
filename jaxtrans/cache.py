"""A folder of built files that parallel processes share.

Each entry is a folder named by a hash of all that went into it. It holds one file and that file's checksum.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

_CHECKSUM = "sha256"
_WORK_PREFIX = "build-"


def cache_folder() -> Path:
    """The user's cache folder, which may not exist yet."""
    chosen = os.environ.get("JAXTRANS_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("jaxtrans")


def cached_file(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """The file made from `recipe`, any JSON value. If it is missing, `build(folder)` writes it as `folder / name`."""
    key = hashlib.sha256(json.dumps([name, recipe], sort_keys=True).encode()).hexdigest()[:32]
    path = cache_folder() / key / name
    if _is_intact(path):
        return path
    with contextlib.ExitStack() as stack:
        try:
            work = _claim(path.parent, stack)
        except (OSError, NotImplementedError):  # A read-only folder, or a file system without locks.
            path = _private_folder() / key / name
            work = _claim(path.parent, stack)
        if not _is_intact(path):  # Another process may have built it while this one waited.
            build(work)
            (work / _CHECKSUM).write_bytes(_checksum(work / name))
            # Renaming leaves the old file whole for any process that has it loaded.
            (work / name).replace(path)
            (work / _CHECKSUM).replace(path.with_name(_CHECKSUM))
    return path


def _claim(entry: Path, stack: contextlib.ExitStack) -> Path:
    """Locks an entry and returns an empty folder to build in, both until `stack` closes."""
    entry.mkdir(parents=True, exist_ok=True)
    stack.enter_context(filelock.FileLock(entry / "lock"))
    for abandoned in entry.glob(_WORK_PREFIX + "*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The name is new each time, because the compiler of a killed build may still be writing.
    work = tempfile.TemporaryDirectory(prefix=_WORK_PREFIX, dir=entry, ignore_cleanup_errors=True)
    return Path(stack.enter_context(work))


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _is_intact(path: Path) -> bool:
    try:
        return path.with_name(_CHECKSUM).read_bytes() == _checksum(path)
    except OSError:
        return False


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="jaxtrans-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)

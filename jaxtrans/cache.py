"""A folder of built files that parallel processes share.

Each entry is a folder named by a hash of all that went into it. It holds one file and that file's checksum, whose time
of modification is the entry's last use.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs

from jaxtrans.errors import TranspileError

_CHECKSUM = "sha256"
_LOCK = "lock"
_WORK_PREFIX = "build-"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
# The running total of the entries' bytes, so that a build need not list them all.
_LEDGER = "bytes-in-entries"
_DEFAULT_LIMIT = 2 << 30
# Eviction goes down to this part of the limit, so that it is rare.
_PART_KEPT = 0.8
# Whoever has just been given a path needs some time to open it.
_GRACE_SECONDS = 30
_BLOCK_BYTES = 4096


def cache_folder() -> Path:
    """The user's cache folder, which may not exist yet."""
    chosen = os.environ.get("JAXTRANS_CACHE_DIR")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("jaxtrans")


def cached_file(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """The file made from `recipe`, any JSON value. If it is missing, `build(folder)` writes it as `folder / name`.

    Open the file at once: later it may be evicted.
    """
    key = hashlib.sha256(json.dumps([name, recipe], sort_keys=True).encode()).hexdigest()[:32]
    path, limit = cache_folder() / key / name, _limit()
    if _use(path):
        return path
    with contextlib.ExitStack() as stack:
        try:
            work = _claim(path.parent, stack)
        except (OSError, NotImplementedError):  # A read-only folder, or a file system without locks.
            path = _private_folder() / key / name
            work = _claim(path.parent, stack)
        if _use(path):  # Another process has built it while this one waited.
            return path
        build(work)
        (work / _CHECKSUM).write_bytes(_checksum(work / name))
        # Renaming leaves the old file whole for any process that has it loaded.
        (work / name).replace(path)
        (work / _CHECKSUM).replace(path.with_name(_CHECKSUM))
    with contextlib.suppress(OSError):  # The ledger of a shared folder may be another user's.
        _make_room(path.parent, limit)
    return path


def _limit() -> int:
    text = os.environ.get("JAXTRANS_CACHE_BYTES")
    if text and not text.isdecimal():
        raise TranspileError(f"JAXTRANS_CACHE_BYTES must be a whole number of bytes, not {text!r}")
    return int(text) if text else _DEFAULT_LIMIT


def _use(path: Path) -> bool:
    """Whether the file is intact. It is marked as used first, so that it is not evicted after this has said yes."""
    checksum = path.with_name(_CHECKSUM)
    with contextlib.suppress(OSError):
        os.utime(checksum)
    try:
        return checksum.read_bytes() == _checksum(path)
    except OSError:
        return False


def _claim(entry: Path, stack: contextlib.ExitStack) -> Path:
    """Locks an entry and returns an empty folder to build in, both until `stack` closes."""
    entry.mkdir(parents=True, exist_ok=True)
    stack.enter_context(filelock.FileLock(entry / _LOCK))
    for abandoned in entry.glob(_WORK_PREFIX + "*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The name is new each time, because the compiler of a killed build may still be writing.
    work = tempfile.TemporaryDirectory(prefix=_WORK_PREFIX, dir=entry, ignore_cleanup_errors=True)
    return Path(stack.enter_context(work))


def _checksum(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="jaxtrans-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class _Entry(NamedTuple):
    last_use: float
    size: int
    folder: Path


def _make_room(new_entry: Path, limit: int) -> None:
    """Adds an entry to the ledger, and evicts the least recently used if the cache is then too large."""
    ledger = new_entry.with_name(_LEDGER)
    with filelock.FileLock(ledger.with_suffix(".lock")):
        known = ledger.read_bytes() if ledger.exists() else b""
        total = int(known) + _size(new_entry) if known.isdigit() else None
        if total is None or total > limit:
            total = _shrink(new_entry.parent, limit)
        ledger.write_text(str(total))


def _shrink(cache: Path, limit: int) -> int:
    """The bytes that are left."""
    entries = _entries(cache)
    total = sum(entry.size for entry in entries)
    if total <= limit:
        return total
    for entry in sorted(entries):
        if total <= _PART_KEPT * limit or _is_recent(entry.last_use):
            break
        if _evict(entry.folder):
            total -= entry.size
    return total


def _entries(cache: Path) -> list[_Entry]:
    """Nothing else in the folder is counted or touched, since a user may keep other things there."""
    entries = []
    for folder in cache.iterdir():
        # A build that failed or was killed leaves only the lock.
        marks = [mark for mark in (folder / _CHECKSUM, folder / _LOCK) if os.path.isfile(mark)]
        if marks and _ENTRY_NAME.fullmatch(folder.name):
            with contextlib.suppress(OSError):
                entries.append(_Entry(marks[0].stat().st_mtime, _size(folder), folder))
    return entries


def _size(entry: Path) -> int:
    return sum(max(path.lstat().st_size, _BLOCK_BYTES) for path in entry.rglob("*"))


def _is_recent(last_use: float) -> bool:
    return time.time() - last_use < _GRACE_SECONDS


def _evict(entry: Path) -> bool:
    """False if the entry is being built, has just been used, or cannot be removed."""
    checksum, hidden = entry / _CHECKSUM, entry / f"{_CHECKSUM}.evicted"
    try:
        with filelock.FileLock(entry / _LOCK, timeout=0):
            if checksum.exists():
                # From here on a reader misses the entry, and waits for the lock. An earlier one has left its mark.
                checksum.replace(hidden)
                if _is_recent(hidden.stat().st_mtime):
                    hidden.replace(checksum)
                    return False
            # Under another name, it is out of the way of a new build.
            shutil.rmtree(entry.rename(entry.with_name(uuid.uuid4().hex)))
    except OSError:
        return False
    return True

"""Finds backends through entry points. Each is imported only when it is asked for."""

import functools
import inspect
import sys
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from jaxtrans.errors import TranspileError

if TYPE_CHECKING:
    from jaxtrans.backend import Backend

_GROUP = "jaxtrans.backends"
_targets: dict[type["Backend"], str] = {}


def targets() -> list[str]:
    """The names of the installed backends, sorted."""
    return sorted(entry_points(group=_GROUP).names)


def backend_class(target: str) -> type["Backend"]:
    """The backend that is installed under the name `target`."""
    from jaxtrans.backend import INTERFACE_VERSION, Backend

    entry = _entry_point(target, tuple(sys.path))
    about = f"the target {target!r} ({entry.value})"
    try:
        found = entry.load()
    except (Exception, SystemExit) as error:
        raise TranspileError(f"{about} failed to load: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise TranspileError(f"{about} is not a subclass of jaxtrans.backend.Backend")
    version = getattr(found, "interface_version", None)
    if not isinstance(version, int) or version < 1:
        raise TranspileError(f"{about} does not declare its interface_version, which is now {INTERFACE_VERSION}")
    if version > INTERFACE_VERSION:
        raise TranspileError(
            f"{about} needs version {version} of the backend interface, and this jaxtrans has "
            f"version {INTERFACE_VERSION}; upgrade jaxtrans"
        )
    if inspect.isabstract(found) or not hasattr(found, "suffix"):
        raise TranspileError(f"{about} does not define {', '.join(sorted(found.__abstractmethods__)) or 'suffix'}")
    _targets[found] = target
    return found


def target_of(backend: "Backend") -> str | None:
    """The name under which its class was found."""
    return _targets.get(type(backend))


@functools.cache
def _entry_point(target: str, search_path: tuple[str, ...]) -> EntryPoint:
    """A search reads every installed package, so it is made again only after a failure or with another path."""
    entries = [entry for entry in entry_points(group=_GROUP) if entry.name == target]
    if not entries:
        raise TranspileError(f"unknown target {target!r}; the installed targets are: {', '.join(targets())}")
    # A plugin cannot take over, or break, a built-in target by reusing its name.
    entries = [entry for entry in entries if entry.dist and entry.dist.name == "jaxtrans"] or entries
    if len(classes := sorted({entry.value for entry in entries})) > 1:
        raise TranspileError(f"the target {target!r} is installed twice, as {' and '.join(classes)}; uninstall one")
    return entries[0]

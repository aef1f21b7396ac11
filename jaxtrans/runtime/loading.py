"""`jaxtrans.load`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxtrans.driver.registry import backend_class
from jaxtrans.emit.python.file import load_function
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.arguments import describe_arguments, plain_signature
from jaxtrans.progress import stage
from jaxtrans.runtime.leaves import Converter
from jaxtrans.runtime.outlines import from_description
from jaxtrans.runtime.records import Record, read_records, was_emitted
from jaxtrans.spmd.job import join_job


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """The function in a saved main file, or in a folder with one program, as it is after any edits.

    It takes and returns plain dicts, lists and tuples, as saved code does. Loading runs that code.
    """
    file = _main_file(Path(path))
    program = read_records(file.parent).get(file.name, Record()).program
    if file.suffix == ".py":
        # A Python file checks its own arguments, and an edit may have changed them.
        return load_function(file.absolute(), program["name"] if program else file.stem)
    if not program:
        raise TranspileError(
            f"cannot load {file}: no record beside it says how it is called. Save the function again, into a new "
            "folder if you have edited this file, and then copy your edits there"
        )
    with stage(f"Building {file.name}"):
        return _built(file.absolute(), program)


def _main_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise _missing(path) if was_emitted(path) else TranspileError(f"no such file: {path}")
    records = read_records(path)
    names = sorted(name for name in records if (path / name).is_file())
    if records and not names:
        raise _missing(path / min(records))
    if len(names) != 1:
        found = f"several programs ({', '.join(names)})" if names else "no record of a saved program"
        raise TranspileError(f"{path} has {found}; name the main file")
    return path / names[0]


def _missing(file: Path) -> TranspileError:
    return TranspileError(f"no such file: {file}. It was deleted, or a save was interrupted; save the function again")


def _built(file: Path, program: Mapping[str, Any]) -> Callable[..., Any]:
    try:
        (module, constraints), target, options = from_description(program), program["target"], program["options"]
    except (KeyError, TypeError, ValueError, SyntaxError) as error:
        raise TranspileError(f"the record of {file} is damaged ({error!r}); save the function again") from None
    backend, signature = backend_class(target)(options), module.signature
    if module.ranks:
        join_job()
    loaded, communicator = backend.load(module, file), module.ranks and module.ranks.parameter
    names = plain_signature(parameter.name for parameter in signature.parameters)
    arguments, positions = describe_arguments(names, signature.arguments, {})
    types = [module.main.body.params[position].type for position in positions]
    convert = Converter(types, arguments.labels, constraints, for_jax=backend.traces_jax)

    def function(*args: Any, **kwargs: Any) -> Any:
        others = {communicator: kwargs.pop(communicator)} if communicator in kwargs else {}
        return loaded(*arguments.unflatten(convert(arguments.flatten(args, kwargs)))[0], **others)

    return backend.accelerate(loaded, function)

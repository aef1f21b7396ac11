"""What `transpile` returns."""

import inspect
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxtrans.backend import Backend, Output
from jaxtrans.check import Report, running
from jaxtrans.check.comparison import Tolerance
from jaxtrans.check.recording import record
from jaxtrans.driver.pipeline import Emitted, Transformed
from jaxtrans.driver.registry import backend_class, target_of
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.ir import Module
from jaxtrans.progress import stage
from jaxtrans.runtime.calling import Caller, jax_function
from jaxtrans.runtime.outlines import described, lacks_original, without_original
from jaxtrans.runtime.saving import save_files


class Program:
    """Emitted source. Calling it, just like the original function, runs that source."""

    # As a slot, `__call__` can be a compiled function, with no Python frame between it and the user.
    __slots__ = ("__call__", "__name__", "__weakref__", "_caller", "_emitted", "_lock")
    __call__: Callable[..., Any]

    def __init__(self, emitted: Emitted) -> None:
        self._emitted = emitted
        self._caller: Caller | None = None
        self._lock = threading.Lock()
        self.__name__ = emitted.name
        self.__call__ = self._first_call

    @property
    def name(self) -> str:
        """The name of the emitted function, and of its file."""
        return self._emitted.name

    @property
    def source(self) -> str:
        """The text of the main file."""
        return self._emitted.output.source

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The changes that `stabilize=True` and `widen=True` made, with an entry for each line of the user's."""
        return self._emitted.program.rewrites

    @property
    def __signature__(self) -> inspect.Signature:
        return self._emitted.program.trace.arguments.signature

    def check(
        self, /, *args: Any, rtol: float | None = None, atol: float | None = None, seed: int = 0, **kwargs: Any
    ) -> Report:
        """Compares the program with JAX: on the given arguments, or else on the examples and on generated inputs.

        By default a value may be off by a small multiple of its dtype's precision, or by as much as rounding moves it.
        """
        return self._check(None, args, kwargs, Tolerance(rtol, atol), seed)

    def verify(
        self,
        path: str | os.PathLike[str],
        /,
        *args: Any,
        rtol: float | None = None,
        atol: float | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> Report:
        """Like `check`, for a saved file, or its folder, after an edit. Finite values where JAX has NaN or inf pass."""
        emitted = self._emitted
        file = Path(path, emitted.file_name) if Path(path).is_dir() else Path(path)
        if file.is_file() and file.name in emitted.output.side_files:
            file = file.with_name(emitted.file_name)
        if not file.is_file():
            raise TranspileError(f"no such file: {file}")
        return self._check(file.absolute(), args, kwargs, Tolerance(rtol, atol), seed)

    def as_jax(self) -> Callable[..., Any]:
        """The compiled code as a function that `jax.jit`, `vmap` and `grad` accept. It needs the cpp target."""
        emitted = self._emitted
        if emitted.backend.traces_jax:
            return self
        if emitted.lowered.ranks:
            raise UnsupportedError("as_jax() cannot keep MPI's calls in order; the python target can")
        from jaxtrans.runtime.embedding import differentiable

        built = emitted.backend.as_jax(emitted.lowered, self._load().loaded)
        return jax_function(emitted, differentiable(emitted, built))

    def save(self, directory: str | os.PathLike[str], *, overwrite: bool = False, example: bool = True) -> Path:
        """Writes the program into a folder, and returns the path of the main file.

        A path with the target's suffix names the main file instead; only what that file needs is written beside it.
        A file that the user wrote or edited, or that holds another function, is replaced only with `overwrite`.
        `example` adds the target's test against a call recorded from JAX, which takes one XLA compilation.
        """
        emitted, path = self._emitted, Path(directory)
        files = dict(emitted.output.side_files)
        with stage(f"Saving {self.name}"):
            if is_folder := path.suffix != emitted.backend.suffix or path.is_dir():
                path /= emitted.file_name
                files |= {**emitted.output.project_files, **(self._example_files() if example else {})}
            files |= {**emitted.backend.renewed_files(path.parent, emitted.output), path.name: self.source}
            origin, program = emitted.program.trace.origin if is_folder else None, self._description(is_folder)
            save_files(
                path.parent, path.name, files, overwrite=overwrite, origin=origin, is_whole=is_folder, program=program
            )
        return path

    def __repr__(self) -> str:
        program = self._emitted.program
        arguments, results = (", ".join(map(str, types)) for types in (program.argument_types, program.result_types))
        return f"<jaxtrans.Program {self._emitted.file_name}: ({arguments}) -> ({results})>"

    def _repr_html_(self) -> str:
        from pygments import formatters, highlight, lexers

        lexer = lexers.get_lexer_by_name(self._emitted.backend.language)
        return str(highlight(self.source, lexer, formatters.HtmlFormatter(noclasses=True, nobackground=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        emitted = without_original(self._emitted)
        backend = emitted.backend
        return _unpickled, (emitted.program, target_of(backend), backend.options, emitted.lowered, emitted.output)

    def __deepcopy__(self, memo: object = None) -> "Program":
        return self

    __copy__ = __deepcopy__

    def _check(self, path: Path | None, args: Any, kwargs: Any, tolerance: Tolerance, seed: int) -> Report:
        if self._emitted.lowered.is_outline:
            lacks_original()
        with stage(f"Checking {self.name}"):
            return running.check(self._emitted, self._load, path, args, kwargs, tolerance, seed)

    def _description(self, is_folder: bool) -> dict[str, Any]:
        backend, requirements = self._emitted.backend, self._emitted.output.requirements
        options = {key: x for key, x in backend.options.items() if isinstance(x, int | float | str | None)}
        packaging = {"requirements": requirements} if is_folder else {}
        return {"target": target_of(backend), "options": options, **packaging, **described(self._emitted)}

    def _example_files(self) -> Mapping[str, str | bytes]:
        emitted = self._emitted
        wants_example = type(emitted.backend).example_files is not Backend.example_files
        wants_example &= not emitted.lowered.is_outline
        # mpi4jax would wait for the other ranks, which may not be saving anything.
        example = record(emitted.program) if wants_example and not emitted.program.reference_module.ranks else None
        return emitted.backend.example_files(emitted.lowered, example) if example else {}

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        self._load()
        return self(*args, **kwargs)

    def _load(self) -> Caller:
        with self._lock:
            if self._caller is None:
                with stage(f"Building {self.name}"):
                    caller = Caller(self._emitted, self._emitted.load())
                accelerate = self._emitted.backend.accelerate
                self.__call__ = accelerate(caller.loaded, caller.call) if caller.is_transparent else caller.call
                self._caller = caller
            return self._caller


def _unpickled(
    program: Transformed, target: str, options: Mapping[str, object], lowered: Module, output: Output
) -> Program:
    return Program(Emitted(program, backend_class(target)(options), lowered, output))

"""The functions of JaxDecompiler and jax_sourceror, so that their users change nothing but an import."""

import keyword
import os
import symtable
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxtrans.api import transpile
from jaxtrans.emit.python.file import names_in
from jaxtrans.errors import TranspileError
from jaxtrans.frontend.tracing import trace
from jaxtrans.program import Program

__all__ = [
    "Jaxpr2python",
    "display_wrapped_jaxpr",
    "from_jaxpr_object_to_python",
    "jaxpr2python",
    "python_jaxpr_python",
    "sourcerize",
]

_Decompiled: TypeAlias = Callable[..., Any] | tuple[Callable[..., Any], str]


def from_jaxpr_object_to_python(
    jaxpr_obj: Any,
    module_name: str | None = None,
    dir_path: str | os.PathLike[str] | None = None,
    is_python_returned: bool = False,
    *,
    is_python: bool = False,
) -> _Decompiled:
    """A function `f` that takes the jaxpr's inputs and returns its only output, or a tuple of them.

    With `is_python` or `is_python_returned`, the result is `(function, source)`. If `module_name` or `dir_path` is
    given, the source is saved as `dir_path/module_name.py`; the other defaults to `decompiled_module` or `out`.
    """
    if module_name is not None and not module_name.isidentifier():
        raise TranspileError(f"module_name must be a Python identifier, not {module_name!r}")
    is_saved, is_returned = module_name is not None or dir_path is not None, is_python or is_python_returned
    program = transpile(jaxpr_obj, name="f", options={"weights_file": not is_returned})
    if is_saved:
        program.save(Path("out" if dir_path is None else dir_path, f"{module_name or 'decompiled_module'}.py"))
    return (program, _for_exec(program)) if is_returned else program


def python_jaxpr_python(python_f: Callable[..., Any], moc_inputs: Sequence[Any], **options: Any) -> _Decompiled:
    """`from_jaxpr_object_to_python` for a function, traced at a sequence of example arguments."""
    return from_jaxpr_object_to_python(trace(python_f, tuple(moc_inputs)).jaxpr, **options)


def jaxpr2python(python_f: Callable[..., Any], *args: Any, **options: Any) -> _Decompiled:
    """`python_jaxpr_python`, with the example arguments spread out."""
    return python_jaxpr_python(python_f, args, **options)


Jaxpr2python = jaxpr2python


def display_wrapped_jaxpr(python_f: Callable[..., Any], x: Sequence[Any]) -> None:
    """Prints the function's jaxpr for a sequence of example arguments."""
    print(trace(python_f, tuple(x)).jaxpr)


def sourcerize(f: Callable[..., Any], *, use_jax_typing: bool = False) -> Callable[..., str]:
    """A function that takes `f`'s arguments and returns its source. Types are always in the docstring."""

    def source(*args: Any, **kwargs: Any) -> str:
        return _for_exec(
            transpile(f, *args, kwargs=kwargs, options={"weights_file": False}), getattr(f, "__name__", "")
        )

    return source


def _for_exec(program: Program, alias: str = "") -> str:
    """Source that `exec(source, globals, locals)` can run: its functions look names up in `globals` only."""
    table = symtable.symtable(program.source, program.name, "exec")
    own = sorted(x.get_name() for x in table.get_symbols() if x.is_local() and x.get_name() != program.name)
    docstring, _, rest = program.source.partition("\n")
    declaration = f"\nglobal {', '.join(own)}  # For exec() with separate locals.\n" if own else ""
    is_free = alias.isidentifier() and not keyword.iskeyword(alias) and alias not in names_in(program.source)
    # Their users find the function under the original's name, which `jax.grad` keeps.
    return f"{docstring}\n{declaration}{rest}" + (f"\n\n{alias} = {program.name}\n" if is_free else "")

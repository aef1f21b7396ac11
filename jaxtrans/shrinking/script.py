"""Writes a case as a script that needs only JAX."""

import ast
import os
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxtrans.driver.registry import backend_class
from jaxtrans.emit.python.constants import array_literal, is_native, number_text
from jaxtrans.emit.python.file import formatted
from jaxtrans.frontend.settings import x64_enabled
from jaxtrans.frontend.tracing import trace
from jaxtrans.frontend.translate import translate
from jaxtrans.ir import dtype_of
from jaxtrans.legalize.legalizer import legalize
from jaxtrans.runtime.leaves import as_numpy, is_key
from jaxtrans.runtime.saving import save_files
from jaxtrans.shrinking.case import Case
from jaxtrans.shrinking.moves import SIMPLE_ARRAYS
from jaxtrans.simplify.simplifier import Simplifier, Verbatim

_GUARDS = ("_checked", "_checked_exactly", "_require_exact", "_shaped")
_IMPORTS = ["import jax", "import jax.numpy as jnp", "import numpy as np"]
_MAIN = """
if __name__ == "__main__":
    print("jax", jax.__version__, "on", jax.default_backend())
    print("eager:", f(*ARGS))
    print("jit:", jax.jit(f)(*ARGS))
"""


@dataclass(frozen=True)
class Shrunk:
    """A small program that fails."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    source: str = field(repr=False)
    """A jax.numpy script with the function, its inputs, and the versions under which it failed."""

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the script to a `.py` file, or as `shrunk.py` into a folder. An edited file needs `overwrite`."""
        file = Path(path) if Path(path).suffix == ".py" else Path(path, "shrunk.py")
        save_files(file.parent, file.name, {file.name: self.source}, overwrite=overwrite)
        return file


def as_script(case: Case, fails: Callable[[Callable[..., Any], Any], bool]) -> Shrunk:
    """The script is simplified for reading, unless that loses the failure."""
    for builder in (Simplifier, Verbatim):
        source, namespace = _source(case, builder), dict[str, Any](__name__="shrunk")
        exec(compile(source, "<shrunk>", "exec", dont_inherit=True), namespace)
        if fails(namespace["f"], namespace["ARGS"]):
            return Shrunk(namespace["f"], namespace["ARGS"], source)
    warnings.warn("the failure needs a detail that the script lacks; `function` has it", stacklevel=4)
    return Shrunk(case.function(), tuple(case.args), source)


def _source(case: Case, builder: type[Simplifier]) -> str:
    count = len(case.inputs)
    names = ["x", "y", "z"][:count] if count <= 3 else [f"x{k}" for k in range(count)]
    function = case.function()
    traced = trace(lambda **named: function(*(named[name] for name in names)), kwargs=dict(zip(names, case.args)))
    backend = backend_class("python")({"weights_file": False, "source_comments": True})
    with traced.settings.applied():
        module = translate(traced.jaxpr, "f", traced.signature, traces_jax=True, builder=builder)
        module = legalize(module, backend)
        emitted = _without_guards(backend.emit(module).source)
    # Whoever hunts the bug will run older versions too, so the check of the version goes with the docstring.
    nodes, lines = ast.parse(emitted).body, emitted.splitlines()
    check = next(node for node in nodes if isinstance(node, ast.If))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    plain = {each.name for each in module.functions.values() if not each.derivative and builder is Verbatim}
    jits = [
        f"{node.name} = jax.jit({node.name})"
        for node in nodes
        if isinstance(node, ast.FunctionDef) and node.name.startswith(tuple(plain)) and node.name != "f"
    ]
    versions = f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, numpy {np.__version__}"
    return formatted(
        "\n".join(
            [
                f'"""Fails with {versions} and Python {platform.python_version()}, on {jax.default_backend()}."""',
                *dict.fromkeys([*_IMPORTS, *imports]),
                *(['\njax.config.update("jax_enable_x64", True)'] if x64_enabled() else []),
                *lines[check.end_lineno :],
                *jits,
                f"ARGS = ({''.join(f'{_array_text(array)}, ' for array in case.args)})",
                _MAIN,
            ]
        )
    )


def _without_guards(source: str) -> str:
    """The script has its own arguments, and should show nothing but the fault."""
    lines = dict(enumerate(source.splitlines(), 1))
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.FunctionDef(name) | ast.Assign(value=ast.Call(ast.Name(name))) | ast.Expr(ast.Call(ast.Name(name)))
            ):
                for number in range(node.lineno, (node.end_lineno or 0) + 1) if name in _GUARDS else ():
                    lines.pop(number, None)
    return "\n".join(lines.values())


def _array_text(leaf: Any) -> str:
    array = as_numpy(leaf)
    dtype = dtype_of(array.dtype)
    spelled = "jax.dtypes.float0" if dtype.kind == "float0" else f"{'np' if is_native(dtype) else 'jnp'}.{dtype.name}"
    if dtype.kind == "float0":
        return f"np.zeros({array.shape}, {spelled})"
    if not array.shape:
        return f"jnp.array({number_text(array, dtype, 'np')}, {spelled})"
    simple = (
        text for text, make in SIMPLE_ARRAYS.items() if make(array.shape, array.dtype).tobytes() == array.tobytes()
    )
    text = next(simple, "").format(shape=array.shape, size=array.size, dtype=spelled)
    text = text or array_literal(array, dtype, spelled)
    if is_key(leaf):
        return f'jax.random.wrap_key_data({text}, impl="{jax.random.key_impl(leaf)}")'
    return f"jnp.asarray({text})"

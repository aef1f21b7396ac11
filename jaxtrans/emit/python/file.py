"""Puts a whole Python file together: imports, weights, helpers and functions."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import keyword
import subprocess
import types
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from ruff.__main__ import find_ruff_bin

from jaxtrans.backend import Output
from jaxtrans.emit.names import Namer
from jaxtrans.emit.python.constants import LARGEST_LITERAL, array_literal, is_native, weights_archive
from jaxtrans.emit.python.entry import main_definition
from jaxtrans.emit.python.expressions import Expr, method, names_in
from jaxtrans.emit.python.printer import FunctionPrinter
from jaxtrans.emit.templates import render
from jaxtrans.errors import BuildError
from jaxtrans.ir import OPS, Constant, Module

# By the name that each binds, in groups: the standard library, then others.
_IMPORTS: tuple[Mapping[str, str], ...] = (
    {
        "contextlib": "import contextlib",
        "functools": "import functools",
        "math": "import math",
        "os": "import os",
        "sys": "import sys",
        "threading": "import threading",
        "traceback": "import traceback",
        "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
        "Path": "from pathlib import Path",
    },
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "ml_dtypes": "import ml_dtypes",
        "np": "import numpy as np",
        "lax": "from jax import lax",
        "io_callback": "from jax.experimental import io_callback",
        "P": "from jax.sharding import PartitionSpec as P",
        "MPI": "from mpi4py import MPI",
    },
)
_USED_BUILTINS = "abs bool complex dict float int len map max min print range reversed slice tuple zip"
_RESERVED = {
    *keyword.kwlist,
    *_USED_BUILTINS.split(),
    *(name for name in dir(builtins) if name.endswith("Error")),
    *(name for group in _IMPORTS for name in group),
    "WEIGHTS",
}

OPTIONS: Mapping[str, object] = {"source_comments": False, "weights_file": True}

_PLACEHOLDER = "\0"


class PythonFile:
    """What the functions of one file share."""

    def __init__(
        self, module: Module, printer: type[FunctionPrinter], helpers: str, options: Mapping[str, object]
    ) -> None:
        self.module = module
        self.source_comments = bool(options["source_comments"])
        self._has_weights_file = bool(options["weights_file"])
        self.has_effects = any(OPS[op.name].has_effect for op in module.walk())
        self.namer = Namer([*_RESERVED, module.main.name])
        self.function_names: dict[str, str] = {}
        # Statements that run once, on import.
        self.globals: list[str] = []
        self._constants: dict[Constant, Expr] = {}
        self._printer = printer
        self._helpers = {**_helpers_in(helpers), **_helpers_in("mpi_helpers")}
        self._weights: dict[Constant, str] = {}
        self._weight_namer = Namer(["file", "allow_pickle"], ascii_only=True)

    def constant(self, p: FunctionPrinter, constant: Constant) -> Expr:
        """A NumPy array that is made on import: from a literal or, if it is large, from the weights file."""
        if constant not in self._constants:
            dtype = constant.dtype
            spelled = f"{'np' if is_native(dtype) else 'ml_dtypes'}.{dtype.name}"
            if constant.array.size <= LARGEST_LITERAL or not self._has_weights_file:
                name = self.namer.reserve(p.block.namer.fresh((constant.name or "table").upper()))
                self.globals.append(f"{name} = {array_literal(constant.array, dtype, spelled)}")
                self._constants[constant] = Expr(name)
            else:
                self._weights[constant] = self._weight_namer.fresh(constant.name or "weight")
                stored = Expr(f'WEIGHTS["{self._weights[constant]}"]')
                self._constants[constant] = stored if is_native(dtype) else method(stored, "view", spelled)
        return self._constants[constant]

    def global_name(self, hint: str) -> str:
        """A new name at the top level, which none of the main function's parameters hides."""
        is_parameter = any(parameter.name == hint for parameter in self.module.signature.parameters)
        return self.namer.fresh(f"{hint}_function" if is_parameter else hint)

    def emit(self) -> Output:
        """The formatted file, and its weights."""
        module = self.module
        definitions = [*self._functions(), main_definition(self._printer(self, module.main), module)]
        weights_file = f"{module.main.name}.npz" if self._weights else None
        requirement = self._printer.requirement
        used = names_in("\n".join([requirement, *self.globals, *definitions])) | (
            {"np", "Path"} if weights_file else set()
        )
        helpers = self._used_helpers(used)
        imports = [[line for name, line in group.items() if name in used] for group in _IMPORTS]
        source = render(
            "jaxtrans_templates",
            "python/module.py.jinja",
            imports=[group for group in imports if group],
            requirement=requirement,
            weights_file=weights_file,
            constants=self.globals,
            definitions=[*helpers, *definitions],
        )
        arrays: dict[str, NDArray[Any]] = {name: constant.array for constant, name in self._weights.items()}
        side_files = {weights_file: weights_archive(arrays)} if weights_file else {}
        return Output(_formatted(source), side_files, weights_file=weights_file)

    def _functions(self) -> list[str]:
        """Functions that differ in their shapes alone often have the same text, and are then written once."""
        functions = self.module.functions
        for key, function in functions.items():
            for named in (key, *function.derivative.functions) if function.derivative else ():
                self.function_names[named] = self.global_name(functions[named].name)
        definitions, known = [], dict[tuple[str, str], str]()
        for key, function in functions.items():
            text = self._printer(self, function).definition(self.function_names.get(key, _PLACEHOLDER))
            if key not in self.function_names and (function.name, text) in known:
                self.function_names[key] = known[function.name, text]
                continue
            if key not in self.function_names:
                self.function_names[key] = known[function.name, text] = self.global_name(function.name)
            definitions.append(text.replace(_PLACEHOLDER, self.function_names[key], 1))
        return definitions

    def _used_helpers(self, used: set[str]) -> list[str]:
        """The helpers that `used` needs, directly or not. What they mention is added to it."""
        pending = [name for name in self._helpers if name in used]
        while pending:
            new = names_in(self._helpers[pending.pop()]) - used
            used |= new
            pending += new & self._helpers.keys()
        return [text for name, text in self._helpers.items() if name in used]


@functools.cache
def _helpers_in(folder: str) -> dict[str, str]:
    """The source of each function in a folder of templates. Their names start with `_`, as no user's name does."""
    helpers = {}
    for file in sorted((resources.files("jaxtrans_templates") / folder).iterdir(), key=lambda file: file.name):
        text = file.read_text(encoding="utf-8") if file.name.endswith(".py") else ""
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                helpers[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return helpers


def _formatted(source: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--stdin-filename", "emitted.py"]
    result = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if result.returncode:
        raise BuildError(f"the emitted Python could not be formatted: {result.stderr.decode(errors='replace')}")
    return result.stdout.decode()


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file at `path`, without entering it in `sys.modules`, and returns its function `name`."""
    namespace = types.ModuleType(path.stem)
    namespace.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(namespace))
    except Exception as error:  # An edited file may raise anything.
        raise BuildError(f"{path} does not load: {type(error).__name__}: {error}") from error
    function: Callable[..., Any] | None = getattr(namespace, name, None)
    if not callable(function):
        own = [key for key, value in vars(namespace).items() if inspect.isfunction(value) and key[0] != "_"]
        hint = f", but has {own[-1]}; repeat the options that made it" if own else ""
        raise BuildError(f"{path} defines no function {name}{hint}")
    return function

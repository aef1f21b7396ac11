"""Puts a whole Python file together: imports, weights, helpers and functions."""

import ast
import functools
import inspect
import re
import subprocess
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ruff.__main__ import find_ruff_bin

from jaxtrans.backend import Output
from jaxtrans.emit.python.elements import with_elements_at_their_uses
from jaxtrans.emit.python.entry import main_definition
from jaxtrans.emit.python.printer import Printer
from jaxtrans.emit.python.pullback import with_backward_pass
from jaxtrans.emit.python.scope import IMPORTS, FileScope
from jaxtrans.emit.python.weights_table import table_arguments
from jaxtrans.emit.templates import render
from jaxtrans.errors import BuildError
from jaxtrans.ir import Module
from jaxtrans.weights_file import WeightsFile

OPTIONS: Mapping[str, object] = {"source_comments": False, "weights_file": True, "drop_zeros": False}

_PACKAGES = {"np": "numpy>=2", "jax": "jax>=0.10.2", "ml_dtypes": "ml-dtypes", "MPI": "mpi4py>=4"}
_HELPERS = Path(__file__).with_name("shared_helpers")
_PLACEHOLDER = "\0"
_TEXT = re.compile(r'"""(?:\\.|[^\\])*?"""|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])*\'|#.*')
_FUNCTION = re.compile(r"^def .*(?:\n+ .*)*", re.MULTILINE)
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*")


def names_in(code: str) -> set[str]:
    """The identifiers that `code` mentions, attributes, strings and comments aside."""
    return set(_NAME.findall(_TEXT.sub("", code)))


def emit_file(module: Module, printer: type[Printer], options: Mapping[str, object]) -> Output:
    """The formatted file, and its weights."""
    scope = FileScope(with_elements_at_their_uses(module.pullback or module), options, printer.imports)
    if module.pattern:
        scope.define_pattern(module.pattern)
    main = with_backward_pass if module.pullback else main_definition
    (users, libraries), last = _functions(scope, printer), printer(scope, scope.module.main)
    definitions = [*users, main(last), *last.file_end(), *libraries]
    files = [
        _HELPERS / "guards.py",
        _HELPERS / "trees.py",
        *_files_in(printer.helper_folders),
        _HELPERS / "exchanges.py",
    ]
    available = _helpers_in(*files)
    weights_file = f"{module.main.name}.safetensors" if scope.weights else None
    # Like a linker, this brings in whatever the finished code leaves undefined.
    reading = _reading_weights(scope, weights_file) if weights_file else []
    used = names_in("\n".join([printer.requirement, *reading, *scope.globals, *definitions]))
    helpers = _used_helpers(available, used)
    # The others come last, out of the reader's way.
    on_import = [*scope.globals, *map(_run_on_import, definitions)]
    early = _used_helpers(available, names_in("\n".join(on_import)))
    imports = [[line for name, line in group.items() if name in used] for group in IMPORTS]
    imports[-1] += [line for name, (line, _) in printer.imports.items() if name in used]
    source = render(
        "jaxtrans.emit.python",
        "module.py.jinja",
        imports=[group for group in imports if group],
        requirement=printer.requirement,
        reading=reading,
        constants=scope.globals,
        definitions=[
            *(available[name] for name in helpers if name in early),
            *definitions,
            *(available[name] for name in helpers if name not in early),
        ],
    )
    side_files = {weights_file: WeightsFile(scope.weights)} if weights_file else {}
    packages = _PACKAGES | {name: package for name, (_, package) in printer.imports.items()}
    requirements = tuple(dict.fromkeys(package for name, package in packages.items() if name in used))
    return Output(formatted(source), side_files, weights_file=weights_file, requirements=requirements)


def _run_on_import(definition: str) -> str:
    """All but its functions: decorators, classes and statements."""
    return _FUNCTION.sub("", definition)


def _reading_weights(scope: FileScope, file_name: str) -> list[str]:
    """The statements that define `WEIGHTS`, after the functions that they call."""
    helpers = _helpers_in(_HELPERS / "weights.py")
    path = f"Path(__file__).resolve().with_name({file_name!r})"
    statements = f"WEIGHTS = _read_weights({path}, {table_arguments(scope.weights)})"
    if scope.trees.weights:
        statements += "\nWEIGHTS = _nested(WEIGHTS)"
    return [*(helpers[name] for name in _used_helpers(helpers, names_in(statements))), statements]


def _functions(scope: FileScope, printer: type[Printer]) -> tuple[list[str], list[str]]:
    """The user's and the libraries'. Those that differ in their shapes alone often have one text, written once."""
    functions, names = scope.module.functions, scope.function_names
    for key, function in functions.items():
        for named in (key, *function.derivative.functions) if function.derivative else ():
            names[named] = scope.global_name(functions[named].name)
    definitions, known = dict[str, str](), dict[tuple[str, str], str]()
    for key, function in functions.items():
        text = printer(scope, function).definition(names.get(key, _PLACEHOLDER))
        if key not in names and (function.name, text) in known:
            names[key] = known[function.name, text]
            continue
        if key not in names:
            names[key] = known[function.name, text] = scope.global_name(function.name)
        definitions[key] = text.replace(_PLACEHOLDER, names[key], 1)
    # A function's backward pass stands right after it.
    order = {functions[key].name: place for place, key in enumerate(definitions)}
    places = {key: float(place) for place, key in enumerate(definitions)}
    for key in definitions:
        if (name := functions[key].name).endswith("_backward") and functions[key].body in scope.trees.units:
            places[key] = order.get(name.removesuffix("_backward"), places[key]) + 0.5
    keys = sorted(definitions, key=places.__getitem__)
    # A rule follows its function.
    rules = {rule for f in functions.values() if f.is_users and f.derivative for rule in f.derivative.functions}
    own = {key for key in keys if functions[key].is_users or key in rules}
    return [definitions[key] for key in keys if key in own], [definitions[key] for key in keys if key not in own]


def _used_helpers(helpers: Mapping[str, str], used: set[str]) -> list[str]:
    """The names of the helpers that `used` needs, directly or not. What they mention is added to it."""
    pending = [name for name in helpers if name in used]
    while pending:
        new = names_in(helpers[pending.pop()]) - used
        used |= new
        pending += new & helpers.keys()
    return [name for name in helpers if name in used]


def _files_in(folders: Iterable[Path]) -> list[Path]:
    return [file for folder in folders for file in sorted(folder.glob("*.py"))]


@functools.cache
def _helpers_in(*files: Path) -> dict[str, str]:
    """The source of each function and class in these files. Their names start with `_`, as no user's name does."""
    helpers = {}
    for file in files:
        text = file.read_text(encoding="utf-8")
        lines = text.splitlines()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
                helpers[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return helpers


def formatted(source: str) -> str:
    """As ruff lays it out."""
    command = [
        find_ruff_bin(),
        "format",
        "--isolated",
        "--line-length=120",
        "--no-cache",
        "--stdin-filename",
        "emitted.py",
    ]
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

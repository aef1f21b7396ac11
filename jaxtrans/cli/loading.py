"""Finds and imports the function that the command line names."""

import ast
import contextlib
import difflib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxtrans.errors import TranspileError
from jaxtrans.frontend.user_errors import explain
from jaxtrans.runtime.records import was_emitted

EXAMPLES_NAME = "example_args"


def load_function(reference: str) -> tuple[Any, str, ModuleType]:
    """The function, the name by which it was found, and its module."""
    place, colon, name = reference.rpartition(":")
    if not colon or Path(reference).is_file():
        is_bare = reference.isidentifier()
        place, name = (str(_defining_file(reference)), reference) if is_bare else (reference, "")
    if not place:
        raise TranspileError(f"{reference!r} names no file or module; write model.py:f")
    is_module = not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))
    module = _import_module(place) if is_module and not Path(place).is_file() else _import_file(Path(place))
    name = _normalized(name) or _only_function(module, place)
    function: Any = module
    for part in name.split("."):
        if not hasattr(function, part):
            raise TranspileError(f"{place} has no function {name!r}{_suggestion(part, function)}")
        function = getattr(function, part)
    return function, name, module


def _normalized(name: str) -> str:
    """As Python reads identifiers."""
    return unicodedata.normalize("NFKC", name)


def _defining_file(name: str) -> Path:
    """The file in the current folder that defines `name`, found without running any."""
    found, unreadable = [], []
    for path in sorted(Path().glob("*.py")):
        try:
            found += [path] if _normalized(name) in _definitions(path) else []
        except (SyntaxError, ValueError, OSError, RecursionError):
            unreadable.append(path.name)
    # Output that was saved here has a function of the same name.
    found = [path for path in found if not was_emitted(path)] or found
    if len(found) > 1:
        choices = ", ".join(f"{path}:{name}" for path in found)
        raise TranspileError(f"{name!r} is ambiguous, as several files define it; choose one of {choices}")
    if not found:
        hint = f"; for the file {name}.py, write {name}.py:FUNCTION" if Path(f"{name}.py").is_file() else ""
        skipped = f" (could not parse {', '.join(unreadable)})" if unreadable else ""
        raise TranspileError(f"no .py file in {Path.cwd()} defines a function {name!r}{skipped}{hint}")
    return found[0]


def _definitions(path: Path) -> list[str]:
    """The names that a file defines or assigns at its top level."""
    with warnings.catch_warnings(action="ignore"):
        pending: list[ast.AST] = [ast.parse(path.read_bytes(), path.name)]
    names = []
    while pending:
        node = pending.pop(0)
        if isinstance(node, ast.FunctionDef):
            names.append(node.name)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and not isinstance(node.value, (ast.Constant, type(None))):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            flat = [part for target in targets for part in getattr(target, "elts", [target])]
            names += [target.id for target in flat if isinstance(target, ast.Name)]
        elif isinstance(node, (ast.Module, ast.If, ast.Try, ast.ExceptHandler, ast.With)):
            is_script = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
            pending += [] if is_script else ast.iter_child_nodes(node)
    return list(dict.fromkeys(names))


def _public_functions(module: ModuleType) -> list[str]:
    file = getattr(module, "__file__", None) or ""
    names = _definitions(Path(file)) if Path(file).is_file() and not file.endswith((".so", ".pyd", ".pyc")) else []
    values = {name: getattr(module, name, None) for name in names if name[0] != "_" and name != EXAMPLES_NAME}
    return [name for name, value in values.items() if _is_function(value)]


def _is_function(value: object) -> bool:
    """Classes and type aliases are callable too."""
    return callable(value) and not isinstance(value, type) and not hasattr(value, "__origin__")


def _only_function(module: ModuleType, place: str) -> str:
    names = _public_functions(module)
    if not names:
        raise TranspileError(f"{place} defines no public function")
    if len(names) > 1:
        raise TranspileError(f"{place} has several public functions ({', '.join(names)}); write {place}:{names[0]}")
    return names[0]


def _suggestion(name: str, owner: object) -> str:
    if isinstance(owner, ModuleType) and 0 < len(names := _public_functions(owner)) <= 10:
        return f"; it has {', '.join(names)}"
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, dir(owner), 1))


def _import_module(name: str) -> ModuleType:
    with _importing(name, Path.cwd()):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name and f"{name}.".startswith(f"{error.name}."):
                raise TranspileError(f"no such file or module: {name}") from None
            raise


def _import_file(path: Path) -> ModuleType:
    """Runs a file as `import` would, so that it finds its siblings and, inside a package, its relative imports."""
    if not path.is_file():
        raise TranspileError(f"{path} is a folder, not a Python file" if path.is_dir() else f"no such file: {path}")
    if path.suffix == ".ipynb":
        raise TranspileError(f"{path} is a notebook; call jaxtrans.transpile in it, or export it as a script")
    file = Path(os.path.abspath(path))
    root, packages = _package_of(file)
    with _importing(str(path), file.parent, root, Path.cwd()):
        data = file.read_bytes()
        if data[:2] in (b"\xff\xfe", b"\xfe\xff") or b"\0" in data:
            raise TranspileError(f"{path} is UTF-16 or binary, which Python cannot read; save it as UTF-8")
        name = ".".join([*packages, file.stem.replace(".", "_")]).removesuffix(".__init__")
        if packages and name not in sys.modules:
            # The package comes first, as in an import, and may well import the file itself.
            importlib.import_module(".".join(packages))
            if Path(getattr(sys.modules.get(name), "__file__", None) or "") == file:
                return sys.modules[name]
        if name in sys.modules or name in sys.stdlib_module_names or name == "__main__":
            name += "_"
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Compiled afresh: cached bytecode can miss an edit made within the same second.
        exec(loader.source_to_code(data, str(file)), vars(module))
    return module


def _package_of(file: Path) -> tuple[Path, list[str]]:
    """The folder to import from, and the packages from there to a file, if the file imports from its own package."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):
        nodes = []
    imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [node.name for node in nodes if isinstance(node, ast.alias)]
    dots = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root, packages = file.parent, list[str]()
    # A relative import shows a package even where there is no __init__.py.
    while root.name.isidentifier() and (len(packages) < dots or (root / "__init__.py").is_file()):
        root, packages = root.parent, [root.name, *packages]
    is_used = dots or any(name.partition(".")[0] in packages for name in imported)
    return (root, packages) if is_used else (file.parent, [])


@contextlib.contextmanager
def _importing(what: str, *folders: Path) -> Iterator[None]:
    """The folders stay on the path, for imports inside functions."""
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()
    argv, sys.argv = sys.argv, [what]
    try:
        yield
    except TranspileError:
        raise
    except SyntaxError as error:
        line = f": {error.text.strip()}" if error.text else ""
        raise TranspileError(f"cannot load {what}: {error.msg}\n  {error.filename}:{error.lineno}{line}") from error
    except SystemExit as error:
        advice = 'put what it runs under `if __name__ == "__main__":`'
        raise TranspileError(f"{what} exits when it is imported; {advice}") from error
    except Exception as error:
        raise TranspileError(f"cannot load {what}: {explain(error)}") from error
    finally:
        sys.argv = argv

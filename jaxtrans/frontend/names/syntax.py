"""What a source file says about names: which expressions are assigned to what, and how parameters are unpacked."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from typing import TypeAlias

Position: TypeAlias = tuple[int | None, int | None, int | None, int | None]
"""Line, end line, column and end column, as `code.co_positions` gives them."""

Target: TypeAlias = "str | tuple[Target, ...] | None"
"""The left side of an assignment. None stands for a part that gives no name."""

Path: TypeAlias = tuple[object, ...]
"""A variable's name, then the indices, keys and attributes that lead into it."""


def source_file(filename: str) -> "SourceFile":
    """One file or notebook cell. If its text is not to be had, it knows no names."""
    return _analysed("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=64)
def _analysed(text: str) -> "SourceFile":
    return SourceFile(text)


class SourceFile:
    """The names that a text assigns."""

    def __init__(self, text: str) -> None:
        self.assigned: dict[Position, Target] = {}
        """By the position of a whole right side."""
        self.unpacked: dict[Position, Target] = {}
        """By the position of a tuple on a left side, which is where Python iterates over an array."""
        self._functions: dict[int, ast.FunctionDef] = {}
        for node in ast.walk(_parse(text)):
            match node:
                case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, value)
                case ast.NamedExpr(target, value):
                    self._assign(target, value)
                case ast.AugAssign(target):
                    self.assigned[_position(node)] = _target(target)
                case ast.FunctionDef():
                    self._functions[node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node

    def parameter_names(self, line: int, spellings: tuple[str, ...]) -> list[str | None]:
        """Names for the leaves, spelled like `state[0]` or `layer['w']`, of the function that starts at `line`."""
        aliases = _aliases(self._functions[line]) if line in self._functions else {}
        return [_leaf_name(_parse_path(spelling), aliases) for spelling in spellings]

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        for left, right in _pairs(target, value):
            self.assigned[_position(right)] = names = _target(left)
            if isinstance(names, tuple):
                self.unpacked[_position(left)] = names
            if isinstance(right, ast.Call) and isinstance(method := right.func, ast.Attribute):
                # In a chain of calls over several lines, Python places each call at its method's name.
                column = (method.end_col_offset or 0) - len(method.attr)
                self.assigned[method.end_lineno, right.end_lineno, column, right.end_col_offset] = names


def flatten(target: Target) -> list[str | None]:
    """The names in a target, from left to right."""
    return [name for part in target for name in flatten(part)] if isinstance(target, tuple) else [target]


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _position(node: ast.expr | ast.stmt) -> Position:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Splits `a, b = c, d` into its two assignments."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        if not any(isinstance(part, ast.Starred) for part in (*target.elts, *value.elts)):
            for left, right in zip(target.elts, value.elts):
                yield from _pairs(left, right)
    else:
        yield target, value


def _target(node: ast.expr) -> Target:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name if name.strip("_") else None
        case ast.Tuple(parts) | ast.List(parts) if not any(isinstance(part, ast.Starred) for part in parts):
            return tuple(map(_target, parts))
    return None


def _path(node: ast.expr) -> Path | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(inner, str() as key) | ast.Subscript(inner, ast.Constant(key)):
            start = _path(inner)
            return start and (*start, key)
    return None


def _parse_path(spelling: str) -> Path | None:
    try:
        return _path(ast.parse(spelling, mode="eval").body)
    except (SyntaxError, ValueError):
        return None


def _aliases(function: ast.FunctionDef) -> dict[Path, str]:
    """The names that the function's first statements give to parts of its parameters."""
    arguments = function.args
    held: dict[object, Path] = {a.arg: (a.arg,) for a in (*arguments.posonlyargs, *arguments.args)}
    aliases: dict[Path, str] = {}

    def bind(target: Target, path: Path) -> None:
        if isinstance(target, tuple):
            for index, part in enumerate(target):
                bind(part, (*path, index))
        elif target is not None:
            held[target] = path
            if len(path) > 1:
                aliases.setdefault(path, target)

    for statement in function.body:
        pairs = _pairs(statement.targets[0], statement.value) if isinstance(statement, ast.Assign) else ()
        found = [
            (left, held[path[0]] + path[1:]) for left, right in pairs if (path := _path(right)) and path[0] in held
        ]
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                held.pop(node.id, None)
        for left, path in found:
            bind(_target(left), path)
    return aliases


def _leaf_name(path: Path | None, aliases: dict[Path, str]) -> str | None:
    """The innermost alias, key or attribute on the path, with the indices that follow it."""
    for length in range(len(path or ()), 0, -1):
        assert path is not None
        stem = aliases.get(path[:length], path[length - 1])
        if isinstance(stem, str):
            return "_".join([stem, *map(str, path[length:])]) if stem.strip("_") else None
    return None

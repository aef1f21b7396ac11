"""Traces the user's function as it would be after an edit, without touching a file.

For a moment, the functions around the edit get code in which the expression is `new if is_trying() else old`. That is
true on this thread alone, so other threads go on as before.
"""

import ast
import contextlib
import gc
import linecache
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrans.diagnosis.edits import Edit

_PLACEHOLDER = "the names that a trial of jaxtrans needs"
_lock = threading.Lock()
# JAX's caches tell the values of this apart, so no trace of the other code is used again.
_trial = jax.make_user_context(None)


@contextlib.contextmanager
def applied(edits: Sequence[Edit]) -> Iterator[None]:
    """Inside the block, this thread runs the edited source."""
    files, names = {edit.file for edit in edits}, _TrialNames()
    patched: dict[Any, CodeType] = {}
    for file in files:
        patched |= _patched_code(file, [edit for edit in edits if edit.file == file], names)
    with _lock, _trial(names):
        functions = [x for x in gc.get_objects() if type(x) is FunctionType and x.__code__.co_filename in files]
        originals = [(function, function.__code__) for function in functions if _key(function.__code__) in patched]
        try:
            for function, code in originals:
                function.__code__ = patched[_key(code)]
            yield
        finally:
            for function, code in originals:
                function.__code__ = code


class _TrialNames:
    """What edited code gets as a constant."""

    jax, jnp = jax, jnp

    def is_trying(self) -> bool:
        return _trial.value is self


def _key(code: CodeType) -> tuple[Any, ...]:
    """Equal for two compilations of one function's source."""
    positions = [position for position in code.co_positions() if position[3]]
    return code.co_filename, code.co_qualname, code.co_freevars, max(positions, default=None)


def _patched_code(file: str, edits: Sequence[Edit], names: object) -> dict[Any, CodeType]:
    """For each function around an edit."""
    tree = ast.parse("".join(linecache.getlines(file)))
    with warnings.catch_warnings(action="ignore"):
        old = compile(tree, file, "exec", dont_inherit=True)
        new = compile(ast.fix_missing_locations(_Patcher(edits).visit(tree)), file, "exec", dont_inherit=True)
    patched = {}

    def bound(old: CodeType, new: CodeType) -> CodeType:
        originals = iter([constant for constant in old.co_consts if isinstance(constant, CodeType)])
        constants = [
            bound(next(originals), x) if isinstance(x, CodeType) else names if x == _PLACEHOLDER else x
            for x in new.co_consts
        ]
        if all(x is y for x, y in zip(constants, new.co_consts)):
            return new
        patched[_key(old)] = new.replace(co_consts=tuple(constants))
        return patched[_key(old)]

    bound(old, new)
    return patched


def _trial_name(name: str) -> ast.expr:
    return ast.Attribute(ast.Constant(_PLACEHOLDER), name, ast.Load())


def _place(node: ast.expr) -> tuple[Any, ...]:
    return type(node), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


class _Patcher(ast.NodeTransformer):
    def __init__(self, edits: Sequence[Edit]) -> None:
        self._new = {_place(edit.old): edit.new for edit in edits}

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr) or (new := self._new.get(_place(node))) is None:
            return self.generic_visit(node)
        edited = _WithOwnJax().visit(ast.parse(ast.unparse(new), mode="eval").body)
        choice = ast.IfExp(ast.Call(_trial_name("is_trying"), [], []), edited, node)
        for part in (choice, *ast.walk(edited)):
            ast.copy_location(part, node)
        return choice


class _WithOwnJax(ast.NodeTransformer):
    """The user's file may import JAX under other names."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _trial_name(node.id) if node.id in ("jax", "jnp") else node

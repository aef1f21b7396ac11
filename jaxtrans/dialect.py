"""The interface for a target that emits Python. docs/backends.md is the guide to it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from jaxtrans.backend import Backend, Output
from jaxtrans.emit.python import mpi, rules
from jaxtrans.emit.python.buffers import Memory, updates_large_parameter
from jaxtrans.emit.python.constants import LARGEST_LITERAL, array_text, is_native, number_text
from jaxtrans.emit.python.expressions import Expr, Precedence, binary, call, method, sequence, subscript
from jaxtrans.emit.python.file import OPTIONS, emit_file, load_function
from jaxtrans.emit.python.in_place import InPlacePrinter, viewing
from jaxtrans.emit.python.printer import Block, Printer, Rule, indented
from jaxtrans.emit.python.statements import SCAN, STATEMENTS
from jaxtrans.ir import Function, Module, Op
from jaxtrans.legalize.threads import plan_threads
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.hoist import hoist_invariants
from jaxtrans.simplify.inline import inline_calls

__all__ = [
    "SCAN",
    "STATEMENTS",
    "Block",
    "Dialect",
    "Expr",
    "InPlacePrinter",
    "Memory",
    "Precedence",
    "Printer",
    "Rule",
    "array_text",
    "binary",
    "call",
    "indented",
    "is_native",
    "method",
    "mpi",
    "number_text",
    "rules",
    "sequence",
    "subscript",
    "updates_large_parameter",
    "viewing",
]


class Dialect(Backend):
    """A backend whose `printer` says how ops are spelled. All else about the file is done for it."""

    printer: ClassVar[type[Printer]]
    suffix = ".py"
    language = "python"
    default_options: ClassVar[Mapping[str, object]] = OPTIONS

    def stores_weights(self, sizes: Sequence[int]) -> bool:
        return bool(self.options.get("weights_file")) and max(sizes, default=0) > LARGEST_LITERAL

    def supports(self, op: Op[Any]) -> bool:
        condition = self.printer.conditions.get(op.name)
        return op.name in self.printer.rules and (condition is None or condition(op))

    def inlines(self, function: Function) -> bool:
        """Whether this function is better written out where it is called."""
        return False

    def is_worth_threads(self, ops: int, work: int) -> bool:
        """Whether a `parallel_for` stays one, if a step has this many ops, and operations on one element."""
        return False

    def rewritten(self, module: Module) -> Module:
        """The module that is printed. It needs a rule for each of its ops; unused ones are dropped."""
        return module

    def emit(self, module: Module) -> Output:
        if not self.traces_jax:
            # No compiler follows that would move work out of loops.
            module = inline_calls(module.functional or module, self.inlines)
            module = hoist_invariants(plan_threads(module, lambda step: self.is_worth_threads(step.ops, step.work)))
        rewritten = self.rewritten(module)
        return emit_file(module if rewritten is module else remove_dead_code(rewritten), self.printer, self.options)

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        return load_function(path, module.main.name)

"""The numpy target: NumPy and the standard library, with no JAX."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from jaxtrans.backend import Backend, Output
from jaxtrans.emit.python.file import OPTIONS, emit_file, load_function
from jaxtrans.ir import Module, Op
from jaxtrans.legalize.threads import plan_threads
from jaxtrans.simplify.hoist import hoist_invariants
from jaxtrans.simplify.inline import inline_calls
from jaxtrans_numpy.buffers import updates_large_parameter
from jaxtrans_numpy.library import IDIOMS
from jaxtrans_numpy.parallel import is_worth_threads
from jaxtrans_numpy.printer import NumpyPrinter, supports


class NumpyBackend(Backend):
    """Emits NumPy."""

    interface_version = 2
    suffix = ".py"
    language = "python"
    default_options: ClassVar[Mapping[str, object]] = OPTIONS
    idioms = IDIOMS

    def supports(self, op: Op[Any]) -> bool:
        return supports(op)

    def emit(self, module: Module) -> Output:
        # A function may not change its arguments, so it would copy the whole array for each update.
        module = hoist_invariants(plan_threads(inline_calls(module, updates_large_parameter), is_worth_threads))
        return emit_file(module, NumpyPrinter, self.options)

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        return load_function(path, module.main.name)

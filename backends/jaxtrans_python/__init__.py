"""The python target: jax.numpy that can be jitted, vmapped and differentiated again."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from jaxtrans.backend import Backend, Output
from jaxtrans.emit.python.file import OPTIONS, emit_file, load_function
from jaxtrans.ir import Module, Op
from jaxtrans_python.printer import JaxPrinter


class PythonBackend(Backend):
    """Emits jax.numpy."""

    interface_version = 2
    suffix = ".py"
    language = "python"
    default_options: ClassVar[Mapping[str, object]] = {**OPTIONS, "custom_vjp": False}
    traces_jax = True

    def supports(self, op: Op[Any]) -> bool:
        # It is printed as the gradient of pooling, and only floats have one.
        if op.name == "select_and_scatter_add" and op.output.dtype.kind != "float":
            return False
        return op.name in JaxPrinter.rules

    def emit(self, module: Module) -> Output:
        return emit_file(module, JaxPrinter, self.options)

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        return load_function(path, module.main.name)

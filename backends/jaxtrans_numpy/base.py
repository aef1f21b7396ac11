"""What NumPy's rules need from their printer."""

from collections import defaultdict
from typing import Any

from jaxtrans.emit.python.constants import is_native
from jaxtrans.emit.python.expressions import Expr
from jaxtrans.emit.python.printer import Block, FunctionPrinter
from jaxtrans.emit.python.scope import FileScope
from jaxtrans.ir import Constant, DType, Function, Op, Region, Value
from jaxtrans_numpy.buffers import plan_buffers
from jaxtrans_templates import TEMPLATES

# A variable of this many bytes is deleted after its last use.
_LARGE = 1 << 20


class Printer(FunctionPrinter):
    module_name = "np"
    helper_folders = (TEMPLATES / "tree_helpers", TEMPLATES / "numpy_helpers", TEMPLATES / "mpi_helpers")
    requirement = """\
if np.lib.NumpyVersion(np.__version__).major < 2:
    raise ImportError("this file needs NumPy 2 or later, for its rules of type promotion")"""

    def __init__(self, file: FileScope, function: Function) -> None:
        super().__init__(file, function)
        self.plan = plan_buffers(file.module, function)
        self.loop_depth = 0

    def dtype(self, dtype: DType) -> str:
        if dtype.kind == "float0":
            return '[("float0", "V")]'
        return f"{'np' if is_native(dtype) else 'ml_dtypes'}.{dtype.name}"

    def takes_python_numbers(self, dtype: DType) -> bool:
        return is_native(dtype)

    def expr(self, value: Value) -> Expr:
        if value.dtype.kind == "float0" and not value.shape:
            return self.library("zeros", "()", self.dtype(value.dtype))
        return super().expr(value)

    def array_constant(self, constant: Constant) -> Expr:
        return self.file.constant(self.block.namer, constant)

    def is_copied(self, owner: Op[Any] | Region, place: int) -> bool:
        return (owner, place) in (self.plan.copied_results if isinstance(owner, Region) else self.plan.copied_inputs)

    def main_decorators(self) -> list[str]:
        return ['@np.errstate(all="ignore")']

    def finish(self, block: Block) -> list[str]:
        """Deletes each large variable after the last statement that mentions it."""
        large = {name for name, value in block.variables.items() if _is_large(value)} - self.reads(block.region.results)
        dead = defaultdict[int, list[str]](list)
        for name in sorted(large & block.last_mentions.keys()):
            dead[block.last_mentions[name]].append(name)
        statements: list[str] = []
        for place, statement in enumerate(block.statements):
            is_worth_it = place in dead and place < len(block.statements) - 2
            statements += [statement, f"del {', '.join(dead[place])}"] if is_worth_it else [statement]
        return statements


def _is_large(value: Value) -> bool:
    size = value.type.size
    return isinstance(size, int) and size * value.dtype.numpy.itemsize >= _LARGE

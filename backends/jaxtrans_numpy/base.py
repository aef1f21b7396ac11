"""What NumPy's rules need from their printer."""

import functools
from collections import defaultdict
from typing import Any

from jaxtrans import dialect
from jaxtrans.dialect import Block, Expr, is_native
from jaxtrans.ir import DType, Op, Region, Value
from jaxtrans_numpy.buffers import Plan, plan_buffers
from jaxtrans_templates import TEMPLATES

# A variable of this many bytes is deleted after its last use.
_LARGE = 1 << 20


class Printer(dialect.Printer):
    module_name = "np"
    helper_folders = (TEMPLATES / "numpy_helpers",)
    requirement = """\
if np.lib.NumpyVersion(np.__version__).major < 2:
    raise ImportError("this file needs NumPy 2 or later, for its rules of type promotion")"""

    @functools.cached_property
    def plan(self) -> Plan:
        return plan_buffers(self.file.module, self.function)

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

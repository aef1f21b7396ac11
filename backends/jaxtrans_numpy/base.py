"""What NumPy's rules need from their printer."""

from collections import defaultdict
from typing import Any

from jaxtrans.dialect import Block, Expr, InPlacePrinter, Memory, is_native
from jaxtrans.ir import MPI_OPS, OPS, DType, Op, Value
from jaxtrans_templates import TEMPLATES

# A variable of this many bytes is deleted after its last use.
_LARGE = 1 << 20
_FRESH = {
    *(name for name, kind in OPS.items() if kind.elementwise and name not in ("real", "imag", "conj")),
    *(name for name in OPS if name.startswith(("reduce_", "cum", "arg"))),
    *("parallel_for", *MPI_OPS),
    *("iota", "eye", "empty", "concatenate", "stack", "pad", "dot", "sort", "take", "library"),
}


def _is_fresh(op: Op[Any]) -> bool:
    return op.name in _FRESH or (op.name == "broadcast" and not op.inputs[0].shape)


class Printer(InPlacePrinter):
    module_name = "np"
    helper_folders = (TEMPLATES / "numpy_helpers",)
    requirement = """\
if np.lib.NumpyVersion(np.__version__).major < 2:
    raise ImportError("this file needs the type promotion of NumPy 2 or later")"""

    @property
    def memory(self) -> Memory:
        return Memory(_is_fresh)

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

"""The table of all that NumPy prints directly."""

from collections.abc import Mapping
from typing import Any, ClassVar

from jaxtrans.dialect import STATEMENTS, Rule
from jaxtrans.dialect import rules as shared
from jaxtrans.ir import Op
from jaxtrans_numpy import arrays, elementwise, indexing, library, linalg, parallel, windows
from jaxtrans_numpy.base import Printer

_MODULES = (elementwise, arrays, indexing, windows, linalg, library, parallel)

# NumPy and ml_dtypes round these as JAX does; all else is done in a wider type.
_ON_NARROW_TYPES = {
    *("add", "sub", "mul", "div", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "where", "convert", "bitcast"),
    *("reshape", "transpose", "rev", "broadcast", "slice", "concatenate", "stack", "pad", "empty", "call"),
    "repeat",
    *indexing.RULES,
    *STATEMENTS,
    *parallel.RULES,
}


class NumpyPrinter(Printer):
    rules: ClassVar[Mapping[str, Rule]] = {
        **shared.RULES,
        **STATEMENTS,
        **{name: rule for module in _MODULES for name, rule in module.RULES.items()},
    }
    conditions = elementwise.CONDITIONS | arrays.CONDITIONS | windows.CONDITIONS | linalg.CONDITIONS


def is_right_for_types(op: Op[Any]) -> bool:
    """Whether a rule for `op` would be."""
    dtypes = {value.dtype for value in op.inputs + op.outputs}
    if op.name not in _ON_NARROW_TYPES and any(dtype.is_narrow_float for dtype in dtypes):
        return False
    has_part_bytes = any(dtype.is_integer and dtype.bits < 8 for dtype in dtypes)
    return not has_part_bytes or (op.name in _ON_NARROW_TYPES and op.name not in ("div", "abs", "neg"))

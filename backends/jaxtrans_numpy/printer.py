"""The table of all that NumPy prints directly."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jaxtrans.emit.python import rules as shared
from jaxtrans.emit.python.printer import Rule
from jaxtrans.ir import Op
from jaxtrans_numpy import arrays, control, elementwise, indexing, library, linalg, parallel, windows
from jaxtrans_numpy.base import Printer

_MODULES = (elementwise, arrays, indexing, control, windows, linalg, library, parallel)

_CONDITIONS: dict[str, Callable[[Op[Any]], bool]] = {
    **elementwise.CONDITIONS,
    **arrays.CONDITIONS,
    **windows.CONDITIONS,
    **linalg.CONDITIONS,
}

# NumPy and ml_dtypes round these as JAX does; all else is done in a wider type.
_ON_NARROW_TYPES = {
    *("add", "sub", "mul", "div", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "where", "convert", "bitcast"),
    *("reshape", "transpose", "rev", "broadcast", "slice", "concatenate", "stack", "pad", "empty", "call"),
    "repeat",
    *indexing.RULES,
    *control.RULES,
    *parallel.RULES,
}


class NumpyPrinter(Printer):
    rules: ClassVar[Mapping[str, Rule]] = {
        **shared.RULES,
        **{name: rule for module in _MODULES for name, rule in module.RULES.items()},
    }


def supports(op: Op[Any]) -> bool:
    """Whether there is a rule that is right for `op`'s types."""
    if op.name not in NumpyPrinter.rules:
        return False
    dtypes = {value.dtype for value in op.inputs + op.outputs}
    if op.name not in _ON_NARROW_TYPES and any(dtype.is_narrow_float for dtype in dtypes):
        return False
    has_part_bytes = any(dtype.is_integer and dtype.bits < 8 for dtype in dtypes)
    if has_part_bytes and (op.name not in _ON_NARROW_TYPES or op.name in ("div", "abs", "neg")):
        return False
    return op.name not in _CONDITIONS or _CONDITIONS[op.name](op)

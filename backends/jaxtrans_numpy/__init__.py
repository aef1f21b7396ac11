"""The numpy target: NumPy and the standard library, with no JAX."""

from typing import Any

from jaxtrans.dialect import Dialect, updates_large_parameter
from jaxtrans.ir import Function, Op
from jaxtrans_numpy.library import IDIOMS
from jaxtrans_numpy.parallel import is_worth_threads
from jaxtrans_numpy.printer import NumpyPrinter, is_right_for_types


class NumpyBackend(Dialect):
    """Emits NumPy."""

    interface_version = 2
    printer = NumpyPrinter
    idioms = IDIOMS

    def supports(self, op: Op[Any]) -> bool:
        return is_right_for_types(op) and super().supports(op)

    def inlines(self, function: Function) -> bool:
        """A function may not change its arguments, so it would copy the whole array for each update."""
        return updates_large_parameter(function)

    def is_worth_threads(self, ops: int, work: int) -> bool:
        return is_worth_threads(ops, work)

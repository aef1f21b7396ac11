"""Public functions of JAX that are one call in NumPy."""

from jaxtrans.dialect import Expr, Rule, call, method
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a
from jaxtrans_numpy.arrays import needs_wide_sum
from jaxtrans_numpy.base import Printer

_SAME = "median var std cov diff"
_HELPERS = "linalg.solve linalg.inv searchsorted"

IDIOMS = frozenset(f"jax.numpy.{name}" for name in f"{_SAME} {_HELPERS}".split())


def _library(p: Printer, op: Op[a.Library]) -> Expr:
    """JAX first brings the operands to the result's dtype, where NumPy would take integers to float64."""
    name, count = op.attrs.path.rpartition(".")[2], len(op.inputs) - len(op.attrs.input_keywords)
    dtype = op.inputs[0].dtype if name == "searchsorted" else op.output.dtype
    inputs = [p.expr(x) if x.dtype is dtype else method(p.expr(x), "astype", p.dtype(dtype)) for x in op.inputs[:count]]
    keywords: dict[str, Expr | str] = {key: repr(value) for key, value in op.attrs.keywords}
    keywords |= dict(zip(op.attrs.input_keywords, map(p.weak, op.inputs[count:])))
    if name not in _SAME.split():
        return call(f"_{name}", *inputs, **keywords)
    if name in ("var", "std") and needs_wide_sum(op.output, op.inputs[0].type.size // op.output.type.size):
        return method(p.library(name, *inputs, **keywords, dtype="np.float64"), "astype", p.dtype(dtype))
    return p.library(name, *inputs, **keywords, dtype=p.dtype(dtype) if name == "cov" else None)


RULES: dict[str, Rule] = {"library": _library}

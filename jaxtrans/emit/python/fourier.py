"""Fourier transforms, which NumPy and jax.numpy spell alike."""

from jaxtrans.emit.python.expressions import Expr
from jaxtrans.emit.python.printer import FunctionPrinter
from jaxtrans.ir import Op
from jaxtrans.ir import attrs as a


def fft(p: FunctionPrinter, op: Op[a.Fft]) -> Expr:
    """Only the inverse of a real transform has to be told its lengths."""
    (x,), kind, lengths = op.inputs, op.attrs.kind, op.attrs.lengths
    sizes = [p.shape(lengths, bare=True)] if kind == "irfft" else []
    if len(lengths) <= 2:
        return p.library(f"fft.{kind}{'2' if len(lengths) == 2 else ''}", p.expr(x), *sizes)
    return p.library(f"fft.{kind}n", p.expr(x), *sizes, axes=repr(tuple(range(-len(lengths), 0))))

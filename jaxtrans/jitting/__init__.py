"""`jaxtrans.jit`: `jax.jit` itself, with emitted code where XLA's would be."""

from jaxtrans.jitting.wrapping import jit

__all__ = ["jit"]

"""The exceptions that jaxtrans raises."""


class TranspileError(Exception):
    """The input cannot be used. Every error that jaxtrans raises on purpose, bar a program's own, is one of these."""


class UnsupportedError(TranspileError):
    """The function is valid JAX, but holds something that the target cannot express."""


class BuildError(TranspileError):
    """Emitted source did not compile or load."""


class MissingToolError(BuildError):
    """A program that the target needs in order to run, such as a compiler, is not installed."""


class ArgumentError(TranspileError, TypeError, ValueError):
    """A call does not have the structure, shapes or static values that the program was made for."""


class ProgramError(RuntimeError):
    """A run-time check inside the program failed."""

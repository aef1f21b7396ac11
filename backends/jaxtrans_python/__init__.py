"""The python target: jax.numpy that can be jitted, vmapped and differentiated again."""

from collections.abc import Mapping
from typing import ClassVar

from jaxtrans.dialect import Dialect
from jaxtrans_python.printer import JaxPrinter


class PythonBackend(Dialect):
    """Emits jax.numpy."""

    interface_version = 2
    printer = JaxPrinter
    default_options: ClassVar[Mapping[str, object]] = {**Dialect.default_options, "custom_vjp": False}
    traces_jax = True

"""The torch target: PyTorch that autograd differentiates as JAX would, on its arguments' device."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from jaxtrans.backend import Output
from jaxtrans.dialect import Dialect, updates_large_parameter
from jaxtrans.errors import MissingToolError
from jaxtrans.ir import Function, Module, Op, rewrite
from jaxtrans_torch import library
from jaxtrans_torch.indexing import without_combining
from jaxtrans_torch.printer import TorchPrinter, is_right_for_types
from jaxtrans_torch.unsigned import as_signed


class TorchBackend(Dialect):
    """Emits PyTorch."""

    interface_version = 2
    printer = TorchPrinter
    default_options: ClassVar[Mapping[str, object]] = {**Dialect.default_options, "module": False}
    has_autograd = True
    idioms = library.IDIOMS
    _has_donations = False

    @property
    def lifts_weights(self) -> bool:
        return bool(self.options["module"])

    def supports(self, op: Op[Any]) -> bool:
        return is_right_for_types(op) and super().supports(op)

    def inlines(self, function: Function) -> bool:
        """A function learns the device from its arguments, and in a module its float type. It may change none."""
        body = function.body
        makes_floats = any(y.dtype.name == "float32" for op in body.walk() for y in op.outputs)
        lacks_floats = self.lifts_weights and makes_floats and all(x.dtype.name != "float32" for x in body.params)
        return not body.params or lacks_floats or (self._has_donations and updates_large_parameter(function))

    def emit(self, module: Module) -> Output:
        self._has_donations = bool(module.aliases)
        return super().emit(module)

    def rewritten(self, module: Module) -> Module:
        for rule in (library.recognize, without_combining, as_signed):
            module = rewrite(module, rule)
        return module

    def stand_in(self, leaf: Any) -> Any:
        if not _is_tensor(leaf):
            return None
        return np.broadcast_to(np.zeros((), str(leaf.dtype).removeprefix("torch.")), leaf.shape)

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        if not importlib.util.find_spec("torch"):
            raise MissingToolError("running the torch target needs PyTorch; install it with `pip install torch`")
        function = super().load(module, path)

        def run(*arguments: Any) -> Any:
            given: list[bool] = []
            _mapped(lambda leaf: given.append(_is_tensor(leaf)), arguments)
            return function(*arguments) if any(given) else _mapped(_as_numpy, function(*arguments))

        return run


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_numpy(leaf: Any) -> Any:
    if not _is_tensor(leaf):
        return leaf
    if str(leaf.dtype) == "torch.bfloat16":
        return leaf.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    return leaf.numpy(force=True).copy()


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(function, part) for key, part in tree.items()}
    return type(tree)(_mapped(function, part) for part in tree) if isinstance(tree, list | tuple) else function(tree)

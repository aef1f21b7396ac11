"""The top level of a Python file: its names, constants and weights."""

import builtins
import keyword
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from jaxtrans.emit.names import Namer
from jaxtrans.emit.python.constants import LARGEST_LITERAL, array_literal, is_native, is_stored_as_it_is
from jaxtrans.emit.python.expressions import Expr, method
from jaxtrans.emit.python.holders import leaves
from jaxtrans.emit.python.trees import Trees
from jaxtrans.ir import OPS, Constant, Global, Module, Pattern, Weight
from jaxtrans.ir.types import I32
from jaxtrans.weights_file import constant_key

# By the name that each binds, in groups: the standard library, then others.
IMPORTS: tuple[Mapping[str, str], ...] = (
    {
        "contextlib": "import contextlib",
        "functools": "import functools",
        "json": "import json",
        "math": "import math",
        "os": "import os",
        "sys": "import sys",
        "threading": "import threading",
        "traceback": "import traceback",
        "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
        "Path": "from pathlib import Path",
    },
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "ml_dtypes": "import ml_dtypes",
        "np": "import numpy as np",
        "lax": "from jax import lax",
        "io_callback": "from jax.experimental import io_callback",
        "P": "from jax.sharding import PartitionSpec as P",
        "MPI": "from mpi4py import MPI",
    },
)
_USED_BUILTINS = """abs bool callable complex dict enumerate float getattr hasattr int isinstance iter len list map max
min next open print range reversed set slice sorted str super tuple type zip"""
_RESERVED = {
    *keyword.kwlist,
    *_USED_BUILTINS.split(),
    *(name for name in dir(builtins) if name.endswith("Error")),
    *(name for group in IMPORTS for name in group),
    "WEIGHTS",
}


class FileScope:
    """What the functions of one file share."""

    def __init__(self, module: Module, options: Mapping[str, object], imported: Iterable[str]) -> None:
        self.module = module
        self.source_comments = bool(options["source_comments"])
        self._has_weights_file = bool(options["weights_file"])
        self.has_effects = any(OPS[op.name].has_effect for op in module.walk())
        self.namer = Namer(
            [*_RESERVED, *imported, module.main.name, *(["ROWS", "COLUMNS", "SHAPE"] if module.pattern else [])]
        )
        self.function_names: dict[str, str] = {}
        # Statements that run once, on import.
        self.globals: list[str] = []
        self._constants: dict[Global, Expr] = {}
        self.weights: dict[str, NDArray[Any]] = {}
        """The contents of the weights file."""
        self.trees = Trees(module)
        for _, weight in (leaf for tree in self.trees.weights for leaf in leaves(tree.tree)):
            self.stored(weight)

    def define_pattern(self, pattern: Pattern) -> None:
        """As `scipy.sparse.coo_array((entries, (ROWS, COLUMNS)), SHAPE)` takes it."""
        for name, indices in (("ROWS", pattern.rows), ("COLUMNS", pattern.columns)):
            if len(indices) > LARGEST_LITERAL and self._has_weights_file:
                self.globals.append(f"{name} = {self.stored(Constant(indices))}")
            else:
                self.globals.append(
                    f"{name} = {array_literal(indices, I32, 'np.int32') if len(indices) else 'np.zeros(0, np.int32)'}"
                )
        self.globals.append(f"SHAPE = {tuple(map(int, pattern.shape))}")

    def constant(self, namer: Namer, constant: Global) -> Expr:
        """A NumPy array that is made on import: from a literal, or from the weights file."""
        if constant not in self._constants:
            self._constants[constant] = self._defined(namer, constant)
        return self._constants[constant]

    def stored(self, value: Global) -> Expr:
        """Puts the array in the weights file. A dtype that NumPy or the file lacks comes back as its bits or parts."""
        path = value.path if isinstance(value, Weight) else (constant_key(value.array),)
        key = "/".join(map(str, path))
        self.weights[key] = value.array
        return Expr("WEIGHTS" + "".join(f"[{key!r}]" for key in (path if self.trees.weights else [key])))

    def _defined(self, namer: Namer, constant: Global) -> Expr:
        dtype = constant.dtype
        spelled = f"{'np' if is_native(dtype) else 'ml_dtypes'}.{dtype.name}"
        if isinstance(constant, Constant) and (constant.array.size <= LARGEST_LITERAL or not self._has_weights_file):
            text = array_literal(constant.array, dtype, spelled)
        elif is_stored_as_it_is(constant):
            text = self.stored(constant).text
        else:
            text = method(self.stored(constant), "view", spelled).text + ("[..., 0]" if is_native(dtype) else "")
        if isinstance(constant, Weight):
            return Expr(text)
        name = self.namer.reserve(namer.fresh((constant.name or "table").upper()))
        self.globals.append(f"{name} = {text}")
        return Expr(name)

    def global_name(self, hint: str) -> str:
        """A new name at the top level, which none of the main function's parameters hides."""
        is_parameter = any(parameter.name == hint for parameter in self.module.signature.parameters)
        return self.namer.fresh(f"{hint}_function" if is_parameter else hint)

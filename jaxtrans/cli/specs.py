"""Reads the SPEC of `--arg`: a type, a literal, a file of arrays, or a dict, list or tuple of types and literals."""

import ast
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jaxtrans.errors import TranspileError
from jaxtrans.frontend.settings import x64_enabled
from jaxtrans.ir import dtype_of
from jaxtrans.weights_file import WeightsFile

_DTYPE_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"""
_SMALL_DTYPE_NAMES = [name for name in dir(ml_dtypes) if re.fullmatch(r"bfloat16|float\d_\w+|u?int\d", name)]
_DTYPES = {
    spelling: dtype.numpy
    for dtype in map(dtype_of, [*_DTYPE_NAMES.split(), *_SMALL_DTYPE_NAMES])
    for spelling in (dtype.name, repr(dtype))
}
_GENERATORS = {"fry": "threefry2x32", "urbg": "unsafe_rbg"}
_WORDS = {"true": True, "false": False, "nan": math.nan, "inf": math.inf, "none": None}
_STRING_OR_TYPE = re.compile(
    r"""(?P<string>'[^']*'|"[^"]*")|(?<![\w.])(?P<dtype>[A-Za-z]\w*(?:<\w+>)?)\s*(?:\[(?P<dims>[^\[\]]*)\])?"""
)
_EXPECTED = (
    "expected a type such as f32[3,4], a literal such as 1.5 or [1, 2], a .npy, .npz or .safetensors file, "
    "or a name in the module"
)


class SpecError(TranspileError):
    """A SPEC that cannot be read."""


class SpecReader:
    """Dimensions of the same name are the same in all that one reader reads."""

    def __init__(self) -> None:
        self._scope = jax.export.SymbolicScope()

    def read(self, spec: str) -> Any:
        """The example that `spec` stands for."""
        spec = spec.strip()
        if spec.lower().endswith((".npy", ".npz", ".safetensors")):
            return _load(Path(spec).expanduser())
        named: dict[str, Any] = {}

        def replace(match: re.Match[str]) -> str:
            if match["string"]:
                return match["string"]
            name = f"_{len(named)}"
            named[name] = self._word(match["dtype"], match["dims"])
            return name

        try:
            return _example(ast.parse(_STRING_OR_TYPE.sub(replace, spec), mode="eval").body, named)
        except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
            raise SpecError(_EXPECTED) from None

    def shape(self, text: str) -> tuple[Any, ...]:
        """Dimensions separated by commas, each a number or an expression in names."""
        if re.search(r"(^|,)\s*(-|_\s*(,|$)|\.\.\.|,)", text):
            raise SpecError(f"[{text}] is not a shape; a dimension is a whole number, or a name such as batch")
        try:
            return tuple(jax.export.symbolic_shape(text, scope=self._scope))
        except Exception:
            raise SpecError(f"[{text}] is not a shape; write dimensions as in [3,4] or [batch,2*n]") from None

    def _word(self, word: str, dims: str | None) -> Any:
        if dims is None and word.lower() in _WORDS:
            return _WORDS[word.lower()]
        if key := re.fullmatch(r"key(?:<(\w+)>)?", word):
            generator = _GENERATORS.get(key[1], key[1])
            dtype = jax.eval_shape(lambda: jax.random.key(0, impl=generator)).dtype
        elif word not in _DTYPES:
            known = "bool, i8 to i64, u8 to u64, f16, bf16, f32, f64, c64, c128 and key"
            raise SpecError(_EXPECTED if dims is None else f"unknown dtype {word!r}; the usual ones are {known}")
        elif (dtype := _DTYPES[word]) != jax.dtypes.canonicalize_dtype(dtype):
            raise SpecError(f"{word} needs --x64")
        return jax.ShapeDtypeStruct(self.shape(dims or ""), dtype)


def _example(node: ast.expr, named: dict[str, Any]) -> Any:
    """Lists of numbers are arrays; other containers are pytrees."""
    if isinstance(node, ast.Name):
        return named[node.id]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_example(node.operand, named)
    if isinstance(node, ast.Dict):
        keys = [ast.literal_eval(key or node.values[0]) for key in node.keys]
        return dict(zip(keys, (_example(value, named) for value in node.values)))
    if not isinstance(node, (ast.Tuple, ast.List)):
        return ast.literal_eval(node)
    items = [_example(item, named) for item in node.elts]
    if isinstance(node, ast.Tuple):
        return tuple(items)
    if not all(isinstance(item, (int, float, complex, np.ndarray)) for item in items):
        return items
    if len({np.shape(item) for item in items}) > 1:
        raise SpecError("the rows of an array must have one length")
    return np.array(items)


def _load(path: Path) -> Any:
    """An array, or a dict of them."""
    try:
        with path.open("rb") as file:
            is_numpy = path.suffix.lower() != ".safetensors"
            loaded = np.load(file, allow_pickle=False) if is_numpy else WeightsFile.read(path).arrays
            arrays = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except FileNotFoundError:
        raise SpecError(f"no such file: {path}") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        is_pickle = "pickle" in str(error)
        reason = "it holds no plain NumPy array, and jaxtrans never unpickles" if is_pickle else error
        raise SpecError(f"cannot read {path}: {reason}") from None
    leaves = jax.tree.leaves(arrays)
    if not all(isinstance(leaf, np.ndarray) for leaf in leaves):
        raise SpecError(f"cannot read {path}: it holds files that are not NumPy arrays")
    if any(leaf.dtype.kind == "V" and leaf.dtype.type is np.void for leaf in leaves):
        raise SpecError(f"cannot read {path}: NumPy's files do not keep dtypes such as bfloat16; use safetensors")
    if not x64_enabled() and any(leaf.dtype.name in ("float64", "complex128") for leaf in leaves):
        warnings.warn(f"{path} is in double precision, but is traced in single; --x64 keeps it", stacklevel=2)
    return arrays

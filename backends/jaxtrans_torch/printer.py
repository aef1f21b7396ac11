"""Dtypes, devices, constants, derivative rules and modules in PyTorch."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxtrans.dialect import (
    SCAN,
    STATEMENTS,
    Block,
    Expr,
    InPlacePrinter,
    Memory,
    Printer,
    Rule,
    call,
    indented,
    is_native,
    method,
)
from jaxtrans.dialect import rules as shared
from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import OPS, Constant, CustomVjp, DType, Global, NoDerivative, Op, Type, Value, Weight, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans_templates import TEMPLATES
from jaxtrans_torch import arrays, elementwise, indexing, library

_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *"bool float16 bfloat16 float32 float64 complex64 complex128".split(),
}
# PyTorch rounds these as JAX does; all else is done in float32.
_ON_NARROW_FLOATS = {
    *"add sub mul div neg abs eq ne lt le gt ge where convert bitcast stop_gradient call repeat scan".split(),
    *"reshape transpose rev broadcast slice concatenate stack pad take dynamic_slice update_slice".split(),
    *STATEMENTS,
}
_FLOAT = Type((), dtype_of("float32"))
# It holds the place of the statement that finds the device.
_DEVICE_LINE = "device = ..."
# The same for the dtype that stands for float32 in a module.
_FLOAT_LINE = "real = ..."
# Others may return their operand, or a view.
_FRESH = {
    *(name for name, kind in OPS.items() if kind.elementwise and name not in ("real", "imag", "conj", "stop_gradient")),
    *"reduce_sum reduce_max reduce_min argmax argmin cumsum cumprod cummax cummin iota concatenate stack".split(),
    *"dot conv sort top_k take library cholesky triangular_solve".split(),
}


def is_right_for_types(op: Op[Any]) -> bool:
    """Whether a rule for `op` would be."""
    dtypes = {value.dtype for value in op.inputs + op.outputs}
    is_narrow = any(dtype.is_narrow_float for dtype in dtypes)
    return all(dtype.name in _DTYPES for dtype in dtypes) and (op.name in _ON_NARROW_FLOATS or not is_narrow)


def _is_fresh(op: Op[Any]) -> bool:
    return op.name in _FRESH or (op.name == "broadcast" and arrays.is_zeros_or_ones(op))


def _call(p: Printer, op: Op[a.Call]) -> Expr | None:
    rule = p.file.module.callee(op).derivative
    if isinstance(rule, NoDerivative):
        function = p.file.function_names[op.attrs.function]
        return call("_WithoutDerivative.apply", repr(rule.message), function, *p.exprs_of(op.inputs))
    if not isinstance(rule, CustomVjp):
        return shared.RULES["call"](p, op)
    functions = [p.file.function_names[key] for key in (op.attrs.function, *rule.functions)]
    return call("_WithRule.apply", *functions, *p.exprs_of(op.inputs))


def _print(p: Printer, op: Op[a.Print]) -> Expr:
    return call(
        "print", call(f"{shared.format_string(op.attrs)}.format", *(call("_shown", p.expr(x)) for x in op.inputs))
    )


class TorchPrinter(InPlacePrinter):
    module_name = "torch"
    imports: ClassVar = {
        "torch": ("import torch", "torch>=2.13"),
        "F": ("import torch.nn.functional as F", "torch>=2.13"),
    }
    helper_folders = (TEMPLATES / "torch_helpers",)
    axis_keywords = ("dim", "keepdim", "dim")
    copy_method = "clone"
    rules: ClassVar[Mapping[str, Rule]] = {
        **{name: rule for name, rule in shared.RULES.items() if name not in ("cbrt", "eye")},
        **STATEMENTS,
        **SCAN,
        **{name: rule for module in (elementwise, arrays, indexing, library) for name, rule in module.RULES.items()},
        "call": _call,
        "print": _print,
    }
    conditions = elementwise.CONDITIONS | arrays.CONDITIONS | indexing.CONDITIONS | library.CONDITIONS

    _device: str | None = None
    _start: str | None = None
    _float: str | None = None
    _float_source: str | None = None
    """In a module: an expression for the dtype that float32 has become, as by `.double()`."""
    _is_in_body = False

    @property
    def memory(self) -> Memory:
        """Autograd needs the old elements, so only a program with donated arguments works in place."""
        return Memory(_is_fresh, has_scalar_views=True, updates_in_place=bool(self.file.module.aliases))

    @property
    def device(self) -> str:
        """The variable that holds the arguments' device. It is set only in a function that asks for it."""
        self._device = self._device or self.outermost.namer.reserve(self.block.namer.fresh("device"))
        return self._device

    @property
    def follows_parameters(self) -> bool:
        """Whether a float32 of this function has the dtype that the module's parameters have been given."""
        return self._float_source is not None

    def dtype(self, dtype: DType) -> str:
        if dtype is not _FLOAT.dtype or not (self.follows_parameters and self._is_in_body):
            return super().dtype(dtype)
        self._float = self._float or self.outermost.namer.reserve(self.block.namer.fresh("real"))
        return self._float

    @contextlib.contextmanager
    def _in_body(self) -> Iterator[None]:
        """The tables of types are outside the function, so they cannot mention its variables."""
        was_in_body, self._is_in_body = self._is_in_body, True
        yield
        self._is_in_body = was_in_body

    def print_ops(self, ops: Iterable[Op[Any]] | None = None) -> None:
        self._is_in_body = True
        super().print_ops(ops)

    def cast(self, dtype: DType, *sources: Expr | str) -> Expr:
        return Expr(", ".join(call("_tensor", x, self.dtype(dtype), self.device).text for x in sources))

    def cast_argument(self, name: str, dtype: DType, shape: str) -> Expr:
        check = "_checked" if dtype.is_inexact else "_checked_exactly"
        with self._in_body():
            return call(check, repr(name), name, self.dtype(dtype), shape, self.device)

    def cast_tree(self, name: str, types: str) -> Expr:
        if self.file.module.weights is not None and name == self.parameters[-1]:
            return Expr(name)
        with self._in_body():
            real = self.dtype(_FLOAT.dtype) if self.follows_parameters else None
        return call("_checked_tree", repr(name), name, types, self.device, real=real)

    def takes_python_numbers(self, dtype: DType) -> bool:
        return not dtype.is_narrow_float

    def weak(self, value: Value) -> Expr:
        """The short literal of the largest float32 is a little larger, which PyTorch takes for an overflow."""
        if isinstance(value, Constant) and value.type == _FLOAT and abs(value.array) == np.finfo(np.float32).max:
            return Expr(f"torch.finfo(torch.float32).{'max' if value.array > 0 else 'min'}", is_weak=True)
        return super().weak(value)

    def array_constant(self, constant: Global) -> Expr:
        """It is a NumPy array until a call tells its device."""
        if isinstance(constant, Weight) and not is_native(constant.dtype):
            bits = call("torch.as_tensor", self.file.stored(constant), device=self.device)
            return method(bits, "view", self.dtype(constant.dtype))
        stored = constant if is_native(constant.dtype) else Constant(constant.array.astype(np.float32))
        return call(
            "torch.as_tensor", super().array_constant(stored), dtype=self.dtype(constant.dtype), device=self.device
        )

    def weights_tree(self, stored: Expr) -> Expr:
        return call("_tree_map", f"functools.partial(torch.as_tensor, device={self.device})", stored)

    def main_decorators(self) -> list[str]:
        return ["@_without_autocast"]

    def main_start(self, parameters: Sequence[str]) -> list[str]:
        super().main_start(parameters)
        self._start = call("_device_of", *parameters).text
        if weight := self._float_weight():
            self._float_source = parameters[-1] + "".join(f"[{key!r}]" for key in weight.key.split("/")) + ".dtype"
        return [_DEVICE_LINE, _FLOAT_LINE]

    def function_start(self) -> list[str]:
        given = [x for x in self.function.body.params if x in self.exprs]
        floats = [x for x in given if x.dtype is _FLOAT.dtype]
        self._start = f"{self.exprs[given[0]].atom}.device" if given else "None"
        if floats and self._float_weight():
            self._float_source = f"{self.exprs[floats[0]].atom}.dtype"
        return [_DEVICE_LINE, _FLOAT_LINE]

    def _float_weight(self) -> Weight | None:
        return next((weight for weight in self.file.module.weights or () if weight.dtype is _FLOAT.dtype), None)

    def finish(self, block: Block) -> list[str]:
        lines = {
            _DEVICE_LINE: self._device and f"{self._device} = {self._start}",
            _FLOAT_LINE: self._float and f"{self._float} = {self._float_source}",
        }
        return [line for each in block.statements if (line := lines.get(each, each))]

    def file_end(self) -> list[str]:
        """The class, and an instance that takes the function's name."""
        if (weights := self.file.module.weights) is None:
            return []
        for weight in weights:
            if not is_native(weight.dtype):
                raise UnsupportedError(f"a module cannot store {weight.dtype.name} weights; pass them as arguments")
        name, given = self.function.name, self.parameters[:-1]
        kind = self.file.global_name("".join(word[:1].upper() + word[1:] for word in name.split("_")))
        function, this = self.file.global_name(f"{name}_functional"), self.block.namer.fresh("self")
        registered = [call("_register", this, repr(weight.key), self.file.stored(weight)).text for weight in weights]
        result = call(function, *given, f"_parameters({this})")
        methods = [
            indented(f"def __init__({this}):", ["super().__init__()", *registered]),
            indented(f"def forward({', '.join([this, *given])}):", [f"return {result}"]),
        ]
        return [f"{function} = {name}", indented(f"class {kind}(torch.nn.Module):", methods), f"{name} = {kind}()"]

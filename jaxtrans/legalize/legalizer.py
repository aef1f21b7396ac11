"""Decomposes the ops that one backend lacks, and reports those that are left."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, replace
from typing import Any

from jaxtrans.backend import Backend
from jaxtrans.errors import UnsupportedError
from jaxtrans.frontend.translate import translate_equation
from jaxtrans.frontend.translator import Translator
from jaxtrans.frontend.values import trace
from jaxtrans.interpreter.evaluate import evaluate_region
from jaxtrans.ir import OPS, DType, Function, Module, NoDerivative, Op, Type, Value, leaf_paths, verify
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, F32
from jaxtrans.legalize.decompositions import DECOMPOSITIONS
from jaxtrans.legalize.expansions import EXPANSIONS, widened
from jaxtrans.legalize.keys import erase_keys
from jaxtrans.simplify.dead_code import remove_dead_code
from jaxtrans.simplify.simplifier import Simplifier
from jaxtrans.spmd.meshes import is_parallel
from jaxtrans.spmd.shards import split_shards

# A decomposition with more ops becomes a function, so that it is emitted once and read once.
_LARGEST_INLINED = 8
_MOST_LISTED_REFUSALS = 30


def legalize(module: Module, backend: Backend) -> Module:
    """`module` with only ops that `backend` supports. Raises `UnsupportedError`, listing all that are left."""
    if not backend.traces_jax:
        module = erase_keys(module)
    if not all(backend.supports(op) for op in module.walk() if is_parallel(op)):
        module = split_shards(module)
    if not all(_is_supported(backend, op) for op in module.walk()):
        module = remove_dead_code(_Legalizer(module, backend).run())
        if not backend.traces_jax:
            module = erase_keys(module)
        _refuse([op for op in module.walk() if not _is_supported(backend, op)])
    _refuse_untouched_types(module, backend)
    verify(module)
    return module


def _refuse_untouched_types(module: Module, backend: Backend) -> None:
    """The backend has not been asked about an argument or a result that no op touches, but has to hold it."""

    def can_hold(dtype: DType) -> bool:
        flags, x, row = Value(Type((2,), BOOL)), Value(Type((2,), dtype)), Value(Type((1, 2), dtype))
        probes = Op("reshape", (x,), (row,), None), Op("where", (flags, x, x), (Value(x.type),), None)
        return any(map(backend.supports, probes))

    touched = {value.dtype for op in module.walk() for value in op.inputs + op.outputs}
    body, signature = module.main.body, module.signature
    trees = [*((p.name, p.tree, body.params) for p in signature.parameters), ("result", signature.result, body.results)]
    lines = [
        f"  {name}{''.join(f'[{key!r}]' for key in path)}: an array of the type {values[position].type}"
        for name, tree, values in trees
        for position, path in leaf_paths(tree)
        if (dtype := values[position].dtype) not in touched and not can_hold(dtype) and can_hold(F32)
    ]
    _report(lines)


def _is_supported(backend: Backend, op: Op[Any]) -> bool:
    return not isinstance(op.attrs, a.Refusal) and backend.supports(op)


def _refuse(ops: Sequence[Op[Any]]) -> None:
    _report(list(dict.fromkeys(f"  {op.span or 'unknown line'}: {_describe(op)}" for op in ops)))


def _report(lines: list[str]) -> None:
    if len(lines) > _MOST_LISTED_REFUSALS:
        lines[_MOST_LISTED_REFUSALS:] = [f"  and {len(lines) - _MOST_LISTED_REFUSALS} more"]
    if lines:
        raise UnsupportedError("\n".join(["this target cannot translate:", *lines]))


def _describe(op: Op[Any]) -> str:
    if isinstance(op.attrs, a.Refusal):
        return op.attrs.what
    return f"{op.name} on {', '.join(str(value.type) for value in op.inputs[:4] or op.outputs)}"


class _LegalBuilder(Simplifier):
    """Decomposing as the last step of adding an op also catches the ops that simplifying brings in."""

    def __init__(self, legalizer: "_Legalizer") -> None:
        super().__init__()
        self._legalizer = legalizer

    def keep(self, op: Op[Any]) -> tuple[Value, ...]:
        results = None if _is_supported(self._legalizer.backend, op) else self._legalizer.decompose(self, op)
        return super().keep(op) if results is None else tuple(results)


class _Legalizer:
    def __init__(self, module: Module, backend: Backend) -> None:
        self.backend = backend
        self._module = module
        self._translator = Translator(
            translate_equation, lambda: _LegalBuilder(self), backend.traces_jax, backend.idioms, taken=module.functions
        )
        self._decomposed: dict[Hashable, tuple[Function, str | None] | None] = {}
        self._active: set[Hashable] = set()

    def run(self) -> Module:
        functions = self._translator.functions
        for key, function in self._module.functions.items():
            functions[key] = self._legalized(function)
        return replace(self._module, main=self._legalized(self._module.main), functions=functions)

    def _legalized(self, function: Function) -> Function:
        return replace(function, body=_LegalBuilder(self).copy(function.body))

    def decompose(self, b: Simplifier, op: Op[Any]) -> Sequence[Value] | None:
        if op.name in EXPANSIONS:
            return EXPANSIONS[op.name](b, op)
        if op.name == "call":
            return b.inline(self._translator.functions[op.attrs.function].body, op.inputs)
        if (results := widened(b, op)) is not None or op.name not in DECOMPOSITIONS:
            return results
        captured = [value for region in op.regions for value in region.captures]
        inputs = [*op.inputs, *captured]
        key = (op.name, op.attrs, op.regions, *[value.type for value in inputs])
        if key in self._active:
            return None
        if key not in self._decomposed:
            self._active.add(key)
            self._decomposed[key] = self._function(op, captured)
            self._active.remove(key)
        if (found := self._decomposed[key]) is None:
            return None
        function, name = found
        if name is None:
            return b.inline(function.body, inputs)
        return b.emit("call", inputs, [output.type for output in op.outputs], a.Call(name))

    def _function(self, op: Op[Any], captured: list[Value]) -> tuple[Function, str | None] | None:
        """The op's decomposition, and its key in the module if it is to be called rather than inlined."""
        count = len(op.inputs)
        shapes = [op.outputs[0].shape if OPS[op.name].elementwise else value.shape for value in op.inputs]
        shapes += [value.shape for value in captured]
        params = [Value(value.type) for value in (*op.inputs, *captured)]
        types = [replace(param.type, shape=shape) for param, shape in zip(params, shapes)]
        keywords = {field.name: getattr(op.attrs, field.name) for field in fields(op.attrs)} if op.attrs else {}

        def decomposition(*arrays: Any, **keywords: Any) -> Any:
            if op.regions:
                keywords["region"] = self._callable(op, dict(zip(captured, arrays[count:])))
            return DECOMPOSITIONS[op.name](*arrays[:count], **keywords)

        x64 = not self.backend.traces_jax or any(value.dtype.needs_x64 for value in op.inputs + op.outputs)
        jaxpr = trace(decomposition, types, keywords, x64=x64)
        if jaxpr is None:
            return None
        for param, name in zip(params[:count], _parameter_names(DECOMPOSITIONS[op.name])):
            param.name = name
        body = self._translator.body(jaxpr, params, shapes, span=op.span)
        if [result.type for result in body.results] != [output.type for output in op.outputs]:
            return None
        makes_floats = any(each.name == "bitcast" and each.output.dtype.is_inexact for each in body.walk())
        if self.backend.has_autograd and makes_floats and any(x.dtype.is_inexact for x in op.inputs):
            message = f"{op.name} is computed on bits here, so autograd cannot follow it"
            function = Function(op.name, body, NoDerivative(message))
            return function, self._translator.define(function)
        function = Function(op.name, body)
        is_static = all(value.type.is_static for value in op.inputs + op.outputs)
        is_large = sum(1 for _ in body.walk()) > _LARGEST_INLINED
        if is_static and is_large and self.backend.supports(Op("call", op.inputs, op.outputs, a.Call(op.name))):
            return function, self._translator.define(function)
        return function, None

    def _callable(self, op: Op[Any], captured: dict[Value, Any]) -> Callable[..., list[Any]]:
        module = replace(self._module, functions=self._translator.functions)
        return lambda *scalars: evaluate_region(module, op.regions[0], scalars, captured)


def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()

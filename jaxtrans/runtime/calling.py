"""Calls an emitted function as the user would call the original."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxtrans.backend import Backend, CallContext
from jaxtrans.driver.pipeline import Emitted
from jaxtrans.errors import ProgramError
from jaxtrans.frontend.settings import x64_enabled
from jaxtrans.ir import leaf_paths, map_tree
from jaxtrans.runtime.frozen import FrozenLayout
from jaxtrans.runtime.leaves import Converter, is_key, typed


class Caller:
    """Converts between the original's arguments and results, and the plain trees of a loaded function."""

    def __init__(self, emitted: Emitted, loaded: Callable[..., Any]) -> None:
        program, signature = emitted.program, emitted.lowered.signature
        self.loaded = loaded
        self._communicator = emitted.lowered.ranks and emitted.lowered.ranks.parameter
        self._run = emitted.backend.accelerate(loaded, loaded)
        self._trace = program.trace
        self._is_jax = emitted.backend.traces_jax
        self._x64 = runs_in_x64(emitted)
        labels, constraints = self._trace.arguments.labels, self._trace.constraints
        self._stand_in = None if type(emitted.backend).stand_in is Backend.stand_in else emitted.backend.stand_in
        self._convert = Converter(program.argument_types, labels, constraints, for_jax=self._is_jax)
        self._argument_tree = signature.arguments
        self._takes_only_arrays = signature.arguments == tuple(range(len(signature.parameters)))
        self._result_paths = [path for _, path in sorted(leaf_paths(signature.result), key=lambda pair: pair[0])]
        self._result_dtypes = [type_.dtype for type_ in program.result_types]
        self._returns_keys = any(dtype.kind == "key" for dtype in self._result_dtypes)
        same_result = self._trace.result.is_plain and signature.result == self._trace.result.tree
        self._has_plain_result = same_result and (self._is_jax or not self._returns_keys)
        self.is_transparent = (
            self._has_plain_result
            and self._trace.arguments.is_plain
            and not constraints
            and signature.arguments == self._trace.signature.arguments
            and not any(type_.dtype.kind == "key" for type_ in program.argument_types)
        )
        """Whether the loaded function takes and returns just what the original does."""
        # A backend that checks arguments itself is much faster at it.
        shortcut = emitted.backend.accelerate_in(CallContext(is_flat=True), loaded, declined)
        self._shortcut = None if shortcut is declined or constraints else shortcut
        layouts = self._trace.arguments.layouts
        self._layouts = [x if x.is_plain or not self._shortcut else FrozenLayout(x) for x in layouts]

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the loaded function like the original."""
        options = {self._communicator: kwargs.pop(self._communicator)} if self._communicator in kwargs else {}
        arguments = self._trace.arguments.flatten(args, kwargs, self._layouts)
        leaves = self._shortcut(*arguments) if self._shortcut and not options else None
        if leaves is None:
            arrays = self._converted(arguments, self._stand_in) if self._stand_in else self._convert(arguments)
            try:
                result = self.run(arrays, **options)
            except RuntimeError as error:
                # Emitted Python stands alone, so it can raise only the base class.
                if type(error) is RuntimeError and not self._is_jax:
                    raise ProgramError(*error.args) from error
                raise
            if self._has_plain_result:
                return result
            leaves = self._result_leaves(result)
        return self._unflatten(leaves)

    def _converted(self, arguments: Sequence[Any], stand_in: Callable[[Any], Any]) -> list[Any]:
        stand_ins = list(map(stand_in, arguments))
        arrays = self._convert([x if other is None else other for x, other in zip(arguments, stand_ins)])
        return [array if other is None else x for x, other, array in zip(arguments, stand_ins, arrays)]

    def _unflatten(self, leaves: Sequence[Any]) -> Any:
        if self._returns_keys:
            leaves = list(map(typed, leaves, self._result_dtypes))
        return self._trace.result.unflatten(iter(leaves))

    def run(self, arrays: Sequence[Any], /, **options: Any) -> Any:
        """The loaded function's own result, for flat arguments that are already converted."""
        arguments = arrays if self._takes_only_arrays else map_tree(arrays.__getitem__, self._argument_tree)
        if self._is_jax and x64_enabled() != self._x64:
            with jax.enable_x64(self._x64):
                return self._run(*arguments, **options)
        return self._run(*arguments, **options)

    def _result_leaves(self, result: Any) -> list[Any]:
        leaves = []
        for path in self._result_paths:
            node = result
            for key in path:
                node = node[key]
            leaves.append(node)
        return leaves


def declined(*_: Any) -> Any:
    """The fallback of a flat shortcut."""
    return None


def runs_in_x64(emitted: Emitted) -> bool:
    """Whether it needs 64-bit mode, which the function may have switched on for a part of itself."""
    return emitted.program.trace.settings.x64 or any(dtype.needs_x64 for dtype in emitted.lowered.dtypes())


def jax_function(emitted: Emitted, flat_function: Callable[..., Any]) -> Callable[..., Any]:
    """A function like the original, made from one on flat JAX arrays in which keys are their data."""
    program, trace = emitted.program, emitted.program.trace
    convert = Converter(program.argument_types, trace.arguments.labels, trace.constraints, for_jax=True)
    dtypes = [type_.dtype for type_ in program.result_types]

    def function(*args: Any, **kwargs: Any) -> Any:
        arrays = convert(trace.arguments.flatten(args, kwargs))
        with jax.enable_x64(trace.settings.x64):
            results = flat_function(*(jax.random.key_data(x) if is_key(x) else jax.numpy.asarray(x) for x in arrays))
        return trace.result.unflatten(map(typed, results, dtypes))

    function.__name__ = function.__qualname__ = emitted.name
    return function

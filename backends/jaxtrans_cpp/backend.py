"""The backend's entry points."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from jaxtrans import loops
from jaxtrans.backend import Backend, CallContext, Example, Output
from jaxtrans.errors import TranspileError
from jaxtrans.ir import OPS, Module, Op
from jaxtrans_cpp.codegen import device, runtime, solvers
from jaxtrans_cpp.codegen.column_major import lowered_by_columns
from jaxtrans_cpp.codegen.constants import MOST_WRITTEN_ELEMENTS
from jaxtrans_cpp.codegen.expressions import can_print
from jaxtrans_cpp.codegen.source import Source, write
from jaxtrans_cpp.codegen.spelling import TYPES
from jaxtrans_cpp.loading.ffi import flat_jax_function
from jaxtrans_cpp.loading.loader import Loaded
from jaxtrans_cpp.project.cmake import with_project
from jaxtrans_cpp.project.example import example_files

# In simple operations. A shorter call is over before another thread could make use of the GIL.
_LONGEST_CALL_WITH_GIL = 20_000


class CppBackend(Backend):
    """Emits C++17, and runs it through the system's compiler."""

    interface_version = 2
    suffix = ".cpp"
    language = "cpp"
    flat_ops = 300
    loop_target: ClassVar[loops.Target] = loops.Target(
        runtime.ROUTINES, float64=True, choices=True, thread_scratch=True, in_place=True, bit_masks=True
    )
    """Before the options are applied."""
    default_options: ClassVar[Mapping[str, object]] = {
        "drop_zeros": False,
        "threads": True,
        "stack_bytes": 1 << 16,
        "column_major": False,
        "casadi": False,
        "acados": False,
        "device": False,
    }

    def __init__(self, options: Mapping[str, object] | None = None) -> None:
        super().__init__(options)
        settings: dict[str, Any] = self.options
        for key, value in settings.items():
            if type(value) is not type(self.default_options[key]) or value < 0:  # type: ignore[operator]
                wanted = "True or False" if isinstance(self.default_options[key], bool) else "a number of bytes"
                raise TranspileError(f"the option {key} must be {wanted}, not {value!r}")
        self._solver = solvers.chosen(settings)
        self._is_column_major = bool(settings["column_major"])
        self._is_for_device = bool(settings["device"])
        if self._solver and self._is_column_major:
            raise TranspileError(
                f"the option column_major cannot be combined with {self._solver}, which has its own layout"
            )
        if self._solver and self._is_for_device:
            raise TranspileError(f"the option device cannot be combined with {self._solver}, which runs on the host")
        tuning = {key: settings[key] for key in ("drop_zeros", "threads", "stack_bytes")}
        self._target = dataclasses.replace(self.loop_target, **tuning)
        if self._is_for_device:
            self._target = dataclasses.replace(self._target, routines={}, threads=False)
        self._source = functools.cache(self._write)

    def stores_weights(self, sizes: Sequence[int]) -> bool:
        """A solver's interface has no place for them, and a GPU's thread has no file."""
        return self._solver is None and not self._is_for_device and sum(sizes) > MOST_WRITTEN_ELEMENTS

    def specialize(self, module: Module) -> Module:
        if self._is_for_device:
            device.refuse_host_ops(module)
        return loops.specialize(module, self._target)

    def supports(self, op: Op[Any]) -> bool:
        has_types = all(value.dtype.name in TYPES for value in (*op.inputs, *op.outputs))
        return has_types and loops.supports(op, self._target) and (not OPS[op.name].elementwise or can_print(op))

    def _write(self, module: Module) -> tuple[Source, bool]:
        """The files, and whether a call is short."""
        program = (lowered_by_columns if self._is_column_major else loops.lower)(module, self._target)
        is_unbounded = any(
            isinstance(s, loops.While) for p in (program.main, *program.procedures) for s in loops.walk(p.body)
        )
        is_short = isinstance(program.main.work, int) and program.main.work <= _LONGEST_CALL_WITH_GIL
        source = write(module, program, self._solver, self._is_column_major, self._is_for_device)
        return source, is_short and not is_unbounded

    def emit(self, module: Module) -> Output:
        source, _ = self._source(module)
        return with_project(source.output, module, source.interface)

    def renewed_files(self, folder: Path, output: Output) -> Mapping[str, str]:
        return runtime.renewed(folder, output.side_files)

    def example_files(self, module: Module, example: Example) -> Mapping[str, str | bytes]:
        return example_files(self._source(module)[0].interface, example)

    def as_jax(self, module: Module, loaded: Callable[..., Any]) -> Callable[..., Any]:
        assert isinstance(loaded, Loaded)
        return flat_jax_function(module, loaded)

    def load(self, module: Module, path: Path) -> Callable[..., Any]:
        if module.is_outline:
            return Loaded(module, path, release_gil=True, may_loop=True, is_column_major=self._is_column_major)
        source, is_short = self._source(module)
        own = {path: source.output.source}
        if self._is_for_device:
            header = device.header_name(module)
            own[path.with_name(header)] = str(source.output.side_files[header])
        is_edited = any(not file.is_file() or file.read_bytes() != text.encode() for file, text in own.items())
        may_loop = any(op.name == "while" for op in module.walk())
        return Loaded(module, path, is_edited or not is_short, may_loop, self._is_column_major)

    def accelerate(self, loaded: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
        return loaded.bind(fallback) if isinstance(loaded, Loaded) else fallback

    def accelerate_in(
        self, context: CallContext, loaded: Callable[..., Any], fallback: Callable[..., Any]
    ) -> Callable[..., Any]:
        return loaded.bind(fallback, context.is_flat) if isinstance(loaded, Loaded) else fallback

"""The option `device`: the whole program in a header, for one thread of a GPU or for the host."""

import textwrap
from collections.abc import Mapping

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.emit.templates import render
from jaxtrans.errors import UnsupportedError
from jaxtrans.ir import MPI_OPS, Module, dims
from jaxtrans.loops import Buffer, Procedure
from jaxtrans_cpp.codegen import constants
from jaxtrans_cpp.codegen.expressions import Expressions
from jaxtrans_cpp.codegen.functions import Writer, function_text, touched_by
from jaxtrans_cpp.codegen.interface import Interface, Parameter
from jaxtrans_cpp.codegen.spelling import fresh, type_name
from jaxtrans_cpp.codegen.statements import Body, wrapped

# They are written into the header, which each file that calls it compiles.
MOST_CONSTANT_ELEMENTS = 1 << 18
_HOST_ONLY = {"print": "print", **dict.fromkeys(MPI_OPS, "call MPI")}
_DEVICE = "inline JT_DEVICE "


def header_name(module: Module) -> str:
    return f"{module.main.name}_device.h"


def refuse_host_ops(module: Module) -> None:
    """Raises if the program does what only the host can."""
    for op in module.walk():
        if op.name in _HOST_ONLY:
            raise UnsupportedError(
                f"{op.span or 'unknown line'}: with device=True, a thread cannot {_HOST_ONLY[op.name]}"
            )
    if module.ranks:
        raise UnsupportedError("with device=True, a thread cannot be a rank of MPI")


class DeviceWriter(Writer):
    """Prints functions that the host and a GPU can both call."""

    _linkage, _helper_linkage, _infix = _DEVICE, _DEVICE, "_device"

    def __init__(self, module: Module, program: loops.Program) -> None:
        if (count := sum(dims.fixed(buffer.size) for buffer in program.constants)) > MOST_CONSTANT_ELEMENTS:
            raise UnsupportedError(
                f"with device=True, closed-over arrays are written into the header, and may have "
                f"{MOST_CONSTANT_ELEMENTS:,} elements; these have {count:,}. Pass them as arguments"
            )
        self._accessors: dict[Buffer, str] = {}
        super().__init__(module, program)

    def _may_store_tables(self, module: Module) -> bool:
        return False

    def _table(self, buffer: Buffer, name: str) -> str:
        """A GPU can read a function's constants, but not a namespace's."""
        accessor = self._accessors[buffer] = self._name((buffer, "accessor"), f"{name}_table", self._globals)
        values = textwrap.indent(f"static {constants.definition(buffer, 'values', 111)}", "  ")
        return function_text(f"{_DEVICE}const {type_name(buffer.dtype)}* {accessor}", [], [values, "  return values;"])

    def _own_namer(self) -> Namer:
        namer = super()._own_namer()
        for accessor in self._accessors.values():
            namer.reserve(accessor)
        return namer

    def _reach_constants(self, body: Body, procedure: Procedure, namer: Namer) -> None:
        used = touched_by(procedure)
        for buffer, accessor in self._accessors.items():
            if buffer in used:
                body.line(f"const {type_name(buffer.dtype)}* const {self._names[buffer]} = {accessor}();")

    def header(self, code: Mapping[str, object]) -> str:
        """`code` has the `includes`, the `helpers` and the `definitions`."""
        batches = _Batches(self.interface, self._program.main, self._globals.child(), Expressions(self._names, {}))
        return render("jaxtrans_templates", "cpp/device.h.jinja", interface=self.interface, batches=batches, **code)

    def forwarding_definitions(self) -> dict[str, str]:
        """As `definitions`, for the C interface, which only calls those of the header."""
        function, sizes = self.interface.function, [f"int64_t {size}" for size in self.interface.sizes]

        def forwarding(head: str, companion: str, parameters: list[str]) -> str:
            arguments = ", ".join(text.split()[-1] for text in parameters)
            call = wrapped(f"return ::{function}_device{companion}({arguments});", "  ")
            return function_text(f'extern "C" {head}{companion}', parameters, call)

        return {
            "main": forwarding(self._head(), "", self.parameters()),
            "check_sizes": forwarding(f"int {function}", "_check_sizes", sizes) if sizes else "",
            "workspace_bytes": forwarding(f"size_t {function}", "_workspace_bytes", sizes),
        }


class _Batches:
    """The function that runs one item of a batch, and the one that launches a thread for each."""

    def __init__(self, interface: Interface, main: Procedure, namer: Namer, expressions: Expressions) -> None:
        self._interface, self._expressions = interface, expressions
        self.can_fail, self.has_workspace = main.can_fail or bool(interface.sizes), main.workspace_bytes != 0
        self._item, self._count, self._statuses, self._stream, self._threads = (
            fresh(namer, hint) for hint in ("item", "count", "statuses", "stream", "Threads")
        )

    def item(self) -> str:
        head = f"{_DEVICE}void {self._interface.function}_device_item"
        return function_text(head, [f"int64_t {self._item}", *self._parameters()], self._call())

    def launch(self) -> str:
        interface = self._interface
        function, parameters = interface.function, self._parameters()
        arguments = [self._count, self._stream, *(text.split()[-1] for text in parameters)]
        lines = [f"return jt::launch<{function}_device_item, {self._threads}>({', '.join(arguments)});"]
        if interface.sizes:
            lines.insert(
                0, f"if ({function}_device_check_sizes({', '.join(interface.sizes)})) return jt::invalid_launch;"
            )
        launch = function_text(
            f"jt::LaunchStatus {function}_launch",
            [f"int64_t {self._count}", *parameters, f"jt::Stream {self._stream} = nullptr"],
            [part for line in lines for part in wrapped(line, "  ")],
        )
        return f"template <int {self._threads} = 128>\n{launch}"

    def _parameters(self) -> list[str]:
        interface = self._interface
        return [
            *(f"jt::Batch<{p.element}> {p.name}" for p in interface.arguments),
            *(f"{p.c_type} {p.name}" for p in interface.results),
            *(f"int64_t {size}" for size in interface.sizes),
            *(["void* workspace"] if self.has_workspace else []),
            *([f"int* {self._statuses}"] if self.can_fail else []),
        ]

    def _call(self) -> list[str]:
        interface, item = self._interface, self._item
        arguments = [
            f"{'*' if p.is_by_value else ''}{p.name}.item({item}, {self._bytes(p)})" for p in interface.arguments
        ]
        results = [f"jt::item_of({p.name}, {item}, {self._bytes(p)})" for p in interface.results]
        if interface.is_plain:
            return wrapped(f"*{results[0]} = {interface.function}_device({', '.join(arguments)});", "  ")
        workspace_bytes = f"{interface.function}_device_workspace_bytes({', '.join(interface.sizes)})"
        workspace = (
            f"jt::item_of(workspace, {item}, jt::aligned({workspace_bytes}))" if self.has_workspace else "nullptr"
        )
        call = f"{interface.function}_device({', '.join([*arguments, *results, *interface.sizes, workspace])});"
        return wrapped(f"{self._statuses}[{item}] = {call}" if self.can_fail else call, "  ")

    def _bytes(self, parameter: Parameter) -> str:
        return self._expressions.index(parameter.type.size * parameter.type.dtype.numpy.itemsize).text

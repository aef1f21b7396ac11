"""The functions of a program's source: its procedures, and those of its C interface."""

from collections.abc import Container
from dataclasses import replace

from jaxtrans import loops
from jaxtrans.emit.names import Namer
from jaxtrans.ir import MPI_OPS, Module, Ranks
from jaxtrans.loops import Buffer, Procedure, Variable
from jaxtrans_cpp.building import mpi
from jaxtrans_cpp.codegen import constants, prepared, size_guard
from jaxtrans_cpp.codegen.expressions import Expressions
from jaxtrans_cpp.codegen.interface import Parameter, describe
from jaxtrans_cpp.codegen.spelling import fresh, global_name, new_namer, type_name
from jaxtrans_cpp.codegen.statements import Body, Names, wrapped

_COMPANIONS = (
    "entry check_sizes message workspace_bytes weights weights_bytes check_weights read_weights on_rank".split()
    + "prepare prepared_bytes parts launch device device_item device_check_sizes device_workspace_bytes".split()
)
_MOST_WRITTEN_ENTRIES = 1 << 17
_MOST_OPTIMIZED_PARAMETERS = 800
_MOST_UNOPTIMIZED_STATEMENTS = 100
# The address of each weight. `spelling` keeps the name free.
_ARRAYS = "weight_arrays"


def signature(head: str, parameters: list[str], end: str = "") -> str:
    return "\n".join(wrapped(f"{head}({', '.join(parameters)}){end}"))


def function_text(head: str, parameters: list[str], lines: list[str], unused: Container[str] = ()) -> str:
    marked = [f"[[maybe_unused]] {text}" if text.split()[-1] in unused else text for text in parameters]
    return "\n".join([signature(head, marked, " {"), *lines, "}"])


class Writer:
    """Names everything in a program, and prints its functions."""

    _linkage, _helper_linkage, _infix = 'extern "C" ', "", ""

    def __init__(self, module: Module, program: loops.Program, for_casadi: bool = False) -> None:
        self._program = program
        self.stored = constants.StoredBuffers(program, not for_casadi and self._may_store_tables(module))
        self.has_weights = bool(self.stored.positions)
        self._globals = new_namer()
        function = self._globals.reserve(global_name(module.main.name))
        for companion in _COMPANIONS:
            self._globals.reserve(f"{function}_{companion}")
        # The parameters have the first choice of names, so nothing at file level may take theirs.
        self.interface = describe(module, program, self.has_weights, self._globals)
        if for_casadi:
            self.interface = replace(self.interface, suffix="_arrays")
        self._names: Names = dict(zip(program.sizes, self.interface.sizes))
        self.messages = [*program.messages, *([module.ranks.requirement] if module.ranks else [])]
        """That of each status, from 1 on."""
        self._refusals: dict[int, str] = {}
        for refusal in size_guard.refusals(module, program, self._names):
            self.messages.append(refusal.message)
            self._refusals[len(self.messages)] = refusal.condition
        self._passed_on: dict[Procedure, list[str]] = {}
        self.tables = [
            self._table(buffer, self._name(buffer, buffer.name, self._globals))
            for buffer in program.constants
            if buffer not in self.stored.positions
        ]
        self.weights_table = ""
        """The identifier of the table of weights. Their statuses follow all others."""
        self.layout = prepared.Layout(self.stored, program, module.preparation)
        if self.has_weights:
            self.weights_table = self._name(self.stored, "weight_table", self._globals)
            self._name(self.layout, "prepared_layout", self._globals)
        ahead = list(filter(None, (program.derivation, program.packing)))
        self.procedures = [self._procedure(procedure) for procedure in (*program.procedures, *ahead)]
        if self.has_weights:
            self.tables.append(self.stored.table(self.weights_table))
            self.tables.append(self.layout.definition(self._names[self.layout], [*self.tables, *self.procedures]))

    def _may_store_tables(self, module: Module) -> bool:
        """Those of a sparse derivative are part of its code."""
        return not (module.pattern and len(module.pattern.rows) <= _MOST_WRITTEN_ENTRIES)

    def _table(self, buffer: Buffer, name: str) -> str:
        return constants.definition(buffer, name)

    def _name(self, thing: object, hint: str, namer: Namer) -> str:
        self._names[thing] = fresh(namer, hint)
        return self._names[thing]

    def _reach_constants(self, body: Body, procedure: Procedure, namer: Namer) -> None:
        """Gives a name to each that the procedure cannot read at file level."""
        used = touched_by(procedure)
        for buffer, position in self.stored.positions.items():
            if buffer in used:
                element, name = type_name(buffer.dtype), self._name(buffer, buffer.name, namer)
                if buffer in procedure.outputs:
                    body.line(f"auto* const {name} = jt::to_fill<{element}>({_ARRAYS}[{position}]);")
                else:
                    body.line(f"const auto* const {name} = static_cast<const {element}*>({_ARRAYS}[{position}]);")

    def _declare_weights(self, body: Body, namer: Namer) -> str:
        found = fresh(namer, "found_weights")
        body.line(f"const void* {found}[{len(self.stored.positions)}];")
        body.line(f"[[maybe_unused]] const void* const* const {_ARRAYS} = {found};")
        return found

    @property
    def _weights_status(self) -> str:
        return f"{len(self.messages)} + status" if self.messages else "status"

    def _search_file(self, body: Body, found: str) -> None:
        search = f"jt::find_weights(weights, jt::unknown_size, {self.weights_table}, {found})"
        body.line(f"if (const int status = {search}) return {self._weights_status};")

    def _run_ahead(self, body: Body, procedure: Procedure | None, memory: str) -> None:
        if procedure:
            scratch = (
                [f"jt::at<char>({memory}, {self.layout.scratch_offset})"] if procedure.workspace_bytes != 0 else []
            )
            body.line(f"{self._names[procedure]}({', '.join([*scratch, *self._passed_on[procedure]])});")

    def _find_weights(self, body: Body, namer: Namer) -> None:
        found, layout = self._declare_weights(body, namer), self._names[self.layout]
        with body.scope(f"if (!jt::find_prepared(weights, {layout}, {found})) {{"):
            self._search_file(body, found)
            if self._program.derivation:
                body.line(f"jt::place_derived(workspace, {layout}, {found});")
                self._run_ahead(body, self._program.derivation, "workspace")
        if self._program.derivation:
            body.line(f"workspace = jt::at<char>(workspace, {self.layout.derivation_bytes});")

    def prepare(self) -> str:
        namer = self._globals.child()
        body = Body(self._program.main, self._names, namer, self._passed_on)
        found = self._declare_weights(body, namer)
        self._search_file(body, found)
        placing = f"jt::place_prepared(prepared, {self.weights_table}, {self._names[self.layout]}, {found})"
        body.line(f"if (const int status = {placing}) return {self._weights_status};")
        body.line("const jt::DefaultFloatMode mode;")
        self._run_ahead(body, self._program.derivation, "prepared")
        self._run_ahead(body, self._program.packing, "prepared")
        body.line("return 0;")
        return function_text(
            f'extern "C" int {self.interface.function}_prepare', ["const void* weights", "void* prepared"], body.lines
        )

    def _procedure(self, procedure: Procedure) -> str:
        name, namer = self._name(procedure, global_name(procedure.name), self._globals), self._own_namer()
        parameters = [
            f"{type_name(x.dtype)} {self._name(x, x.name or x.role, namer)}"
            if isinstance(x, Variable)
            else f"const {type_name(x.dtype)}* {self._name(x, x.name, namer)}"
            for x in _own_inputs(procedure)
        ]
        outputs = [y for y in procedure.outputs if not y.is_global]
        parameters += [f"{type_name(y.dtype)}* JT_RESTRICT {self._name(y, y.name, namer)}" for y in outputs]
        body = Body(procedure, self._names, namer, self._passed_on)
        self._reach_constants(body, procedure, namer)
        body.block(procedure.body)
        if procedure.can_fail:
            body.line("return 0;")
        shared, unused = (
            {**dict.fromkeys(self.interface.sizes, "int64_t"), _ARRAYS: "const void* const*"},
            self._unused(procedure, body),
        )
        self._passed_on[procedure] = [word for word in shared if word not in unused]
        has_workspace = procedure.workspace_bytes != 0
        if has_workspace:
            parameters.append("void* workspace")
        parameters += [f"{shared[word]} {word}" for word in self._passed_on[procedure]]
        # Its caller may use the same workspace for other types, and those accesses must not be mixed with its own.
        head = f"{'JT_NOINLINE ' if has_workspace else ''}{'int' if procedure.can_fail else 'void'} {name}"
        return function_text(self._helper_linkage + head, parameters, body.lines, unused)

    def _unused(self, procedure: Procedure, body: Body) -> set[str]:
        """The parameters that a printed body may have no use for."""
        touched, callees = touched_by(procedure), [s for s in loops.walk(procedure.body) if isinstance(s, loops.Call)]
        if procedure is self._program.main:
            touched |= _taken_over(procedure)
        idle = {
            self._names[x]
            for x in (*_own_inputs(procedure), *procedure.outputs)
            if x not in touched and x in self._names
        }
        needs = {
            _ARRAYS: not touched.isdisjoint(self.stored.positions),
            "workspace": procedure.workspace_bytes != 0,
            mpi.COMMUNICATOR: any(s.callee in MPI_OPS for s in callees),
            **{size: size in body.sizes for size in self.interface.sizes},
        }
        passed_on = {word for s in callees if isinstance(s.callee, Procedure) for word in self._passed_on[s.callee]}
        return idle | {word for word, is_used in needs.items() if not is_used and word not in passed_on}

    def _own_namer(self) -> Namer:
        """For a procedure, in which the names of the main function's parameters are free."""
        namer = new_namer()
        for name in [*self.interface.sizes, *(self._names[k] for k in self._names if _is_global(k))]:
            namer.reserve(name)
        return namer

    def _main(self) -> str:
        interface, main, namer = self.interface, self._program.main, self._globals.child()
        body = Body(main, self._names, namer, self._passed_on)
        if interface.sizes:
            body.line(f"if (const int status = {self._check_of_sizes()}) return status;")
            body.sizes.update(self._program.sizes)
        if self.has_weights:
            self._find_weights(body, namer)
        self._reach_constants(body, main, namer)
        used = touched_by(main) | _taken_over(main)
        for parameter, storage in zip(interface.arguments + interface.results, main.inputs + main.outputs):
            self._names[storage] = parameter.name
            if parameter.element == "void" and storage in used:
                self._unwrap(body, parameter, storage, namer)
        for result, given in main.updates.items():
            # Where the two are equal, nothing is read through the argument, as `restrict` on the result demands.
            new, old = self._names[main.outputs[result]], self._names[main.inputs[given]]
            size = body.index(main.outputs[result].size)
            body.line(f"if ({new} != {old}) jt::copy({new}, {old}, {size});")
        if interface.is_plain:
            self._return_value(body)
        else:
            body.block(main.body)
            body.line("return 0;")
        attribute = "JT_UNOPTIMIZED " if self._is_wide and self._only_calls() else ""
        if interface.ranks:
            head = f"static {attribute}int {interface.function}_on_rank"
        else:
            head = f"{self._linkage}{attribute}{self._head()}{self._infix}"
        work = function_text(head, self.parameters("JT_RESTRICT "), body.lines, self._unused(main, body))
        return f"{work}\n\n{self._guarded(interface.ranks)}" if interface.ranks else work

    @property
    def _is_wide(self) -> bool:
        return len(self.interface.arguments) + len(self.interface.results) > _MOST_OPTIMIZED_PARAMETERS

    def _only_calls(self) -> bool:
        """Whether the main function leaves its work to others, but for a few scalars."""
        own = [s for s in loops.walk(self._program.main.body) if not isinstance(s, loops.Call | loops.Allocate)]
        return len(own) <= _MOST_UNOPTIMIZED_STATEMENTS and not any(isinstance(s, loops.For | loops.While) for s in own)

    def _guarded(self, ranks: Ranks) -> str:
        function, parameters = self.interface.function, self.parameters()
        call = f"{function}_on_rank({', '.join(text.split()[-1] for text in parameters)})"
        guard = mpi.guard_lines(ranks, function, call, len(self._program.messages) + 1)
        return function_text(f'extern "C" {self._head()}', parameters, [w for x in guard for w in wrapped(x, "  ")])

    def _unwrap(self, body: Body, parameter: Parameter, storage: Variable | Buffer, namer: Namer) -> None:
        name = self._name(storage, parameter.name + ("_values" if isinstance(storage, Buffer) else "_value"), namer)
        pointer = f"static_cast<{parameter.c_type.replace('void', type_name(storage.dtype))}>({parameter.name})"
        body.line(
            f"auto* const {name} = {pointer};" if isinstance(storage, Buffer) else f"const auto {name} = *{pointer};"
        )

    def _return_value(self, body: Body) -> None:
        main, (result,) = self._program.main, self.interface.results
        *rest, last = main.body
        is_touched = any(main.outputs[0] in loops.writes(statement) for statement in loops.walk(rest))
        if isinstance(last, loops.Store) and last.buffer is main.outputs[0] and not is_touched:
            body.block(tuple(rest), result=last.value)
        else:
            body.line(f"{result.element} {result.name}[1];")
            body.block(main.body, result=loops.Load(main.outputs[0], 0))

    def _head(self) -> str:
        return f"{self.interface.results[0].element if self.interface.is_plain else 'int'} {self.interface.symbol}"

    def parameters(self, result_qualifier: str = "") -> list[str]:
        interface = self.interface
        arguments = [f"{p.c_type} {p.name}" for p in interface.arguments]
        if interface.is_plain:
            return arguments
        results = [f"{p.c_type} {result_qualifier}{p.name}" for p in interface.results]
        sizes = [f"int64_t {size}" for size in interface.sizes]
        weights = ["const void* weights"] if self.has_weights else []
        communicator = [f"MPI_Comm {mpi.COMMUNICATOR}"] if interface.ranks else []
        return [*arguments, *results, *sizes, *weights, "void* workspace", *communicator]

    def prototype(self, last_default: str = "") -> str:
        *parameters, last = self.parameters() or ["void"]
        return signature(self._head(), [*parameters, last + last_default], ";")

    def entry(self) -> str:
        interface = self.interface
        arguments = [
            f"*static_cast<const {p.element}*>(inputs[{k}])"
            if p.is_by_value
            else f"static_cast<{p.c_type}>(inputs[{k}])"
            for k, p in enumerate(interface.arguments)
        ]
        results = [f"static_cast<{p.c_type}>(outputs[{k}])" for k, p in enumerate(interface.results)]
        weights = [f"inputs[{len(arguments)}]"] if self.has_weights else []
        rest = [f"sizes[{k}]" for k in range(len(interface.sizes))] + weights
        handle = f"MPI_Comm_f2c(*static_cast<const MPI_Fint*>(inputs[{len(arguments) + len(weights)}]))"
        rest += ["workspace", handle] if interface.ranks else ["workspace"]
        if interface.is_plain:
            lines = [f"*{results[0]} = ::{interface.symbol}({', '.join(arguments)});", "return 0;"]
        else:
            lines = [f"return ::{interface.symbol}({', '.join([*arguments, *results, *rest])});"]
        lines.insert(0, "const jt::DefaultFloatMode mode;")
        parameters = ["const void* const* inputs", "void* const* outputs", "const int64_t* sizes", "void* workspace"]
        needs = {
            "inputs": arguments or self.has_weights or interface.ranks,
            "outputs": results,
            "sizes": interface.sizes,
            "workspace": not interface.is_plain,
        }
        head = f'extern "C" {"JT_UNOPTIMIZED " if self._is_wide else ""}int {interface.function}_entry'
        unused = [name for name in needs if not needs[name]]
        return function_text(head, parameters, [w for x in lines for w in wrapped(x, "  ")], unused)

    def definitions(self) -> dict[str, str]:
        """The function, and the two that tell a caller about its sizes. `check_sizes` is empty if it has none."""
        checks = self._check_sizes() if self.interface.sizes else ""
        return {"main": self._main(), "check_sizes": checks, "workspace_bytes": self._workspace_bytes()}

    def _workspace_bytes(self) -> str:
        total = self._program.main.workspace_bytes + self.layout.derivation_bytes
        size = Expressions(self._names, {}).index(total).text
        head = f"{self._linkage}size_t {self.interface.function}{self._infix}_workspace_bytes"
        if not self.interface.sizes:
            return function_text(head, [], [f"  return {size};"])
        lines = [f"  if ({self._check_of_sizes()} != 0) return 0;", *wrapped(f"return size_t({size});", "  ")]
        return function_text(head, [f"int64_t {name}" for name in self.interface.sizes], lines)

    def _check_sizes(self) -> str:
        lines = [f"if ({condition}) return {status};" for status, condition in self._refusals.items()]
        return function_text(
            f"{self._linkage}int {self.interface.function}{self._infix}_check_sizes",
            [f"int64_t {name}" for name in self.interface.sizes],
            [part for line in [*lines, "return 0;"] for part in wrapped(line, "  ")],
        )

    def _check_of_sizes(self) -> str:
        return f"{self.interface.function}{self._infix}_check_sizes({', '.join(self.interface.sizes)})"


def touched_by(procedure: Procedure) -> set[Variable | Buffer]:
    return {x for s in loops.walk(procedure.body) for x in (*loops.reads(s), *loops.writes(s))}


def _own_inputs(procedure: Procedure) -> list[Variable | Buffer]:
    """Without those that reach it in an output."""
    updated = set(procedure.updates.values())
    return [x for position, x in enumerate(procedure.inputs) if position not in updated]


def _taken_over(procedure: Procedure) -> set[Variable | Buffer]:
    """The outputs that start out as inputs, and those inputs."""
    return {x for k, given in procedure.updates.items() for x in (procedure.outputs[k], procedure.inputs[given])}


def _is_global(thing: object) -> bool:
    return isinstance(thing, Procedure) or (isinstance(thing, Buffer) and thing.is_global)

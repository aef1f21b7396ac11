"""From a module to loop nests."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jaxtrans.ir import Function, Module, Op, Region, Value, Weight
from jaxtrans.ir.kernels import Packing
from jaxtrans.ir.sizes import definitions
from jaxtrans.legalize.threads import plan_threads
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored, Uniform, is_small
from jaxtrans.loops.calls import with_procedures
from jaxtrans.loops.costs import work
from jaxtrans.loops.headings import without_empty_sections
from jaxtrans.loops.in_place import InPlace, plan_in_place
from jaxtrans.loops.kernels import with_kernels
from jaxtrans.loops.lowering import Context, Lowering
from jaxtrans.loops.machine import tuning_for
from jaxtrans.loops.outlining import outline_repeats
from jaxtrans.loops.passes.cleanup import inline_values, remove_dead
from jaxtrans.loops.passes.coalesce import coalesce
from jaxtrans.loops.passes.fusion import fuse
from jaxtrans.loops.passes.nests import collapse, scalarize, unroll, unroll_reductions
from jaxtrans.loops.passes.parts import leave_parts
from jaxtrans.loops.passes.placement import place
from jaxtrans.loops.passes.schedule import schedule as mark_hints
from jaxtrans.loops.passes.struct_of_arrays import short_loop, store_by_columns
from jaxtrans.loops.passes.subexpressions import eliminate_subexpressions
from jaxtrans.loops.passes.tiling import tile
from jaxtrans.loops.preparation import with_preparation, with_weights_in_sight
from jaxtrans.loops.rules import RULES
from jaxtrans.loops.rules.control import advance
from jaxtrans.loops.rules.products import write_packing
from jaxtrans.loops.strength import reduce_strength
from jaxtrans.loops.tables import with_tables
from jaxtrans.loops.target import Target
from jaxtrans.loops.tiles import Scheduler
from jaxtrans.loops.tiles.schedule import TiledLoop
from jaxtrans.loops.traverse import buffers_of, can_fail, walk
from jaxtrans.loops.write_backs import with_write_backs
from jaxtrans.loops.writer import Writer
from jaxtrans.loops.zeros import without_known_zeros
from jaxtrans.simplify.hoist import hoist_invariants
from jaxtrans.spmd.meshes import is_parallel

_PLAIN = Target()


@dataclass(frozen=True)
class Stage:
    """A procedure as one pass leaves it. Only the last stage has its workspace, stack and work."""

    name: str
    procedure: n.Procedure
    has_scopes: bool = True
    """Whether each buffer has one `Allocate`, around all its uses."""
    schedule: Sequence[TiledLoop] = ()
    """That of the whole program, in the last stage."""


LAST_STAGE = "placement"
_observers: ContextVar[tuple[Callable[[Stage], object], ...]] = ContextVar("observers", default=())


@contextmanager
def observing(observer: Callable[[Stage], object]) -> Iterator[None]:
    """Meanwhile, `observer` is shown each procedure after each pass."""
    token = _observers.set((*_observers.get(), observer))
    try:
        yield
    finally:
        _observers.reset(token)


def supports(op: Op[Any], target: Target = _PLAIN) -> bool:
    """Whether `lower` takes `op`. It takes every elementwise op, so a backend also asks whether it can print one."""
    with tuning_for(target.machine):
        return op.name in RULES and RULES[op.name].accepts(op, target)


def lower(module: Module, target: Target = _PLAIN) -> n.Program:
    """The loop nests for a module of supported ops."""
    with tuning_for(target.machine):
        return _lower(module, target)


def specialize(module: Module, target: Target) -> Module:
    """For `Backend.specialize`: puts the target's kernels in place of products and convolutions, if it has them."""
    if "matmul_packed" not in target.routines or any(map(is_parallel, module.walk())):
        return module
    if not any(isinstance(x, Weight) for op in module.walk() for x in op.inputs):
        return with_kernels(module)
    return with_preparation(with_kernels(with_weights_in_sight(module)))


def _lower(module: Module, target: Target) -> n.Program:
    writer, messages, derivation, packing, helpers = Writer(target), list[str](), None, None, list[n.Procedure]()
    if preparation := module.preparation:
        derived = tuple(writer.weight(x) for x in preparation.derived if isinstance(x, Weight))
        if derived:
            *helpers, derivation = _procedures(preparation.derivation, writer, messages, derived)
        packing = _packing(preparation.packing, writer) if preparation.packing else None
    *procedures, main = _procedures(module, writer, messages)
    everything = (main, *procedures, *helpers, *filter(None, (derivation, packing)))
    named = (b for each in everything for statement in walk(each.body) for b in buffers_of(statement))
    constants = tuple(
        dict.fromkeys(b for b in (*named, *(y for each in everything for y in each.outputs)) if b.is_global)
    )
    return n.Program(
        main, (*helpers, *procedures), constants, symbolic_sizes(module), tuple(messages), derivation, packing
    )


def _procedures(
    module: Module, writer: Writer, messages: list[str], outputs: tuple[n.Buffer, ...] | None = None
) -> list[n.Procedure]:
    """Each after those that it calls, and so the main one last."""
    target = writer.target
    module = hoist_invariants(
        plan_threads(with_procedures(module, target), lambda shard: shard.work >= target.machine.shard_work)
    )
    module = reduce_strength(without_known_zeros(with_tables(module), target))
    if target.in_place:
        module = with_write_backs(module)
    scheduler = Scheduler(target, plan_in_place(module).sparse_updates if target.in_place else ())
    module = scheduler.in_tiles(module)
    context = Context(target, RULES, writer, plan_in_place(module) if target.in_place else InPlace(), {}, messages)
    for key, function in module.functions.items():
        context.procedures[key] = _procedure(context, function, scheduler.schedule, is_main=False)
    main, outlined = outline_repeats(_procedure(context, module.main, scheduler.schedule, True, outputs), writer)
    used, statements = {main}, list(walk(main.body))
    for statement in statements:
        if isinstance(statement, n.Call) and isinstance(statement.callee, n.Procedure) and statement.callee not in used:
            used.add(statement.callee)
            statements.extend(walk(statement.callee.body))
    return [*(procedure for procedure in context.procedures.values() if procedure in used), *outlined, main]


def _packing(ops: Sequence[Op[Packing]], writer: Writer) -> n.Procedure:
    def buffer(x: Value) -> n.Buffer:
        assert isinstance(x, Weight)
        return writer.weight(x)

    with writer.scope() as body:
        for op in ops:
            write_packing(writer, op.attrs, n.Pointer(buffer(op.inputs[0])), buffer(op.output))
    return n.Procedure("pack_weights", (), tuple(buffer(op.output) for op in ops), tuple(body), 0, 0, work(body), False)


def symbolic_sizes(module: Module) -> tuple[str, ...]:
    """The names of the symbolic sizes, in the order of `Program.sizes`."""
    return tuple(definition.name for definition in definitions([value.type for value in module.main.body.params]))


def _procedure(
    context: Context,
    function: Function,
    schedule: Sequence[TiledLoop],
    is_main: bool,
    outputs: tuple[n.Buffer, ...] | None = None,
) -> n.Procedure:
    writer, target, region = context.writer, context.target, function.body
    writer.short_loop = short_loop(region)
    inputs = tuple(_input(writer, value) for value in region.params)
    outputs = outputs or tuple(
        n.Buffer(value.name or "result", value.dtype, value.type.size) for value in region.results
    )
    # An argument that is never read need not be there at the start.
    read = {*region.results, *(value for op in region.ops for value in op.uses)}
    updates = {
        k: given for k, given in context.in_place.updates.get(region, {}).items() if region.params[given] in read
    }
    body = writer.block(lambda: _write(context, region, inputs, outputs, updates, is_main))
    callees = [s.callee for s in walk(body) if isinstance(s, n.Call) and isinstance(s.callee, n.Procedure)]
    deepest = max((callee.stack_bytes for callee in callees), default=0)
    room, has_scopes = target.stack_bytes - deepest, True
    private_bytes = min(room, target.stack_bytes // 2)
    for name, run in _passes(writer, outputs, None if target.thread_scratch else private_bytes):
        body, has_scopes = run(body), has_scopes and name != "coalesce"
        _notify(Stage(name, n.Procedure(function.name, inputs, outputs, body, 0, 0, 0, False, updates), has_scopes))
    body = without_empty_sections(body)
    placed = place(body, outputs, room // (1 if is_main else 4), private_bytes, [outputs[k] for k in updates])
    needs = placed.workspace_bytes, placed.stack_bytes + deepest, work(body), can_fail(body)
    procedure = n.Procedure(function.name, inputs, outputs, placed.body, *needs, updates)
    _notify(Stage(LAST_STAGE, procedure, schedule=schedule))
    return procedure


def _passes(
    writer: Writer, outputs: tuple[n.Buffer, ...], private_bytes: int | None
) -> list[tuple[str, Callable[[n.Block], n.Block]]]:
    return [
        ("lowering", lambda body: body),
        ("remove_dead", lambda body: remove_dead(body, outputs)),
        ("collapse_small", lambda body: collapse(body, writer, only_small=True)),
        ("fuse", fuse),
        ("scalarize", lambda body: scalarize(body, writer)),
        ("collapse", lambda body: collapse(body, writer)),
        ("unroll_reductions", lambda body: unroll_reductions(body, writer)),
        # Nests of different shapes can turn out to be the same flat loop.
        ("fuse", fuse),
        ("store_by_columns", lambda body: store_by_columns(body, outputs, writer)),
        ("unroll", lambda body: unroll(body, writer)),
        ("scalarize", lambda body: scalarize(body, writer)),
        ("tile", lambda body: tile(body, writer)),
        ("eliminate_subexpressions", eliminate_subexpressions),
        ("remove_dead", lambda body: remove_dead(body, outputs)),
        ("coalesce", lambda body: coalesce(body, outputs)),
        ("leave_parts", lambda body: leave_parts(body, outputs, writer)),
        ("schedule", lambda body: mark_hints(body, writer, private_bytes, writer.target.threads)),
        ("inline_values", inline_values),
    ]


def _notify(stage: Stage) -> None:
    for observer in _observers.get():
        observer(stage)


def _input(writer: Writer, value: Value) -> n.Variable | n.Buffer:
    if value.shape:
        return n.Buffer(value.name or "argument", value.dtype, value.type.size)
    return writer.variable(value.dtype, "argument", value.name or "argument")


def _write(
    context: Context,
    region: Region,
    inputs: tuple[n.Variable | n.Buffer, ...],
    outputs: tuple[n.Buffer, ...],
    updates: Mapping[int, int],
    is_main: bool,
) -> None:
    writer = context.writer
    arguments: list[Array] = [
        Stored(writer, value.shape, given) if isinstance(given, n.Buffer) else Uniform(writer, (), given)
        for value, given in zip(region.params, inputs)
    ]
    updated = {given: outputs[k] for k, given in updates.items()}
    for k, value in enumerate(region.params):
        if k in updated:
            arguments[k] = Stored(writer, value.shape, updated[k])
        elif value in context.in_place.wholes:
            # It is copied anyway, and its parts can stay in the copy only if they come from there.
            arguments[k] = arguments[k].copied(value.name or "argument")
    results = Lowering(context, region, {}).run(arguments, marks_backward_pass=is_main)
    steps = {y for op in region.ops if op.name == "repeat" for y in op.outputs}
    for k, (output, value, result) in enumerate(zip(outputs, region.results, results)):
        if k in updates:
            continue
        if value in steps and isinstance(result, Stored) and result.is_whole:
            writer.add(n.Copy(output, result.buffer))
        elif output.bytes != 0:
            # Made in a buffer of its own, a large result can take over an operand's memory, and that the output's.
            made = result if is_small(result.shape) else result.copied(output.name)
            made.write_to(Stored(writer, result.shape, output))
    # Like a loop's carries, these change only when nothing is left that reads their old elements.
    states = [Stored(writer, results[k].shape, outputs[k]) for k in updates]
    advance(writer, states, [results[k] for k in updates])

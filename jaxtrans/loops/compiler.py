"""From a module to loop nests."""

from collections import Counter
from typing import Any

from jaxtrans.ir import Function, Module, Op, Region, Value
from jaxtrans.ir.sizes import definitions
from jaxtrans.legalize.threads import plan_threads
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored, Uniform, is_small
from jaxtrans.loops.costs import work
from jaxtrans.loops.indices import typical
from jaxtrans.loops.lowering import Context, Lowering
from jaxtrans.loops.passes.cleanup import inline_values, remove_dead
from jaxtrans.loops.passes.coalesce import coalesce
from jaxtrans.loops.passes.fusion import fuse
from jaxtrans.loops.passes.nests import collapse, scalarize, unroll, unroll_reductions
from jaxtrans.loops.passes.placement import place
from jaxtrans.loops.passes.schedule import schedule
from jaxtrans.loops.passes.struct_of_arrays import store_by_columns
from jaxtrans.loops.passes.subexpressions import reuse_values
from jaxtrans.loops.passes.tiling import tile
from jaxtrans.loops.rules import RULES
from jaxtrans.loops.target import Target
from jaxtrans.loops.traverse import buffers_of, can_fail, walk
from jaxtrans.loops.writer import Writer
from jaxtrans.simplify.hoist import hoist_invariants
from jaxtrans.simplify.inline import inline_calls

# A function that is called several times stays a function from this many ops on. Loops do not merge across a call,
# which matters more for large arrays.
_FEWEST_SHARED_OPS = 8
_FEWEST_SHARED_OPS_ON_LARGE_ARRAYS = 200
_LARGE_ARRAY = 1024
# From this many operations on, the shards of a map run on threads.
_LEAST_SHARD_WORK = 50_000

_PLAIN = Target()


def supports(op: Op[Any], target: Target = _PLAIN) -> bool:
    """Whether `lower` takes `op`. It takes every elementwise op, so a backend also asks whether it can print one."""
    return op.name in RULES and RULES[op.name].accepts(op, target)


def lower(module: Module, target: Target = _PLAIN) -> n.Program:
    """The loop nests for a module of supported ops."""
    module = hoist_invariants(plan_threads(_inlined(module), lambda shard: shard.work >= _LEAST_SHARD_WORK))
    context = Context(target, RULES, Writer(target))
    for key, function in module.functions.items():
        context.procedures[key] = _procedure(context, function, is_main=False)
    main = _procedure(context, module.main, is_main=True)
    used, statements = {main}, list(walk(main.body))
    for statement in statements:
        if isinstance(statement, n.Call) and isinstance(statement.callee, n.Procedure) and statement.callee not in used:
            used.add(statement.callee)
            statements.extend(walk(statement.callee.body))
    procedures = tuple(procedure for procedure in context.procedures.values() if procedure in used)
    constants = dict.fromkeys(b for statement in statements for b in buffers_of(statement) if b.data is not None)
    return n.Program(main, procedures, tuple(constants), symbolic_sizes(module), tuple(context.messages))


def symbolic_sizes(module: Module) -> tuple[str, ...]:
    """The names of the symbolic sizes, in the order of `Program.sizes`."""
    return tuple(definition.name for definition in definitions([value.type for value in module.main.body.params]))


def _inlined(module: Module) -> Module:
    calls = Counter(module.callee(op) for op in module.walk() if op.name == "call")
    sizes: dict[Function, int] = {}
    kept: set[Function] = set()
    for function in module.functions.values():
        ops = list(function.body.walk())
        callees = [module.callee(op) for op in ops if op.name == "call"]
        sizes[function] = len(ops) + sum(sizes[callee] for callee in callees if callee not in kept)
        values = (*function.body.params, *function.body.results)
        is_large = any(typical(value.type.size) > _LARGE_ARRAY for value in values)
        if calls[function] > 1 and sizes[function] >= (
            _FEWEST_SHARED_OPS_ON_LARGE_ARRAYS if is_large else _FEWEST_SHARED_OPS
        ):
            kept.add(function)
    return inline_calls(module, lambda function: function not in kept)


def _procedure(context: Context, function: Function, is_main: bool) -> n.Procedure:
    writer, target, region = context.writer, context.target, function.body
    inputs = tuple(_input(writer, value) for value in region.params)
    outputs = tuple(n.Buffer(value.name or "result", value.dtype, value.type.size) for value in region.results)
    body = writer.block(lambda: _write(context, region, inputs, outputs, is_main))
    body = fuse(collapse(remove_dead(body, outputs), writer, only_small=True))
    # Nests of different shapes can turn out to be the same flat loop.
    body = fuse(unroll_reductions(collapse(scalarize(body, writer), writer), writer))
    body = tile(scalarize(unroll(store_by_columns(body, outputs, writer), writer), writer), writer)
    body = coalesce(remove_dead(reuse_values(body), outputs), outputs)
    callees = [s.callee for s in walk(body) if isinstance(s, n.Call) and isinstance(s.callee, n.Procedure)]
    deepest = max((callee.stack_bytes for callee in callees), default=0)
    room = target.stack_bytes - deepest
    body = inline_values(schedule(body, writer, min(room, target.stack_bytes // 2), target.threads))
    # Fusion can leave nothing on one side of the mark of the backward pass.
    body = tuple(s for k, s in enumerate(body) if not (isinstance(s, n.Comment) and k in (0, len(body) - 1)))
    placed = place(body, outputs, room // (1 if is_main else 4))
    stack = placed.stack_bytes + deepest
    return n.Procedure(
        function.name, inputs, outputs, placed.body, placed.workspace_bytes, stack, work(body), can_fail(body)
    )


def _input(writer: Writer, value: Value) -> n.Variable | n.Buffer:
    if value.shape:
        return n.Buffer(value.name or "argument", value.dtype, value.type.size)
    return writer.variable(value.dtype, "argument", value.name or "argument")


def _write(
    context: Context,
    region: Region,
    inputs: tuple[n.Variable | n.Buffer, ...],
    outputs: tuple[n.Buffer, ...],
    is_main: bool,
) -> None:
    writer = context.writer
    arguments: list[Array] = [
        Stored(writer, value.shape, home) if isinstance(home, n.Buffer) else Uniform(writer, (), home)
        for value, home in zip(region.params, inputs)
    ]
    for output, result in zip(outputs, Lowering(context, region, {}).run(arguments, marks_backward_pass=is_main)):
        if output.bytes != 0:
            # Made in a buffer of its own, a large result can take over an operand's memory, and that the output's.
            made = result if is_small(result.shape) else result.copied(output.name)
            made.write_to(Stored(writer, result.shape, output))

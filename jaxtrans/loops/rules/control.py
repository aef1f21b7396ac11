"""Branches, loops, calls and effects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxtrans.ir import Dim, Op, Region, Value, attrs, dims
from jaxtrans.ir.types import BOOL, I32
from jaxtrans.loops import nodes as n
from jaxtrans.loops.arrays import Array, Stored, Uniform, from_elements, is_small
from jaxtrans.loops.folding import literal, position
from jaxtrans.loops.lowering import Lowering, Rule
from jaxtrans.loops.traverse import OUTSIDE, Effects
from jaxtrans.loops.writer import Writer


def _name(*values: Value) -> str | None:
    return next((value.name for value in values if value.name), None)


def _start(lowering: Lowering, op: Op[Any], inputs: Sequence[Value], params: Sequence[Value]) -> list[Array]:
    """The storage of a loop's carries, holding their first values: a variable for a scalar, else a buffer."""
    slots = []
    for value in inputs:
        lowering.release(lowering.array(value))
    for value, param, output in zip(inputs, params, op.outputs):
        first, name = lowering.array(value), _name(param, output, value)
        if 0 in value.shape:
            slots.append(first)
        elif value.shape:
            slots.append(first.copied(name or (first.buffer.name if isinstance(first, Stored) else "state")))
        else:
            slots.append(Uniform(lowering.writer, (), lowering.writer.declare(first.at(()), name, "state")))
    return slots


def _assign(slot: Array, value: Array) -> None:
    if 0 in slot.shape:
        return
    if isinstance(slot, Uniform):
        assert isinstance(slot.value, n.Variable)
        slot.writer.add(n.Assign(slot.value, value.at(())))
    elif isinstance(slot, Stored) and isinstance(value, Stored) and value.is_whole:
        slot.writer.add(n.Copy(slot.buffer, value.buffer))
    else:
        value.write_to(slot)


def advance(writer: Writer, slots: Sequence[Array], results: Sequence[Array]) -> None:
    """Gives the carries their next values. All of these are worked out first, as they may read any carry."""
    variables = {slot.value for slot in slots if isinstance(slot, Uniform) and not slot.shape}
    changed = [(slot, result) for slot, result in zip(slots, results) if result is not slot and 0 not in slot.shape]

    def detached(slot: Array, result: Array) -> Array:
        name = f"next_{slot.buffer.name}" if isinstance(slot, Stored) else "next"
        if not is_small(slot.shape) or (isinstance(result, Stored) and result.is_whole and slot.shape):
            return result.copied(name)
        values = [writer.let(value, name) if value in variables else value for value in result.elements()]
        return from_elements(writer, slot.shape, values, name)

    for slot, result in [(slot, detached(slot, result)) for slot, result in changed]:
        _assign(slot, result)


def _for(lowering: Lowering, op: Op[attrs.For], start: Array, stop: Array, *_: Array) -> list[Array]:
    writer, (body,) = lowering.writer, op.regions
    # Unlike an index, a bound that lies far out must keep its value.
    first, end = (writer.index(x.at(()), x.dtype.limits if x.dtype.bits == 64 else None) for x in (start, stop))
    slots = _start(lowering, op, op.inputs[2:], body.params[1:])
    counter = writer.counter(first, end, body.params[0].name)
    count = Uniform(writer, (), position(dims.variable(counter), start.dtype))
    statements = writer.block(lambda: advance(writer, slots, lowering.inner(body, [count, *slots])))
    writer.add(n.For(counter, first, end, statements, op.attrs.reverse, spans=(op.span,) if op.span else ()))
    return slots


def _while(lowering: Lowering, op: Op[None], *_: Array) -> list[Array]:
    writer, (test, body) = lowering.writer, op.regions
    slots = _start(lowering, op, op.inputs, body.params)
    with writer.scope() as prelude:
        condition = lowering.inner(test, slots)[0].at(())
    statements = writer.block(lambda: advance(writer, slots, lowering.inner(body, slots)))
    writer.add(n.While(tuple(prelude), condition, statements))
    return slots


def _cond(lowering: Lowering, op: Op[None], index: Array) -> list[Array]:
    writer, choice = lowering.writer, index.at(())

    def allocate(value: Value) -> Array:
        if 0 in value.shape:
            return lowering.nothing(value)
        if value.shape:
            return Stored.allocate(writer, value.name or "chosen", value.shape, value.dtype)
        return Uniform(writer, (), writer.declare(lowering.nothing(value).at(()), value.name, "chosen"))

    def branch(region: Region) -> n.Block:
        with writer.scope() as statements:
            for target, result in zip(slots, lowering.inner(region, [])):
                _assign(target, result)
        return tuple(statements)

    for value in op.uses:
        if value in lowering.context.in_place.changed_in_branches:
            lowering.release(lowering.array(value))
    slots = [allocate(value) for value in op.outputs]
    chain, *later = map(branch, op.regions)
    for number, block in enumerate(later, 1):
        is_chosen = choice if choice.dtype is BOOL else n.Apply("ge", (choice, literal(number, choice.dtype)), BOOL)
        chain = (n.If(is_chosen, block, chain),)
    for statement in chain:
        writer.add(statement)
    return slots


def _argument(array: Array) -> n.Expression | n.Pointer:
    return array.contiguous("argument").pointer() if array.shape else array.at(())


def _to_update(lowering: Lowering, value: Value) -> Stored:
    """A copy for a callee to change. It shares the original's memory if that is free by then."""
    array = lowering.array(value)
    lowering.release(array)
    return array.copied(value.name or (array.buffer.name if isinstance(array, Stored) else "state"))


def _call(lowering: Lowering, op: Op[attrs.Call], *_: Array) -> list[Array]:
    writer, callee = lowering.writer, lowering.context.procedures[op.attrs.function]
    updated = {given: _to_update(lowering, op.inputs[given]) for given in callee.updates.values()}
    arguments = [_argument(updated.get(k) or lowering.array(x)) for k, x in enumerate(op.inputs)]
    outputs = [
        updated[callee.updates[k]]
        if k in callee.updates
        else Stored.allocate(writer, y.name or b.name, y.shape, y.dtype)
        for k, (y, b) in enumerate(zip(op.outputs, callee.outputs))
    ]
    _add_call(lowering, callee, [*arguments, *(output.pointer((), True) for output in outputs)])
    return list(outputs)


def _add_call(lowering: Lowering, callee: n.Procedure, arguments: Sequence[Any]) -> None:
    writer = lowering.writer
    scratch = writer.allocate("scratch", n.SCRATCH, callee.workspace_bytes) if callee.workspace_bytes != 0 else None
    writer.add(n.Call(callee, tuple(arguments), scratch, callee.work, OUTSIDE in Effects.of(callee.body).writes))


def _item(lowering: Lowering, value: Value) -> Array:
    array = lowering.array(value)
    return array.contiguous("item") if array.shape else array


def _repeat(lowering: Lowering, op: Op[attrs.Repeat], *_: Array) -> list[Array]:
    """Its region is one call, which reads and writes each step's arrays where they lie."""
    writer, (body,), count, length = lowering.writer, op.regions, op.attrs.carries, op.attrs.length
    (work,) = body.ops
    callee = lowering.context.procedures[work.attrs.function]
    # By the position of a result: the carry or the item in whose memory it is made.
    updated = {result: work.inputs[given] for result, given in callee.updates.items()}
    slots = _start(lowering, op, op.inputs[:count], body.params[:count])
    given_lists = dict(zip(body.params[count:], op.attrs.lists(op.inputs)))
    updated_lists = {
        x: [_to_update(lowering, item) for item in given_lists[x]] for x in updated.values() if x in given_lists
    }
    lists: list[Sequence[Array]] = [
        updated_lists.get(x) or [_item(lowering, item) for item in items] for x, items in given_lists.items()
    ]
    passed = {x: _argument(lowering.array(x)) for x in work.inputs if x not in body.params}
    made: list[list[Stored]] = []
    for k, (items, y) in enumerate(zip(op.attrs.lists(op.outputs), body.results[count:]), count):
        if k in updated:
            made.append(updated_lists[updated[k]])
        elif any(None in lowering.usage.users[item] for item in items):
            made.append([Stored.allocate(writer, item.name or "item", y.shape, y.dtype) for item in items])
        else:
            rows = writer.allocate(f"{y.name or 'saved'}_rows", y.dtype, length * y.type.size)
            made.append([Stored(writer, y.shape, rows, None, k * y.type.size) for k in range(length)])
    counter = writer.counter(0, length)
    step = dims.variable(counter)

    def item(items: Sequence[Array], name: str | None, is_written: bool) -> n.Expression | n.Pointer | n.Choice:
        pointers = [x.pointer((), is_written) for x in items if isinstance(x, Stored) and (x.shape or is_written)]
        if not pointers:
            return from_elements(writer, (length,), [x.at(()) for x in items], name or "steps").at((step,))
        first, stride = pointers[0], pointers[1].offset - pointers[0].offset
        is_even = all(each == replace(first, offset=first.offset + k * stride) for k, each in enumerate(pointers))
        return (
            replace(first, offset=first.offset + step * stride)
            if is_even
            else n.Choice(step, tuple(pointers), name or "items")
        )

    def run_step() -> None:
        states = dict(zip(body.params, slots))
        copies = {x: states[x].copied(f"next_{x.name or 'state'}") for x in updated.values() if x in states}
        given: dict[Value, Any] = passed | {x: _argument(copies.get(x) or state) for x, state in states.items()}
        given |= {x: item(items, x.name, False) for x, items in zip(body.params[count:], lists)}
        ends = [
            copies[updated[k]]
            if k in updated
            else Stored.allocate(writer, f"next_{y.name or 'state'}", y.shape, y.dtype)
            for k, y in enumerate(body.results[:count])
        ]
        written = [item(items, y.name, True) for y, items in zip(body.results[count:], made)]
        _add_call(lowering, callee, [*(given[x] for x in work.inputs), *(y.pointer((), True) for y in ends), *written])
        advance(writer, slots, ends)

    writer.add(n.For(counter, 0, length, writer.block(run_step), op.attrs.reverse, spans=writer.spans))
    return [*slots, *(item for items in made for item in items)]


def _lanes(lowering: Lowering, op: Op[attrs.Lanes], *arrays: Array) -> list[Array]:
    writer, inputs = lowering.writer, [array.contiguous("lanes") for array in arrays]
    outputs = [Stored.allocate(writer, y.name or "lanes", y.shape, y.dtype) for y in op.outputs]

    def run_lane(lane: Dim) -> None:
        given = [
            writer.load(inputs[k].buffer, inputs[k].offset + first + step * lane) for k, first, step in op.attrs.reads
        ]
        results = lowering.inner(op.regions[0], [Uniform(writer, (), x) for x in given])
        for (k, first, step), result in zip(op.attrs.writes, results):
            writer.add(n.Store(outputs[k].buffer, first + step * lane, result.at(())))

    writer.loop(0, op.attrs.count, run_lane)
    return list(outputs)


def _check(lowering: Lowering, op: Op[attrs.Messages], failed: Array, index: Array) -> list[Array]:
    writer, messages, own = lowering.writer, lowering.context.messages, list(op.attrs.messages)
    first = next((k for k in range(len(messages)) if messages[k : k + len(own)] == own), len(messages))
    messages[first : first + len(own)] = own

    def fail() -> None:
        writer.add(n.Fail(position(first + 1 + writer.clamp(writer.index(index.at(())), len(own) - 1), I32)))

    writer.when(failed.at(()), fail)
    return []


def _print(lowering: Lowering, op: Op[attrs.Print], *arrays: Array) -> list[Array]:
    shapes = tuple(array.shape for array in arrays)
    lowering.writer.add(n.Print(tuple(map(_argument, arrays)), shapes, op.attrs.texts, op.attrs.formats))
    return []


RULES = {
    "for": Rule(_for),
    "repeat": Rule(_repeat, lambda op, _: not op.attrs.any_shape),
    "lanes": Rule(_lanes),
    "while": Rule(_while),
    "cond": Rule(_cond),
    "call": Rule(_call),
    "check": Rule(_check),
    "print": Rule(_print),
}

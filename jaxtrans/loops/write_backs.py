"""An array that is put together again from its own updated parts becomes that array, with the parts written back.

    new = stack([f(cache[0]), f(cache[1])])      ->      new = cache.at[0].set(f(cache[0])).at[1].set(f(cache[1]))

    new = empty                                          new = cache
    for i: new[i] = f(cache[i])                  ->      for i: new[i] = f(new[i])

A part that is written back can be updated where it lies, so that no more is written than `f` changes.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxtrans.ir import Builder, Constant, Dim, Global, Module, Op, Region, Value, dims
from jaxtrans.ir import attrs as a
from jaxtrans.ir.control import Carry
from jaxtrans.ir.types import I32
from jaxtrans.loops.indices import row_major
from jaxtrans.loops.updates import UPDATES, Lineage, carries, is_large
from jaxtrans.simplify.dead_code import remove_dead_code

_JOINS = ("concatenate", "stack")


def with_write_backs(module: Module) -> Module:
    """`module` in that form."""
    if not any(op.name in UPDATES and is_large(op.output) for op in module.walk()):
        return module
    b, functions = _Rewriter(), {}
    for key, function in module.functions.items():
        functions[key] = replace(function, body=b.copy(function.body, b.rule))
        b.lineage.functions[key] = functions[key].body
    main = replace(module.main, body=b.copy(module.main.body, b.rule))
    return remove_dead_code(replace(module, main=main, functions=functions)) if b.has_changed else module


class _Piece(NamedTuple):
    """One of the arrays that lie one after the other in a joined one, `offset` elements from its start."""

    value: Value
    offset: Dim


class _Rewriter(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.lineage = Lineage()
        self.has_changed = False

    def add(self, op: Op[Any]) -> tuple[Value, ...]:
        self.lineage.follow(op)
        return super().add(op)

    def rule(self, _: Builder, op: Op[Any]) -> Sequence[Value] | None:
        results = None
        if op.name in _JOINS:
            results = self._joined(op)
        elif op.name in UPDATES:
            results = self._piece_by_piece(op)
        elif op.name == "for":
            results = self._over_own_rows(op)
        elif op.name == "repeat":
            results = self._over_listed_parts(op)
        self.has_changed |= results is not None
        return results

    def _pieces(self, value: Value, offset: Dim = 0) -> Iterator[_Piece]:
        maker = self.producer(value)
        if maker and maker.name == "reshape":
            yield from self._pieces(maker.inputs[0], offset)
        elif maker and maker.name in _JOINS and _joins_blocks(maker):
            yield from self._joined_pieces(maker, offset)
        else:
            yield _Piece(value, offset)

    def _joined_pieces(self, join: Op[a.Axis], offset: Dim = 0) -> Iterator[_Piece]:
        for part in join.inputs:
            yield from self._pieces(part, offset)
            offset += part.type.size

    def _source(self, pieces: Sequence[_Piece], start: Dim) -> Value | None:
        """An array from which one of the pieces was taken at its place after `start`, to be updated."""
        for piece in pieces:
            part, is_updated = self.lineage.origin(piece.value)
            window = self.lineage.window(part)
            is_in_place = window.base is not part and window.lies_at(start + piece.offset, part.type.size)
            if is_updated and is_in_place and is_large(part):
                return window.base
        return None

    def _joined(self, op: Op[a.Axis]) -> Sequence[Value] | None:
        pieces = list(self._joined_pieces(op)) if _joins_blocks(op) else []
        source = self._source(pieces, 0)
        if not source or source.type.size != op.output.type.size or not _are_rows(pieces, op.output.shape):
            return None
        changed = [x for x in pieces if not self._is_unchanged(x, source)]
        return [self._written(self.reshape(source, op.output.shape), changed, [], a.Put(0, "inside", unique=True))]

    def _is_unchanged(self, piece: _Piece, source: Value) -> bool:
        window = self.lineage.window(piece.value)
        return window.base is source and window.lies_at(piece.offset, piece.value.type.size)

    def _piece_by_piece(self, op: Op[Any]) -> Sequence[Value] | None:
        x, update, *indices = op.inputs
        target, pieces = self.lineage.written_window(op), list(self._pieces(update))
        if op.name != "put" or op.attrs.axis != 0 or not target or len(pieces) == 1 or update.type.size != target.size:
            return None
        source = self._source(pieces, target.offset)
        is_returned = source and self.lineage.origin(source).value is self.lineage.origin(x).value
        return (
            [self._written(x, pieces, indices, op.attrs)] if is_returned and _are_rows(pieces, target.shape) else None
        )

    def _written(self, x: Value, pieces: Sequence[_Piece], leading: Sequence[Value], attrs: a.Put) -> Value:
        """`x` with the pieces at their places in `x[*leading]`."""
        shape = x.shape[len(leading) :]
        for piece in pieces:
            indices = [Constant(index, I32) for index in _row_index(piece, shape) or ()]
            x = self.op("put", [x, self.reshape(piece.value, shape[len(indices) :]), *leading, *indices], x.type, attrs)
        return x

    def _over_own_rows(self, op: Op[a.For]) -> Sequence[Value] | None:
        (body,) = op.regions
        # By the array that is read row by row: the number of the carry that is filled with those rows.
        filled = {old: k for k, carry in enumerate(carries(op)) if (old := self._refilled_from(carry, body))}
        if not filled:
            return None

        def step(counter: Value, *params: Value) -> list[Value]:
            def from_carry(b: Builder, inner: Op[Any]) -> Sequence[Value] | None:
                if _takes_row(inner, counter) and inner.inputs[0] in filled:
                    return self.add(replace(inner, inputs=(params[filled[inner.inputs[0]]], counter)))
                return self.rule(b, inner)

            return self.inline(body, [counter, *params], from_carry)

        inputs = list(op.inputs)
        for old, k in filled.items():
            inputs[2 + k] = old
        return self.add(replace(op, inputs=tuple(inputs), regions=(self.region(map(self._twin, body.params), step),)))

    def _refilled_from(self, carry: Carry, body: Region) -> Value | None:
        """The outer array whose rows, updated, fill an empty carry, each step its own."""
        put, counter = self.match(carry.next, "put"), body.params[0]
        if not self.match(carry.initial, "empty") or not put or put.attrs.axis != 0:
            return None
        target = self.lineage.written_window(put)
        if not target or put.inputs[0] is not carry.parameter or put.inputs[2:] != (counter,):
            return None
        source = self._source(list(self._pieces(put.inputs[1])), target.offset)
        return source if source in body.captures and source and source.type == carry.initial.type else None

    def _over_listed_parts(self, op: Op[a.Repeat]) -> Sequence[Value] | None:
        """A step that takes a part of an outer array, and gives an update of it, gets that part as an item instead."""
        (body,), count, length = op.regions, op.attrs.carries, op.attrs.length
        lists = dict(zip(body.params[count:], op.attrs.lists(op.inputs)))
        results = [list(self._pieces(result)) for result in body.results[count:]]
        origins = (self.lineage.origin(piece.value) for pieces in results for piece in pieces)
        updated = (part for part, is_updated in origins if is_updated and is_large(part))
        views = {part: steps for part in updated if (steps := self._view_of_outer_array(part, body, lists))}
        if not views:
            return None
        inputs = list(op.inputs)
        for part, steps in views.items():
            taken = Region(tuple(lists), steps, (part,))
            inputs += [self.inline(taken, items)[0] for items in zip(*lists.values())]
        # The step gives each piece of a result by itself, and they are joined after the loop.
        given = [piece.value for pieces in results for piece in pieces]
        kept = tuple(inner for inner in body.ops if views.keys().isdisjoint(inner.outputs))
        step = self.copy(Region((*body.params, *views), kept, (*body.results[:count], *given)))
        made = [[self._twin(value) for _ in range(length)] for value in given]
        outputs = (*op.outputs[:count], *(item for items in made for item in items))
        self.add(replace(op, inputs=tuple(inputs), outputs=outputs, regions=(step,)))
        joined, remaining = list(op.outputs[:count]), iter(made)
        for result, pieces in zip(body.results[count:], results):
            for items in zip(*(next(remaining) for _ in pieces)):
                flat = [self.reshape(item, (item.type.size,)) for item in items]
                joined.append(self.reshape(self.concatenate(flat, 0) if items[1:] else items[0], result.shape))
        return joined

    def _view_of_outer_array(self, part: Value, body: Region, items: Container[Value]) -> tuple[Op[Any], ...]:
        """The ops that take `part` from outside `body`, if they need nothing else of it but `items`."""
        steps = []
        while part not in body.captures:
            view = self.producer(part)
            if view is None or self.lineage.window(part).base is part:
                return ()
            if not all(x in items or x in body.captures or isinstance(x, Global) for x in view.inputs[1:]):
                return ()
            steps.append(view)
            part = view.inputs[0]
        return tuple(reversed(steps))


def _takes_row(op: Op[Any], counter: Value) -> bool:
    return op.name == "take" and op.inputs[1:] == (counter,) and (op.attrs.axis, op.attrs.bounds) == (0, "inside")


def _joins_blocks(op: Op[a.Axis]) -> bool:
    """Whether each input's elements stay together."""
    return dims.product(op.output.shape[: op.attrs.axis]) == 1


def _row_index(piece: _Piece, shape: Sequence[Dim]) -> list[int] | None:
    """The `index` for which the piece is all of `x[*index]`, in an `x` of this shape."""
    index, rest = [], piece.offset
    for size, stride in zip(shape, row_major(tuple(shape))):
        place = 0 if rest == 0 else rest // stride
        if not isinstance(place, int) or not isinstance(size, int):
            return None
        index.append(place)
        rest -= place * stride
        if stride == piece.value.type.size:
            return index if rest == 0 else None
    return None


def _are_rows(pieces: Sequence[_Piece], shape: Sequence[Dim]) -> bool:
    return all(_row_index(piece, shape) is not None for piece in pieces)

"""Writes the terms that are needed as ops again: scalar ones in a row, and the others in loops over the lanes.

A loop with much work runs *by columns*: each term that it reads or writes is contiguous, and padded to whole vectors.
A loop with little work reads its operands where they lie, and interleaves its results.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxtrans.ir import Builder, Constant, DType, Op, Type, Value, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.moves import Array
from jaxtrans.ir.types import I32
from jaxtrans.loops.costs import op_cost
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.zeros.terms import Term, element, position_of, term_of
from jaxtrans.loops.zeros.tracking import Tracker, is_whole

# A loop with less work for each value that it reads or writes is not worth copying those into columns first.
_LEAST_WORK_PER_COLUMN = 4
# Four float64s fill a vector. Scalar code has more ports, but loses that once it outgrows the instruction cache.
_LANE_GAIN = 4


class _Place(NamedTuple):
    """Where the lanes of a term lie in a flat array."""

    array: Value
    first: int = 0
    step: int = 1


class Emitter:
    """Makes the region that computes the results of the tracker's, and estimates its cost."""

    def __init__(self, tracker: Tracker, bit_masks: bool) -> None:
        self._bit_masks = bit_masks
        self._tracker, self._terms, self._b = tracker, tracker.terms.all, Builder()
        self._scalars: dict[int, Value] = {}
        self._stored: dict[int, _Place] = {}
        self._padded: set[int] = set()
        """The stored terms that are columns of whole vectors."""
        self._followed = {op.output for op in tracker.region.ops if len(op.outputs) == 1} - {
            y for op in tracker.kept for y in op.outputs
        }
        self.cost = 0.0
        """In the units of the tracker's `dense_cost`."""
        self.region = self._b.region(tracker.region.params, self._build)

    def _build(self, *_: Value) -> list[Value]:
        for op in self._tracker.kept:
            self._b.span, given = op.span, self._values(op.uses)
            regions = tuple(self._b.copy(region, captured=given) for region in op.regions)
            self._b.add(replace(op, inputs=tuple(given[x] for x in op.inputs), regions=regions))
        given = self._values(self._tracker.region.results)
        return [given[y] for y in self._tracker.region.results]

    def _values(self, wanted: Sequence[Value]) -> dict[Value, Value]:
        """Each as a whole array. One loop computes what they all need."""
        tracker = self._tracker
        arrays = {x: tracker.elements[x] for x in wanted if x in self._followed and x not in tracker.constants}
        self._store(list(arrays.values()))
        found = {x: self._assembled(elements, x.dtype) for x, elements in arrays.items()}
        for old, new in found.items():
            new.name = new.name or old.name
        return {x: found.get(x) or tracker.constant(x) or x for x in wanted}

    def _in_order(self, roots: Iterable[int], is_wanted: Callable[[int], bool]) -> list[int]:
        """The wanted terms that the roots need, each right after its operands, which keeps few of them alive."""
        done: dict[int, None] = {}
        pending = [(root, False) for root in reversed(list(roots))]
        while pending:
            number, is_ready = pending.pop()
            if is_ready:
                done[number] = None
            elif number not in done and is_wanted(number):
                pending += [(number, True), *((operand, False) for operand in reversed(self._terms[number].operands))]
        return list(done)

    def _emit(self, term: Term, operands: Sequence[Value]) -> Value:
        self._b.span = term.span
        value = self._b.op(term.name, operands, Type((), term.dtype), term.detail)
        value.name = term.source.output.name if term.source and term.source.name == term.name else None
        return value

    def _chooses_zero(self, term: Term) -> bool:
        """Whether it is `where(mask, x, 0.0)`."""
        if term.name != "where":
            return False
        otherwise = self._terms[term.operands[2]]
        return otherwise.kind == "literal" and not any(otherwise.detail.array.tobytes())

    def _masked(self, term: Term, x: Value, bits: Value) -> Value:
        """`where(mask, x, 0.0)` as an `and`. g++ turns many choices by one mask into branches, and leaves the lanes."""
        self._b.span = term.span
        kept = self._b.elementwise("and", self._b.op("bitcast", [x], bits.type), bits)
        return self._b.op("bitcast", [kept], x.type)

    def _scalar(self, root: int) -> Value:
        for number in self._in_order([root], lambda number: number not in self._scalars):
            term = self._terms[number]
            if term.kind == "load":
                self._store([term.detail])
                array, first, step = self._place(int(term_of(term.detail[0])))
                position = first + step * int(position_of(term.detail[0]))
                self._scalars[number] = self._b.reshape(self._b.slice_axis(array, 0, position, position + 1), ())
            else:
                self._scalars[number] = (
                    term.detail
                    if term.kind == "literal"
                    else self._emit(term, [self._scalars[x] for x in term.operands])
                )
            if term.kind != "literal":
                self.cost += op_cost(term.name)
        return self._scalars[root]

    def _place(self, number: int) -> _Place:
        term = self._terms[number]
        if number not in self._stored:
            self._stored[number] = _Place(self._b.reshape(term.detail, (term.detail.type.size,)))
        return self._stored[number]

    def _store(self, arrays: Sequence[Array]) -> None:
        """Runs a loop for the terms with lanes in these arrays."""
        terms, lanes = self._terms, self._tracker.lanes or 1
        numbers = dict.fromkeys(number for x in arrays for number in _in_first_order(term_of(x)))
        roots = [number for number in numbers if terms[number].has_lanes and number not in self._stored]
        if not roots:
            return
        # With a few scalars in lanes too, one array has all the elements.
        scalars = [number for number in numbers if terms[number].is_scalar]
        roots += scalars if len(scalars) <= len(roots) else []
        order = self._pending(roots)
        self._store([terms[number].detail for number in order if terms[number].kind == "load"])
        inside = [number for number in order if terms[number].kind == "op"]
        work = sum(op_cost(terms[number].name) for number in inside)
        column_count = len(self._given(roots, inside)) + len(roots)
        by_columns = work >= _LEAST_WORK_PER_COLUMN * column_count
        count = _in_whole_vectors(lanes) if by_columns else lanes
        self.cost += count * (work / _LANE_GAIN + column_count / 2)
        while by_columns and self._store_innermost_sines(roots, count):
            pass
        self._loop(roots, count, by_columns)

    def _pending(self, roots: Sequence[int]) -> list[int]:
        """The terms with lanes that the roots need, and that are not stored yet."""
        return self._in_order(roots, lambda number: self._terms[number].has_lanes and number not in self._stored)

    def _given(self, roots: Sequence[int], inside: Sequence[int]) -> list[int]:
        """What a loop reads."""
        operands = {*roots, *(x for number in inside for x in self._terms[number].operands)}
        return sorted({number for number in operands if self._terms[number].has_lanes}.difference(inside))

    def _store_innermost_sines(self, roots: Sequence[int], count: int) -> bool:
        """Takes the sines and cosines that need no others as whole columns, which can branch on large angles.

        False if none is left.
        """
        terms, order = self._terms, self._pending(roots)
        late: dict[int, None] = {}
        for number in order:
            if terms[number].name in ("sin", "cos") or any(x in late for x in terms[number].operands):
                late[number] = None
        first = [number for number in late if not any(x in late for x in terms[number].operands)]
        early = {number for number in order if number not in late}
        needed = [x for x in dict.fromkeys([*(x for y in late for x in terms[y].operands), *roots]) if x in early]
        if first and needed:
            self._loop(needed, count, by_columns=True)
        for number in first:
            array, start, _ = self._reads(terms[number].operands, count, by_columns=True)[0]
            self._b.span = terms[number].span
            column = self._b.elementwise(terms[number].name, self._b.slice_axis(array, 0, start, start + count))
            self._stored[number] = _Place(column)
            self._padded.add(number)
        return bool(first)

    def _loop(self, roots: Sequence[int], count: int, by_columns: bool) -> None:
        """Emits one `lanes` op of `count` trips that computes the roots, and notes where it stores them."""
        terms = self._terms
        inside = [number for number in self._pending(roots) if terms[number].kind == "op"]
        for number in [*roots, *(x for y in inside for x in terms[y].operands)]:
            if not terms[number].has_lanes:
                self._scalar(number)
        given = self._given(roots, inside)
        widest = max((terms[x].dtype for x in (*roots, *inside)), key=lambda dtype: dtype.bits)
        masks_bits = self._bit_masks and widest.name in ("float32", "float64")
        mask_type = dtype_of(f"int{widest.bits}") if masks_bits else widest
        reads = _with_wide_masks(self._reads(given, count, by_columns), mask_type)
        params = {number: Value(Type((), array.dtype)) for number, (array, _, _) in zip(given, reads)}

        def body(*_: Value) -> list[Value]:
            values = {
                number: param if param.dtype is terms[number].dtype else self._b.elementwise("ne", param, 0)
                for number, param in params.items()
            }
            for number in inside:
                term = terms[number]
                operands = [values.get(x) or self._scalars[x] for x in term.operands]
                bits = params.get(term.operands[0]) if masks_bits and self._chooses_zero(term) else None
                if bits and bits.dtype is mask_type and term.dtype is widest:
                    values[number] = self._masked(term, operands[1], bits)
                else:
                    values[number] = self._emit(term, operands)
            return [values.get(root) or self._scalars[root] for root in roots]

        groups = _by_dtype(roots, terms)
        pitch = _column_pitch(count) if by_columns else count
        outputs = [Value(Type((pitch * len(group),), dtype)) for dtype, group in groups.items()]
        places = {
            root: a.LanePlace(k, row * pitch, 1) if by_columns else a.LanePlace(k, row, len(group))
            for k, group in enumerate(groups.values())
            for row, root in enumerate(group)
        }
        inputs = list(dict.fromkeys(array for array, _, _ in reads))
        sources = tuple(a.LanePlace(inputs.index(array), first, step) for array, first, step in reads)
        attrs = a.Lanes(count, sources, tuple(places[root] for root in roots))
        self._b.add(
            Op(
                "lanes",
                tuple(inputs),
                tuple(outputs),
                attrs,
                (self._b.region(params.values(), body),),
                terms[roots[0]].span,
            )
        )
        self._stored |= {root: _Place(outputs[k], first, step) for root, (k, first, step) in places.items()}
        self._padded.update(roots if by_columns else ())

    def _reads(self, numbers: Sequence[int], count: int, by_columns: bool) -> list[_Place]:
        """Where a loop finds these terms. Those that it cannot read in place are copied. Padding repeats a lane."""
        lanes, found, copied = np.minimum(np.arange(count), (self._tracker.lanes or 1) - 1), {}, {}
        for number in numbers:
            term = self._terms[number]
            elements = (
                term.detail[lanes] if term.kind == "load" and number not in self._stored else element(number, lanes)
            )
            source, steps = int(term_of(elements[0])), np.diff(elements)
            is_stored = self._terms[source].kind == "array" or source in self._stored
            is_strided = (steps == steps[0]).all() and term_of(elements[-1]) == source
            if number in self._padded:
                found[number] = self._stored[number]
            elif not by_columns and is_stored and is_strided:
                array, first, step = self._place(source)
                found[number] = _Place(array, first + step * int(position_of(elements[0])), step * int(steps[0]))
            else:
                copied[number] = elements
        for dtype, group in _by_dtype(copied, self._terms).items():
            columns = self._assembled(np.concatenate([copied[number] for number in group]), dtype)
            found |= {number: _Place(columns, row * count) for row, number in enumerate(group)}
        return [found[number] for number in numbers]

    def _assembled(self, elements: Array, dtype: DType) -> Value:
        """An array of elements, by the cheapest means. Their terms with lanes must be stored already."""
        b, flat = self._b, elements.ravel()
        numbers, inverse = np.unique(term_of(flat), return_inverse=True)
        terms = [self._terms[number] for number in numbers]
        if all(term.kind == "literal" for term in terms):
            return Constant(np.array([term.detail.array for term in terms])[inverse].reshape(elements.shape), dtype)
        if len(terms) == 1 and terms[0].kind == "array" and is_whole(flat) and flat.size == terms[0].detail.type.size:
            return b.reshape(terms[0].detail, elements.shape)
        if all(term.is_scalar for term in terms) and flat.size <= 4 * len(terms) + current_machine().most_scalars:
            self.cost += flat.size
            scalars = [b.reshape(self._scalar(int(number)), (1,)) for number in term_of(flat)]
            return b.reshape(b.concatenate(scalars, 0), elements.shape)
        return b.reshape(self._gathered(flat), elements.shape)

    def _gathered(self, flat: Array) -> Value:
        """Joins the arrays in which these elements lie, and takes them from there."""
        b = self._b
        unique, inverse = np.unique(term_of(flat), return_inverse=True)
        numbers: list[int] = unique.tolist()
        scalars = {number for number in numbers if self._terms[number].is_scalar}
        if len(scalars) < len(numbers):
            # A scalar that a loop has stored lies in an array that is needed anyway.
            scalars.difference_update(self._stored)
        places = [
            _Place(b.reshape(self._scalar(number), (1,)), step=0) if number in scalars else self._place(number)
            for number in numbers
        ]
        parts = list(dict.fromkeys(array for array, _, _ in places))
        starts = dict(zip(parts, np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()))
        firsts, steps = np.array([(starts[array] + first, step) for array, first, step in places]).T
        positions = firsts[inverse] + steps[inverse] * position_of(flat)
        source = parts[0] if len(parts) == 1 else b.concatenate(parts, 0)
        if source.shape == flat.shape and (positions == np.arange(flat.size)).all():
            return source
        self.cost += flat.size / 2
        narrowest = dtype_of("int16") if fixed(source.shape[0]) < 1 << 15 else I32
        return b.take(source, [Constant(positions, narrowest)], a.Take(0, "inside"))


def _in_whole_vectors(count: int) -> int:
    width = current_machine().vector_lanes
    return math.ceil(count / width) * width


def _column_pitch(count: int) -> int:
    """An odd number of vectors: columns a power of two apart would evict each other from the cache."""
    width = current_machine().vector_lanes
    return count if count // width % 2 == 1 else count + width


def _with_wide_masks(reads: Sequence[_Place], dtype: DType) -> list[_Place]:
    """With each table of bools as one of -1 and 0, so that an integer has all its bits set or clear.

    A vector holds as many lanes as the narrowest type has room for, and a short loop cannot fill one of bools.
    """
    masks = dict.fromkeys(x for x, _, _ in reads if isinstance(x, Constant) and x.dtype.kind == "bool")
    wide: dict[Value, Value] = {
        mask: Constant(np.where(mask.array, -1, 0).astype(dtype.numpy), dtype) for mask in masks
    }
    return [place._replace(array=wide.get(place.array, place.array)) for place in reads]


def _in_first_order(numbers: Array) -> list[int]:
    unique, firsts = np.unique(numbers, return_index=True)
    return list(unique[np.argsort(firsts)].tolist())


def _by_dtype(numbers: Iterable[int], terms: Sequence[Term]) -> dict[DType, list[int]]:
    groups: dict[DType, list[int]] = {}
    for number in numbers:
        groups.setdefault(terms[number].dtype, []).append(number)
    return groups

"""Makes one procedure of a loop that a program repeats on many arrays, as an optimizer does for each leaf of a tree.

for i: new_a[i] = a[i] - rate * d_a[i]              procedure update(rate, a, d_a) -> (new_a):
for i: new_b[i] = b[i] - rate * d_b[i]      ->        for i: new_a[i] = a[i] - rate * d_a[i]
...                                                 update(rate, a, d_a, new_a); update(rate, b, d_b, new_b); ...

The compiler's time then follows the number of different loops, and not that of the leaves.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeGuard

from jaxtrans.ir import Dim, DType, dims
from jaxtrans.loops import nodes as n
from jaxtrans.loops.costs import work
from jaxtrans.loops.indices import variables_of
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Buffer, Statement, Variable
from jaxtrans.loops.traverse import Effects, Rewriter, accumulations, walk
from jaxtrans.loops.writer import Writer

_Storage: TypeAlias = Variable | Buffer
_PLAIN_STATEMENTS = (n.For, n.If, n.Let, n.Declare, n.Assign, n.Accumulate, n.Store)


def outline_repeats(procedure: n.Procedure, writer: Writer) -> tuple[n.Procedure, list[n.Procedure]]:
    """`procedure` with calls in the place of its repeated loops, and the procedures that they call."""
    candidates = {place: s for place, s in enumerate(procedure.body) if _can_stand_alone(s)}
    if len(candidates) < current_machine().least_outlined_repeats:
        return procedure, []
    placeholders = _Placeholders(writer)
    places_by_form: dict[Statement, list[int]] = defaultdict(list)
    mentioned: dict[int, list[_Storage]] = {}
    for place, loop in candidates.items():
        renaming = _Renaming(placeholders.at)
        places_by_form[renaming.statement(loop)].append(place)
        mentioned[place] = list(renaming.replacements)

    groups = [places for places in places_by_form.values() if len(places) >= current_machine().least_outlined_repeats]
    if 2 * sum(map(len, groups)) > len(candidates):
        # The rest go along, so that a backend need not optimize a function of very many parameters.
        groups = list(places_by_form.values())
    body, callees = list(procedure.body), []
    for places in groups:
        renaming = _Renaming(lambda storage, _: _copy_of(storage, writer))
        callee = _procedure_of(candidates[places[0]], renaming)
        callees.append(callee)
        for place in places:
            given = dict(zip(renaming.replacements.values(), mentioned[place]))
            body[place] = _call(callee, given)
    return replace(procedure, body=tuple(body)), callees


def _can_stand_alone(statement: Statement) -> TypeGuard[n.For]:
    """Whether it is a loop that changes nothing outside it but buffers, and needs no memory of its own."""
    if not isinstance(statement, n.For) or accumulations(statement):
        return False
    inner = list(walk(statement.body))
    declared = {s.variable for s in inner if isinstance(s, n.Declare)}
    assigned = {s.variable for s in inner if isinstance(s, n.Assign)}
    return assigned <= declared and all(isinstance(s, _PLAIN_STATEMENTS) for s in inner)


class _Renaming(Rewriter):
    """Replaces each variable and buffer by what `choose` gives for it and its place in the order of first mention."""

    def __init__(self, choose: Callable[[_Storage, int], _Storage]) -> None:
        self._choose = choose
        self.replacements: dict[_Storage, _Storage] = {}

    def _replacement(self, storage: _Storage) -> _Storage:
        if storage not in self.replacements:
            self.replacements[storage] = self._choose(storage, len(self.replacements))
        return self.replacements[storage]

    def variable(self, variable: Variable) -> Variable:
        replacement = self._replacement(variable)
        assert isinstance(replacement, Variable)
        return replacement

    def buffer(self, buffer: Buffer) -> Buffer:
        replacement = self._replacement(buffer)
        assert isinstance(replacement, Buffer)
        return replacement

    def index(self, index: Dim) -> Dim:
        return dims.substitute(index, {old: dims.variable(self.variable(old)) for old in variables_of(index)})


class _Placeholders:
    """One stand-in for each place and type, so that loops of the same form become equal."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._made: dict[tuple[int, DType, Dim | None], _Storage] = {}

    def at(self, storage: _Storage, place: int) -> _Storage:
        key = place, storage.dtype, storage.size if isinstance(storage, Buffer) else None
        if key not in self._made:
            self._made[key] = _copy_of(storage, self._writer)
        return self._made[key]


def _copy_of(storage: _Storage, writer: Writer) -> _Storage:
    if isinstance(storage, Buffer):
        return Buffer(storage.name, storage.dtype, storage.size)
    return writer.variable(storage.dtype, storage.role, storage.name)


def _procedure_of(loop: n.For, renaming: _Renaming) -> n.Procedure:
    body = renaming.block((loop,))
    written, mentioned = Effects.of(body).writes, renaming.replacements.values()
    inputs = tuple(storage for storage in mentioned if storage not in written)
    outputs = tuple(storage for storage in mentioned if storage in written and isinstance(storage, Buffer))
    name = f"compute_{outputs[0].name}"
    return n.Procedure(name, inputs, outputs, body, workspace_bytes=0, stack_bytes=0, work=work(body), can_fail=False)


def _call(callee: n.Procedure, given: dict[_Storage, _Storage]) -> n.Call:
    arguments: list[Variable | n.Pointer] = []
    for parameter in (*callee.inputs, *callee.outputs):
        storage = given[parameter]
        is_written = parameter in callee.outputs
        arguments.append(n.Pointer(storage, 0, is_written) if isinstance(storage, Buffer) else storage)
    return n.Call(callee, tuple(arguments), work=callee.work)

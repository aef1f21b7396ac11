"""What runs of ops have in common, and the one body that stands for them all."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtrans.ir import OPS, Constant, Function, Module, Op, Region, Type, Value, leaf_paths
from jaxtrans.ir import attrs as a
from jaxtrans.ir.equality import fingerprint
from jaxtrans.ir.nodes import Routine
from jaxtrans.ir.ops import PRODUCTS, REDUCTIONS, VIEWS
from jaxtrans.ir.types import I32
from jaxtrans.passes.structure.landmarks import landmarks
from jaxtrans.simplify.simplifier import Simplifier

_LAYOUT = VIEWS | {"convert", "stop_gradient", "dimension"}
_REDUCTIONS = frozenset(f"reduce_{name}" for name in REDUCTIONS)
# A product or a reduction is a whole loop nest in a language without arrays.
_NESTS = _REDUCTIONS | PRODUCTS | {"reduce_window"}
_NEST_WEIGHT = 10


@dataclass(frozen=True)
class Capabilities:
    """What a backend can take, and what it gains from."""

    supports: Callable[[Op[Any]], bool]
    least_ops: int = 0
    """A function or a loop has to spare this many ops."""

    @property
    def has_loops(self) -> bool:
        """Whether it takes a `repeat`, or else a `for` that reads and writes rows, which stands in for one."""
        counter, rows = Value(Type((), I32)), Value(Type((2,), I32))
        stand_ins: list[Op[Any]] = [
            Op("for", (counter, counter), (), a.For(), (Region((counter,), (), ()),)),
            Op("take", (rows, counter), (counter,), a.Take(0, "inside")),
            Op("put", (rows, counter, counter), (rows,), a.Put(0, "inside")),
        ]
        return self.supports(Op("repeat", (), (), a.Repeat(2, 0))) or all(map(self.supports, stand_ins))


@dataclass(frozen=True)
class Pattern:
    """Runs that have equal keys compute the same from their operands."""

    key: Hashable
    operands: list[Value]
    """One for each use of a value from outside, or of a constant."""
    defined: list[Value]


class Patterns:
    """Serves one module."""

    def __init__(self, module: Module, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.functions: dict[str, Function] = dict(module.functions)
        self.made: set[str] = set()
        """The keys of the functions that were recovered."""
        self.landmarks = set[Routine]() if capabilities.least_ops else landmarks(module)
        self.kept: set[str] = set()
        """The keys of their functions, which stay however small they are."""
        self.has_effects = any(OPS[op.name].has_effect for op in module.walk())
        self.leaves = {module.main.body.params[k] for k, path in leaf_paths(module.signature.arguments) if path[1:]}
        """The arguments that lie in trees."""
        self._forms: dict[Hashable, int] = {}
        self._names: dict[Value, str | None] = {}
        self._index = functools.cache(lambda number: Constant(number, I32))
        self.form = functools.cache(self._form)
        self.operands = functools.cache(self._operands)

    @contextlib.contextmanager
    def inside(self, op: Op[Any]) -> Iterator[None]:
        """The ops in its regions have its callers on their stacks too. There, those are no landmarks."""
        outer = self.landmarks
        self.landmarks = outer.difference(site.routine for site in op.span.stack) if op.span else outer
        yield
        self.landmarks = outer

    def _form(self, op: Op[Any], any_shape: bool = False) -> int:
        """Equal for ops that differ in their operands alone."""
        parts: list[Hashable] = [op.name]
        if any_shape:
            parts += [x.dtype for x in op.inputs + op.outputs]
            parts.append(None if is_whole_reduction(op) else repr(op.attrs))
            return self._forms.setdefault(tuple(parts), len(self._forms))
        parts += [x.type for x in op.uses + op.outputs]
        parts.append(repr(op.attrs) if op.attrs and _corner(op) is None else None)
        parts += [fingerprint(region, {}, dict(zip(region.captures, itertools.count()))) for region in op.regions]
        if op.name == "for":  # Only a loop with fixed bounds can be differentiated.
            parts += [x.array.item() for x in op.inputs[:2] if isinstance(x, Constant)]
        return self._forms.setdefault(tuple(parts), len(self._forms))

    def _operands(self, op: Op[Any]) -> tuple[Value, ...]:
        """The place of a slice or a padded part counts too, so that `xs[0]` and `xs[1]` are alike."""
        return (*op.uses, *map(self._index, _corner(op) or ()))

    def read(self, ops: Sequence[Op[Any]], any_shape: bool = False) -> Pattern:
        """The pattern of a run. Its wiring has for each use the number of the value within the run, or -1."""
        numbers: dict[Value, int] = {}
        operands, wiring = [], []
        for op in ops:
            for value in self.operands(op):
                wiring.append(numbers.get(value, -1))
                if wiring[-1] < 0:
                    operands.append(value)
            numbers.update(zip(op.outputs, itertools.count(len(numbers))))
        return Pattern((tuple(self.form(op, any_shape) for op in ops), tuple(wiring)), operands, list(numbers))

    def share_names(self, reads: Sequence[Pattern]) -> None:
        """Gives each value of these runs a name that suits them all."""
        for column in zip(*(read.defined for read in reads)):
            if len({value.name for value in column}) > 1:
                self._names.update(dict.fromkeys(column, common_name(column)))

    def body(
        self, ops: Sequence[Op[Any]], operands: Iterable[Value], params: Sequence[Value], results: Sequence[Value]
    ) -> Region:
        """A copy of `ops` on other operands. `results` are outputs of `ops`, or else stay as they are."""
        b, given, copies = Simplifier(), iter(operands), dict[Value, Value]()

        def build(*_: Value) -> list[Value]:
            for op in ops:
                b.span = op.span
                inputs = [copies[x] if x in copies else next(given) for x in self.operands(op)]
                for old, new in zip(op.outputs, _again(b, op, inputs)):
                    copies[old] = new
                    if new.name is None and b.producer(new):
                        new.name = self._names.get(old, old.name)
            return [copies.get(result, result) for result in results]

        return b.region(params, build)

    def size(self, ops: Iterable[Op[Any]], *, deep: bool = False) -> int:
        """Roughly the statements that they take; with `deep`, those of the recovered functions that they call too."""
        total = 0
        for op in ops:
            if self.capabilities.least_ops and op.name in _NESTS:
                total += _NEST_WEIGHT
            elif op.name not in _LAYOUT:
                total += 1
            is_opened = deep and op.name == "call" and op.attrs.function in self.made
            for region in [self.functions[op.attrs.function].body] if is_opened else op.regions:
                total += self.size(region.ops, deep=deep)
        return total


def is_whole_reduction(op: Op[Any]) -> bool:
    """Whether `op` reduces an array to a scalar, so that its axes follow from its operand."""
    return op.name in _REDUCTIONS and not op.output.shape


def common_name(values: Iterable[Value]) -> str | None:
    """What the names of corresponding values share: `w_0_bias` and `w_1_bias` give `w_bias`."""
    names = [value.name.split("_") for value in values if value.name]
    words = [first for first, *others in zip(*names) if all(x == first for x in others)]
    return "_".join(words) if words not in ([], ["d"]) else None


def last_uses(region: Region) -> dict[Value, int]:
    """The position of each value's last user; beyond the ops for a result."""
    found = {value: place for place, op in enumerate(region.ops) for value in op.uses}
    return found | dict.fromkeys(region.results, len(region.ops))


def _corner(op: Op[Any]) -> Sequence[int] | None:
    """Where a plain slice or a padded part starts. None for any other op."""
    if op.name not in ("slice", "pad") or not (op.inputs[0].type.is_static and op.output.type.is_static):
        return None
    if op.name == "slice":
        is_plain = all(stride == 1 for stride in op.attrs.strides)
        return op.attrs.starts if is_plain and all(isinstance(start, int) for start in op.attrs.starts) else None
    return None if any(op.attrs.interior) or min(op.attrs.low + op.attrs.high) < 0 else op.attrs.low


def _again(b: Simplifier, op: Op[Any], operands: Sequence[Value]) -> Sequence[Value]:
    """`op` on other operands. If its corner is no longer constant, it becomes an op with indices."""
    inputs, rest = operands[: len(op.inputs)], operands[len(op.inputs) :]
    if _corner(op) is not None and not all(isinstance(start, Constant) for start in rest):
        axes = tuple(range(len(rest)))
        if op.name == "slice":
            return [b.op("dynamic_slice", operands, op.output.type, a.DynamicSlice(axes, op.output.shape, "inside"))]
        (part, fill), whole = inputs, op.output.type
        return [
            b.op("update_slice", [b.broadcast(fill, whole.shape), part, *rest], whole, a.UpdateSlice(axes, "inside"))
        ]
    regions, given = [], iter(rest)
    for region in op.regions:
        regions.append(b.copy(region, captured=dict(zip(region.captures, given))))
    return b.emit(op.name, inputs, [output.type for output in op.outputs], op.attrs, regions)

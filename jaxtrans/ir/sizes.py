"""Finds the values of symbolic dimensions from the shapes of arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxtrans.errors import ArgumentError, UnsupportedError
from jaxtrans.ir import dims
from jaxtrans.ir.dims import Dim
from jaxtrans.ir.types import Type


@dataclass(frozen=True)
class Definition:
    """`name` is `(leaves[leaf].shape[axis] - offset) // scale`. `offset` holds only names that are defined earlier."""

    name: str
    leaf: int
    axis: int
    offset: Dim = 0
    scale: int = 1

    def formula(self, extent: Dim) -> Dim:
        """The variable, in terms of the length of its axis."""
        return (extent - self.offset) // self.scale


@dataclass(frozen=True)
class Constraint:
    """What the user promised about the sizes, as `text`: `difference` is zero, or else at least zero."""

    text: str
    difference: Dim
    is_equality: bool

    def is_broken_by(self, sizes: Mapping[str, int]) -> bool:
        """False if it is about other variables."""
        value = dims.substitute(self.difference, sizes)
        return isinstance(value, int) and (value != 0 if self.is_equality else value < 0)


def definitions(types: Sequence[Type], *, partial: bool = False) -> list[Definition]:
    """Where each variable in `types` comes from, in the order of computing them. `partial` skips undetermined ones."""
    axes = [
        (leaf, axis, dim)
        for leaf, type_ in enumerate(types)
        for axis, dim in enumerate(type_.shape)
        if isinstance(dim, dims.Symbolic)
    ]
    # A bare variable is its own best definition.
    axes.sort(key=lambda entry: not str(entry[2]).isidentifier())
    wanted = dict.fromkeys(name for _, _, dim in axes for name in dims.variables(dim))
    found: dict[str, Definition] = {}
    while len(found) < len(wanted):
        definition = next(filter(None, (_define(*entry, found) for entry in axes)), None)
        if definition is None and partial:
            break
        if definition is None:
            missing = ", ".join(name for name in wanted if name not in found)
            raise UnsupportedError(
                f"the arguments' shapes do not determine {missing}; "
                "each size must be linear in some dimension that has no other unknown, as in n or 2*n + 1"
            )
        found[definition.name] = definition
    return list(found.values())


def solve(
    types: Sequence[Type],
    shapes: Sequence[Sequence[int]],
    labels: Sequence[str] = (),
    constraints: Sequence[Constraint] = (),
) -> dict[str, int]:
    """The variables' values for which `types` have `shapes`. Errors call the arguments by their `labels`."""
    labels = labels or [f"argument {position}" for position in range(len(types))]

    def mismatch(leaf: int) -> str:
        return f"{labels[leaf]} has the shape {tuple(shapes[leaf])}, but the program takes {types[leaf]}"

    for leaf, (type_, shape) in enumerate(zip(types, shapes, strict=True)):
        if len(shape) != len(type_.shape):
            raise ArgumentError(mismatch(leaf))
    sizes: dict[str, int] = {}
    origins: dict[str, str] = {}
    for rule in definitions(types):
        size, rest = divmod(shapes[rule.leaf][rule.axis] - concrete(rule.offset, sizes), rule.scale)
        if rest or size < 1:
            raise ArgumentError(f"{mismatch(rule.leaf)}, where {rule.name} is a whole number of at least 1")
        sizes[rule.name] = size
        origins[rule.name] = f"{rule.name} = {size} from axis {rule.axis} of {labels[rule.leaf]}"
    for leaf, (type_, shape) in enumerate(zip(types, shapes)):
        for dim, extent in zip(type_.shape, shape):
            if concrete(dim, sizes) != extent:
                reasons = " and ".join(origins[name] for name in dims.variables(dim))
                raise ArgumentError(mismatch(leaf) + (f", and {reasons}" if reasons else ""))
    for constraint in constraints:
        if constraint.is_broken_by(sizes):
            reasons = " and ".join(origins[name] for name in dims.variables(constraint.difference))
            raise ArgumentError(f"the program was made for {constraint.text}, but {reasons}")
    return sizes


def concrete(dim: Dim, sizes: Mapping[str, int]) -> int:
    """The value of `dim`, all of whose variables are in `sizes`."""
    value = dim if isinstance(dim, int) else dims.substitute(dim, sizes)
    if not isinstance(value, int):
        raise UnsupportedError(f"the arguments' shapes do not determine the size {value}")
    return value


def _define(leaf: int, axis: int, dim: dims.Symbolic, known: Mapping[str, Definition]) -> Definition | None:
    unknown = [name for name in dims.variables(dim) if name not in known]
    if len(unknown) != 1:
        return None
    (name,) = unknown
    scale = dict(dim.terms).get((name,), 0)
    offset = dim - scale * dims.variable(name)
    return None if name in dims.variables(offset) else Definition(name, leaf, axis, offset, scale)

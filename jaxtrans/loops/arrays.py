"""The forms that an array has while a program is lowered. Each gives the element at an index, and none ever changes."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxtrans.ir import Dim, DType, Shape, Span, dims
from jaxtrans.ir.shapes import axis_groups
from jaxtrans.loops import nodes as n
from jaxtrans.loops.indices import Index, dot, pick, row_major
from jaxtrans.loops.machine import current_machine
from jaxtrans.loops.nodes import Buffer, Expression
from jaxtrans.loops.writer import Writer


def is_small(shape: Shape) -> bool:
    """Whether an array is best taken apart into scalars."""
    sizes = [size for size in shape if isinstance(size, int) and size < current_machine().vector_lanes]
    return len(sizes) == len(shape) and math.prod(sizes) <= current_machine().most_scalars


def every_index(shape: Shape) -> Iterator[Index]:
    """The indices of a static shape, in row-major order."""
    return itertools.product(*(range(size) for size in shape if isinstance(size, int)))


class Array(ABC):
    """An array."""

    # Roughly the operations that one element takes, and how deeply they nest.
    cost = 0
    depth = 0
    reads: frozenset[Buffer] = frozenset()
    spans: tuple[Span, ...] = ()

    def __init__(self, writer: Writer, shape: Shape, dtype: DType) -> None:
        self.writer, self.shape, self.dtype = writer, shape, dtype

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @abstractmethod
    def at(self, index: Index) -> Expression:
        """One element. The statements that it takes go to the open block."""

    def elements(self) -> list[Expression]:
        """Every element of a static shape."""
        return [self.at(index) for index in every_index(self.shape)]

    def view(self, shape: Shape, source: Callable[[Index], Index]) -> Array:
        """The array whose element i is this one's element `source(i)`, which must be affine."""
        return Computed(self.writer, shape, self.dtype, lambda index: self.at(source(index)), [self], 0)

    def broadcast(self, shape: Shape) -> Array:
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        return self.view(shape, lambda index: tuple(0 if m == 1 else i for i, m in zip(index[extra:], self.shape)))

    def transpose(self, axes: Sequence[int]) -> Array:
        if list(axes) == sorted(axes):
            return self
        inverse = [axes.index(axis) for axis in range(len(axes))]
        return self.view(pick(self.shape, axes), lambda index: pick(index, inverse))

    def window(self, starts: Index, shape: Shape) -> Array:
        """The part of this shape that begins at `starts`."""
        return self.view(shape, lambda index: tuple(i + start for i, start in zip(index, starts)))

    def reshape(self, shape: Shape) -> Array | None:
        """The same elements in another shape, if that takes neither a copy nor a division."""
        groups = axis_groups(self.shape, shape)
        if not all(self._can_merge(old) for old, _ in groups):
            return None

        def source(index: Index) -> Index:
            result: list[Dim] = [0] * len(self.shape)
            for old, new in groups:
                result[old[-1]] = dot(pick(index, new), row_major(pick(shape, new)))
            return tuple(result)

        return self.view(shape, source)

    def _can_merge(self, axes: Sequence[int]) -> bool:
        return len(axes) == 1

    def write_to(self, target: Array) -> None:
        """Stores every element in `target`."""
        assert isinstance(target, Stored)
        outer, self.writer.spans = self.writer.spans, self.spans or self.writer.spans
        each(self.writer, self.shape, lambda index: target.set(index, self.at(index)))
        self.writer.spans = outer

    def stored(self, name: str) -> Stored:
        """A contiguous copy in a new buffer."""
        target = Stored.allocate(self.writer, name, self.shape, self.dtype)
        self.write_to(target)
        return target

    def contiguous(self, name: str) -> Stored:
        """The array in row-major order in memory, copied only if it has to be."""
        return self.stored(name)

    def copied(self, name: str) -> Stored:
        """As `stored`, for a copy that should share the original's memory if that is free by then."""
        return self.stored(name)


class Uniform(Array):
    """One scalar everywhere."""

    def __init__(self, writer: Writer, shape: Shape, value: Expression) -> None:
        super().__init__(writer, shape, value.dtype)
        self.value = value

    def at(self, index: Index) -> Expression:
        return self.value

    def view(self, shape: Shape, source: Callable[[Index], Index]) -> Array:
        return Uniform(self.writer, shape, self.value)

    def _can_merge(self, axes: Sequence[int]) -> bool:
        return True


class Stored(Array):
    """A strided view of a buffer."""

    def __init__(self, writer: Writer, shape: Shape, buffer: Buffer, strides: Index | None = None, offset: Dim = 0):
        super().__init__(writer, shape, buffer.dtype)
        self.buffer, self.offset = buffer, offset
        self.strides = row_major(shape) if strides is None else strides
        self.reads = frozenset([buffer])

    @classmethod
    def allocate(cls, writer: Writer, name: str, shape: Shape, dtype: DType) -> Stored:
        return cls(writer, shape, writer.allocate(name, dtype, dims.product(shape)))

    @property
    def is_contiguous(self) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, row_major(self.shape)))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and dims.at_its_most(self.size) == self.buffer.size and self.is_contiguous

    def address(self, index: Index) -> Dim:
        return dot(index, self.strides) + self.offset

    def pointer(self, index: Index = (), is_written: bool = False) -> n.Pointer:
        """To the first element whose leading positions are `index`."""
        return n.Pointer(self.buffer, self.address(index), is_written)

    def at(self, index: Index) -> Expression:
        return self.writer.load(self.buffer, self.address(index))

    def set(self, index: Index, value: Expression, op: str | None = None) -> None:
        """Writes an element of a buffer that is being filled, or combines it by `op` with what is there."""
        offset = self.address(index)
        if op is not None:
            value = self.writer.apply(op, self.writer.let(n.Load(self.buffer, offset), "old"), value)
        self.writer.add(n.Store(self.buffer, offset, value))

    def view(self, shape: Shape, source: Callable[[Index], Index]) -> Stored:
        rank = len(shape)
        offset = self.address(source((0,) * rank))
        units = (tuple(int(axis == other) for other in range(rank)) for axis in range(rank))
        return Stored(self.writer, shape, self.buffer, tuple(self.address(source(u)) - offset for u in units), offset)

    def reshape(self, shape: Shape) -> Array | None:
        if self.is_contiguous:
            return Stored(self.writer, shape, self.buffer, None, self.offset)
        return super().reshape(shape)

    def _can_merge(self, axes: Sequence[int]) -> bool:
        return all(self.strides[a] == self.strides[b] * self.shape[b] for a, b in itertools.pairwise(axes))

    def write_to(self, target: Array) -> None:
        if isinstance(target, Stored) and self.is_whole and target.is_whole and not is_small(self.shape):
            self.writer.add(n.Copy(target.buffer, self.buffer))
        else:
            super().write_to(target)

    def contiguous(self, name: str) -> Stored:
        return self if self.is_contiguous else self.stored(name)

    def copied(self, name: str) -> Stored:
        if not self.is_whole:
            return self.stored(name)
        target = Stored.allocate(self.writer, name, self.shape, self.dtype)
        self.writer.add(n.Copy(target.buffer, self.buffer))
        return target


class Scalars(Array):
    """A few elements, each a scalar of its own. They go to memory only if something indexes them at run time."""

    def __init__(self, writer: Writer, shape: Shape, values: Sequence[Expression], name: str) -> None:
        super().__init__(writer, shape, values[0].dtype)
        self._values, self._name = values, name
        self._gap = writer.gap()
        self._spilled: Stored | None = None

    def at(self, index: Index) -> Expression:
        offset = dot(index, row_major(self.shape))
        if isinstance(offset, int) and 0 <= offset < len(self._values):
            return self._values[offset]
        return self.contiguous(self._name).at(index)

    def contiguous(self, name: str) -> Stored:
        if self._spilled is None:
            numbers = [value.bits for value in self._values if isinstance(value, n.Literal)]
            if len(numbers) == len(self._values):
                buffer = self.writer.constant(
                    self._name, self.dtype, np.frombuffer(b"".join(numbers), self.dtype.numpy)
                )
            else:
                buffer = Buffer(self._name, self.dtype, len(self._values))
                self._gap += [n.Allocate(buffer), *(n.Store(buffer, *entry) for entry in enumerate(self._values))]
            self._spilled = Stored(self.writer, self.shape, buffer)
        return self._spilled


class Computed(Array):
    """Elements that are worked out where they are used."""

    def __init__(
        self,
        writer: Writer,
        shape: Shape,
        dtype: DType,
        element: Callable[[Index], Expression],
        sources: Iterable[Array],
        cost: int = 1,
    ) -> None:
        super().__init__(writer, shape, dtype)
        self._element = element
        self._sources = list(dict.fromkeys(sources))
        self._own_cost = cost
        self._steps: frozenset[Computed] = frozenset([self]).union(
            *(source._steps for source in self._sources if isinstance(source, Computed))
        )
        self.cost = sum(step._own_cost for step in self._steps)
        self.depth = 1 + max((source.depth for source in self._sources), default=0)
        self.reads = frozenset().union(*(source.reads for source in self._sources))
        # For the variables that hold its elements.
        self.name: str | None = None
        self._role = writer.role

    def at(self, index: Index) -> Expression:
        return self.writer.remember((self, index), lambda: self._compute(index))

    def _compute(self, index: Index) -> Expression:
        outer_role, self.writer.role = self.writer.role, self._role
        value = self._element(index)
        self.writer.role = outer_role
        if self.name and self._own_cost and isinstance(value, n.Variable) and value.name is None:
            places = [str(i) for i, size in zip(index, self.shape) if size != 1] if is_small(self.shape) else []
            value.name = f"{self.name}_{''.join(places)}" if places and all(map(str.isdigit, places)) else self.name
        return value


def from_elements(writer: Writer, shape: Shape, values: Sequence[Expression], name: str) -> Array:
    """The array with these elements, in row-major order."""
    is_uniform = all(value == values[0] for value in values)
    return Uniform(writer, shape, values[0]) if is_uniform else Scalars(writer, shape, values, name)


def each(writer: Writer, shape: Shape, body: Callable[[Index], object], independent: bool = True) -> None:
    """Runs `body` at every index: written out for a small shape, else in loops."""
    if is_small(shape):
        for index in every_index(shape):
            body(index)
    else:
        writer.nest(shape, body, independent)


def reshaped(array: Array, shape: Shape, name: str) -> Array:
    """`array` in another shape, by way of memory if need be."""
    if shape == array.shape:
        return array
    if (view := array.reshape(shape)) is not None:
        return view
    if is_small(array.shape):
        return from_elements(array.writer, shape, array.elements(), name)
    return reshaped(array.contiguous(name), shape, name)

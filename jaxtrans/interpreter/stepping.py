"""Runs a module on actual arrays, with its branches and loops in Python, so that each op can be looked at."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrans.ir import Global, Module, Op, Region, Span, Value
from jaxtrans.ir.control import Loop, Operands, chosen_branch
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.interpretation import AbstractInterpreter

T = TypeVar("T")


class Place(NamedTuple):
    """When and where an op runs."""

    span: Span | None = None
    iterations: tuple[int, ...] = ()
    """One for each of the user's loops around it, from the outermost. A library's own loops do not count."""


class Stepper(AbstractInterpreter[T]):
    """A subclass says what goes with each array. Sizes must be fixed."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.place = Place()
        self._caller: Span | None = None

    @abstractmethod
    def array_of(self, x: T) -> Any:
        """The array that steers branches and loops."""

    @abstractmethod
    def row(self, x: T, number: int) -> T: ...

    @abstractmethod
    def stacked(self, rows: Sequence[T]) -> T: ...

    def iteration(self, region: Region, arguments: Sequence[T]) -> list[T]:
        """Runs the body or the test of a loop once."""
        return self.region(region, arguments)

    @contextlib.contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        outer, self.place = self.place, place
        yield
        self.place = outer

    def run_op(self, op: Op[Any]) -> None:
        span = op.span.as_called_from(self._caller) if op.span and self._caller else op.span
        with self._at(self.place._replace(span=span or self.place.span)):
            super().run_op(op)

    def call(self, op: Op[Any], inputs: Sequence[T]) -> Sequence[T]:
        outer, self._caller = self._caller, self.place.span
        outputs = super().call(op, inputs)
        self._caller = outer
        return outputs

    def cond(self, op: Op[None], index: T) -> list[T]:
        return self.region(chosen_branch(op, int(self.array_of(index))), ())

    def loop(self, loop: Loop, operands: Operands[T]) -> Sequence[T]:
        if loop.test:
            return self._while(loop, loop.test, operands.carries)
        return self._scan(loop, operands) if loop.is_scan else self._for(loop, operands)

    def _while(self, loop: Loop, test: Region, carries: Sequence[T]) -> Sequence[T]:
        numbers = itertools.count()
        while self.array_of(self.iteration(test, carries)[0]):
            carries = self._step(loop, next(numbers), carries)
        return carries

    def _for(self, loop: Loop, operands: Operands[T]) -> Sequence[T]:
        (start, stop), carries = map(self.array_of, operands.bounds), operands.carries
        numbers = range(int(start), int(stop))
        for number in reversed(numbers) if loop.is_reversed else numbers:
            carries = self._step(loop, number, [self.of_global(Global(np.asarray(number, start.dtype))), *carries])
        return carries

    def _scan(self, loop: Loop, operands: Operands[T]) -> Sequence[T]:
        numbers, carries = range(fixed(loop.op.attrs.length)), operands.carries
        if not numbers:
            empty = (np.zeros(tuple(map(fixed, y.shape)), y.dtype.numpy) for y in loop.op.outputs[loop.carry_count :])
            return [*carries, *(self.of_global(Global(array)) for array in empty)]
        new_rows = {}
        for number in reversed(numbers) if loop.is_reversed else numbers:
            results = self._step(loop, number, [*carries, *(self.row(x, number) for x in operands.stacks)])
            carries, new_rows[number] = results[: loop.carry_count], results[loop.carry_count :]
        return [*carries, *map(self.stacked, zip(*(new_rows[number] for number in numbers)))]

    def _step(self, loop: Loop, number: int, arguments: Sequence[T]) -> list[T]:
        span = self.place.span
        is_a_librarys = span is not None and span.is_in_library
        with self._at(
            self.place if is_a_librarys else self.place._replace(iterations=(*self.place.iterations, number))
        ):
            return self.iteration(loop.body, arguments)


class Arithmetic(Protocol):
    """One way to compute ops."""

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: dict[Value, Any]) -> list[Any]: ...


Lanes: TypeAlias = tuple[Any, ...]


class Lockstep(Stepper[Lanes]):
    """Several runs side by side, each with its own arithmetic. All take the branches and steps of the first."""

    def __init__(self, module: Module, arithmetics: Sequence[Arithmetic]) -> None:
        super().__init__(module)
        self.arithmetics = arithmetics

    def run(self, *arguments: Sequence[Any]) -> list[Lanes]:
        """It takes the arguments of each run."""
        return self.region(self.module.main.body, list(zip(*arguments)))

    def of_global(self, value: Global) -> Lanes:
        return (value.array,) * len(self.arithmetics)

    def array_of(self, x: Lanes) -> Any:
        return x[0]

    def row(self, x: Lanes, number: int) -> Lanes:
        return tuple(on_host(lane[number, ...]) for lane in x)

    def stacked(self, rows: Sequence[Lanes]) -> Lanes:
        return tuple(map(stacked, zip(*rows)))

    def plain(self, op: Op[Any], inputs: Sequence[Lanes]) -> list[Lanes]:
        return self.in_each_lane(
            op.regions, inputs, lambda lane, arrays, outer: self.arithmetics[lane].op(op, arrays, outer)
        )

    def in_each_lane(
        self, regions: Sequence[Region], inputs: Sequence[Lanes], run: Callable[..., list[Any]]
    ) -> list[Lanes]:
        """`run` gets the lane's number, its inputs, and its arrays for what the regions capture."""
        captured = [value for region in regions for value in region.captures]
        by_lane = [
            run(lane, [x[lane] for x in inputs], {value: self.values[value][lane] for value in captured})
            for lane in range(len(self.arithmetics))
        ]
        return [tuple(map(on_host, lanes)) for lanes in zip(*by_lane)]


def on_host(array: Any) -> Any:
    """A NumPy array, unless it holds keys."""
    return (
        array
        if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        else np.asarray(array)
    )


def stacked(arrays: Sequence[Any]) -> Any:
    return np.stack(arrays) if isinstance(arrays[0], np.ndarray) else jnp.stack(arrays)

"""Compares a derivative with differences of its function, in few runs however many arguments there are."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxtrans.precision.closeness import Arrays, is_finite, norm
from jaxtrans.precision.slopes import Block, Bounds, Slopes, units_of

_MOST_ELEMENTS_ONE_BY_ONE = 48
_MOST_GROUPS = 24
_SECONDS_FOR_SLOPES = 20.0
_NOISE = 1e-12


class Element(NamedTuple):
    """Of an argument."""

    argument: int
    position: tuple[int, ...]

    @property
    def in_slopes(self) -> Any:
        """The index of the slopes by it. The output's axes come first."""
        return (..., *self.position)


class SlopeCheck:
    def __init__(self, slopes: Slopes, blocks: Mapping[int, Block], arrays: Sequence[Any], rtol: float) -> None:
        self._slopes, self._blocks, self._arrays, self._rtol = slopes, blocks, arrays, rtol
        self._arguments = list(dict.fromkeys(block.argument for block in blocks.values()))
        self._rng = np.random.default_rng(0)
        self._bounds: dict[Element, list[Bounds]] = {}

    def wrong_element(self, results: Arrays) -> Element | None:
        """One by which a finite slope in `results` is not the function's, by more than `rtol` of its leaf."""
        if sum(self._arrays[k].size for k in self._arguments) <= _MOST_ELEMENTS_ONE_BY_ONE:
            return next(
                (element for element in self._elements(self._arguments) if self._is_wrong(results, element)), None
            )
        count = min(len(self._arguments), _MOST_GROUPS)
        for group in (self._arguments[start::count] for start in range(count) for _ in range(2)):
            directions = {k: self._direction(results, k) for k in group}
            if self._excess(results, directions) > self._rtol / 2:
                element = self._narrowed(results, directions)
                if self._is_wrong(results, element):
                    return element
        return None

    def corrected(self, results: Arrays, *, has_wrong_slopes: bool) -> Arrays:
        """`results` with the function's own slopes where they are wrong or not finite, as far as time allows."""
        corrected, deadline = list(results), time.monotonic() + _SECONDS_FOR_SLOPES
        for position, (output, argument) in self._blocks.items():
            if is_finite(results[position]) and not has_wrong_slopes:
                continue
            corrected[position] = leaf = np.array(results[position])
            for element in self._elements([argument]):
                index = element.in_slopes
                if not has_wrong_slopes and is_finite(leaf[index]):
                    continue
                if element not in self._bounds and time.monotonic() > deadline:
                    leaf[index] = np.nan
                    continue
                bounds = self._bounds_at(element)[output]
                is_wrong = ~np.isfinite(leaf[index]) | (bounds.excess(leaf[index]) > self._rtol / 10 * abs(leaf[index]))
                leaf[index] = np.where(is_wrong, np.where(_is_kink(bounds), np.nan, bounds.middle), leaf[index])
        return corrected

    def has_slope(self, spoiled: Sequence[Any]) -> bool | None:
        """Whether the function has one wherever these results are not finite. It looks at some of those elements."""
        verdicts = []
        for position, (output, argument) in self._blocks.items():
            places = np.argwhere(~np.isfinite(spoiled[position]))
            for place in map(tuple, self._rng.permutation(places)[:_MOST_ELEMENTS_ONE_BY_ONE]):
                split = len(place) - self._arrays[argument].ndim
                bounds = self._bounds_at(Element(argument, place[split:]))[output]
                verdicts.append(bool(np.isfinite(bounds.low[place[:split]]) and not _is_kink(bounds)[place[:split]]))
        return all(verdicts) if verdicts else None

    def _elements(self, arguments: Sequence[int]) -> list[Element]:
        return [Element(k, index) for k in arguments for index in np.ndindex(self._arrays[k].shape)]

    def _bounds_at(self, element: Element) -> list[Bounds]:
        if element not in self._bounds:
            self._bounds[element] = self._slopes.by_element(self._arrays, *element)
        return self._bounds[element]

    def _is_wrong(self, results: Arrays, element: Element) -> bool:
        for position, (output, argument) in self._blocks.items():
            if argument == element.argument:
                leaf, size = results[position], self._arrays[argument].size
                excess = self._bounds_at(element)[output].excess(leaf[element.in_slopes])
                # An element's share of the error that its leaf may have.
                if norm(excess) > self._rtol * norm(leaf) / size**0.5 + _NOISE:
                    return True
        return False

    def _direction(self, results: Arrays, argument: int) -> NDArray[Any]:
        """It leaves out the elements by which a slope is not finite."""
        x = self._arrays[argument]
        leaves = [results[k] for k, block in self._blocks.items() if block.argument == argument]
        is_known = np.all([np.isfinite(leaf).reshape(-1, *x.shape).all(0) for leaf in leaves if leaf.size], 0)
        return np.asarray(self._rng.choice([-1, -0.6, 0.6, 1], x.shape) * units_of(x) * is_known)

    def _excess(self, results: Arrays, directions: Mapping[int, NDArray[Any]]) -> float:
        """The largest error of an output's slope along these directions, relative to what its terms would add up to."""
        worst = 0.0
        for output, bounds in enumerate(self._slopes.along(self._arrays, directions)):
            own = {block.argument: results[k] for k, block in self._blocks.items() if block.output == output}
            terms = [
                (np.nan_to_num(own[k], posinf=0, neginf=0) * along).reshape(*bounds.low.shape, along.size)
                for k, along in directions.items()
            ]
            every = np.concatenate(terms, -1)
            worst = max(worst, norm(bounds.excess(every.sum(-1))) / (norm(every) + _NOISE))
        return worst

    def _narrowed(self, results: Arrays, directions: dict[int, NDArray[Any]]) -> Element:
        """Halves the elements that move, and keeps the half that is further off."""
        while len(directions) > 1:
            keys, middle = list(directions), len(directions) // 2
            halves = [{k: directions[k] for k in part} for part in (keys[:middle], keys[middle:])]
            directions = max(halves, key=lambda half: self._excess(results, half))
        ((argument, direction),) = directions.items()
        while len(moving := np.flatnonzero(direction)) > 1:
            is_early = np.arange(direction.size).reshape(direction.shape) < moving[len(moving) // 2]
            direction = max(
                direction * is_early, direction * ~is_early, key=lambda half: self._excess(results, {argument: half})
            )
        return Element(argument, tuple(map(int, np.unravel_index(abs(direction).argmax(), direction.shape))))


def _is_kink(bounds: Bounds) -> NDArray[Any]:
    return np.asarray(bounds.high - bounds.low > 0.05 * abs(bounds.middle) + 1e-4)

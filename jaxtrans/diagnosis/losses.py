"""Finds the op at which a result loses its digits or its range, by running the program beside a more precise one.

That is the op that magnifies a relative error most. Later ops only hand the error on.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxtrans.diagnosis.finding import Fault, fault_at
from jaxtrans.interpreter.evaluate import Evaluator
from jaxtrans.interpreter.stepping import Lanes, Lockstep
from jaxtrans.ir import OPS, Op, Region
from jaxtrans.ir.meaning.axes import batch_of_matrices
from jaxtrans.ir.ops import rounds
from jaxtrans.precision.closeness import as_double, is_float
from jaxtrans.precision.truth import Truth

_NOTABLE = 30
"""The least factor by which an op has to magnify an error to be its cause."""
_DECISIVE = 1000
_OUTLIERS = 0.01
"""In a large array, some elements are near zero by chance."""


class _Found(Exception):
    """Ends the run."""


def find_loss(truth: Truth, is_suspect: Callable[[Op[Any]], bool]) -> Fault | None:
    """Among the suspects, the first op that loses most of its digits, or else the one that loses most."""
    search = _LossSearch(truth, is_suspect)
    with contextlib.suppress(_Found):
        search.run(truth.arrays, truth.arrays)
    return search.worst


class _LossSearch(Lockstep):
    def __init__(self, truth: Truth, is_suspect: Callable[[Op[Any]], bool]) -> None:
        plain = Evaluator(truth.module, zip(truth.module.main.body.params, truth.arrays))
        super().__init__(truth.module, [plain, truth.arithmetic()])
        self._is_suspect, self._seen = is_suspect, set[Region]()
        self._compiled = functools.cache(self._compile)
        self.worst: Fault | None = None
        self._growth = 0.0

    def plain(self, op: Op[Any], inputs: Sequence[Lanes]) -> list[Lanes]:
        outputs = super().plain(op, inputs)
        for output in outputs if rounds(op) and self._is_suspect(op) else ():
            if is_float(output[0]) and output[0].size:
                self._look_at(op, inputs, output)
        return outputs

    def iteration(self, region: Region, arguments: Sequence[Lanes]) -> list[Lanes]:
        """After its first time, a region runs compiled, and is looked into only if the errors jump."""
        if region in self._seen and all(isinstance(each, Evaluator) for each in self.arithmetics):
            results = self.in_each_lane(
                [region], arguments, lambda lane, xs, outer: self._compiled(region, lane)(xs, list(outer.values()))
            )
            is_first_error = self.worst is None and any(_errors(y).any() for y in results if is_float(y[0]))
            if not is_first_error and _largest_error(results) <= _NOTABLE * _largest_error(arguments):
                return results
        self._seen.add(region)
        return self.region(region, arguments)

    def _compile(self, region: Region, lane: int) -> Callable[..., list[Any]]:
        evaluator = self.arithmetics[lane]
        assert isinstance(evaluator, Evaluator)
        return jax.jit(lambda args, outer: evaluator.region(region, args, dict(zip(region.captures, outer))))

    def _look_at(self, op: Op[Any], inputs: Sequence[Lanes], output: Lanes) -> None:
        (got, true), limits = output, jnp.finfo(output[0].dtype)
        given = [_errors(x) for x in inputs if is_float(x[0])]
        before = [x if OPS[op.name].elementwise else _typical(x) for x in given]
        growths = _errors(output) / np.max(np.broadcast_arrays(*before, float(limits.eps)), 0)
        sizes = np.asarray(abs(true))
        is_lost = (sizes < float(limits.tiny)) | (sizes > float(limits.max))
        out_of_range = np.where(is_lost, growths, 0)
        growth = max(_typical(growths), out_of_range.max())
        if growth <= self._growth:
            return
        candidates = out_of_range if out_of_range.max() == growth else growths
        index = tuple(map(int, np.unravel_index(candidates.argmax(), got.shape)))
        if growth < _NOTABLE:
            kind = "rounding"
        elif sizes[index] > float(limits.max) or (0 < sizes[index] < float(limits.tiny)):
            kind = "overflow" if sizes[index] > 1 else "underflow"
        else:
            kind = "ill-conditioned" if OPS[op.name].axes is batch_of_matrices else "cancellation"
        shown = true[index].context.nstr(true[index], 7) if true.dtype == object else f"{true[index]:.7g}"
        self._growth = growth
        self.worst = fault_at(op, [x[0] for x in inputs], got, self.place, index, kind=kind, true_value=shown)
        if growth >= _DECISIVE:
            raise _Found


def _errors(x: Lanes) -> NDArray[Any]:
    """Relative to the larger of the two numbers, so at most 1. It is 0 where both are NaN."""
    got, true = as_double(x[0]), x[1]
    is_zero = np.asarray(true == 0)
    ratios = (
        np.asarray(got.astype(object) / np.where(is_zero, 1, true)).astype(float)
        if true.dtype == object
        else got / as_double(true)
    )
    errors = np.where(is_zero, got != 0, np.fmin(abs(ratios - 1), 1))
    return np.where((got == true) | ((got != got) & (true != true)), 0.0, errors)


def _typical(errors: NDArray[Any]) -> float:
    """The largest, but for outliers."""
    return float(np.quantile(errors, 1 - _OUTLIERS, method="higher")) if errors.size else 0


def _largest_error(values: Sequence[Lanes]) -> float:
    floats = [x for x in values if is_float(x[0])]
    return max((max(_errors(x).max(initial=0), float(jnp.finfo(x[0].dtype).eps)) for x in floats), default=0)

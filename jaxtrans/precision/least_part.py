"""Finds the least part of a program that has to be in float64 for its examples to come out right.

The parts are the expressions of the source, each with its derivatives. One compiled program computes every op both
ways, and a flag for each part chooses. From all parts, the costliest are left out while the results stay right.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxtrans.interpreter.stepping import on_host
from jaxtrans.ir import Op, Span, Value
from jaxtrans.ir.dims import fixed
from jaxtrans.passes.widening import can_be_widened, own_ops, widened
from jaxtrans.precision.bounded import BoundedEvaluator
from jaxtrans.precision.closeness import Arrays, as_double, norm, relative_errors, rounded_like
from jaxtrans.precision.compiling import jit_for
from jaxtrans.precision.truth import Source, Truth
from jaxtrans.precision.wide import WideEvaluator, as_declared, as_widest

Part: TypeAlias = tuple[Span, ...]
"""An expression, with the calls that lead to it."""

_NEARBY_ULPS = (5, 12)
_SENSITIVITIES = 32
"""Two nearby examples may both move an element of a long sum very little by chance."""
_OUTLIERS = 0.01
"""The share of a leaf's elements that may be off by more than their own size allows."""


def part_of(op: Op[Any]) -> Part:
    return op.span.calls if op.span else ()


def is_narrow(op: Op[Any]) -> bool:
    """Whether float64 would give it more digits."""
    return can_be_widened(op) and any(y.dtype is not y.dtype.widest for y in op.outputs)


class LeastPart:
    """The module of `truth` must have its calls inlined."""

    def __init__(self, truth: Truth) -> None:
        self._truth, module = truth, truth.module
        self._sizes = Counter[Part]()
        for op in filter(is_narrow, own_ops(module.main.body)):
            self._sizes[part_of(op)] += sum(fixed(x.type.size) for x in (*op.inputs, *op.outputs))
        self.parts = [part for part, _ in self._sizes.most_common()]

        def run(arrays: Sequence[Any], flags: Any) -> list[Any]:
            return _Mixed(truth, arrays, dict(zip(self.parts, flags))).results()

        self._mixed = jit_for(module)(run)
        # An example may be exact by luck, as one of whole numbers is.
        nearby = [self._as_declared(truth.nearby_arguments(ulps, seed)) for seed, ulps in enumerate(_NEARBY_ULPS)]
        self._examples = [(truth.arrays, truth.results), *((arrays, truth.at(arrays)) for arrays in nearby)]

    def size(self, parts: Collection[Part]) -> int:
        """The number of elements that their ops read and write."""
        return sum(self._sizes[part] for part in parts)

    def is_enough(self, parts: Collection[Part], rtol: float) -> bool:
        """Of the nearby examples one will do, since rounding may take the other across a kink."""
        flags = np.array([part in parts for part in self.parts], bool)
        verdicts = (self._is_right(self._mixed(arrays, flags), true, rtol) for arrays, true in self._examples)
        return next(verdicts) and any(verdicts)

    def is_right_as_it_is(self, rtol: float) -> bool:
        """Even where float64 is not, as a loop is that counts to 1 in steps of 0.1."""
        truth = self._truth
        results = self._mixed(truth.arrays, np.zeros(len(self.parts), bool))
        is_known = truth.source is not Source.NOISY_FLOAT64
        return is_known and self._is_right(results, truth.results, rtol, allows_for_noise=False)

    def is_float64_enough(self, rtol: float) -> bool:
        """Where the true results are not known, its noise counts, which is about ten times its error."""
        truth = self._truth
        if truth.source is Source.NOISY_FLOAT64:
            return all(truth.are_within(10 * rtol))
        return self._is_right(truth.in_float64, truth.results, rtol, allows_for_noise=False)

    def least(self, rtol: float) -> set[Part]:
        """All parts, if no fewer will do."""
        kept, pending = set(self.parts), [self.parts]
        while pending:
            group = pending.pop()
            if self.is_enough(kept.difference(group), rtol):
                kept.difference_update(group)
            elif len(group) > 1:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        return kept

    def holds_once_built(self, parts: Collection[Part], rtol: float) -> bool:
        """Whether the program that `widened` makes of them is right."""
        truth = self._truth
        module = widened(truth.module, lambda op: part_of(op) in parts, truth.literals)
        run = jit_for(module)(lambda arrays: BoundedEvaluator(module, arrays, truth.loop_limit, None).results())
        return self._is_right(run(truth.arrays), truth.results, rtol)

    def _as_declared(self, arrays: Sequence[Any]) -> list[Any]:
        return list(map(on_host, as_declared(self._truth.module.main.body.params, arrays)))

    def _is_right(self, results: Sequence[Any], true: Arrays, rtol: float, *, allows_for_noise: bool = True) -> bool:
        """By the norm of each leaf, and also element by element, as far as the arguments' last digits allow."""
        got = list(map(on_host, as_declared(self._truth.module.main.body.results, results)))
        best = rounded_like(true, got)
        for position, error in enumerate(relative_errors(got, best)):
            if error == 0:
                continue
            allowed = max(rtol, float(jnp.finfo(got[position].dtype).eps))
            noise = 2 * self._truth.noise[position] if allows_for_noise else np.zeros(())
            own, nearby = best[position], [others[position] for _, others in self._examples]
            sensitivity = np.max(abs(np.array(nearby) - own), 0)
            room = (
                allowed * abs(own) + np.fmin(_SENSITIVITIES * sensitivity, allowed * norm(own) / own.size**0.5) + noise
            )
            outliers = np.count_nonzero(abs(as_double(got[position]) - own) > room)
            if error > allowed + norm(noise) / (norm(own) or 1) or outliers > _OUTLIERS * own.size:
                return False
        return True


class _Mixed(WideEvaluator):
    """Rounds the operands and the results of each op whose flag is not set."""

    def __init__(self, truth: Truth, arrays: Sequence[Any], flags: Mapping[Part, Any]) -> None:
        super().__init__(truth.module, arrays, truth.loop_limit, truth.literals)
        self._flags = flags
        self._narrow = BoundedEvaluator(truth.module, arrays, truth.loop_limit, None)
        self._wide = WideEvaluator(truth.module, arrays, truth.loop_limit, truth.literals)

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        if not is_narrow(op):
            return super().op(op, inputs, outer)
        captured = [value for region in op.regions for value in region.captures]
        rounded = dict(zip(captured, as_declared(captured, [outer[value] for value in captured])))
        narrow = as_widest(op.outputs, self._narrow.op(op, as_declared(op.inputs, inputs), rounded))
        is_wide, pairs = self._flags[part_of(op)], zip(self._wide.op(op, inputs, outer), narrow)
        return [jnp.where(is_wide, x, y) if jnp.issubdtype(x.dtype, np.number) else y for x, y in pairs]

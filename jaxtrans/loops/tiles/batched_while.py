"""Recognizes a vmapped while loop. An item that has ended keeps its values, so a tile need only wait for its own.

while any(running(x)):
    x = where(running(x), step(x), x)
"""

from typing import Any

from jaxtrans.ir import Constant, Op, Region, Value


def is_batched_test(loop: Op[Any], reduction: Op[Any]) -> bool:
    """Whether `reduction` is the `any` of such a loop."""
    if loop.name != "while" or reduction.name != "reduce_or":
        return False
    test, body = loop.regions
    if test.results != reduction.outputs or any(reduction.output in op.uses for op in test.ops):
        return False
    comparison = _Comparison(test, body, running=reduction.inputs[0])
    return all(map(comparison.is_kept_once_ended, body.params, body.results))


class _Comparison:
    def __init__(self, test: Region, body: Region, running: Value) -> None:
        self._running = running
        self._makers = {y: op for op in test.ops + body.ops for y in op.outputs}
        self._twins = dict(zip(test.params, body.params))
        """For a value of the test, the one of the body that is computed in the same way."""

    def is_kept_once_ended(self, old: Value, new: Value) -> bool:
        choice = self._makers.get(new)
        if not choice or choice.name != "where" or choice.inputs[2] is not old:
            return new is old
        mask = choice.inputs[0]
        while not self._are_twins(self._running, mask):
            view = self._makers.get(mask)
            if not view or view.name not in ("reshape", "broadcast"):
                return False
            mask = view.inputs[0]
        return True

    def _are_twins(self, in_test: Value, in_body: Value) -> bool:
        if isinstance(in_test, Constant) and isinstance(in_body, Constant):
            return in_test.type == in_body.type and in_test.array.tobytes() == in_body.array.tobytes()
        if in_test not in self._twins and self._are_computed_alike(in_test, in_body):
            self._twins[in_test] = in_body
        return self._twins.get(in_test, in_test) is in_body

    def _are_computed_alike(self, in_test: Value, in_body: Value) -> bool:
        first, second = self._makers.get(in_test), self._makers.get(in_body)
        if not first or not second or first.regions or in_test.type != in_body.type:
            return False
        return (
            (first.name, first.attrs, len(first.inputs)) == (second.name, second.attrs, len(second.inputs))
            and first.outputs.index(in_test) == second.outputs.index(in_body)
            and all(map(self._are_twins, first.inputs, second.inputs))
        )

"""The view of loops, and the abstract interpreter that stands on it."""

import numpy as np
from jax import lax
from support.modules import module_of

from jaxtrans.ir.control import as_loop
from jaxtrans.ir.interpretation import AbstractInterpreter
from jaxtrans.ir.work import work

X = np.ones(4, np.float32)


def loops(x, y, z):
    x, y = lax.fori_loop(2, 7, lambda i, pair: (pair[1] * i, pair[0]), (x, y))
    x = lax.while_loop(lambda x: x[0] < 9, lambda x: x * 2, x)
    total, doubled = lax.scan(lambda total, row: (total + row, row * 2), y[0], z, reverse=True)
    return x, total, doubled


class Arguments(AbstractInterpreter):
    """The arguments that may reach each value."""

    def of_global(self, value):
        return frozenset()

    def plain(self, op, inputs):
        return [frozenset().union(*inputs)] * len(op.outputs)

    def cond(self, op, index):
        return [index.union(*column) for column in zip(*(self.region(branch, ()) for branch in op.regions))]

    def loop(self, loop, operands):
        carries = list(operands.carries)
        while True:
            step = self.step(loop, frozenset(), carries, operands.stacks)
            if carries == (joined := list(map(frozenset.union, carries, step.carries))):
                return [*carries, *step.rows]
            carries = joined


def test_each_kind_of_loop_has_its_parts():
    counted, tested, scanned = filter(None, map(as_loop, module_of(loops, X, X, X).walk()))
    assert [(loop.trips, loop.is_reversed) for loop in (counted, tested, scanned)] == [
        (5, False),
        (None, False),
        (4, True),
    ]
    for loop in counted, tested, scanned:
        assert len(loop.carries) == loop.carry_count
        assert all(len({value.type for value in carry}) == 1 for carry in loop.carries)
    assert counted.carries[1].next is counted.carries[0].parameter
    assert work(counted.op) == 5 * sum(map(work, counted.body.ops)) > 0


def test_a_domain_is_followed_through_loops():
    module = module_of(loops, X, X, X)
    results = Arguments(module).region(module.main.body, [frozenset(name) for name in "xyz"])
    assert ["".join(sorted(each)) for each in results] == ["xy", "xyz", "z"]

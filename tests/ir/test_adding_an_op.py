"""An op that is only defined, as the manual shows it, is tiled, gives a pattern and passes masks on."""

import numpy as np
import pytest

from jaxtrans.ir import OPS, Builder, Constant, Function, Module, Parameter, Signature, Type, Value, attrs, ops
from jaxtrans.ir.meaning import axes, costs, type_rules
from jaxtrans.ir.types import F32
from jaxtrans.loops import Target
from jaxtrans.loops.tiles import Scheduler
from jaxtrans.passes.stabilize import stabilize
from jaxtrans.sparse.dependence import dependences


@pytest.fixture(autouse=True)
def define_difference(monkeypatch):
    facts = {"type_rule": type_rules.like_first_input, "axes": axes.all_but_its_axis, "cost": costs.per_input(1)}
    monkeypatch.setitem(OPS, "difference", ops.OpKind(attrs.Axis, 1, algebra=ops.Algebra.LINEAR, **facts))


def difference(b, x):
    return b.op("difference", [x], x.type, attrs.Axis(1))


def module_of(build, shape):
    b = Builder()
    body = b.region([Value(Type(shape, F32))], lambda x: [build(b, x)])
    return Module(Function("f", body), Signature((Parameter("x", 0),), 0))


def test_it_shares_a_tile_with_its_neighbours():
    def build(b, x):
        wide = b.op("dot", [x, Constant(np.ones((8, 512)), F32)], Type((8192, 512), F32), attrs.Dot((1,), (0,)))
        return b.op("dot", [difference(b, wide), Constant(np.ones((512, 8)), F32)], x.type, attrs.Dot((1,), (0,)))

    scheduler = Scheduler(Target())
    scheduler.in_tiles(module_of(build, (8192, 8)))
    assert scheduler.schedule[0].ops == ("dot", "difference", "dot")


def test_its_pattern_keeps_rows_apart():
    pattern = dependences(module_of(difference, (3, 4)), 0).toarray()
    np.testing.assert_array_equal(pattern, np.kron(np.eye(3), np.ones((4, 4))) != 0)


def test_a_mask_on_whole_rows_passes_through_it():
    def build(b, x):
        masked = b.elementwise("where", b.elementwise("gt", b.slice_axis(x, 1, 0, 1), 0), x, 0)
        return b.elementwise("mul", difference(b, masked), b.elementwise("sqrt", x))

    _, (rewrite,) = stabilize(module_of(build, (3, 4)))
    assert rewrite.kind == "mask"

"""What the table says of each op is what the interpreter does."""

import dataclasses
import functools

import numpy as np
import pytest
from support.sample_ops import FUNCTIONS, samples

from jaxtrans.ir import OPS, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.meaning import axes, type_rules
from jaxtrans.ir.ops import Algebra, OpKind, algebra_of, data_positions, index_inputs
from jaxtrans.ir.shapes import replaced
from jaxtrans.ir.work import work

JOINS = {
    "reduce_sum": np.add,
    "reduce_prod": np.multiply,
    "reduce_max": np.maximum,
    "reduce_min": np.minimum,
    "reduce_and": np.bitwise_and,
    "reduce_or": np.bitwise_or,
    "reduce_xor": np.bitwise_xor,
}
TILED_IN_RANDOM_NETWORKS = {"copy", "convolve", "correlate", "depthwise", "packed_dot", "widening_dot", "winograd"}
NEUTRAL = {"reduce_sum": 0, "reduce_max": -np.inf}
each_function = pytest.mark.parametrize("function", FUNCTIONS)


@functools.cache
def sampled(function):
    return samples(function, seed=FUNCTIONS.index(function))


def assert_same(got, want, op):
    for own, other in zip(got, want, strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-4, atol=1e-4, err_msg=f"{op.name} {op.attrs}")


def test_an_op_cannot_be_defined_without_its_facts():
    with pytest.raises(TypeError, match=r"type_rule.*axes.*algebra.*cost"):
        OpKind()


def test_every_claim_has_a_sample():
    """Elementwise ops share one rule for their axes. Only jaxtrans's own rewrites make those that are missing."""
    seen = {sample.op.name for function in FUNCTIONS for sample in sampled(function)}
    with_axes = {name for name, kind in OPS.items() if kind.axes is not axes.none and not kind.elementwise}
    with_algebra = {name for name, kind in OPS.items() if kind.algebra not in (Algebra.GENERAL, Algebra.IDENTITY)}
    assert (with_axes | with_algebra) - seen == {"empty", "geqp3", *TILED_IN_RANDOM_NETWORKS}


@each_function
def test_type_rules_take_the_true_types_and_no_others(function):
    for op, *_ in sampled(function):
        rule = OPS[op.name].type_rule
        assert rule(op) and work(op) >= 0, op.name
        if rule is not type_rules.declared_elsewhere and op.name != "broadcast":
            first, *others = op.outputs
            wrong = dataclasses.replace(op, outputs=(Value(Type((7, 7, *first.shape), first.dtype)), *others))
            assert not fits(rule, wrong), op.name


def fits(rule, op):
    try:
        return rule(op)
    except ValueError:
        return False


def half(array, axis, number):
    return array if axis is None else np.split(array, 2, axis)[number]


def on_halves(op, axis):
    """The op for half of its arrays along `axis`."""

    def halved(values, places):
        types = [
            x.type if k is None else Type(replaced(x.shape, k, x.shape[k] // 2), x.dtype)
            for x, k in zip(values, places)
        ]
        return tuple(map(Value, types))

    inputs, attrs = halved(op.inputs, axis.inputs), op.attrs
    if isinstance(attrs, a.Slice):
        (k,) = axis.inputs
        attrs = dataclasses.replace(attrs, stops=replaced(attrs.stops, k, inputs[0].shape[k]))
    return dataclasses.replace(op, inputs=inputs, outputs=halved(op.outputs, axis.outputs), attrs=attrs)


@each_function
def test_an_op_can_be_cut_along_each_of_its_axes(function):
    count = 0
    for sample in sampled(function):
        op = sample.op
        for axis in OPS[op.name].axes(op):
            lengths = [x.shape[k] for x, k in zip(op.inputs + op.outputs, axis.inputs + axis.outputs) if k is not None]
            if axis.shift is not None or any(length % 2 for length in lengths):
                continue
            inputs = list(sample.inputs)
            if op.name == "put" and axis.reduction:
                inputs[0] = np.full_like(inputs[0], NEUTRAL[axis.reduction])
            halves = [[half(x, k, number) for x, k in zip(inputs, axis.inputs)] for number in range(2)]
            parts = zip(*(sample.run(each, on_halves(op, axis)) for each in halves))
            joined = [
                JOINS[axis.reduction](*pair) if axis.reduction else np.concatenate(pair, k)
                for pair, k in zip(parts, axis.outputs)
            ]
            assert_same(joined, sample.run(inputs), op)
            count += 1
    assert count > 5


def test_a_slice_that_shortens_an_axis_says_where_it_starts():
    (sample,) = (each for each in sampled(FUNCTIONS[1]) if each.op.name == "slice" and each.op.attrs.starts[0])
    assert [(axis.inputs, axis.shift) for axis in OPS["slice"].axes(sample.op)] == [((0,), 1), ((1,), None)]


def with_other_data(sample, positions, seed):
    rng, inputs = np.random.default_rng(seed), list(sample.inputs)
    for position in positions:
        inputs[position] = rng.normal(size=inputs[position].shape).astype(inputs[position].dtype)
    return inputs


def assert_linear(sample, positions):
    first, second = (with_other_data(sample, positions, seed) for seed in range(2))
    mixed = [2 * x + y if position in positions else x for position, (x, y) in enumerate(zip(first, second))]
    want = [2 * x + y for x, y in zip(sample.run(first), sample.run(second))]
    assert_same(sample.run(mixed), want, sample.op)


@each_function
def test_algebra_and_indices(function):
    for sample in sampled(function):
        op, positions, algebra = sample.op, data_positions(sample.op), algebra_of(sample.op)
        assert not any(x.dtype.is_inexact for x in index_inputs(op))
        if not all(op.inputs[position].dtype.is_inexact for position in positions):
            continue
        if algebra is Algebra.IDENTITY:
            assert_same(sample.run(sample.inputs), sample.inputs, op)
        elif algebra in (Algebra.VIEW, Algebra.MOVE):
            inputs = with_other_data(sample, positions, 0)
            (output,), data = sample.run(inputs), np.concatenate([inputs[position].ravel() for position in positions])
            assert np.isin(output, data).all(), op.name
        elif algebra is Algebra.LINEAR:
            assert_linear(sample, positions)
        elif algebra is Algebra.BILINEAR:
            assert_linear(sample, [0])
            assert_linear(sample, [1])

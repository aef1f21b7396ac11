"""The reference evaluator, on hand-built IR with results worked out by NumPy."""

import jax
import numpy as np
import pytest

from jaxtrans.errors import ProgramError
from jaxtrans.interpreter.evaluate import _CONTROL, evaluate, evaluate_region
from jaxtrans.interpreter.semantics import RULES
from jaxtrans.ir import OPS, Builder, Constant, Function, Module, Parameter, Signature, Type, Value, dims, dtype_of
from jaxtrans.ir import attrs as a
from jaxtrans.ir.ops import LOOP_LAYER_OPS
from jaxtrans.ir.types import F32, I32

ROW = np.float32([10, 20, 30, 40])
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
WINDOW = a.Window((2,), (2,), ((0, 0),), (1,), (1,))
SCALAR = Type((), F32)


def type_of(array):
    return Type(np.shape(array), dtype_of(np.asarray(array).dtype))


def module_of(types, build):
    builder = Builder()
    body = builder.region(map(Value, types), lambda *params: build(builder, *params))
    parameters = tuple(Parameter(f"p{i}", i) for i in range(len(types)))
    return Module(Function("f", body), Signature(parameters, tuple(range(len(body.results)))))


def agrees(module, args, want):
    for run in (evaluate, jax.jit(evaluate, static_argnums=0)):
        for got, expected in zip(run(module, *args), want, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def test_every_op_has_a_rule():
    # `evaluate` takes maps and their collectives apart first.
    taken_apart = {
        name for name, kind in OPS.items() if kind.attrs and issubclass(kind.attrs, (a.ShardMap, a.Collective))
    }
    needs_ranks = {name for name in OPS if name.startswith("mpi_")}
    made_for_backends = {"repeat", *LOOP_LAYER_OPS}
    assert RULES.keys() | _CONTROL.keys() == OPS.keys() - taken_apart - needs_ranks - made_for_backends


i32, f32 = np.int32, np.float32
CASES = [
    ("add", None, [GRID, ROW[:3]], GRID + ROW[:3]),
    ("where", None, [np.array([[True], [False]]), GRID, f32(7)], f32([[0, 1, 2], [7, 7, 7]])),
    ("round", None, [f32([0.5, 2.5])], f32([1, 3])),
    ("round_even", None, [f32([0.5, 2.5])], f32([0, 2])),
    ("convert", None, [f32([1e20, np.nan])], i32([2**31 - 1, 0])),
    ("take", a.Take(0, "clip"), [ROW, i32([-1, 9])], f32([10, 40])),
    ("take", a.Take(0, "clip"), [ROW, i32(-1)], f32(10)),
    ("take", a.Take(0, "promise", wrap=True), [ROW, i32([-1, 9, -9])], f32([40, 40, 10])),
    ("take", a.Take(1, "drop", fill=-5.0), [GRID, i32([-1, 2])], f32([[-5, 2], [-5, 5]])),
    ("take", a.Take(0, "drop", fill=-5.0), [ROW, i32(4)], f32(-5)),
    ("put", a.Put(0, "drop", combine="add"), [ROW, f32(1), i32([1, 1, -1, 4])], f32([10, 22, 30, 40])),
    ("put", a.Put(0, "clip", wrap=True), [ROW, f32([1, 2, 3]), i32([9, -4, 0])], f32([3, 20, 30, 1])),
    ("dynamic_slice", a.DynamicSlice((1,), (2,)), [GRID, i32(-1)], GRID[:, :2]),
    ("dynamic_slice", a.DynamicSlice((1,), (2,), wrap=True), [GRID, np.int8(-1)], GRID[:, 1:]),
    ("update_slice", a.UpdateSlice((0,), combine="mul"), [ROW, f32([2, 3]), np.uint32(2**31)], f32([10, 20, 60, 120])),
    ("pad", a.Pad((-1,), (1,), (0,)), [ROW, f32(0)], f32([20, 30, 40, 0])),
    ("window_min", WINDOW, [i32([4, 3, 1, 2])], i32([3, 1])),
    ("select_and_scatter_add", a.WindowChoice(WINDOW, True), [f32([1, 2]), f32([5, 5, 1, 2])], f32([1, 0, 0, 2])),
    ("select_and_gather_add", a.WindowChoice(WINDOW, False), [ROW, f32([5, 4, 1, 2])], f32([20, 30])),
    ("cumsum", a.Cumulative(0, True), [ROW], f32([100, 90, 70, 40])),
    ("dot", a.Dot((1,), (1,)), [GRID, GRID], GRID @ GRID.T),
    ("cholesky", None, [f32([[4, 99], [2, 10]])], f32([[2, 0], [1, 3]])),
    ("library", a.Library("jax.numpy.tril", (("k", 1),)), [GRID], np.tril(GRID, 1)),
]


@pytest.mark.parametrize(("name", "attrs", "inputs", "want"), CASES, ids=[case[0] for case in CASES])
def test_one_op(name, attrs, inputs, want):
    module = module_of(list(map(type_of, inputs)), lambda b, *params: [b.op(name, params, type_of(want), attrs)])
    agrees(module, inputs, [want])


@pytest.mark.parametrize(("reverse", "want"), [(False, 234), (True, 432)])
def test_for_uses_an_outer_value(reverse, want):
    def build(b, stop, base):
        def step(counter, digits):
            return [b.elementwise("add", b.elementwise("mul", digits, base), counter)]

        body = b.region([Value(stop.type), Value(stop.type)], step)
        return b.emit("for", [Constant(2, I32), stop, Constant(0, I32)], [stop.type], a.For(reverse), [body])

    agrees(module_of([Type((), I32)] * 2, build), [5, 10], [i32(want)])


@pytest.mark.parametrize(("index", "want"), [(True, 1), (i32(-3), 0), (np.uint32(2**31), 2)])
def test_cond_clamps_its_index(index, want):
    def build(b, index):
        branches = [b.region([], lambda k=k: [Constant(k, F32)]) for k in range(3)]
        return b.emit("cond", [index], [SCALAR], None, branches)

    agrees(module_of([type_of(index)], build), [index], [f32(want)])


def test_symbolic_dimensions_come_from_the_arguments():
    n = dims.variable("n")

    def build(b, x):
        return [b.reshape(b.slice_axis(x, 0, 1, 2 * n + 1), (n, 2)), b.size(n // 2, I32)]

    x = np.arange(7, dtype=f32)
    agrees(module_of([Type((2 * n + 1,), F32)], build), [x], [x[1:].reshape(3, 2), i32(1)])


def test_region_with_captured_values():
    builder, outer = Builder(), Value(SCALAR)
    region = builder.region([Value(SCALAR)], lambda x: [builder.elementwise("sub", x, outer)])
    assert evaluate_region(module_of([], lambda b: []), region, [5.0], {outer: f32(2)}) == [3]


def test_check_and_print(capsys):
    def build(b, x):
        b.emit("print", [x], [], a.Print(("{x} is ", "!"), (":.1f",)))
        b.emit("check", [b.elementwise("lt", x, 0), Constant(1, I32)], [], a.Messages(("unused", "negative")))
        return [x]

    module = module_of([SCALAR], build)
    assert evaluate(module, 2.0) == [2]
    assert capsys.readouterr().out == "{x} is 2.0!\n"
    with pytest.raises(ProgramError, match="negative"):
        evaluate(module, -2.0)

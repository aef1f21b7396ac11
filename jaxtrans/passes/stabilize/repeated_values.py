"""Takes the limit of a derivative where `eigh` or `svd` has repeated values.

The derivative of their vectors divides by the gaps between the values. For a function of the matrix the quotient has a
limit, a divided difference. But it depends on all that the program does with the values and the vectors, so no rule for
the op can give it. The program is therefore computed in float64, and where a gap is too small for that, at points on
both sides of the arguments. If those results lie on a smooth curve, its value in the middle is the limit:

    result = at(x)                        # NaN where a gap is too small
    if not all(isfinite(result)):
        for step in STEPS:                # until the samples are smooth
            samples = [at(x + node * step * direction) for node in NODES]
            result = where(is_smooth(samples), interpolated(samples), result)

A derivative that has no limit, as that of a single eigenvector, gives no smooth curve and stays NaN.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxtrans.ir import OPS, Builder, Constant, Function, Module, Op, Region, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, F64, I32
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize.gaps import Gaps
from jaxtrans.passes.widening import widened
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import Simplifier

_NODES = np.array([-3.0, -1, 1, 3, 5])
_AT_ZERO = np.array([-5, 60, 90, -20, 3]) / 128
"""The weights of the polynomial through the nodes."""
_ROUGHNESS = np.array([1, -4, 6, -4, 1]) / 16
"""A fourth difference, which is next to nothing for a smooth curve."""
_STEPS = np.array([1e-4, 1e-2, 1e-6, 1e-8])
"""Relative to an argument's largest element. How far that moves the matrix depends on the user's units."""
_TOLERANCE = 1e-5
# An element that is zero but for rounding is judged by this share of the largest one.
_SHARE_OF_LARGEST = 1e-2

# Relative to the values. Below these, a first and a second division by a gap leave too few digits.
_SMALLEST_GAP, _SMALLEST_SQUARED_GAP = 1e-7, 1e-5
_ROUNDING_GAP = 1e-13
"""Relative to the largest value: one that rounding alone may have made."""
_SPREAD = 1e-4

_CHANGE = "the slope at repeated {} -> its limit, with the whole function in float64"


def with_limits(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` as it is, unless it divides by gaps. Its calls must have been inlined."""
    gaps = Gaps(module)
    if not gaps.differences or module.ranks or any(OPS[op.name].has_effect and op.outputs for op in module.walk()):
        return module, []
    wide = widened(module, _is_single_or_double, has_wide_interface=True)
    functions = {**wide.functions, "sample": Function(f"{module.main.name}_at", _sampled(wide))}
    params = [Value(x.type, x.name) for x in module.main.body.params]
    b = Simplifier()
    limits = _Limits(b, module, gaps)
    body = b.region(params, limits.results)
    mended = replace(module, main=replace(module.main, body=body), functions=functions)
    # Only functions of fixed sizes stay functions.
    mended = inline_calls(mended, lambda _: not all(x.type.is_static for x in params))
    kinds = {"eigh": "eigenvalues", "svd": "singular values"}
    return mended, [Rewrite("limit", _CHANGE.format(kinds[op.name]), op.span) for op in gaps.decompositions]


def _is_single_or_double(op: Op[Any]) -> bool:
    return not any(y.dtype.is_narrow_float for y in op.outputs)


def _sampled(wide: Module) -> Region:
    """The program, with further parameters: the node, the smallest gap that it trusts, and if effects are to happen."""
    gaps, b = Gaps(wide), Simplifier()
    do, body = b.elementwise, wide.main.body
    node, smallest_gap, is_first = (
        Value(Type((), F64), "node"),
        Value(Type((), F64), "smallest_gap"),
        Value(Type((), BOOL), "is_first"),
    )
    # `inline` hands a rule copies, in this order.
    originals = iter(_innermost_first(body))

    def rule(_: Builder, op: Op[Any]) -> Sequence[Value] | None:
        original = next(originals)
        if OPS[op.name].has_effect:
            return b.emit("cond", [is_first], [], None, [Region((), (), ()), Region((), (op,), ())])
        if original in gaps.decompositions:
            outputs, position = list(b.add(op)), Gaps.position_of_values(op)
            outputs[position] = _spread(b, outputs[position], node)
            return outputs
        if original not in gaps.differences:
            return None
        (gap,), size = b.add(op), op.output.shape[-1]
        sizes = do("add", *(do("abs", x) for x in op.inputs))
        limit = do("add", do("mul", smallest_gap, sizes), do("mul", _ROUNDING_GAP, _largest(b, sizes, 2)))
        is_off_diagonal = do("not", b.op("eye", [], Type((size, size), BOOL)))
        is_too_small = _named(do("and", do("le", do("abs", gap), limit), is_off_diagonal), "is_repeated")
        return [do("where", is_too_small, math.nan, gap)]

    params = [Value(x.type, x.name) for x in body.params]
    return b.region([*params, node, smallest_gap, is_first], lambda *_: b.inline(body, params, rule))


def _innermost_first(region: Region) -> list[Op[Any]]:
    return [each for op in region.ops for each in (*(x for r in op.regions for x in _innermost_first(r)), op)]


def _spread(b: Simplifier, values: Value, node: Value) -> Value:
    """Moves apart the values that stay equal however the arguments move, as those of `x * eye(3)` do."""
    do, axis, count = b.elementwise, len(values.shape) - 1, values.shape[-1]
    column, row = b.reshape(values, (*values.shape, 1)), b.reshape(values, (*values.shape[:-1], 1, count))
    largest = _largest(b, do("abs", values), 1)
    noise = b.reshape(do("mul", 10 * _ROUNDING_GAP, largest), (*largest.shape, 1))
    is_close = do("le", do("abs", do("sub", column, row)), noise)
    is_twin = do("and", is_close, do("not", b.op("eye", [], Type((count, count), BOOL))))
    is_tied = _named(b.op("reduce_or", [is_twin], Type(values.shape, BOOL), a.Axes((axis + 1,))), "is_tied")
    rank = do("div", b.op("iota", [], Type((count,), F64)), b.convert(b.size(count, I32), F64))
    scale = do("add", do("abs", values), do("mul", 1e-4, do("where", do("gt", largest, 0), largest, 1)))
    return do("where", is_tied, do("add", values, do("mul", do("mul", do("mul", _SPREAD, node), rank), scale)), values)


def _largest(b: Builder, sizes: Value, last_axes: int | None = None) -> Value:
    """Along the last axes, which stay with the length 1; or else as a scalar."""
    kept = sizes.shape[:-last_axes] if last_axes else ()
    largest = b.op("reduce_max", [sizes], Type(kept, sizes.dtype), a.Axes(tuple(range(len(kept), len(sizes.shape)))))
    return b.reshape(largest, kept + (1,) * (last_axes or 0))


def _named(value: Value, name: str) -> Value:
    if not isinstance(value, Constant):
        value.name = name
    return value


class _Limits:
    """Builds the new main function."""

    def __init__(self, b: Simplifier, module: Module, gaps: Gaps) -> None:
        self._b, self._do, self._gaps, self._body = b, b.elementwise, gaps, module.main.body
        self._types = [Type(y.shape, y.dtype.widest) for y in self._body.results]
        self._floats = [k for k, y in enumerate(self._body.results) if y.dtype.is_inexact]

    def results(self, *params: Value) -> list[Value]:
        b = self._b
        arguments = [b.convert(x, x.dtype.widest) for x in params]
        smallest_gap = _SMALLEST_SQUARED_GAP if self._gaps.are_squared else _SMALLEST_GAP
        results = self._call(arguments, Constant(0.0), smallest_gap, is_first=True)
        floats = [results[k] for k in self._floats]
        are_open = [_named(self._do("not", self._is_finite(y)), "is_open") for y in floats]
        for k, y in zip(self._floats, self._if_any(are_open, lambda: self._limits(arguments, are_open), floats)):
            results[k] = y
        return [b.convert(new, old.dtype) for new, old in zip(results, self._body.results)]

    def _call(self, arguments: Sequence[Value], node: Value, smallest_gap: float, *, is_first: bool) -> list[Value]:
        inputs = [*arguments, node, Constant(smallest_gap, F64), Constant(is_first)]
        return list(self._b.emit("call", inputs, self._types, a.Call("sample")))

    def _sample(self, arguments: Sequence[Value], node: Value) -> list[Value]:
        results = self._call(arguments, node, 0, is_first=False)
        return [results[k] for k in self._floats]

    def _is_finite(self, value: Value) -> Value:
        return self._do("is_finite", self._size(value) if value.dtype.kind == "complex" else value)

    def _size(self, value: Value) -> Value:
        return self._b.op("abs", [value], Type(value.shape, F64))

    def _if_any(self, flags: Sequence[Value], build: Callable[[], list[Value]], kept: list[Value]) -> Sequence[Value]:
        b = self._b
        each = [b.op("reduce_or", [x], Type((), BOOL), a.Axes(tuple(range(len(x.shape))))) for x in flags]
        is_needed = functools.reduce(functools.partial(self._do, "or"), each)
        return b.emit(
            "cond", [is_needed], [y.type for y in kept], None, [b.region((), lambda: kept), b.region((), build)]
        )

    def _scan(self, carries: Sequence[Value], rows: Value, build: Callable[..., list[Value]]) -> Sequence[Value]:
        length, count = rows.shape[0], len(carries)
        params = [*(Value(x.type, x.name) for x in carries), Value(Type((), F64), rows.name and rows.name[:-1])]
        body = self._b.region(params, build)
        types = [*(x.type for x in carries), *(Type((length, *y.shape), y.dtype) for y in body.results[count:])]
        return self._b.emit("scan", [*carries, rows], types, a.Scan(length, count), [body])

    def _limits(self, arguments: Sequence[Value], are_open: Sequence[Value]) -> list[Value]:
        """The float results. Where no limit is found, they are those at the arguments, with whatever gaps there are."""
        pairs, movable = enumerate(zip(self._body.params, arguments)), self._gaps.movable()
        directions = [self._direction(x, k) if old in movable else None for k, (old, x) in pairs]
        count, direct = len(are_open), self._sample(arguments, Constant(0.0))

        def attempt(*params: Value) -> list[Value]:
            *state, step = params

            def interpolate() -> list[Value]:
                samples = self._samples(arguments, directions, step)
                results, still_open = zip(*map(self._settled, samples, state[:count], state[count:]))
                return [*results, *still_open]

            return list(self._if_any(state[count:], interpolate, state))

        return list(self._scan([*direct, *are_open], Constant(_STEPS, name="steps"), attempt)[:count])

    def _direction(self, x: Value, seed: int) -> Value:
        """Numbers without a pattern, of the size of `x`."""
        b, do = self._b, self._do
        count = do("add", b.reshape(b.op("iota", [], Type((x.type.size,), F64)), x.shape), seed + 1)
        largest = _largest(b, self._size(x))
        scale = do("where", do("gt", largest, 0), largest, 1)
        return _named(b.convert(do("mul", scale, do("sin", do("square", count))), x.dtype), "direction")

    def _samples(self, arguments: Sequence[Value], directions: Sequence[Value | None], step: Value) -> Sequence[Value]:
        do = self._do

        def sample(node: Value) -> list[Value]:
            def moved(x: Value, direction: Value) -> Value:
                return do("add", x, do("mul", self._b.convert(do("mul", node, step), x.dtype), direction))

            return self._sample([moved(x, along) if along else x for x, along in zip(arguments, directions)], node)

        return [_named(x, "samples") for x in self._scan([], Constant(_NODES, name="nodes"), sample)]

    def _settled(self, samples: Value, result: Value, is_open: Value) -> tuple[Value, Value]:
        """`result` with the limit for each open element whose samples are smooth, and which are still open."""
        b, do = self._b, self._do

        def weighted(weights: Any, name: str) -> Value:
            return b.op("dot", [Constant(weights, samples.dtype, name), samples], result.type, a.Dot((0,), (0,)))

        limit = _named(weighted(_AT_ZERO, "at_zero"), "limit")
        roughness = _named(self._size(weighted(_ROUGHNESS, "fourth_difference")), "roughness")
        size = _named(b.op("reduce_max", [self._size(samples)], Type(result.shape, F64), a.Axes((0,))), "size")
        largest = _largest(b, do("where", do("lt", roughness, do("mul", _TOLERANCE, size)), size, 0))
        allowed = do("mul", _TOLERANCE, do("add", size, do("mul", _SHARE_OF_LARGEST, largest)))
        is_smooth = _named(do("and", do("le", roughness, allowed), do("is_finite", size)), "is_smooth")
        return do("where", do("and", is_open, is_smooth), limit, result), do("and", is_open, do("not", is_smooth))

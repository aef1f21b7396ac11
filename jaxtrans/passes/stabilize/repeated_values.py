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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxtrans.ir import OPS, Constant, Function, Module, Op, Type, Value
from jaxtrans.ir import attrs as a
from jaxtrans.ir.types import BOOL, F64
from jaxtrans.passes.rewrites import Rewrite
from jaxtrans.passes.stabilize.gaps import Gaps
from jaxtrans.passes.stabilize.sampling import largest_of, named, sampled_body, size_of, unless_zero
from jaxtrans.passes.widening import widened
from jaxtrans.simplify.inline import inline_calls
from jaxtrans.simplify.simplifier import Simplifier

_NODES = np.array([-3.1416, -1.0986, 0.9163, 2.7183, 4.6692])
"""At even distances, the rounding errors of the samples would often lie on a line too."""
_AT_ZERO, *_, _LEADING = np.linalg.inv(np.vander(_NODES, increasing=True))
"""The weights that give the first and the last coefficient of the polynomial through the nodes."""
_ROUGHNESS = _LEADING / abs(_LEADING).sum()
"""A fourth difference, which is next to nothing for a smooth curve."""
_ATTEMPTS = [(1e-7, 1e-3), (1e-4, 1e-6), (1e-2, 1e-8), (1e-4, 1), (1e-4, 0), (1e-9, 0)]
_LONGER_ATTEMPTS = [(1e-5, 1e-9), (1e-4, 1e-9), (1e-2, 1e-12), (1e-4, 1), (1e-4, 0), (1e-6, 0), (1e-8, 0)]
"""A step, relative to an argument's largest element or to a least scale. How far it moves the matrix depends on units.

The first is the shortest that leaves enough digits, since a longer one may pass over a branch. The least scales are for
a function such as `exp`, which in float64 would not notice a move of a tiny argument.
"""
_TINY = 1e-3
_TOLERANCE = 1e-5
# An element that is zero but for rounding is judged by this share of the largest one.
_SHARE_OF_LARGEST = 1e-2

# Relative to the values, or to 1. Below these, a first and a second division by a gap leave too few digits.
_SMALLEST_GAP, _SMALLEST_SQUARED_GAP = 1e-7, 1e-5

_CHANGE = "the slope at repeated {} -> its limit, with the whole function in float64"


def with_limits(module: Module) -> tuple[Module, list[Rewrite]]:
    """`module` as it is, unless it divides by gaps. Its calls must have been inlined."""
    gaps = Gaps(module)
    if not gaps.differences or module.ranks or any(OPS[op.name].has_effect and op.outputs for op in module.walk()):
        return module, []
    # With other digits, `floor(t / 0.1)` may be another number.
    kept = gaps.for_decisions()
    wide = widened(module, lambda op: op not in kept and _is_single_or_double(op), has_wide_interface=True)
    functions = {**wide.functions, "sample": Function(f"{module.main.name}_at", sampled_body(wide))}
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
        floats = [named(results[k], "result") for k in self._floats]
        are_open = [named(self._do("not", self._is_finite(y)), "is_open") for y in floats]
        for k, y in zip(self._floats, self._if_any(are_open, lambda: self._limits(arguments, are_open), floats)):
            results[k] = y
        return [b.convert(new, old.dtype) for new, old in zip(results, self._body.results)]

    def _call(self, arguments: Sequence[Value], shift: Value, smallest_gap: float, *, is_first: bool) -> list[Value]:
        inputs = [*arguments, shift, Constant(smallest_gap, F64), Constant(is_first)]
        return list(self._b.emit("call", inputs, self._types, a.Call("sample")))

    def _sample(self, arguments: Sequence[Value], shift: Value) -> list[Value]:
        results = self._call(arguments, shift, 0, is_first=False)
        return [named(results[k], "sample") for k in self._floats]

    def _is_finite(self, value: Value) -> Value:
        return self._do("is_finite", size_of(self._b, value) if value.dtype.kind == "complex" else value)

    def _if_any(self, flags: Sequence[Value], build: Callable[[], list[Value]], kept: list[Value]) -> Sequence[Value]:
        b = self._b
        each = [b.op("reduce_or", [x], Type((), BOOL), a.Axes(tuple(range(len(x.shape))))) for x in flags]
        is_needed = functools.reduce(functools.partial(self._do, "or"), each)
        return b.emit(
            "cond", [is_needed], [y.type for y in kept], None, [b.region((), lambda: kept), b.region((), build)]
        )

    def _scan(
        self, carries: Sequence[Value], lists: Mapping[str, ArrayLike], build: Callable[..., list[Value]]
    ) -> Sequence[Value]:
        """`lists` has the numbers for each step, by the name of one."""
        rows = [Constant(numbers, F64, f"{name}s") for name, numbers in lists.items()]
        length, count = rows[0].shape[0], len(carries)
        params = [*(Value(x.type, x.name) for x in carries), *(Value(Type((), F64), name) for name in lists)]
        body = self._b.region(params, build)
        types = [*(x.type for x in carries), *(Type((length, *y.shape), y.dtype) for y in body.results[count:])]
        return self._b.emit("scan", [*carries, *rows], types, a.Scan(length, count), [body])

    def _limits(self, arguments: Sequence[Value], are_open: Sequence[Value]) -> list[Value]:
        """The float results. Where no limit is found, they are those at the arguments, with whatever gaps there are."""
        b, do, movable = self._b, self._do, self._gaps.movable()
        pairs = zip(self._body.params, arguments)
        scales = {x: named(unless_zero(b, largest_of(b, size_of(b, x))), "scale") for old, x in pairs if old in movable}
        count, direct = len(are_open), self._sample(arguments, Constant(0.0))

        def attempt(*params: Value) -> list[Value]:
            *state, step, least_scale = params

            def interpolate() -> list[Value]:
                directions = [
                    self._direction(x, seed, do("max", scales[x], least_scale)) if x in scales else None
                    for seed, x in enumerate(arguments)
                ]
                smallest = functools.reduce(functools.partial(do, "min"), [Constant(1.0), *scales.values()])
                settled = functools.partial(self._settled, named(do("lt", smallest, _TINY), "is_tiny"))
                samples = self._samples(arguments, directions, step)
                results, still_open = zip(*map(settled, samples, state[:count], state[count:]))
                return [*results, *still_open]

            return list(self._if_any(state[count:], interpolate, state))

        needs_more_digits = self._gaps.are_squared or any(y.dtype is F64 for y in self._body.results)
        steps, least_scales = zip(*(_LONGER_ATTEMPTS if needs_more_digits else _ATTEMPTS))
        attempts = {"step": steps, "least_scale": least_scales}
        return list(self._scan([*direct, *are_open], attempts, attempt)[:count])

    def _direction(self, x: Value, seed: int, scale: Value) -> Value:
        """Numbers without a pattern, in the shape of `x`."""
        b, do = self._b, self._do
        count = do("add", b.reshape(b.op("iota", [], Type((x.type.size,), F64)), x.shape), seed + 1)
        return named(b.convert(do("mul", scale, do("sin", do("square", count))), x.dtype), "direction")

    def _samples(self, arguments: Sequence[Value], directions: Sequence[Value | None], step: Value) -> Sequence[Value]:
        do = self._do

        def sample(node: Value) -> list[Value]:
            shift = named(do("mul", node, step), "shift")
            moved = [
                do("add", x, do("mul", self._b.convert(shift, x.dtype), direction)) if direction else x
                for x, direction in zip(arguments, directions)
            ]
            return self._sample(moved, shift)

        return [named(x, "samples") for x in self._scan([], {"node": _NODES}, sample)]

    def _settled(self, is_tiny: Value, samples: Value, result: Value, is_open: Value) -> tuple[Value, Value]:
        """`result` with the limit for each open element whose samples are smooth, and which are still open."""
        b, do = self._b, self._do

        def weighted(weights: Any, name: str) -> Value:
            return b.op("dot", [Constant(weights, samples.dtype, name), samples], result.type, a.Dot((0,), (0,)))

        limit = named(weighted(_AT_ZERO, "at_zero"), "limit")
        roughness = named(size_of(self._b, weighted(_ROUGHNESS, "fourth_difference")), "roughness")
        size = named(b.op("reduce_max", [size_of(self._b, samples)], Type(result.shape, F64), a.Axes((0,))), "size")
        largest = largest_of(b, do("where", do("lt", roughness, do("mul", _TOLERANCE, size)), size, 0))
        allowed = do("mul", _TOLERANCE, do("add", size, do("mul", _SHARE_OF_LARGEST, largest)))
        is_smooth = named(do("and", do("le", roughness, allowed), do("is_finite", size)), "is_smooth")
        # Near a tiny argument a slope may round to nothing, and far from it die away. Other steps can tell.
        is_final = do("and", is_smooth, do("or", do("gt", size, 0), do("not", is_tiny)))
        return do("where", do("and", is_open, is_smooth), limit, result), do("and", is_open, do("not", is_final))

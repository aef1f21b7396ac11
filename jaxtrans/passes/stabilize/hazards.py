"""Where a NaN or an inf can reach: interval analysis of floats, for arguments that are finite.

A product or a sum is taken not to overflow. Padding in an argument may hold anything, so the analysis also follows
which arguments' elements line up with each axis of a value.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from jaxtrans.ir import OPS, Constant, Global, Module, Op, Region, Value, Weight
from jaxtrans.ir.ops import COMPARISONS

INF = math.inf
_LARGEST_EXPONENT = {2: 11.0, 4: 88.0}
_TINY = 1e-300


@dataclass(frozen=True)
class Hazard:
    """What is known of a value. A set of arguments is a bit for each."""

    low: float = -INF
    high: float = INF
    is_unsafe: bool = False
    """Whether it may be NaN or inf."""
    is_nonzero: bool = False
    maximum_of: Value | None = None
    reaches_high: bool = False
    """Whether each row has an element at `high`, as `x - max(x)` has."""
    arguments: int = 0
    """Those that it depends on."""
    compared: int = 0
    """Those of them that went through a comparison of numbers, and so are meant to be numbers."""
    along: tuple[int, ...] = ()
    """For each axis: the float arguments that have their own elements for each position along it."""

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high and not self.is_nonzero


class Hazards:
    """The hazard of every value in a module."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._known: dict[Value, Hazard] = {}
        self._producers = {output: op for op in module.walk() for output in op.outputs}
        params = module.main.body.params
        self.floats = _union(1 << k for k, x in enumerate(params) if x.dtype.is_inexact)
        given = [Hazard(arguments=1 << k, along=(1 << k & self.floats,) * len(x.shape)) for k, x in enumerate(params)]
        self._region(module.main.body, given)
        # The functions that are left have derivative rules, so JAX may call them with anything.
        for function in module.functions.values():
            self._region(function.body, [_anything(x, is_unsafe=True) for x in function.body.params])

    def __getitem__(self, value: Value) -> Hazard:
        if value not in self._known:
            assert isinstance(value, Global)
            self._known[value] = _of_constant(value)
        return self._known[value]

    def _region(self, region: Region, given: Sequence[Hazard]) -> list[Hazard]:
        self._known.update(zip(region.params, given, strict=True))
        for op in region.ops:
            self._known.update(zip(op.outputs, self._op(op, [self[x] for x in op.inputs]), strict=True))
        return [self[result] for result in region.results]

    def _op(self, op: Op[Any], inputs: list[Hazard]) -> list[Hazard]:
        if op.name == "call":
            return self._region(self._module.callee(op).body, inputs)
        if op.name in ("for", "while", "scan"):
            return self._loop(op, inputs)
        if op.name == "cond":
            return [_either(*column) for column in zip(*(self._region(branch, ()) for branch in op.regions))]
        for region in op.regions:
            self._region(region, [_anything(x, is_unsafe=True) for x in region.params])
        if op.name == "optimization_barrier":
            return inputs
        own = self._range(op, inputs) if len(op.outputs) == 1 else Hazard(is_unsafe=op.name not in _SAFE)
        arguments, compared = (_union(getattr(x, key) for x in inputs) for key in ("arguments", "compared"))
        is_test = op.name in COMPARISONS and op.inputs[0] is not op.inputs[1] and not any(map(_is_special, op.inputs))
        is_unsafe = own.is_unsafe or any(x.is_unsafe for x in inputs)
        known = replace(own, arguments=arguments, compared=compared | arguments * is_test)
        return [
            replace(known, is_unsafe=is_unsafe and y.dtype.is_inexact, along=_along(op, y, inputs)) for y in op.outputs
        ]

    def _loop(self, op: Op[Any], inputs: list[Hazard]) -> list[Hazard]:
        first = 2 * (op.name == "for")
        count = op.attrs.carries if op.name == "scan" else len(op.outputs)
        counter, carries = [_either(*inputs[:2])] if first else [], inputs[first : first + count]
        rows = [replace(x, along=x.along[1:]) for x in inputs[first + count :]]
        while True:
            *_, results = (self._region(region, [*counter, *carries, *rows]) for region in op.regions)
            widened = list(map(_widened, carries, results))
            if widened == carries:
                steps = _union(x.along[0] for x in inputs[first + count :])
                return [*carries, *(replace(y, along=(y.arguments & steps, *y.along)) for y in results[count:])]
            carries = widened

    def _range(self, op: Op[Any], inputs: list[Hazard]) -> Hazard:
        if any(x.dtype.kind == "complex" for x in (*op.inputs, op.output)):
            return Hazard(is_unsafe=op.name not in _SAFE | _COMPLEX_SAFE | _MOVES.keys())
        if op.output.dtype.kind == "bool":
            is_peak = op.name == "eq" and inputs[1].maximum_of is op.inputs[0]
            return Hazard(0, 1, reaches_high=is_peak)
        if op.name == "where":
            return self._where(op, *inputs)
        if op.name in _MOVES:
            data = inputs[: _MOVES[op.name]]
            if getattr(op.attrs, "combine", "set") not in ("set", "min", "max"):
                return Hazard()
            fill = getattr(op.attrs, "fill", None)
            if fill is not None and op.attrs.bounds == "drop":
                # An index that comes from an argument is taken to be in range.
                is_filled = not any(x.arguments for x in inputs[1:])
                return _either(*data, Hazard(fill, fill) if math.isfinite(fill) else Hazard(is_unsafe=is_filled))
            return functools.reduce(_either, data)
        if op.name == "library":
            return Hazard(is_unsafe=not op.attrs.path.startswith(("jax.nn.", "jax.random.")))
        rule = _RULES.get(op.name)
        return rule(op, *inputs) if rule and op.output.dtype.is_inexact else Hazard(is_unsafe=op.name not in _SAFE)

    def _where(self, op: Op[Any], _: Hazard, *branches: Hazard) -> Hazard:
        """A test such as `x > 0` narrows `x` where it is chosen, which is what makes a double `where` safe."""
        test, narrowed = self._producers.get(op.inputs[0]), list(branches)
        for side, (value, known) in enumerate(zip(op.inputs[1:], branches)):
            if test and test.name in COMPARISONS and test.inputs[0] is value:
                narrowed[side] = _narrowed(known, _OPPOSITE[test.name] if side else test.name, self[test.inputs[1]])
        kept = branches[0]
        return replace(
            _either(*narrowed), maximum_of=kept.maximum_of, reaches_high=kept.reaches_high and kept.is_unsafe
        )


_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def _narrowed(x: Hazard, test: str, other: Hazard) -> Hazard:
    gap = _TINY * (test in ("lt", "gt"))
    if test in ("gt", "ge"):
        return replace(x, low=max(x.low, other.low + gap))
    if test in ("lt", "le"):
        return replace(x, high=min(x.high, other.high - gap))
    is_nonzero = test == "ne" and other.low == other.high == 0
    return replace(x, low=x.low or _TINY, is_nonzero=True) if is_nonzero else x


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _anything(value: Value, is_unsafe: bool) -> Hazard:
    return Hazard(is_unsafe=is_unsafe and value.dtype.is_inexact, along=(0,) * len(value.shape))


def _is_special(value: Value) -> bool:
    return isinstance(value, Constant) and value.dtype.is_inexact and not np.isfinite(value.array).all()


def _of_constant(value: Global) -> Hazard:
    known = _anything(value, _is_special(value))
    if isinstance(value, Weight):
        return Hazard(along=known.along)
    if value.dtype.kind in ("complex", "float0") or not value.array.size or np.isnan(value.array).any():
        return known
    return replace(
        known, low=float(value.array.min()), high=float(value.array.max()), is_nonzero=bool(value.array.all())
    )


def _either(*choices: Hazard) -> Hazard:
    return Hazard(
        min(x.low for x in choices),
        max(x.high for x in choices),
        any(x.is_unsafe for x in choices),
        not any(x.may_be_zero for x in choices),
        arguments=_union(x.arguments for x in choices),
        compared=_union(x.compared for x in choices),
        along=tuple(map(_union, zip(*(x.along for x in choices)))),
    )


def _widened(old: Hazard, new: Hazard) -> Hazard:
    """A bound that moves is given up, so that a loop's analysis ends."""
    both = _either(old, new)
    low = both.low if both.low == old.low else 0 if both.low >= 0 else -INF
    return replace(both, low=low, high=both.high if both.high == old.high else INF, is_nonzero=False)


def _along(op: Op[Any], output: Value, inputs: Sequence[Hazard]) -> tuple[int, ...]:
    rank, first = len(output.shape), inputs[0].along if inputs else ()
    if OPS[op.name].elementwise or op.name == "broadcast":
        return tuple(_union(x.along[axis] for x in inputs if len(x.along) >= -axis) for axis in range(-rank, 0))
    if op.name == "transpose":
        return tuple(first[axis] for axis in op.attrs.axes)
    if op.name.startswith("reduce_") and hasattr(op.attrs, "axes"):
        return tuple(bits for axis, bits in enumerate(first) if axis not in op.attrs.axes)
    if op.name == "dot":
        spec, second = op.attrs, inputs[1].along
        sides = (first, spec.lhs_batch + spec.lhs_contracting), (second, spec.rhs_batch + spec.rhs_contracting)
        free = [bits for side, used in sides for axis, bits in enumerate(side) if axis not in used]
        return (*(first[i] | second[j] for i, j in zip(spec.lhs_batch, spec.rhs_batch)), *free)
    if op.name == "reshape":
        # Axes line up that start at the same element.
        old, new = (list(itertools.accumulate(x.shape, operator.mul, initial=1)) for x in (op.inputs[0], output))
        starts = {start: bits for start, size, bits in zip(old, op.inputs[0].shape, first) if size != 1}
        return tuple(starts.get(start, 0) * (size != 1) for start, size in zip(new, output.shape))
    is_aligned = op.name not in ("take", "gather") and len(first) == rank
    return first if is_aligned else (0,) * rank


_Rule: TypeAlias = Callable[..., Hazard]


def _rising(function: Callable[[float], float], least: float = -INF, most: float = INF) -> _Rule:
    """A function that is finite from `least` to `most`."""

    def rule(op: Op[Any], x: Hazard) -> Hazard:
        with np.errstate(all="ignore"):
            low, high = (float(function(min(max(end, least), most))) for end in (x.low, x.high))
        return Hazard(low, high, x.low < least or x.high > most)

    return rule


def _exponential(function: Callable[[float], float]) -> _Rule:
    def rule(op: Op[Any], x: Hazard) -> Hazard:
        limit = _LARGEST_EXPONENT.get(op.output.dtype.numpy.itemsize, 88.0)
        known = _rising(function)(op, replace(x, low=x.low if x.low > -limit else -INF))
        return replace(known, is_unsafe=x.high > limit, reaches_high=x.reaches_high)

    return rule


def _product(x: Hazard, y: Hazard) -> Hazard:
    corners = [a * b if a and b else 0.0 for a in (x.low, x.high) for b in (y.low, y.high)]
    return Hazard(min(corners), max(corners))


def _magnitude(x: Hazard) -> Hazard:
    return Hazard(max(x.low, -x.high, 0 if x.may_be_zero else _TINY), max(x.high, -x.low))


def _power(x: Hazard, exponent: float) -> Hazard:
    is_whole = exponent % 1 == 0
    is_unsafe = (exponent < 0 and x.may_be_zero) or (not is_whole and x.low < 0)
    if x.low < 0 and exponent % 2 == 1:
        return Hazard(is_unsafe=is_unsafe, is_nonzero=not x.may_be_zero)
    with np.errstate(all="ignore"):
        size = _magnitude(x)
        low, high = sorted(np.power([float(size.low), size.high], exponent))
    return Hazard(low if x.may_be_zero else max(low, _TINY), high, is_unsafe)


def _pow(op: Op[Any], x: Hazard, y: Hazard) -> Hazard:
    if y.low == y.high:
        return _power(x, y.low)
    return Hazard(0, INF, is_unsafe=True) if x.low >= 0 else Hazard(is_unsafe=True)


def _sum_of_ends(*ends: float, otherwise: float) -> float:
    return otherwise if math.isnan(total := sum(ends)) else total


def _add(op: Op[Any], x: Hazard, y: Hazard) -> Hazard:
    return Hazard(_sum_of_ends(x.low, y.low, otherwise=-INF), _sum_of_ends(x.high, y.high, otherwise=INF))


def _sub(op: Op[Any], x: Hazard, y: Hazard) -> Hazard:
    if y.maximum_of is op.inputs[0]:
        return Hazard(-INF, 0, reaches_high=True)
    return _add(op, x, Hazard(-y.high, -y.low))


def _reduce_sum(op: Op[Any], x: Hazard) -> Hazard:
    low = x.high if x.reaches_high else x.low
    return Hazard(low if x.low >= 0 else -INF, INF if x.high > 0 else 0)


def _extreme(pick: Callable[[float, float], float]) -> _Rule:
    return lambda op, x, y: Hazard(pick(x.low, y.low), pick(x.high, y.high))


def _div(op: Op[Any], x: Hazard, y: Hazard) -> Hazard:
    return replace(_product(x, _power(y, -1)), is_unsafe=y.may_be_zero)


_RULES: dict[str, _Rule] = {
    "add": _add,
    "sub": _sub,
    "neg": lambda op, x: Hazard(-x.high, -x.low, is_nonzero=x.is_nonzero),
    "abs": lambda op, x: _magnitude(x),
    "mul": lambda op, x, y: _power(x, 2) if op.inputs[0] is op.inputs[1] else _product(x, y),
    "dot": lambda op, x, y: Hazard(0 if op.inputs[0] is op.inputs[1] and not op.output.shape else -INF),
    "div": _div,
    "rem": lambda op, x, y: Hazard(is_unsafe=y.may_be_zero),
    "pow": _pow,
    "integer_pow": lambda op, x: _power(x, op.attrs.exponent),
    "square": lambda op, x: _power(x, 2),
    "sqrt": lambda op, x: _power(x, 0.5),
    "rsqrt": lambda op, x: _power(x, -0.5),
    "max": _extreme(max),
    "min": _extreme(min),
    "clamp": lambda op, low, x, high: Hazard(min(max(x.low, low.low), high.low), min(max(x.high, low.high), high.high)),
    "reduce_sum": _reduce_sum,
    "reduce_max": lambda op, x: Hazard(x.low, x.high, maximum_of=op.inputs[0]),
    **{name: _exponential(getattr(np, name)) for name in ("exp", "exp2", "expm1")},
    "log": _rising(np.log, _TINY),
    "log2": _rising(np.log2, _TINY),
    "log1p": _rising(np.log1p, -1 + 1e-16),
    "tanh": _rising(np.tanh),
    "asin": _rising(np.arcsin, -1, 1),
    "acos": lambda op, x: Hazard(0, math.pi, x.low < -1 or x.high > 1),
    "logistic": lambda op, x: Hazard(0, 1),
    **dict.fromkeys(("sin", "cos", "erf", "sign"), lambda op, x: Hazard(-1, 1)),
}
# How many of the first inputs hold the elements; None for all.
_MOVES: dict[str, int | None] = {
    **dict.fromkeys("reshape broadcast transpose rev slice dynamic_slice take gather convert stop_gradient".split(), 1),
    **dict.fromkeys("reduce_min window_max window_min cummax cummin".split(), 1),
    **dict.fromkeys(("pad", "put", "update_slice"), 2),
    **dict.fromkeys(("concatenate", "stack"), None),
}
# These give finite results for finite inputs.
_SAFE = frozenset(
    """iota eye empty dimension floor ceil round round_even cbrt atan atan2 asinh erfc fma conv fft sort top_k scatter
    reduce_prod cumsum cumprod cumlogsumexp window_sum select_and_scatter_add select_and_gather_add reduce_precision
    nextafter sharding_constraint bitcast""".split()
)
_COMPLEX_SAFE = frozenset("add sub mul neg abs dot real imag conj complex where reduce_sum square".split())

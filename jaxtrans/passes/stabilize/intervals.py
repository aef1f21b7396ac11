"""Where a NaN or an inf can reach: interval analysis of floats, for arguments that are finite.

A product or a sum is taken not to overflow. Padding in an argument may hold anything, so the analysis also follows
which arguments' elements line up with each axis of a value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from jaxtrans.ir import OPS, Constant, Global, Module, Op, Region, Value, Weight
from jaxtrans.ir.control import Loop, Operands
from jaxtrans.ir.interpretation import AbstractInterpreter
from jaxtrans.ir.ops import COMPARISONS, MOVES, Algebra, combiner, data_positions, fill_value

INF = math.inf
_LARGEST_EXPONENT = {2: 11.0, 4: 88.0}
_TINY = 1e-300


@dataclass(frozen=True)
class Interval:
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


class Intervals(AbstractInterpreter[Interval]):
    """The interval of every value in a module."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._of_global = functools.cache(_of_constant)
        self._producers = {output: op for op in module.walk() for output in op.outputs}
        self.hazards: set[Op[Any]] = set()
        """The ops that may make NaN or inf of finite inputs."""
        params = module.main.body.params
        self.floats = _union(1 << k for k, x in enumerate(params) if x.dtype.is_inexact)
        """The arguments that can hold NaN or inf."""
        given = [Interval(arguments=1 << k, along=(1 << k & self.floats,) * len(x.shape)) for k, x in enumerate(params)]
        self.region(module.main.body, given)
        # The functions that are left have derivative rules, so JAX may call them with anything.
        for function in module.functions.values():
            self._run_on_anything(function.body)

    def __getitem__(self, value: Value) -> Interval:
        return self.read(value)

    def of_global(self, value: Global) -> Interval:
        return self._of_global(value)

    def _run_on_anything(self, region: Region) -> None:
        self.region(region, [_anything(x, is_unsafe=True) for x in region.params])

    def plain(self, op: Op[Any], inputs: Sequence[Interval]) -> Sequence[Interval]:
        for region in op.regions:
            self._run_on_anything(region)
        if op.name == "optimization_barrier":
            return inputs
        own = self._range(op, inputs) if len(op.outputs) == 1 else Interval(is_unsafe=not _stays_finite(op))
        if own.is_unsafe and op.name not in MOVES and op.name != "where" and op.name not in _KEEP_THE_RANGE:
            self.hazards.add(op)
        arguments = _union(x.arguments for x in inputs)
        compared = arguments if _compares_numbers(op) else _union(x.compared for x in inputs)
        is_unsafe = own.is_unsafe or any(x.is_unsafe for x in inputs)
        known = replace(own, arguments=arguments, compared=compared)
        return [
            replace(known, is_unsafe=is_unsafe and y.dtype.is_inexact, along=_along(op, position, inputs))
            for position, y in enumerate(op.outputs)
        ]

    def cond(self, op: Op[None], index: Interval) -> list[Interval]:
        return [_either(*column) for column in zip(*(self.region(branch, ()) for branch in op.regions))]

    def loop(self, loop: Loop, operands: Operands[Interval]) -> list[Interval]:
        counter = _either(*operands.bounds) if loop.has_counter else Interval()
        rows, carries = [replace(x, along=x.along[1:]) for x in operands.stacks], list(operands.carries)
        while True:
            if loop.test:
                self.region(loop.test, carries)
            step = self.step(loop, counter, carries, rows)
            widened = list(map(_widened, carries, step.carries))
            if widened == carries:
                break
            carries = widened
        along_steps = _union(x.along[0] for x in operands.stacks)
        return [*carries, *(replace(y, along=(y.arguments & along_steps, *y.along)) for y in step.rows)]

    def _range(self, op: Op[Any], inputs: Sequence[Interval]) -> Interval:
        keeps_range = op.name in MOVES or op.name in _KEEP_THE_RANGE
        if any(x.dtype.kind == "complex" for x in (*op.inputs, op.output)):
            return Interval(is_unsafe=not (keeps_range or _stays_finite(op) or op.name in _COMPLEX_SAFE))
        if op.output.dtype.kind == "bool":
            is_peak = op.name == "eq" and inputs[1].maximum_of is op.inputs[0]
            return Interval(0, 1, reaches_high=is_peak)
        if op.name == "where":
            return self._where(op, *inputs)
        if keeps_range:
            return _of_its_data(op, inputs)
        if op.name == "library":
            return Interval(is_unsafe=not op.attrs.path.startswith(("jax.nn.", "jax.random.")))
        rule = _RULES.get(op.name)
        return rule(op, *inputs) if rule and op.output.dtype.is_inexact else Interval(is_unsafe=not _stays_finite(op))

    def _where(self, op: Op[Any], _: Interval, *branches: Interval) -> Interval:
        """A test such as `x > 0` narrows `x` where it is chosen, which is what makes a double `where` safe."""
        test, narrowed = self._producers.get(op.inputs[0]), list(branches)
        if test and test.name in COMPARISONS:
            (tested, bound), holding = test.inputs, (test.name, _OPPOSITE[test.name])
            narrowed = [
                _narrowed(known, comparison, self[bound]) if value is tested else known
                for value, known, comparison in zip(op.inputs[1:], branches, holding)
            ]
        # `logsumexp` and `softmax` put a `where` around the peak or the shifted terms, to replace what is not finite.
        kept = branches[0]
        still_reaches_high = kept.reaches_high and kept.is_unsafe
        return replace(_either(*narrowed), maximum_of=kept.maximum_of, reaches_high=still_reaches_high)


def _compares_numbers(op: Op[Any]) -> bool:
    """`x != x` and `x == inf` look for what is no number."""
    return op.name in COMPARISONS and op.inputs[0] is not op.inputs[1] and not any(map(_is_special, op.inputs))


def _of_its_data(op: Op[Any], inputs: Sequence[Interval]) -> Interval:
    if combiner(op) not in ("set", "min", "max"):
        return Interval()
    data = [inputs[position] for position in data_positions(op)]
    if (fill := fill_value(op)) is not None:
        # An index that comes from an argument is taken to be in range.
        is_filled = not any(x.arguments for x in inputs[1:])
        data.append(Interval(fill, fill) if math.isfinite(fill) else Interval(is_unsafe=is_filled))
    return functools.reduce(_either, data)


_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def _narrowed(x: Interval, test: str, other: Interval) -> Interval:
    gap = _TINY if test in ("lt", "gt") else 0
    if test in ("gt", "ge"):
        return replace(x, low=max(x.low, other.low + gap))
    if test in ("lt", "le"):
        return replace(x, high=min(x.high, other.high - gap))
    is_nonzero = test == "ne" and other.low == other.high == 0
    return replace(x, low=x.low or _TINY, is_nonzero=True) if is_nonzero else x


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _anything(value: Value, is_unsafe: bool) -> Interval:
    return Interval(is_unsafe=is_unsafe and value.dtype.is_inexact, along=(0,) * len(value.shape))


def _is_special(value: Value) -> bool:
    return isinstance(value, Constant) and value.dtype.is_inexact and not np.isfinite(value.array).all()


def _of_constant(value: Global) -> Interval:
    known = _anything(value, _is_special(value))
    if isinstance(value, Weight):
        return Interval(along=known.along)
    if value.dtype.kind in ("complex", "float0") or not value.array.size or np.isnan(value.array).any():
        return known
    return replace(
        known, low=float(value.array.min()), high=float(value.array.max()), is_nonzero=bool(value.array.all())
    )


def _either(*choices: Interval) -> Interval:
    return Interval(
        min(x.low for x in choices),
        max(x.high for x in choices),
        any(x.is_unsafe for x in choices),
        not any(x.may_be_zero for x in choices),
        arguments=_union(x.arguments for x in choices),
        compared=_union(x.compared for x in choices),
        along=tuple(map(_union, zip(*(x.along for x in choices)))),
    )


def _widened(old: Interval, new: Interval) -> Interval:
    """A bound that moves is given up, so that a loop's analysis ends."""
    both = _either(old, new)
    low = both.low if both.low == old.low else 0 if both.low >= 0 else -INF
    return replace(both, low=low, high=both.high if both.high == old.high else INF, is_nonzero=False)


def _along(op: Op[Any], position: int, inputs: Sequence[Interval]) -> tuple[int, ...]:
    """For the output at this position. An axis that the op does not list is taken to stay in its place."""
    rank = len(op.outputs[position].shape)
    stays = inputs and len(inputs[0].along) == rank and op.name not in ("take", "gather", "reshape")
    along = list(inputs[0].along) if stays else [0] * rank
    for axis in OPS[op.name].axes(op):
        if (own := axis.outputs[position]) is not None:
            along[own] = _union(x.along[k] for x, k in zip(inputs, axis.inputs) if k is not None)
    return tuple(along)


_Rule: TypeAlias = Callable[..., Interval]


def _rising(function: Callable[[float], float], least: float = -INF, most: float = INF) -> _Rule:
    """A function that is finite from `least` to `most`."""

    def rule(op: Op[Any], x: Interval) -> Interval:
        with np.errstate(all="ignore"):
            low, high = (float(function(min(max(end, least), most))) for end in (x.low, x.high))
        return Interval(low, high, x.low < least or x.high > most)

    return rule


def _exponential(function: Callable[[float], float]) -> _Rule:
    def rule(op: Op[Any], x: Interval) -> Interval:
        limit = _LARGEST_EXPONENT.get(op.output.dtype.numpy.itemsize, 88.0)
        known = _rising(function)(op, replace(x, low=x.low if x.low > -limit else -INF))
        return replace(known, is_unsafe=x.high > limit, reaches_high=x.reaches_high)

    return rule


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0.0 for a in (x.low, x.high) for b in (y.low, y.high)]
    return Interval(min(corners), max(corners))


def _magnitude(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0 if x.may_be_zero else _TINY), max(x.high, -x.low))


def _power(x: Interval, exponent: float) -> Interval:
    is_whole = exponent % 1 == 0
    is_unsafe = (exponent < 0 and x.may_be_zero) or (not is_whole and x.low < 0)
    if x.low < 0 and exponent % 2 == 1:
        return Interval(is_unsafe=is_unsafe, is_nonzero=not x.may_be_zero)
    with np.errstate(all="ignore"):
        size = _magnitude(x)
        low, high = sorted(np.power([float(size.low), size.high], exponent))
    return Interval(low if x.may_be_zero else max(low, _TINY), high, is_unsafe)


def _pow(op: Op[Any], x: Interval, y: Interval) -> Interval:
    if y.low == y.high:
        return _power(x, y.low)
    return Interval(0, INF, is_unsafe=True) if x.low >= 0 else Interval(is_unsafe=True)


def _sum_of_ends(*ends: float, otherwise: float) -> float:
    return otherwise if math.isnan(total := sum(ends)) else total


def _add(op: Op[Any], x: Interval, y: Interval) -> Interval:
    return Interval(_sum_of_ends(x.low, y.low, otherwise=-INF), _sum_of_ends(x.high, y.high, otherwise=INF))


def _sub(op: Op[Any], x: Interval, y: Interval) -> Interval:
    if y.maximum_of is op.inputs[0]:
        return Interval(-INF, 0, reaches_high=True)
    return _add(op, x, Interval(-y.high, -y.low))


def _reduce_sum(op: Op[Any], x: Interval) -> Interval:
    low = x.high if x.reaches_high else x.low
    return Interval(low if x.low >= 0 else -INF, INF if x.high > 0 else 0)


def _extreme(pick: Callable[[float, float], float]) -> _Rule:
    return lambda op, x, y: Interval(pick(x.low, y.low), pick(x.high, y.high))


def _div(op: Op[Any], x: Interval, y: Interval) -> Interval:
    return replace(_product(x, _power(y, -1)), is_unsafe=y.may_be_zero, is_nonzero=not x.may_be_zero)


_RULES: dict[str, _Rule] = {
    "add": _add,
    "sub": _sub,
    "neg": lambda op, x: Interval(-x.high, -x.low, is_nonzero=x.is_nonzero),
    "abs": lambda op, x: _magnitude(x),
    "mul": lambda op, x, y: _power(x, 2) if op.inputs[0] is op.inputs[1] else _product(x, y),
    "dot": lambda op, x, y: Interval(0 if op.inputs[0] is op.inputs[1] and not op.output.shape else -INF),
    "div": _div,
    "rem": lambda op, x, y: Interval(is_unsafe=y.may_be_zero),
    "pow": _pow,
    "integer_pow": lambda op, x: _power(x, op.attrs.exponent),
    "square": lambda op, x: _power(x, 2),
    "sqrt": lambda op, x: _power(x, 0.5),
    "rsqrt": lambda op, x: _power(x, -0.5),
    "max": _extreme(max),
    "min": _extreme(min),
    "clamp": lambda op, low, x, high: Interval(
        min(max(x.low, low.low), high.low), min(max(x.high, low.high), high.high)
    ),
    "reduce_sum": _reduce_sum,
    "reduce_max": lambda op, x: Interval(x.low, x.high, maximum_of=op.inputs[0]),
    **{name: _exponential(getattr(np, name)) for name in ("exp", "exp2", "expm1")},
    "log": _rising(np.log, _TINY),
    "log2": _rising(np.log2, _TINY),
    "log1p": _rising(np.log1p, -1 + 1e-16),
    "tanh": _rising(np.tanh),
    "asin": _rising(np.arcsin, -1, 1),
    "acos": lambda op, x: Interval(0, math.pi, x.low < -1 or x.high > 1),
    "logistic": lambda op, x: Interval(0, 1),
    **dict.fromkeys(("sin", "cos", "erf", "sign"), lambda op, x: Interval(-1, 1)),
}
# Beside the ops that move data, these give nothing beyond the range of their input.
_KEEP_THE_RANGE = frozenset(
    "convert stop_gradient unsigned_zeros reduce_min window_max window_min cummax cummin".split()
)
# Beside sums and products, these give finite results for finite inputs.
_SAFE = frozenset(
    """iota eye empty dimension floor ceil round round_even cbrt atan atan2 asinh erfc fma sort top_k reduce_prod
    cumprod cumlogsumexp select_and_scatter_add select_and_gather_add reduce_precision nextafter bitcast
    eigh svd qr geqrf householder_product""".split()
)
_COMPLEX_SAFE = frozenset(["abs", "square"])


def _stays_finite(op: Op[Any]) -> bool:
    return OPS[op.name].algebra is not Algebra.GENERAL or op.name in _SAFE

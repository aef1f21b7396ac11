"""Computes ops with mpmath, for the small programs that lose their digits or their range in float64 too."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mpmath
import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import Constant, Module, Op, Value, factors
from jaxtrans.ir.dims import fixed
from jaxtrans.ir.moves import RUN_IN_NUMPY, moved, places, static_shape
from jaxtrans.ir.ops import combiner, fill_value, rounds
from jaxtrans.passes.widening import takes_literals
from jaxtrans.precision.wide import WideEvaluator

_MOST_WORK = 500_000
"""In operations on single numbers, which take a few microseconds each."""
_WORK_OF_AN_OP = 10
_LARGEST_EXPONENT = 10**7
"""Beyond this power of two a number counts as infinite, since its sine or its exponential would take too long."""

_SAME_IN_MPMATH = """sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc
    floor ceil sign digamma"""
_OPERATORS = "add sub mul neg abs eq ne lt le gt ge"


class TooCostlyError(Exception):
    """The program is too large for mpmath, or has complex numbers."""


def require_affordable(module: Module) -> None:
    """A quick test, which counts each loop's body once. The run itself counts the rest."""
    if sum(map(_work, module.walk())) > _MOST_WORK:
        raise TooCostlyError


class ManyDigits:
    """Its floats are arrays of objects. An op that it does not know runs in float64, and is off by an ulp at random."""

    def __init__(self, wide: WideEvaluator, bits: int) -> None:
        self._wide, self._work, self._rng = wide, 0, np.random.default_rng(bits)
        self._mp = mp = mpmath.mp.clone()
        mp.prec = bits
        self._functions: dict[str, Callable[..., Any]] = {
            **{name: getattr(mp, name) for name in _SAME_IN_MPMATH.split()},
            **{name: getattr(operator, name) for name in _OPERATORS.split()},
            "div": self._divide,
            "rsqrt": lambda x: self._divide(1, mp.sqrt(x)),
            "square": lambda x: x * x,
            "pow": self._power,
            "logistic": lambda x: 1 / (1 + mp.exp(-x)),
            "exp2": lambda x: mp.power(2, x),
            "log2": lambda x: mp.log(x, 2),
            "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
            "lgamma": lambda x: mp.loggamma(x).real,
            "max": lambda x, y: x if x >= y or mp.isnan(x) else y,
            "min": lambda x, y: x if x <= y or mp.isnan(x) else y,
            "clamp": lambda low, x, high: min(max(x, low), high),
            "where": lambda condition, x, y: x if condition else y,
            "is_finite": mp.isfinite,
            **dict.fromkeys(("stop_gradient", "convert"), lambda x: x),
        }

    def op(self, op: Op[Any], inputs: Sequence[Any], outer: Mapping[Value, Any]) -> list[Any]:
        values = (*op.inputs, *op.outputs)
        self._work += _work(op)
        if self._work > _MOST_WORK or any(x.dtype.kind == "complex" for x in values):
            raise TooCostlyError
        if len(op.outputs) == 1 and any(x.dtype.is_inexact for x in op.inputs):
            numbers = [self._numbers(op, value, x) for value, x in zip(op.inputs, inputs)]
            if (output := self._output(op, numbers)) is not None:
                return [np.asarray(output, object if op.output.dtype.is_inexact else op.output.dtype.numpy)]
        outputs = self._wide.op(op, list(map(as_doubles, inputs)), {value: as_doubles(x) for value, x in outer.items()})
        is_rounded = rounds(op) and any(x.dtype.is_inexact for x in op.inputs)
        return [
            self._disturbed(y) if is_rounded and value.dtype.is_inexact else y for value, y in zip(op.outputs, outputs)
        ]

    def _disturbed(self, array: Any) -> Any:
        return np.asarray(array) * (1 + np.finfo(float).eps * self._rng.choice([-1, 1], array.shape))

    def _numbers(self, op: Op[Any], value: Value, array: Any) -> NDArray[Any]:
        if not value.dtype.is_inexact:
            return np.asarray(array)
        array = (
            self._wide.literals(op, value) if isinstance(value, Constant) and takes_literals(op) else np.asarray(array)
        )
        return np.asarray(
            np.frompyfunc(self._mp.mpf, 1, 1)(array if array.dtype == object else array.astype(float)), object
        )

    def _output(self, op: Op[Any], inputs: list[NDArray[Any]]) -> Any:
        """None for an op that it does not know."""
        x, attrs = inputs[0], op.attrs
        if op.name == "integer_pow":
            return np.frompyfunc(functools.partial(self._real, self._power), 2, 1)(x, attrs.exponent)
        if op.name in self._functions and (op.name != "convert" or op.output.dtype.is_inexact):
            return np.frompyfunc(functools.partial(self._real, self._functions[op.name]), len(inputs), 1)(*inputs)
        if op.name in RUN_IN_NUMPY and combiner(op) == "set":
            return moved(op, inputs, self._mp.mpf(fill_value(op) or 0))
        if op.name in RUN_IN_NUMPY and combiner(op) == "add":
            total, positions = x.flatten(), places(op, inputs[2:])
            np.add.at(total, positions[positions >= 0], np.broadcast_to(inputs[1], positions.shape)[positions >= 0])
            return total.reshape(x.shape)
        if op.name in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"):
            return getattr(np, op.name.removeprefix("reduce_"))(x, attrs.axes)
        if op.name in ("cumsum", "cumprod"):
            order = (slice(None),) * attrs.axis + (slice(None, None, -1 if attrs.reverse else 1),)
            return getattr(np, op.name)(x[order], attrs.axis)[order]
        return _dot(op, *inputs) if op.name == "dot" else None

    def _real(self, function: Callable[..., Any], *numbers: Any) -> Any:
        """mpmath goes on into the complex plane, or raises, where a float is NaN."""
        try:
            result = function(*numbers)
        except (ValueError, ZeroDivisionError):
            return self._mp.nan
        if isinstance(result, self._mp.mpc):
            return self._mp.nan
        is_huge = isinstance(result, self._mp.mpf) and self._mp.mag(result) > _LARGEST_EXPONENT
        return result * self._mp.inf if is_huge else result

    def _divide(self, x: Any, y: Any) -> Any:
        return x / y if y else x * self._mp.inf

    def _power(self, x: Any, y: Any) -> Any:
        return self._mp.inf if not x and y < 0 else self._mp.power(x, y)


def as_doubles(array: Any) -> Any:
    """Any other array stays as it is."""
    return array.astype(float) if isinstance(array, np.ndarray) and array.dtype == object else array


def _work(op: Op[Any]) -> int:
    has_floats = any(x.dtype.is_inexact for x in (*op.inputs, *op.outputs))
    return _WORK_OF_AN_OP + (_terms(op) if has_floats else 0)


def _terms(op: Op[Any]) -> int:
    size = max((fixed(x.type.size) for x in (*op.inputs, *op.outputs)), default=0)
    if op.name != "dot":
        return size
    return fixed(op.output.type.size) * math.prod(static_shape(op.inputs[0])[axis] for axis in op.attrs.lhs_contracting)


def _dot(op: Op[Any], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    matrices = []
    for x, factor in zip((left, right), factors(op)):
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (factor.batch, factor.free, factor.contracted)]
        matrices.append(x.transpose(factor.order).reshape(sizes))
    return np.asarray(matrices[0] @ matrices[1].swapaxes(1, 2)).reshape(static_shape(op.output))

"""Formulas for e = exp(x) and its total t that neither overflow nor cancel."""

from dataclasses import dataclass
from typing import TypeAlias

from jaxtrans.ir import Builder, Constant, Type, Value
from jaxtrans.ir import attrs as a

Axes: TypeAlias = tuple[int | None, ...]
"""For each axis of a value, the axis of x that runs along it, if e or t varies along it."""

_AROUND_A_MAXIMUM = ("reshape", "broadcast", "stop_gradient", "max", "where")


@dataclass(frozen=True)
class Total:
    """t: the sum of exp(x) over `axes`, or 1 + exp(x) if there are none."""

    x: Value
    axes: tuple[int, ...] = ()

    def is_bounded(self, i: int, j: int) -> bool:
        """Whether e**i * t**j lies between 0 and 1."""
        return i >= 0 and (i + j == 0 if self.axes else i + j <= 0)

    def is_shifted(self, b: Builder) -> bool:
        """Whether x already has its maximum taken off, as in `jax.nn.softmax`, so that neither e nor t overflows."""
        shift = b.match(self.x, "sub")
        layer = [shift.inputs[1]] if shift and self.axes else []
        for _ in range(2 * len(_AROUND_A_MAXIMUM)):
            if any(b.match(value, "reduce_max") for value in layer):
                return True
            layer = list({x: None for value in layer if (op := b.match(value, *_AROUND_A_MAXIMUM)) for x in op.inputs})
        return False

    def powers(self, b: Builder, i: int, j: int, axes: Axes) -> Value:
        """e**i * t**j, where that is bounded or j is 0."""
        if j == 0:
            parts = [(b.elementwise("exp", self.x), i)]
        elif self.axes:
            e = b.elementwise("exp", self._shifted(b))
            parts = [(b.elementwise("div", e, self._reduce(b, "reduce_sum", e)), i)]
        else:
            parts = [(b.elementwise("logistic", self.x), i), (b.elementwise("logistic", self._negated(b)), -i - j)]
        product: Value = Constant(1, self.x.dtype)
        for base, exponent in parts:
            if exponent:
                product = b.elementwise("mul", product, b.elementwise("integer_pow", base, attrs=a.Exponent(exponent)))
        return _laid_out(b, product, axes)

    def log(self, b: Builder, axes: Axes) -> Value:
        """log(t)."""
        if not self.axes:
            return _laid_out(b, _softplus(b, self.x), axes)
        logarithm = self._shifted_log(b)
        return _laid_out(b, logarithm if self.is_shifted(b) else b.elementwise("add", self._peak(b), logarithm), axes)

    def log_share(self, b: Builder, axes: Axes) -> Value:
        """log(e / t)."""
        if not self.axes:
            return _laid_out(b, b.elementwise("neg", _softplus(b, self._negated(b))), axes)
        return _laid_out(b, b.elementwise("sub", self._shifted(b), self._shifted_log(b)), axes)

    def _negated(self, b: Builder) -> Value:
        return b.elementwise("neg", self.x)

    def _reduce(self, b: Builder, name: str, value: Value) -> Value:
        rest = tuple(dim for axis, dim in enumerate(value.shape) if axis not in self.axes)
        reduced = b.op(name, [value], Type(rest, value.dtype), a.Axes(self.axes))
        return b.reshape(reduced, [1 if axis in self.axes else dim for axis, dim in enumerate(value.shape) if rest])

    def _peak(self, b: Builder) -> Value:
        largest = self._reduce(b, "reduce_max", self.x)
        # A row that is masked with -inf throughout must not give inf - inf.
        peak = b.elementwise("where", b.elementwise("is_finite", largest), largest, 0)
        peak.name = "peak"
        return peak

    def _shifted(self, b: Builder) -> Value:
        if self.is_shifted(b):
            return self.x
        shifted = b.elementwise("sub", self.x, self._peak(b))
        shifted.name = "shifted"
        return shifted

    def _shifted_log(self, b: Builder) -> Value:
        return b.elementwise("log", self._reduce(b, "reduce_sum", b.elementwise("exp", self._shifted(b))))


def _softplus(b: Builder, x: Value) -> Value:
    # With `max` and `abs` in place of `where`, JAX would get the derivatives of the output wrong at 0.
    is_positive = b.elementwise("gt", x, 0)
    small = b.elementwise("exp", b.elementwise("where", is_positive, b.elementwise("neg", x), x))
    return b.elementwise("add", b.elementwise("where", is_positive, x, 0), b.elementwise("log1p", small))


def _laid_out(b: Builder, value: Value, axes: Axes) -> Value:
    """A scalar, or a value with the axes of x, arranged to broadcast against one that has `axes`."""
    if not value.shape:
        return value
    order = [axis for axis in axes if axis is not None]
    turned = b.transpose(value, order + [axis for axis in range(len(value.shape)) if axis not in order])
    return b.reshape(turned, [1 if axis is None else value.shape[axis] for axis in axes])

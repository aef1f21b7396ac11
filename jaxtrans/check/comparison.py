"""Compares one output with JAX's, element by element."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxtrans.ir import DType, dtype_of
from jaxtrans.precision.rounding import float_limits

_RTOL = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}
_SPREAD_FACTOR = 4
_DOUBT = 10
# An allowance above this share of a value's size leaves nothing of the value to check.
_UNDETERMINED = 0.25
_MOST_EQUAL_ELEMENTS = 1 << 16

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Tolerance:
    """The user's tolerances; None stands for the default."""

    rtol: float | None = None
    atol: float | None = None

    def relative(self, dtype: DType) -> float:
        return _default_rtol(dtype) if self.rtol is None else self.rtol

    def allows_for_rounding(self, dtype: DType) -> bool:
        """The allowance takes the place of an `atol`, and would defeat an `rtol` that is stricter than usual."""
        return self.atol is None and self.relative(dtype) >= _default_rtol(dtype)


class Comparison:
    """The elements of one output. Each is `unexplained` until some run of the reference accounts for it."""

    def __init__(
        self, label: str, got: NDArray[Any], want: NDArray[Any], tolerance: Tolerance, skips_equal: bool = False
    ) -> None:
        """With `skips_equal`, a large output stands for those elements that differ at all, and a sample of the rest."""
        self.label, self.whole = label, got
        self._positions = _unequal_positions(got, want) if skips_equal else None
        self.got, self.want = got, want = self._part(got), self._part(want)
        self._dtype = dtype = dtype_of(want.dtype)
        self._got, self._want = widen(got), widen(want)
        self._rtol = tolerance.relative(dtype)
        self.allows_for_rounding = tolerance.allows_for_rounding(dtype)
        sizes = np.abs(self._want[np.isfinite(self._want) & (self._want != 0)])
        self._typical = float(np.median(sizes)) if sizes.size else 0.0
        self._atol = tolerance.atol or 0.0
        if dtype.is_inexact and tolerance.atol is None:
            limits = float_limits(dtype.numpy)
            last_bits = float(limits.eps) * self._typical * (1 if dtype.is_narrow_float else 8)
            # XLA flushes subnormals, which shows in sums up to 1 / eps times as large. Narrow ranges are not flushed.
            flushed = float(limits.tiny) / (float(limits.eps) if limits.nexp >= 8 else 1)
            self._atol = flushed + last_bits if self.allows_for_rounding else flushed
        self.is_direct = self._matches(want)
        self.unexplained: Mask = ~self.is_direct
        self.repaired = np.zeros(want.shape, bool)
        self.undetermined = np.zeros(want.shape, bool)
        """The elements that passed only because rounding decides them altogether."""
        self._is_rounding = np.zeros(want.shape, bool)

    def _part(self, array: NDArray[Any]) -> NDArray[Any]:
        is_whole = self._positions is not None and array.shape == self.whole.shape
        return array.reshape(-1)[self._positions] if is_whole else array

    def place(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Where an element lies in the whole output."""
        return (
            index
            if self._positions is None
            else tuple(map(int, np.unravel_index(self._positions[index], self.whole.shape)))
        )

    @property
    def expected(self) -> NDArray[Any]:
        """JAX's result, with the signs and bases that the emitted code chose where those are free."""
        return self._want

    @property
    def tolerated(self) -> Mask:
        """The floats that passed only as rounding errors."""
        return np.asarray(self._is_rounding & self._dtype.is_inexact)

    @property
    def proven(self) -> Mask:
        """The elements that could have differed, and did not."""
        return np.asarray((~self.unexplained & ~self.undetermined & ~np.isnan(self._want)) | self.repaired)

    def accept_equal(self, other: NDArray[Any]) -> None:
        """Accepts the elements that agree with another run."""
        if (other := self._part(other)).shape == self.want.shape:
            self.unexplained = self.unexplained & ~self._matches(other)

    def accept_spread(self, base: NDArray[Any], moved: NDArray[Any]) -> None:
        """Accepts errors comparable to the distance between two runs that differ only in their rounding."""
        if not self.allows_for_rounding:
            return
        first, second = widen(self._part(base)), widen(self._part(moved))
        allowance = np.abs(second - first) * (_SPREAD_FACTOR if self._dtype.is_inexact else 1)
        is_near = np.isfinite(allowance) & (np.abs(self._got - self._want) <= allowance)
        # Integers too large for float64 to tell apart must not pass as equal.
        is_near &= allowance > 0
        tips_over = (_class(first) != _class(second)) & (_class(self._got) != _class(self._want))
        is_vague = tips_over | (allowance > _UNDETERMINED * np.maximum(np.abs(self._want), self._typical))
        # A diverging iteration can end anywhere. The floor leaves out the small remains of a cancellation.
        diverges = self._dtype.is_inexact & (np.abs(second - first) > np.maximum(np.abs(first), 1) / 2)
        is_vague |= diverges
        accepted = self.unexplained & (is_near | tips_over | diverges)
        self._is_rounding = self._is_rounding | accepted
        self.undetermined = self.undetermined | (accepted & is_vague)
        self.unexplained = self.unexplained & ~accepted

    def allowance(self, moved: NDArray[Any], *, allows_repairs: bool) -> NDArray[Any]:
        """The error that each element may have, given a run that differs only in its rounding."""
        is_finite, other = np.isfinite(self._want), widen(moved)
        allowed = np.where(is_finite, self._atol + self._rtol * np.abs(self._want), 0)
        spread = np.abs(other - self._want) * (_SPREAD_FACTOR if self._dtype.is_inexact else 1)
        allowed = np.where(_class(self._want) != _class(other), np.inf, np.fmax(allowed, spread))
        return np.where(~is_finite & (allows_repairs or self._dtype.kind == "complex"), np.inf, allowed)

    def rebase(self, other: NDArray[Any]) -> None:
        """From now on compares with another result that is just as right."""
        self._want = np.where(self.unexplained, widen(self._part(other)), self._want)
        self.accept_equal(other)

    def accept_underflow(self, base: NDArray[Any], lifted: NDArray[Any]) -> None:
        """Accepts a misplaced NaN or inf that depends on a subnormal number, which XLA takes for zero."""
        first, second = widen(self._part(base)), widen(self._part(lifted))
        depends = (first != second) & ~(np.isnan(first) & np.isnan(second))
        accepted = self.unexplained & depends & (_class(self._got) != _class(self._want)) & self.allows_for_rounding
        self.undetermined, self.unexplained = self.undetermined | accepted, self.unexplained & ~accepted

    def ignore_free_signs(self, positive: NDArray[Any], negative: NDArray[Any]) -> None:
        """From now on compares only the size of the elements that change with the sign of eigenvectors."""
        first, second = widen(self._part(positive)), widen(self._part(negative))
        is_free = np.isclose(first, -second, rtol=self._rtol, atol=0) & (first != 0)
        if self._dtype.is_inexact and is_free.any():
            self._got, self._want = (np.where(is_free, np.abs(x), x) for x in (self._got, self._want))
            self.accept_equal(self._want)

    def accept_repairs(self, precise: NDArray[Any] | None) -> None:
        """Accepts finite values in place of NaN or inf, and values that agree with the `precise` result."""
        is_repair = np.isfinite(self._got) & ~np.isfinite(self._want)
        if precise is not None and precise.shape == self.want.shape:
            is_repair |= self._matches(precise) & np.isfinite(self._got)
        is_repair &= self.unexplained | self.undetermined
        self.repaired = self.repaired | is_repair
        self.unexplained, self.undetermined = self.unexplained & ~is_repair, self.undetermined & ~is_repair

    def is_about(self, low: Any, high: Any) -> Mask:
        """Where the value lies between the bounds. A repair gets more room, as its formula may cancel."""
        low, high = widen(np.asarray(low)), widen(np.asarray(high))
        room = (
            self._rtol * _DOUBT * np.maximum(abs(low), abs(high))
            + self._atol
            + self._rtol / _DOUBT * min(self._typical or 1, 1)
        )
        return np.asarray(abs(self._got - (low + high) / 2) <= abs(high - low) / 2 + room)

    def is_within(self, other: NDArray[Any], room: NDArray[Any]) -> Mask:
        """Where the value is no further from `other` than `room` and the tolerance."""
        return np.asarray(np.abs(self._got - other) <= room + self._atol + self._rtol * np.abs(other))

    @property
    def agreeing(self) -> Mask:
        """The finite elements that count as equal to JAX's, however that was shown."""
        return np.asarray(self.proven & ~self.repaired & np.isfinite(self._want) & np.isfinite(self._got))

    def worst(self, among: Mask) -> tuple[float, tuple[int, ...]] | None:
        """The largest error among these elements, and its index."""
        if not among.any():
            return None
        distance = np.abs(self._got - self._want)
        scale = np.maximum(np.abs(self._want), self._typical)
        errors = np.nan_to_num(distance / np.where(scale > self._atol, scale, 1), nan=np.inf, posinf=np.inf)
        index = np.unravel_index(np.argmax(np.where(among, errors, -1)), among.shape)
        return float(errors[index]), tuple(map(int, index))

    def _matches(self, other: NDArray[Any]) -> Mask:
        if self._dtype.kind == "float0":
            return np.ones(other.shape, bool)
        if not self._dtype.is_inexact:
            return np.asarray(np.equal(self.got, other))
        other = widen(other)
        is_close = np.abs(self._got - other) <= self._atol + self._rtol * np.abs(other)
        return np.asarray(np.where(np.isfinite(other), is_close, _class(self._got) == _class(other)))


def _unequal_positions(got: NDArray[Any], want: NDArray[Any]) -> NDArray[Any] | None:
    """None unless they are few, as in state of which one row was written."""
    if want.size <= 4 * _MOST_EQUAL_ELEMENTS or dtype_of(want.dtype).kind == "float0":
        return None
    is_kept = np.not_equal(got, want).reshape(-1)
    is_kept[:: want.size // _MOST_EQUAL_ELEMENTS] = True
    return np.flatnonzero(is_kept) if 2 * np.count_nonzero(is_kept) < want.size else None


def _default_rtol(dtype: DType) -> float:
    return _RTOL.get(dtype.name, float(float_limits(dtype.numpy).eps)) if dtype.is_inexact else 0.0


def widen(array: NDArray[Any]) -> NDArray[Any]:
    """As float64 or complex128."""
    kind = dtype_of(array.dtype).kind
    return np.zeros(array.shape) if kind == "float0" else array.astype(complex if kind == "complex" else float)


def _class(array: NDArray[Any]) -> NDArray[Any]:
    """0 if finite, 2 for NaN, and the sign of an infinity. Complex infinities and NaNs are one class, as in C."""
    if np.iscomplexobj(array):
        return np.where(np.isfinite(array), 0, 2)
    return np.where(np.isnan(array), 2, np.where(np.isinf(array), np.sign(array), 0))

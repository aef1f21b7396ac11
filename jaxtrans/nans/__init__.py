"""Finds the op that a NaN or an inf in a function's result comes from."""

from jaxtrans.nans.diagnosis import find_nan
from jaxtrans.nans.finding import Finding

__all__ = ["Finding", "find_nan"]

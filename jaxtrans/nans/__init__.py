"""Finds the op that a NaN or an inf in a function's result comes from."""

from jaxtrans.nans.finding import Finding
from jaxtrans.nans.search import find_nan

__all__ = ["Finding", "find_nan"]

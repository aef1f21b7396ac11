"""Tells whether a function's result is true, where it is lost if not, and what mends it."""

from jaxtrans.diagnosis.entry import find_error, find_nan
from jaxtrans.diagnosis.finding import Finding

__all__ = ["Finding", "find_error", "find_nan"]

"""Cuts a failing program down to a script for a bug report."""

from jaxtrans.shrinking.script import Shrunk
from jaxtrans.shrinking.search import shrink

__all__ = ["Shrunk", "shrink"]

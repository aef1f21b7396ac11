"""Opt-in rewrites of expressions that overflow or cancel."""

from jaxtrans.passes.stabilize.rewrites import Rewrite, stabilize

__all__ = ["Rewrite", "stabilize"]

"""Compares emitted code with JAX. docs/checking.md describes the rules."""

from jaxtrans.check.report import Report

__all__ = ["Report"]

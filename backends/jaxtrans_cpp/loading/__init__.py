"""Calls built libraries, from Python and from XLA."""

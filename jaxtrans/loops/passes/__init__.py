"""Passes from loop nests to loop nests. `compiler.py` runs them in order."""

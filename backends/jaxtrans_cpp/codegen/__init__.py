"""Prints loop nests as C++."""

"""Finds a backend, and runs the stages from a traced function to source."""

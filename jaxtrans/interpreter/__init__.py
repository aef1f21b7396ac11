"""Runs the IR with JAX, for finding faults and for checks. Programs never run on it."""

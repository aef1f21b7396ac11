"""Brings a module down to the ops that one backend supports."""

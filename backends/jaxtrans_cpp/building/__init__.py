"""Builds shared libraries for this process, and caches them."""

"""File skeletons, the C++ runtime, and helper functions that the built-in targets copy into their output."""

from pathlib import Path

TEMPLATES = Path(__file__).parent

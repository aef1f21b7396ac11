"""The command's exit codes."""

import enum


class ExitCode(enum.IntEnum):
    FINE = 0
    DISAGREES = 1
    """Also when `--find-nan` finds one."""
    BAD_INPUT = 2
    UNSUPPORTED = 3
    INTERRUPTED = 130

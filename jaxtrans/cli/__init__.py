"""The `jaxtrans` command. docs/cli.md describes it."""

import os
import sys
import traceback
from collections.abc import Sequence

from jaxtrans.cli.exit_code import ExitCode
from jaxtrans.cli.options import parse_options
from jaxtrans.driver.registry import targets
from jaxtrans.errors import TranspileError, UnsupportedError
from jaxtrans.progress import stage


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    options = parse_options(sys.argv[1:] if argv is None else argv)
    if options.list_targets:
        print("\n".join(targets()))
        return ExitCode.FINE
    from jaxtrans.cli.terminal import Terminal

    terminal = Terminal()
    try:
        with terminal.reserving_stdout():
            with stage("Loading JAX"):
                from jaxtrans.cli.command import run
            return run(options, terminal)
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except Exception as error:
        if os.environ.get("JAXTRANS_TRACEBACK"):
            traceback.print_exc()
        terminal.error(_message(error))
        return ExitCode.UNSUPPORTED if isinstance(error, UnsupportedError) else ExitCode.BAD_INPUT
    finally:
        terminal.print_result()


def _message(error: Exception) -> str:
    if isinstance(error, TranspileError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory: {error}. --no-check emits the source without running anything"
    return f"unexpected {type(error).__name__}: {error}\n  Set JAXTRANS_TRACEBACK=1 to see where it was raised."

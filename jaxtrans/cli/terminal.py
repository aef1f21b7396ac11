"""What the command prints. Only its result goes to stdout; colour appears only on a terminal."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from jaxtrans.check.streams import STDERR, STDOUT, stdout_sent_to

_MOST_HIGHLIGHTED_LINES = 5000


class Terminal:
    """Messages are printed at once, and the result at the end."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True, highlight=False)
        self._result: tuple[str, str] | None = None

    def note(self, message: str, style: str = "") -> None:
        self._console.print(Text(message, style))

    def warning(self, message: str) -> None:
        self._console.print(Text.assemble(("warning: ", "bold yellow"), message))

    def error(self, message: str) -> None:
        self._console.print(Text.assemble(("error: ", "bold red"), message))

    @contextlib.contextmanager
    def reserving_stdout(self) -> Iterator[None]:
        """Sends to stderr whatever the user's code prints, from Python or from C, and shortens warnings."""
        with stdout_sent_to(STDERR), contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: self.warning(str(message))
            yield

    def set_result(self, text: str, language: str) -> None:
        """What `print_result` prints; `language` names a Pygments lexer."""
        self._result = (text if text.endswith("\n") else text + "\n", language)

    def print_result(self) -> None:
        if self._result is None:
            return
        text, language = self._result
        try:
            if sys.stdout.isatty() and text.count("\n") <= _MOST_HIGHLIGHTED_LINES:
                from rich.syntax import Syntax

                highlighted = Syntax(text, language, theme="ansi_dark", background_color="default").highlight(text)
                Console(soft_wrap=True).print(highlighted, end="")
            elif hasattr(sys.stdout, "buffer"):
                # Source is UTF-8 whatever the locale says.
                sys.stdout.buffer.write(text.encode())
            else:
                sys.stdout.write(text)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has seen enough. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)

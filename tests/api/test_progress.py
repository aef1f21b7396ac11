"""Long work shows its stage on a terminal, and nothing in a pipe."""

import os
import pty
import subprocess
import sys

SCRIPT = "import jaxtrans, time; jaxtrans.transpile(lambda x: time.sleep(2.5) or x, 1.0)"


def test_only_a_terminal_is_shown_the_stage():
    screen, terminal = pty.openpty()
    command, environment = [sys.executable, "-c", SCRIPT], {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal, env=environment) as shown:
        piped = subprocess.run(command, capture_output=True, env=environment, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as file:
        assert shown.returncode == 0 and b"Tracing" in file.read(4096)
    assert b"Tracing" not in piped.stderr + piped.stdout

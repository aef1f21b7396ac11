"""The loop layer's printer and verifier."""

import re

import pytest
from support import ROOT

from jaxtrans import loops
from jaxtrans.cli import main
from jaxtrans.ir import dims
from jaxtrans.ir.types import F32, I32
from jaxtrans.loops.folding import literal
from jaxtrans.loops.verifier import verify
from jaxtrans.loops.writer import Writer

WRITER, ONE = Writer(loops.Target()), literal(1, F32)
X, Y, T = (loops.Buffer(name, F32, 8) for name in "xyt")
I, V = WRITER.counter(0, 8), WRITER.variable(F32)  # noqa: E741


def loop(*body, **hints):
    return loops.For(I, 0, 8, body, **hints)


@pytest.mark.parametrize(
    ("fault", "body"),
    [
        ("not in scope", [loop(loops.Let(V, ONE)), loops.Store(Y, 0, V)]),
        ("not in scope", [loops.Copy(Y, T)]),
        ("writes what is fixed", [loops.Store(X, 0, ONE)]),
        ("writes what is fixed", [loops.Let(V, ONE), loops.Assign(V, ONE)]),
        ("defines a name again", [loops.Allocate(T), loops.Allocate(T)]),
        ("out of bounds", [loop(loops.Store(Y, dims.variable(I) + 8, ONE))]),
        ("types differ", [loops.Store(Y, 0, literal(1, I32))]),
        ("write one element", [loop(loops.Store(Y, 0, ONE), independent=True)]),
        ("assign to one variable", [loops.Declare(V, ONE), loop(loops.Assign(V, ONE), independent=True)]),
        ("threads accumulate", [loops.Declare(V, ONE), loop(loops.Accumulate(V, ONE, "add"), threads=1)]),
        ("does not fit", [loops.Allocate(T, 4)]),
    ],
)
def test_the_verifier_names_a_fault(fault, body):
    with pytest.raises(AssertionError, match=fault):
        verify(loops.Procedure("f", (X,), (Y,), tuple(body), 32, 0, 0, False))


def test_the_manual_shows_what_the_command_prints(tmp_path, capfd):
    page = (ROOT / "docs/loops.md").read_text()
    (tmp_path / "rows.py").write_text(re.search(r"```python\n(# rows.py\n.*?)```", page, re.DOTALL)[1])
    first, last = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    command = [str(tmp_path / "rows.py"), "--arg", "f32[1000,300]", "--show"]
    assert main([*command, "loops"]) == 0
    assert capfd.readouterr().out == last
    assert main([*command, "passes"]) == 0
    assert f"{first}\n# after fuse\n" in capfd.readouterr().out
    assert main([*command, "loops", "--target", "numpy"]) == 2
    assert "makes no loops" in capfd.readouterr().err

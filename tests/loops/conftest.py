import pytest

import jaxtrans
from jaxtrans import loops


@pytest.fixture
def lowered(monkeypatch):
    """Gives the loop program that the cpp target prints for a function."""
    programs, lower = [], loops.lower
    monkeypatch.setattr(loops, "lower", lambda *arguments: programs.append(lower(*arguments)) or programs[-1])

    def run(function, *arguments, **options):
        jaxtrans.transpile(function, *arguments, target="cpp", options=options)
        return programs[-1]

    return run

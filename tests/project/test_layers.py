"""Imports go one way."""

import ast

import pytest
from support import ROOT

# Each imports only those before it.
ORDER = """errors streams naming ir excerpts sizes saving ranks semantics decompositions passes backend registry emit
loops evaluate frontend leaves lowering pipeline nans calling embedding check program api compat testing cli""".split()
FOR_BACKENDS = {"backend", "emit", "errors", "ir", "loops", "passes", "ranks", "sizes"}


def imports(place):
    paths = list(place.rglob("*.py")) or [place.with_suffix(".py")]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}


def layers(names):
    return {name.split(".")[1] for name in names if name.startswith("jaxtrans.")}


def test_every_layer_has_its_place():
    assert {path.stem for path in (ROOT / "jaxtrans").glob("[a-z]*")} - {"py"} == set(ORDER)


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_lower_ones(layer):
    names = imports(ROOT / "jaxtrans" / layer)
    assert layers(names) <= set(ORDER[: ORDER.index(layer) + 1])
    assert not [name for name in names if name.startswith("jaxtrans_")]
    if layer in ("ir", "loops", "emit", "passes"):
        assert not [name for name in names if name.split(".")[0] == "jax"]


@pytest.mark.parametrize("backend", ["jaxtrans_python", "jaxtrans_numpy", "jaxtrans_cpp"])
def test_a_backend_knows_neither_the_frontend_nor_another_backend(backend):
    names = imports(ROOT / "backends" / backend)
    assert layers(names) <= FOR_BACKENDS
    assert {name.split(".")[0] for name in names if name.startswith("jaxtrans_")} <= {backend, "jaxtrans_templates"}

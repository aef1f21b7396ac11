"""Imports go one way."""

import ast
import functools
import graphlib
import re

import pytest
from support import ROOT

from jaxtrans import ir

# Each imports only those before it.
ORDER = """errors progress weights_file cache ir simplify spmd passes backend emit interpreter frontend precision
legalize loops dialect driver runtime sparse diagnosis check program api jitting shrinking compat testing cli""".split()
BACKENDS = ["jaxtrans_python", "jaxtrans_numpy", "jaxtrans_cpp", "jaxtrans_torch"]
MODULES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in (ROOT, ROOT / "backends")
    for path in root.glob("jaxtrans*/**/*.py")
}


@functools.cache
def imports(module):
    """Those inside functions and under TYPE_CHECKING count too."""
    nodes = list(ast.walk(ast.parse(MODULES[module].read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    named = {
        (n.module, f"{n.module}.{alias.name}") for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names
    }
    return plain | {full if full in MODULES else source for source, full in named}


def imports_under(package):
    return {name for module in MODULES if f"{module}.".startswith(f"{package}.") for name in imports(module)}


def layers(names):
    return {name.split(".")[1] for name in names if name.startswith("jaxtrans.")}


def test_no_import_goes_in_a_circle():
    # The package's own table of names imports nothing until a name is used.
    graph = {module: imports(module) & MODULES.keys() - {"jaxtrans"} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_every_layer_has_its_place():
    assert layers(MODULES) - {"__main__"} == set(ORDER)


@pytest.mark.parametrize("layer", ORDER)
def test_a_layer_imports_only_lower_ones(layer):
    assert layers(imports_under(f"jaxtrans.{layer}")) <= set(ORDER[: ORDER.index(layer) + 1])


@pytest.mark.parametrize("layer", ["ir", "simplify", "spmd", "passes", "emit", "loops"])
def test_a_layer_on_the_ir_needs_no_jax(layer):
    assert not [name for name in imports_under(f"jaxtrans.{layer}") if name.split(".")[0] == "jax"]


def test_the_core_names_no_backend_and_no_template():
    core = "".join(path.read_text() for module, path in MODULES.items() if module.split(".")[0] == "jaxtrans")
    assert not [package for package in (*BACKENDS, "jaxtrans_templates") if package in core]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_imports_only_what_the_manual_calls_public(backend):
    names = imports_under(backend)
    table = (ROOT / "docs" / "backends.md").read_text().partition("| Module | For |")[2].partition("\n\n")[0]
    public = set(re.findall(r"`(jaxtrans[.\w]+)`", table)) | {f"jaxtrans.ir.{name}" for name in ir.__all__}
    assert {name for name in names if name.startswith("jaxtrans.")} <= public
    assert {name.split(".")[0] for name in names if name.startswith("jaxtrans_")} <= {backend, "jaxtrans_templates"}

"""No module imports itself by way of others, not even inside a function or for type checking."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "ti_adstack"


def import_graph(package):
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in modules else node.module for name in submodules)

    return {name: modules.keys() & imported(path) for name, path in modules.items()}


def test_the_package_has_no_cycle():
    graph = import_graph(PACKAGE)
    assert "ti_adstack.ir.nodes" in graph["ti_adstack.ir.builder"]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_hidden_cycle_is_found(tmp_path):
    package = tmp_path / "package"
    package.mkdir()
    (package / "a.py").write_text("if TYPE_CHECKING:\n    from package.b import B\n")
    (package / "b.py").write_text("def late():\n    from package import a\n")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()

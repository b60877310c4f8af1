"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "ti_adstack"

BASE = {"errors", "limits", "options"}
CORE = {*BASE, "ir", "passes", "executor", "memory"}  # none of which knows Taichi
HOST = {*CORE, "capture", "host", "taichi"}
LAUNCH = {*HOST, "backends", "compile", "launch"}
MAY_IMPORT = {
    "errors": set(),
    "limits": set(),
    "options": {"errors"},
    "ir": BASE,
    "passes": {*BASE, "ir"},
    "capture": {*BASE, "ir"},
    "executor": BASE,
    "memory": CORE,
    "tape": CORE,
    "host": HOST,
    "backends": HOST,
    "compile": {*HOST, "backends"},
    "launch": LAUNCH,
    "session": {*LAUNCH, "tape"},
    "reporting": {*LAUNCH, "tape", "session"},
    "interop": {*LAUNCH, "tape", "session", "derivatives"},
    "derivatives": {*LAUNCH, "tape", "session"},
    "tools": {*LAUNCH, "tape", "session", "derivatives"},
}
TOP = {"__init__", "__main__", "api", "cli", "func"}  # these may import anything
PARTS = sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")})


def names_used(part):
    """Each dotted name that is imported, or reached from `ti`, with its file."""
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Attribute) and (name := ast.unparse(node)).startswith("ti."):
                yield path, "taichi" + name.removeprefix("ti")


def target_of(name):
    root, _, rest = name.partition(".")
    return {"ti_adstack": rest.partition(".")[0] or "__init__", "taichi": "taichi"}.get(root)


def is_private_to_taichi(name):
    root, *rest = name.split(".")
    return root == "taichi" and (rest[:1] == ["lang"] or any(word.startswith("_") for word in rest))


@pytest.mark.parametrize("part", [part for part in PARTS if part not in TOP])
def test_a_part_imports_only_those_below_it(part):
    allowed = {None, part, *MAY_IMPORT[part]}
    assert [(path.name, name) for path, name in names_used(part) if target_of(name) not in allowed] == []


def test_only_host_uses_taichis_private_names():
    users = {part for part in PARTS for path, name in names_used(part) if is_private_to_taichi(name)}
    assert users == {"host"}

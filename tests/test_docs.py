"""The README and docs/ say what the code does."""

import dataclasses
import inspect
import os
import re
import runpy
from pathlib import Path

import pytest
import taichi as ti

import ti_adstack
from ti_adstack import errors, limits, options
from ti_adstack.executor import cache
from ti_adstack.ir.printer import format_program
from ti_adstack.passes.ad.reverse.stacks import Stack
from ti_adstack.passes.ad.reverse.sweep import differentiate
from ti_adstack.session.dispatch import dispatcher

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# With the machine: times, the stacks of all threads together, the width of a table, and the doubt of a difference.
VARIES = re.compile(r"[\d.]+ (?:us|ms|s)\b|\d+%|[\d.]+ [KM]?B(?= \()|---+|± [\d.e+-]+")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return [body for tag, body in FENCE.findall(text_of(page)) if tag == language]


def comparable(output):
    return " ".join(VARIES.sub("?", output).split())


def links(page):
    found = re.findall(r'(?:\]\(|<img src=")([^)"\s]+)', FENCE.sub("", text_of(page)))
    return [link for link in found if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def table(page, first_heading):
    """The cells of each row, without backquotes."""
    rows = re.search(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", text_of(page), re.MULTILINE)[1]
    return [[cell.strip() for cell in row.replace("`", "").split("|")[1:-1]] for row in rows.splitlines()]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= set(links("README.md"))


def test_the_manual_lists_every_example():
    assert {f"../examples/{path.name}" for path in ROOT.glob("examples/*.py")} <= set(links("docs/getting-started.md"))


def test_ci_runs_the_readmes_test_command():
    [command] = [block.strip() for block in blocks("README.md", "sh") if "pytest" in block]
    assert f"\n{command} || exit\n" in text_of(".ci/run")


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Runs a page's Python blocks as one program, which starts Taichi and ti_adstack itself. Gives its globals."""
    monkeypatch.setenv("TI_OFFLINE_CACHE", "0")
    monkeypatch.setenv("COLUMNS", "120")  # of the report

    def run(page):
        program = "\n\n".join(blocks(page, "python"))
        for optional in re.findall(r"^import (torch|jax)$", program, re.MULTILINE):
            pytest.importorskip(optional)
        script = tmp_path / "example.py"
        script.write_text(program, encoding="utf-8")
        return runpy.run_path(str(script), run_name="__main__")

    yield run
    ti_adstack.uninstall()
    ti.reset()


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("error::ti_adstack.AdstackWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run_and_print_what_the_page_shows(page, run_page, tmp_path, capsys):
    run_page(page)
    printed = capsys.readouterr().out.replace(f"{tmp_path}{os.sep}", "")
    for shown in blocks(page, "output"):
        assert comparable(shown) in comparable(printed), printed


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_the_rule(page):
    """A block that is indented, or has another tag for Python, would not be run."""
    tags = [tag for tag, _ in FENCE.findall(text_of(page))]
    assert 2 * len(tags) == text_of(page).count("```")
    assert {tag for tag in tags if tag.lower().startswith("py")} <= {"python"}
    assert blocks(page, "python") or not blocks(page, "output")


def test_the_api_page_has_every_public_name_with_its_parameters():
    documented = dict(row[0].removesuffix(")").partition("(")[::2] for row in table("docs/api.md", "Name"))
    assert sorted(documented) == sorted(ti_adstack.__all__)
    for name, parameters in documented.items():
        if inspect.isfunction(function := getattr(ti_adstack, name)):
            assert re.findall(r"\w+", parameters) == list(inspect.signature(function).parameters)


def test_the_api_page_has_every_option_with_its_default_and_choices():
    rows = {name: (default.replace('"', "'"), values) for name, default, values in table("docs/api.md", "Option")}
    defaults = {field.name: repr(field.default) for field in dataclasses.fields(options.Options)}
    assert {name: default for name, (default, _) in rows.items()} == defaults
    for name, choices in (("strategy", options.STRATEGIES), ("backend", options.BACKENDS)):
        assert {"auto", *re.findall(r'"(\w+)"', rows[name][1])} == set(choices)


def test_the_api_page_has_every_error_and_environment_variable():
    kinds = {kind.__name__ for kind in errors.AdstackError.__subclasses__() if kind.__module__ == errors.__name__}
    assert {row[0] for row in table("docs/api.md", "Error")} == kinds
    sources = "".join(map(text_of, [*ROOT.glob("ti_adstack/**/*.py"), *ROOT.glob("tests/*/*.py"), "tests/conftest.py"]))
    assert {row[0] for row in table("docs/api.md", "Variable")} == set(re.findall(r"TI_ADSTACK_\w+", sources))


def test_the_limits_quoted_are_those_in_force():
    quoted = {name: int(value.replace(",", "")) for _, value, _, name in table("docs/limits.md", "Limit")}
    assert quoted == {name: value for name, value in vars(limits).items() if name.isupper()}
    assert f"default of {options.DEFAULT_BUDGET // 2**20} MiB" in text_of("docs/long-simulations.md")
    assert f"prunes itself to {cache.SIZE_LIMIT // 2**20} MiB" in text_of("docs/api.md")


def walk_through(kernel):
    """The plan and the listings of the kernel on the architecture page."""
    ti_adstack.install()
    kernel.grad(100)
    [usage] = dispatcher.metrics.kernels.values()
    model, derivative = usage.case.model, usage.sizing.derivative
    stacks = {loop: Stack(capacity) for loop, capacity in derivative.capacities.items()}
    adjoint = differentiate(derivative.program, derivative.activity, derivative.plans, stacks)
    programs = [model.lowered.program, model.program, adjoint, usage.sizing.run.variant.program]
    return [f"{plan.reason}\n" for plan in derivative.plans.values()], list(map(format_program, programs))


@pytest.mark.cpu_only  # the page shows the CPU's schedule
def test_the_architecture_page_shows_what_the_passes_make(run_page):
    plans, listings = walk_through(run_page("docs/architecture.md")["iterate"])
    assert blocks("docs/architecture.md", "plan") == plans
    for shown, made in zip(blocks("docs/architecture.md", "ir"), listings, strict=True):
        assert shown == made

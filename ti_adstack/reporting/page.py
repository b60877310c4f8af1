"""The report as HTML, with nothing to fetch and no script."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from ti_adstack.reporting import chart, facts, wording


class Line(NamedTuple):
    number: int
    text: str
    loops: list[facts.Loop]
    hints: list[facts.Hint]
    saved: list[facts.Saved]


def render(
    kernels: list[facts.Kernel],
    others: Sequence[facts.OtherKernel],
    tapes: list[facts.Tape],
    adjoints: list[str],
    is_document: bool,
) -> str:
    """Without `is_document`, an element to put in a notebook's page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ti_adstack.reporting", ""),
        autoescape=True,
        finalize=wording.printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    saved = tapes[-1].saved if tapes else []
    return environment.get_template("page.html.j2").render(
        kernels=[(kernel, _annotated(kernel, saved), text) for kernel, text in zip(kernels, adjoints, strict=True)],
        others=others,
        tapes=wording.distinct_tapes(tapes),
        bars=chart.memory_bars(kernels, tapes),
        is_document=is_document,
        wording=wording,
    )


def _annotated(kernel: facts.Kernel, saved: list[facts.Saved]) -> list[Line]:
    """The kernel's own lines. What stands in a `ti.func` is in the tables alone."""
    lines = [Line(number, text, [], [], []) for number, text in enumerate(kernel.source.split("\n"), kernel.line)]
    at: dict[tuple, Line] = defaultdict(lambda: Line(0, "", [], [], []))
    at.update({(kernel.file, line.number): line for line in lines})
    for loop in kernel.loops:
        at[loop.file, loop.line].loops.append(loop)
    for hint in kernel.hints:
        at[hint.file, hint.line].hints.append(hint)
    for values in saved:
        at[values.file, values.line].saved.append(values)
    return lines

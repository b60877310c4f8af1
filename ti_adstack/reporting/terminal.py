"""The report as rich's tables. Every string goes in as `Text`, so none is read as markup."""

import io
import shutil
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ti_adstack.reporting import facts, wording

_COLOURS = {"recompute": "green", "stack": "cyan", "checkpoint": "magenta", "native": "yellow"}
_NARROWEST, _WIDEST = 80, 140

# A rule under the heading and nothing else, in ASCII, since `print` may meet any encoding.
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def renderable(
    kernels: list[facts.Kernel], others: Sequence[facts.OtherKernel], tapes: list[facts.Tape]
) -> RenderableType:
    sections = [Group(*_kernel(kernel)) for kernel in kernels] or [Group(_text(wording.NOTHING_YET))]
    if others:
        sections.append(Group(_title(wording.OTHER_KERNELS, ""), _summary(wording.others_summary(others))))
    sections += [Group(*_tape(tape, note)) for tape, note in wording.distinct_tapes(tapes)]
    return Group(sections[0], *(Group("", section) for section in sections[1:]))


def plain_text(contents: RenderableType) -> str:
    width, out = min(max(shutil.get_terminal_size((120, 0)).columns, _NARROWEST), _WIDEST), io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False, legacy_windows=False).print(contents)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _kernel(kernel: facts.Kernel) -> Iterator[RenderableType]:
    yield _title(f"Kernel {kernel.name}", f"{kernel.file}:{kernel.line}")
    yield _summary(wording.kernel_summary(kernel))
    if kernel.loops:
        yield _indented(_loops(kernel), above=1)
    # Sentences go below the table, whose columns would break them into a word a line.
    notes = _grid()
    for loop in kernel.loops:
        notes.add_row(_place(loop, kernel), Text("\n").join([_text(loop.source, "bold"), _text(loop.reason)]))
    for hint in kernel.hints:
        notes.add_row(_place(hint, kernel), Text.assemble(("hint: ", "yellow"), _text(hint.message)))
    if notes.rows:
        yield _indented(notes, above=1)


def _loops(kernel: facts.Kernel) -> Table:
    table = _table("loop", "trips", "chain depth", "strategy", "stack")
    for loop in kernel.loops:
        table.add_row(
            _place(loop, kernel),
            _text(wording.trips(loop)),
            _text("\n".join(wording.chains(loop))),
            _text(wording.strategy(loop), _COLOURS[loop.strategy]),
            _text(wording.stacks(loop)),
        )
    return table


def _place(part: facts.Loop | facts.Hint, kernel: facts.Kernel) -> Text:
    return _text(wording.place(part.file, part.line, kernel.file), "dim")


def _tape(tape: facts.Tape, note: str) -> Iterator[RenderableType]:
    yield _title(f"Tape ({note})" if note else "Tape", f"{tape.file}:{tape.line}" if tape.file else "")
    yield _summary(wording.tape_summary(tape))
    if tape.saved:
        table = _table("field", "saved", "at", "source")
        for saved in tape.saved:
            cells = (
                saved.field,
                wording.size(saved.bytes),
                wording.place(saved.file, saved.line, tape.file),
                saved.source,
            )
            table.add_row(*map(_text, cells))
        yield _indented(table, above=1)


def _title(name: str, place: str) -> Text:
    return Text.assemble(_text(name, "bold"), "  ", _text(place, "dim"))


def _summary(rows: dict[str, str]) -> RenderableType:
    table = _grid()
    for label, value in rows.items():
        table.add_row(_text(label, "dim"), _text(value))
    return _indented(table)


def _grid() -> Table:
    return Table.grid(Column(overflow="fold"), Column(overflow="fold"), padding=(0, 2))


def _table(*headings: str) -> Table:
    return Table(
        *(Column(heading, overflow="fold") for heading in headings), box=_RULED, show_edge=False, pad_edge=False
    )


def _indented(table: Table, above: int = 0) -> Padding:
    return Padding(table, (above, 0, 0, 2), expand=False)


def _text(text: str, style: str = "") -> Text:
    return Text(wording.printable(text), style)

"""The bars of the page's memory chart."""

from collections.abc import Iterator
from typing import NamedTuple

from ti_adstack.reporting import facts, wording

_MOST_BARS = 16


class Bar(NamedTuple):
    label: str
    kind: str  # "stack", "recorded" or "tape"
    bytes: int


def memory_bars(kernels: list[facts.Kernel], tapes: list[facts.Tape]) -> list[Bar]:
    """The largest, in order. All are peaks, so that they share one scale."""
    found = [bar for kernel in kernels for bar in _kernel_bars(kernel)]
    found += [Bar(f"Tape at {wording.place(tape.file, tape.line)}: peak", "tape", tape.peak_bytes) for tape in tapes]
    return sorted((bar for bar in dict.fromkeys(found) if bar.bytes), key=lambda bar: -bar.bytes)[:_MOST_BARS]


def _kernel_bars(kernel: facts.Kernel) -> Iterator[Bar]:
    in_loops = 0
    for loop in kernel.loops:
        in_loops += loop.stack_bytes or 0
        place = wording.place(loop.file, loop.line, kernel.file)
        yield Bar(f"{kernel.name}, {place}: {loop.strategy}", "stack", loop.stack_bytes or 0)
    if not in_loops:
        yield Bar(f"{kernel.name}: stacks", "stack", kernel.stack_bytes or 0)
    yield Bar(f"{kernel.name}: recorded values", "recorded", kernel.recorded_bytes or 0)

"""Runs a forward pass of our own, with room for the values that it records."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ti_adstack.backends.interface import Memory
from ti_adstack.errors import BudgetError
from ti_adstack.ir.nodes import Buffer, Param, Value
from ti_adstack.options import format_size
from ti_adstack.passes.transforms.records import FIRST_RUN
from ti_adstack.runtime import scratch, stores
from ti_adstack.runtime.derivative import Derivative
from ti_adstack.runtime.model import Case
from ti_adstack.runtime.runnable import Run

_FIRST_GUESS = 16  # trips of a loop that depends on data


class Recorded(NamedTuple):
    capacities: dict[Param, int]
    memory: dict[Buffer, Memory]
    sizes: dict[Buffer, int]  # bytes
    nbytes: int


NOTHING = Recorded({}, {}, {}, 0)


def run_forward(
    derivative: Derivative, case: Case, bindings: dict[Any, Any], is_first: bool, save_written: Callable[[], list]
) -> tuple[Recorded, Run]:
    """A loop that outruns its record is measured on the way. The launch is then undone and run again."""
    records, tally = derivative.records, derivative.records.tally
    most = {counter: case.intervals.most_trips(counter) for counter in records.capacities}
    room = most | {c: min(most[c], derivative.recorded_trips.get(c, _FIRST_GUESS)) for c in tally.positions}
    before = save_written() if room != most else []
    try:
        while True:
            recorded = _allocate(derivative, room)
            key = (derivative, "forward", *room.values())
            run = case.remember(key, derivative.forward.at, case.numbers | recorded.capacities)
            run({**bindings, **recorded.memory, FIRST_RUN: int(is_first)})
            counts = dict(zip(tally.positions, run.variant.read(tally.buffer), strict=True)) if tally.positions else {}
            derivative.recorded_trips = {counter: count + count // 8 + 1 for counter, count in counts.items()}
            if all(count <= room[counter] for counter, count in counts.items()):
                return recorded, run
            stores.restore_all(before)
            room |= {counter: max(count, room[counter]) for counter, count in counts.items()}
            is_first = False
    except BudgetError:
        derivative.recorded_trips = {}
        raise


def _allocate(derivative: Derivative, room: dict[Value, int]) -> Recorded:
    records, context = derivative.records, derivative.context
    if not records.buffers:
        return NOTHING
    counts = {buffer: math.prod(room[c] for c in records.counters[op]) for op, buffer in records.buffers.items()}
    sizes = {buffer: count * buffer.type.size for buffer, count in counts.items()}
    total, budget = sum(sizes.values()), context.options.memory_budget
    if budget is not None and total > budget:
        raise BudgetError(
            f"the values that this line must record for the backward pass pass memory_budget={format_size(budget)}.",
            max(sizes, key=sizes.__getitem__).handle.where,
            f"The launch alone needs {total} bytes. Keeping the running value in a local variable needs far less.",
        )
    memory = scratch.Layout(counts, derivative.program.where).allocate(context.device.is_cpu)
    return Recorded({records.capacities[counter]: count for counter, count in room.items()}, memory, sizes, total)

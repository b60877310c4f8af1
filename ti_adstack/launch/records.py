"""What a run of a forward pass leaves for its adjoint: the seeds of its draws, and its records."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.compile.derivative import Derivative
from ti_adstack.compile.model import Case
from ti_adstack.errors import BudgetError
from ti_adstack.ir.nodes import Buffer, Param, Value
from ti_adstack.memory.spans import Layout
from ti_adstack.options import format_size
from ti_adstack.passes.transforms.randomness import SEEDS

_FIRST_GUESS = 16  # trips of a loop that depends on data

TripRoom = dict[Value, int]  # for each loop counter, how many trips a record holds


class Seeds:
    """The seeds of successive launches that draw. `ti.init(random_seed=...)` decides them."""

    def __init__(self, random_seed: int) -> None:
        self._seed, self._launches = random_seed % 2**32, itertools.count()

    def next(self) -> dict[Param, int]:
        words = np.random.SeedSequence([self._seed, next(self._launches)]).generate_state(2).tolist()
        return dict(zip(SEEDS, words, strict=True))


class Recorded(NamedTuple):
    """The seeds and the records of one run."""

    seeds: dict[Param, int]
    bindings: dict[Any, Any]  # the capacities and spans of the records; empty once they are dropped
    sizes: dict[Buffer, int]  # in bytes

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def is_dropped(self) -> bool:
        return bool(self.sizes) and not self.bindings

    def dropped(self) -> "Recorded":
        return self._replace(bindings={})


NOTHING = Recorded({}, {}, {})


def most_room(derivative: Derivative, case: Case) -> TripRoom:
    return {counter: case.intervals.most_trips(counter) for counter in derivative.records.capacities}


def likely_room(derivative: Derivative, case: Case) -> TripRoom:
    """The trips to allocate records for. A loop that depends on data is taken to run about as long as it last did."""
    room = most_room(derivative, case)
    for counter in derivative.records.tally.positions:
        room[counter] = min(room[counter], derivative.recorded_trips.get(counter, _FIRST_GUESS))
    return room


def record_sizes(derivative: Derivative, room: TripRoom) -> dict[Buffer, int]:
    records = derivative.records
    return {
        buffer: math.prod(room[counter] for counter in records.counters[op]) * buffer.type.size
        for op, buffer in records.buffers.items()
    }


def allocate(derivative: Derivative, room: TripRoom, seeds: dict[Param, int]) -> Recorded:
    sizes, context = record_sizes(derivative, room), derivative.context
    if not sizes:
        return Recorded(seeds, {}, {})
    total, budget = sum(sizes.values()), context.options.memory_budget
    if budget is not None and total > budget:
        derivative.recorded_trips = {}
        raise BudgetError(
            f"the values that this line must record for the backward pass pass memory_budget={format_size(budget)}.",
            max(sizes, key=sizes.__getitem__).handle.where,
            f"The launch alone needs {total} bytes. Keeping the running value in a local variable needs far less.",
        )
    counts = {buffer: size // buffer.type.size for buffer, size in sizes.items()}
    spans = Layout(counts, derivative.records.program.where).allocate(context.scratch.allocate_zeros)
    capacities = {derivative.records.capacities[counter]: count for counter, count in room.items()}
    return Recorded(seeds, {**capacities, **spans}, sizes)

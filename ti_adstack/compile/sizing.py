"""Sizes the stacks of one launch, and turns to checkpoints where they would not fit."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from ti_adstack import limits
from ti_adstack.compile.derivative import Derivative
from ti_adstack.compile.runnable import Run
from ti_adstack.errors import BudgetError, LimitError
from ti_adstack.ir.nodes import Op, Param, Space
from ti_adstack.ir.ops import Loop
from ti_adstack.ir.types import Type
from ti_adstack.options import format_size
from ti_adstack.passes.transforms.faults import ENDLESS
from ti_adstack.passes.transforms.warps import WARP

# Stacks up to this size are cheaper to allocate for the worst case than to measure.
_NOT_WORTH_COUNTING = 32 * 2**20

# On a GPU, counting makes the host wait. So a loop gets as many levels of this size as its bound could need, and a
# thread pays only for those that its own trips fill.
_UNCOUNTED_CAPACITY = 256

_MOST_COUNTS = 8  # whose sizings one case remembers
_BUSY_SHARE = 8  # one in so many of a GPU's threads still keep it busy


class Sizing(NamedTuple):
    """An adjoint that is scheduled for one launch, with the size of each stack."""

    derivative: Derivative
    run: Run
    trips: dict[Op, int]  # the most that each loop with a stack runs
    levels: dict[Op, int]
    bytes: Counter[Op]
    total: int
    counted: frozenset[Op] = frozenset()  # the loops whose `trips` were measured


def from_bounds(derivative: Derivative, numbers: Mapping[Param, int], budget: int) -> tuple[Sizing, bool]:
    """Stacks for the most trips that the launch allows, and whether counting the real trips is better."""
    intervals = derivative.intervals.at(numbers) if derivative.capacities else derivative.intervals
    trips = {loop: intervals.most_trips(loop.body.params[0]) for loop in derivative.capacities}
    plain = _sized(derivative, numbers, trips, _first_levels(derivative))
    if derivative.tally.positions and plain.total > min(budget, _NOT_WORTH_COUNTING):
        if derivative.context.device.is_cpu or derivative.context.options.strategy == "stack":
            return plain, True
        levels = dict(plain.levels)
        for loop in (counter.op for counter in derivative.tally.positions if counter.op):
            while _root(trips[loop], levels[loop]) > _UNCOUNTED_CAPACITY:
                levels[loop] += 1
        uncounted = _fitted(_sized(derivative, numbers, trips, levels), numbers, budget)
        return (uncounted, False) if uncounted.total <= budget else (plain, True)
    return _fitted(plain, numbers, budget), False


class TripCounter:
    """Sizes the stacks for the real trips, by running the loops that depend on data without their effects."""

    def __init__(self, bound: Sizing, numbers: Mapping[Param, int], budget: int) -> None:
        self._bound, self._numbers, self._budget = bound, numbers, budget
        self._sized: dict[tuple[int, ...], Sizing] = {}

    def __call__(self, bindings: Mapping[Any, Any]) -> Sizing:
        command, read = self._run.command(bindings)
        command()
        counts = tuple(read(self._bound.derivative.tally.buffer))
        if counts not in self._sized:
            if len(self._sized) >= _MOST_COUNTS:
                self._sized.clear()
            self._sized[counts] = self._for_counts(counts)
        return self._sized[counts]

    @functools.cached_property
    def _run(self) -> Run:
        return self._bound.derivative.counting.at(self._numbers)

    def _for_counts(self, counts: tuple[int, ...]) -> Sizing:
        counters = self._bound.derivative.tally.positions
        trips = {counter.op: count for counter, count in zip(counters, counts, strict=True) if counter.op}
        for loop, count in trips.items():
            if count == limits.MAX_TRIPS and isinstance(loop, Loop) and loop.guarded:
                raise LimitError(ENDLESS.message, loop.where, "Give the loop an exit that every iteration reaches.")
        return with_counts(self._bound, self._numbers, trips, self._budget)


def with_counts(bound: Sizing, numbers: Mapping[Param, int], counts: dict[Op, int], budget: int) -> Sizing:
    derivative, trips = bound.derivative, bound.trips | counts
    # The adjoint is another compilation, and may round its way into a few more trips.
    room = {loop: min(count + count // 64 + 2, bound.trips[loop]) for loop, count in trips.items()}
    fitted = _fitted(_sized(derivative, numbers, room, bound.levels), numbers, budget)
    return fitted._replace(trips=trips, counted=frozenset(counts))


def refusal(sizing: Sizing, budget: int, least: int) -> BudgetError:
    [(loop, _)] = sizing.bytes.most_common(1)
    how = "as a plain stack" if sizing.derivative.context.options.strategy == "stack" else "even with checkpoints"
    return BudgetError(
        f"the history of this loop ({sizing.trips[loop]:,} trips) does not fit "
        f"memory_budget={format_size(budget)}, {how}.",
        loop.where,
        f"The least budget that would do is {least} bytes.",
    )


def _first_levels(derivative: Derivative) -> dict[Op, int]:
    return dict.fromkeys(derivative.capacities, 2 if derivative.context.options.strategy == "checkpoint" else 1)


def _fitted(sizing: Sizing, numbers: Mapping[Param, int], budget: int) -> Sizing:
    """Adds levels to the largest stack until all fit. If they never do, the smallest that was found.

    A GPU first gives up the workers that it can spare, and in the end all but one warp.
    """
    busy = max(sizing.derivative.context.device.threads // _BUSY_SHARE, WARP)
    settled = set(sizing.trips) if sizing.derivative.context.options.strategy == "stack" else set()
    while _thinned(sizing, budget, busy).total > budget:
        loop = next((loop for loop, _ in sizing.bytes.most_common() if loop not in settled), None)
        if loop is None:
            break
        deeper = {**sizing.levels, loop: sizing.levels[loop] + 1}
        attempt = _sized(sizing.derivative, numbers, sizing.trips, deeper)
        if attempt.total >= sizing.total or deeper[loop] == limits.MAX_CHECKPOINT_LEVELS:
            settled.add(loop)
        sizing = min(sizing, attempt, key=lambda candidate: candidate.total)
    return _thinned(sizing, budget, WARP)


def _thinned(sizing: Sizing, budget: int, fewest: int) -> Sizing:
    """On a GPU, with as many workers as fit, in whole warps."""
    device, run = sizing.derivative.context.device, sizing.run
    if device.is_cpu or sizing.total <= budget:
        return sizing

    def with_warps(count: int) -> Sizing:
        return _measured(
            sizing.derivative, run.with_most_workers(max(count * WARP, fewest)), sizing.trips, sizing.levels
        )

    warps = range(1, device.threads // WARP + 1)
    return with_warps(bisect.bisect_right(warps, budget, key=lambda count: with_warps(count).total))


def _sized(derivative: Derivative, numbers: Mapping[Param, int], trips: dict[Op, int], levels: dict[Op, int]) -> Sizing:
    capacities = {param: _root(trips[loop], levels[loop]) for loop, param in derivative.capacities.items()}
    run = derivative.adjoint(tuple(levels.values())).at({**numbers, **capacities})
    return _measured(derivative, run, trips, levels)


def _measured(derivative: Derivative, run: Run, trips: dict[Op, int], levels: dict[Op, int]) -> Sizing:
    sizes: Counter[Op] = Counter()
    pools: Counter[Type] = Counter()  # each is one allocation
    for buffer in run.variant.scratch:
        if buffer.space is Space.STACK:
            size = run.elements(buffer) * buffer.type.size
            sizes[buffer.handle] += size
            pools[buffer.type] += size
    page = derivative.context.device.page
    return Sizing(derivative, run, trips, levels, sizes, sum(-(-size // page) * page for size in pools.values()))


def _root(trips: int, levels: int) -> int:
    """The least capacity that serves so many trips."""
    capacity = max(math.floor(trips ** (1 / levels)), 1)
    return capacity if capacity**levels >= trips else capacity + 1

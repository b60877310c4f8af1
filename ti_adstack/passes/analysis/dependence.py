"""Whether two accesses can touch one element, and in which iterations."""

import math
from collections.abc import Collection, Sequence

from ti_adstack.ir.nodes import Op, Value
from ti_adstack.ir.ops import Accumulate
from ti_adstack.passes.analysis import accesses
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.intervals import Interval, Intervals

SAME_ITERATION = (0, 0)
_MOST_GROUPS = 64  # of accesses, which are compared in pairs


def distance(
    a: Access, b: Access, index: Value | None, equal: Collection[Value], intervals: Intervals
) -> Interval | None:
    """Bounds on `index` at `b` minus `index` at `a`, where they meet with the counters in `equal` the same for both.

    None if they never meet. With no `index`, that is the only question.
    """
    reach = intervals.most_trips(index) - 1 if index else 0
    least, most = -reach, reach
    for first, second, (a_low, a_high), (b_low, b_high) in zip(a.terms, b.terms, a.constants, b.constants, strict=True):
        step = first.get(index, 0) if index and first.get(index) == second.get(index) else 0
        # step * distance = constant + the other terms of a - the other terms of b
        rest: list[tuple[Value, int]] = []
        for atom in first.keys() | second.keys():
            if atom is index and step:
                continue
            if all(counter in equal for counter in intervals.affine.changes_with(atom)):
                rest.append((atom, first.get(atom, 0) - second.get(atom, 0)))
            else:
                rest += [(atom, first.get(atom, 0)), (atom, -second.get(atom, 0))]
        low, high = a_low - b_high, a_high - b_low
        divisor = math.gcd(step, *(coefficient for _, coefficient in rest))
        if divisor and high // divisor * divisor < low:
            return None
        for atom, coefficient in rest:
            ends = [coefficient * end for end in intervals[atom]]
            low, high = low + min(ends), high + max(ends)
        if step:
            low, high = (low, high) if step > 0 else (-high, -low)
            least, most = max(least, -(-low // abs(step))), min(most, high // abs(step))
        elif not low <= 0 <= high:
            return None
    return (least, most) if least <= most else None


def distances(a: Access, b: Access, indices: Sequence[Value], intervals: Intervals) -> dict[Value, Interval] | None:
    """For the counters of one loop around both, those in which they can differ when they meet; None if never."""
    equal = set(a.counters[: a.counters.index(indices[0])]) if indices else set()
    if not indices and distance(a, b, None, equal, intervals) is None:
        return None
    while True:
        found = {index: distance(a, b, index, equal, intervals) for index in indices if index not in equal}
        if None in found.values():
            return None
        settled = {index for index, apart in found.items() if apart == SAME_ITERATION}
        if not settled:
            return {index: apart for index, apart in found.items() if apart}
        equal |= settled


def meet_across(a: Access, b: Access, indices: Sequence[Value], intervals: Intervals) -> bool:
    """Whether different iterations of a loop can touch one element through these accesses."""
    return bool(distances(a, b, indices, intervals))


def trips_are_independent(loop: Op, intervals: Intervals) -> bool:
    """Whether no trip touches what another writes, additions apart, which commute."""
    affine = intervals.affine
    written = [op for op in loop.nested() if op.buffer in affine.written[loop]]
    ordered = {op.buffer for op in written if not isinstance(op, Accumulate)}
    groups = accesses.grouped((op for op in written if op.buffer in ordered), affine, intervals)
    return len(groups) <= _MOST_GROUPS and not any(
        meet_across(a, b, loop.body.params[:1], intervals)
        for a in groups
        for b in groups
        if a.ops[0].writes and b.buffer is a.buffer and not (a.kind is b.kind is Accumulate)
    )

"""Lets launches of about the same size share a schedule."""

from collections import Counter
from collections.abc import Mapping

from ti_adstack.ir.nodes import Param
from ti_adstack.passes.analysis.intervals import Interval
from ti_adstack.passes.transforms.schedule import Schedule, Scheduler

_LEADING_BITS = 3  # that the numbers of one range agree in
_LAUNCHES_BEFORE_SHARING = 4  # since trying a range costs three schedules
_MOST_RANGES = 4096


class Schedules:
    """A schedule that is made for a range of numbers is right for every launch in it.

    It is used where it equals those of both ends of the range. So nothing is lost by it, and its copies stay inside
    the smallest arrays.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._params = scheduler, list(scheduler.intervals.params)
        self._launches: Counter[tuple] = Counter()
        self._shared: dict[tuple, Schedule | None] = {}

    def at(self, numbers: Mapping[Param, int]) -> Schedule:
        ranges = tuple([(param, _range_around(numbers[param])) for param in self._params if param in numbers])
        # The bits of a deterministic launch must not depend on the launches before it.
        if ranges not in self._shared and len(self._launches) < _MOST_RANGES and not self._is_deterministic:
            self._launches[ranges] += 1
            if self._launches[ranges] > _LAUNCHES_BEFORE_SHARING:
                self._shared[ranges] = self._for_all(dict(ranges))
        return self._shared.get(ranges) or self._exact(numbers)

    @property
    def _is_deterministic(self) -> bool:
        return self._scheduler.machine.deterministic

    def _for_all(self, ranges: dict[Param, Interval]) -> Schedule | None:
        schedule = self._scheduler.schedule(self._scheduler.intervals.within(ranges))
        ends = ({param: both[end] for param, both in ranges.items()} for end in (0, 1))
        return schedule if all(self._exact(numbers) == schedule for numbers in ends) else None

    def _exact(self, numbers: Mapping[Param, int]) -> Schedule:
        return self._scheduler.schedule(self._scheduler.intervals.at(numbers))


def _range_around(number: int) -> Interval:
    free = max(number.bit_length() - _LEADING_BITS, 0)
    return number >> free << free, number | ((1 << free) - 1)

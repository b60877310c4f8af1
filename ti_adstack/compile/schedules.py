"""Lets launches of about the same size share a schedule."""

from collections import Counter
from collections.abc import Mapping

from ti_adstack.ir.nodes import Param
from ti_adstack.passes.analysis.intervals import Interval
from ti_adstack.passes.transforms.schedule import Schedule, Scheduler

_LEADING_BITS = 3  # that the numbers of one range agree in
_LAUNCH_THAT_TRIES = 4  # in its ranges; a try costs as much as a schedule
_MOST_RANGES = 4096


class Schedules:
    """The schedules of one program.

    Launches whose numbers lie in the same ranges share the schedule for those ranges, if it suits them all and equals
    that of the launch which tries it.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._params = scheduler, list(scheduler.intervals.params)
        self._launches: Counter[tuple] = Counter()
        self._shared: dict[tuple, Schedule] = {}

    def at(self, numbers: Mapping[Param, int]) -> Schedule:
        scheduler = self._scheduler
        ranges = tuple([(param, _range_around(numbers[param])) for param in self._params if param in numbers])
        if ranges in self._shared:
            return self._shared[ranges]
        schedule = scheduler.schedule(scheduler.intervals.at(numbers))
        # The bits of a deterministic launch must not depend on the launches before it.
        if len(self._launches) < _MOST_RANGES and not scheduler.machine.deterministic:
            self._launches[ranges] += 1
            if self._launches[ranges] == _LAUNCH_THAT_TRIES:
                wide = scheduler.intervals.within(dict(ranges))
                if scheduler.suits_all(schedule, wide) and scheduler.schedule(wide) == schedule:
                    self._shared[ranges] = schedule
        return schedule


def _range_around(number: int) -> Interval:
    free = max(number.bit_length() - _LEADING_BITS, 0)
    return number >> free << free, number | ((1 << free) - 1)

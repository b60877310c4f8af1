"""The latest write to any box of one field or array, found in a time that does not grow with the number of writes."""

import bisect
from typing import NamedTuple

from ti_adstack.errors import Location
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box


class Version(NamedTuple):
    """What one write left."""

    time: int
    value: int | None  # equal for what was made in the same way from the same. None may be anything.
    surely_changed: int = 0  # when a write last hit the whole of its box
    restores: int = 0  # the time of the latest version that a copy, or Python, replaced on the way to this one
    box: Box = ()  # empty for the whole
    where: Location | None = None

    def holds(self, value: int, box: Box) -> bool:
        """Whether a write to a box that meets its own would change nothing. One element says nothing of others."""
        return value == self.value and (box == self.box or not self.box or boxes.volume(self.box) > 1)


UNKNOWN = Version(0, None)


class Timeline:
    """The writes to one field or array.

    Each axis is cut into ranges, each with the latest write that spans it. Along a time axis that is exact.
    """

    def __init__(self, first: Version) -> None:
        self._whole = self._latest = first
        self._axes: list[tuple[list[int], list[Version]]] = []

    def write(self, version: Version) -> None:
        self._latest = version
        if not version.box:
            self._whole = version
        if len(version.box) != len(self._axes):
            self._axes = [([0], [self._whole]) for _ in version.box]
        for (start, end), (cuts, versions) in zip(version.box, self._axes, strict=True):
            first, last = bisect.bisect_left(cuts, start), bisect.bisect_right(cuts, end)
            cuts[first:last], versions[first:last] = [start, end], [version, versions[last - 1]]

    def latest(self, box: Box) -> Version:
        if len(box) != len(self._axes) or not box:
            return self._latest
        found = min(
            max(versions[bisect.bisect_right(cuts, start) - 1 : bisect.bisect_left(cuts, end)])
            for (start, end), (cuts, versions) in zip(box, self._axes, strict=True)
        )
        return found if not found.box or boxes.overlap(found.box, box) is not None else UNKNOWN

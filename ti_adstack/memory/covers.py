"""Exact sets of elements that stay quick however scattered they are."""

from collections.abc import Iterator

from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box

_MOST_BOXES = 8  # in a leaf


class Cover:
    """A list of boxes within `bounds`, which is split in halves when it grows long."""

    __slots__ = ("_bounds", "_boxes", "_halves")

    def __init__(self, bounds: Box) -> None:
        self._bounds = bounds
        self._boxes: list[Box] = []
        self._halves: tuple[Cover, ...] = ()

    def add(self, box: Box) -> None:
        inner = boxes.overlap(box, self._bounds)
        if inner is None or self._is_full:
            return
        if inner == self._bounds:
            self._boxes, self._halves = [inner], ()
        elif self._halves:
            for half in self._halves:
                half.add(inner)
            if all(half._is_full for half in self._halves):
                self._boxes, self._halves = [self._bounds], ()
        else:
            boxes.add(self._boxes, inner)
            if len(self._boxes) > _MOST_BOXES:
                self._split()

    def missing(self, box: Box) -> list[Box]:
        """The parts of `box` that are within the bounds and not in the set, none twice."""
        if box in self._boxes or (inner := boxes.overlap(box, self._bounds)) is None:
            return []
        if self._halves:
            return [piece for half in self._halves for piece in half.missing(inner)]
        return boxes.without([inner], self._boxes)

    def __iter__(self) -> Iterator[Box]:
        """Its boxes, which may overlap."""
        yield from self._boxes
        for half in self._halves:
            yield from half

    def holds(self, box: Box) -> bool:
        return boxes.overlap(box, self._bounds) == box and not self.missing(box)

    @property
    def _is_full(self) -> bool:
        return self._bounds in self._boxes

    def _split(self) -> None:
        """Along the axis that cuts the fewest boxes, and of those the longest."""
        bounds, known = self._bounds, self._boxes
        middles = {axis: (start + end) // 2 for axis, (start, end) in enumerate(bounds) if end - start > 1}

        def cost(axis: int) -> tuple[int, int]:
            return sum(box[axis][0] < middles[axis] < box[axis][1] for box in known), bounds[axis][0] - bounds[axis][1]

        axis = min(middles, key=cost)
        spans = (bounds[axis][0], middles[axis]), (middles[axis], bounds[axis][1])
        self._boxes, self._halves = [], tuple(Cover((*bounds[:axis], span, *bounds[axis + 1 :])) for span in spans)
        for half in self._halves:
            for box in known:
                half.add(box)

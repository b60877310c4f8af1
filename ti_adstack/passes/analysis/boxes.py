"""Rectangular parts of a buffer, and sets of them."""

import math
from collections.abc import Iterable

Box = tuple[tuple[int, int], ...]  # for each axis, the first index and one past the last


def volume(box: Box) -> int:
    return math.prod([end - start for start, end in box])


def extents(box: Box) -> tuple[int, ...]:
    return tuple([end - start for start, end in box])


def within(box: Box, outer: Box) -> Box:
    """The same box, with indices that count from the corner of `outer`."""
    return tuple([(start - first, end - first) for (start, end), (first, _) in zip(box, outer, strict=True)])


def overlap(a: Box, b: Box) -> Box | None:
    if a and (a[0][0] >= b[0][1] or b[0][0] >= a[0][1]):
        return None  # the usual answer along a time axis, and this runs at every launch
    common = []
    for (start, end), (other_start, other_end) in zip(a, b, strict=True):
        if start >= other_end or other_start >= end:
            return None
        common.append((start if start > other_start else other_start, end if end < other_end else other_end))
    return tuple(common)


def hull(boxes: Iterable[Box]) -> Box:
    return tuple([(min(axis)[0], max([end for _, end in axis])) for axis in zip(*boxes, strict=True)])


def difference(box: Box, hole: Box) -> list[Box]:
    common = overlap(box, hole)
    if common is None:
        return [box]
    pieces = []
    for axis, ((start, end), (hole_start, hole_end)) in enumerate(zip(box, common, strict=True)):
        spans = [span for span in ((start, hole_start), (hole_end, end)) if span[0] < span[1]]
        pieces += [(*common[:axis], span, *box[axis + 1 :]) for span in spans]
    return pieces


def without(boxes: Iterable[Box], holes: Iterable[Box]) -> list[Box]:
    pieces = list(boxes)
    for hole in holes:
        pieces = [piece for box in pieces for piece in difference(box, hole)]
    return pieces


def union(a: Box, b: Box) -> Box | None:
    """The two as one box, if they make one."""
    differing = [axis for axis, span in enumerate(a) if span != b[axis]]
    if len(differing) == 1:
        [axis] = differing
        (start, end), (other_start, other_end) = a[axis], b[axis]
        if start <= other_end and other_start <= end:
            return (*a[:axis], (min(start, other_start), max(end, other_end)), *a[axis + 1 :])
        return None
    common = overlap(a, b)
    return a if common == b else b if common == a else None


def add(boxes: list[Box], box: Box) -> None:
    """Join `box` to a list, merging where that is exact."""
    if box in boxes:
        return
    if len(boxes) == 1 and (last := boxes[0])[0][1] == box[0][0] and last[1:] == box[1:]:
        boxes[0] = ((last[0][0], box[0][1]), *box[1:])  # the next step along a time axis
        return
    for position in range(len(boxes) - 1, -1, -1):
        if (merged := union(boxes[position], box)) is not None:
            del boxes[position]
            box = merged
    boxes.append(box)

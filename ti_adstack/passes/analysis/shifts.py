"""Arguments that only shift a launch along its buffers, as a time step does.

Two launches that differ in nothing else have the same trip counts, overlaps and schedule, as long as both stay inside
their buffers. So what has been worked out for one step of a rollout serves all the others.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ti_adstack.ir.nodes import Buffer, Param, Space, Value
from ti_adstack.ir.ops import MemoryOp
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.affine import Form
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals

Numbers = Mapping[Any, Any]
Offsets = dict[Buffer, list[int]]  # along each axis, of the buffers that move


class Shifts:
    def __init__(self, intervals: Intervals) -> None:
        affine, self._intervals = intervals.affine, intervals
        forms: dict[tuple[Buffer, int], list[Form]] = defaultdict(list)
        others: set[Value] = set()  # whose values decide more than a shift
        for op in affine.around:
            others.update(flow.extent_of(counter) for counter in flow.indices_of(op))
            if op.buffer:
                others.update(op.buffer.shape)
                if isinstance(op, MemoryOp) and op.buffer.space is not Space.STACK:
                    for axis, index in enumerate(op.indices):
                        forms[op.buffer, axis].append(affine[index])
                else:
                    others.update(op.args)
                if op.buffer.container:  # whose cells span several elements
                    others.update(op.indices)
        for alike in forms.values():
            for atom in {atom for form in alike for atom in form.terms}:
                if not isinstance(atom, Param) or len({form.terms.get(atom) for form in alike}) > 1:
                    others.add(atom)
        moving = intervals.params - flow.closure(others, intervals.operands)
        self._moving, self._fixed = list(moving), list(intervals.params - moving)
        self._axes = [
            (buffer, axis, steps, alike)
            for (buffer, axis), alike in forms.items()
            if (steps := [(atom, step) for atom, step in alike[0].terms.items() if atom in moving])
        ]

    def family(self, numbers: Numbers) -> tuple | None:
        """Equal for launches that differ only by a shift. None if no launches do."""
        return tuple([numbers.get(param) for param in self._fixed]) if self._axes else None

    def origin(self, numbers: Numbers) -> "Origin | None":
        """None if this launch may reach the end of an axis along which it moves."""
        if not all(param in numbers for param in self._moving):
            return None
        intervals, axes = self._intervals.at(numbers), []
        for buffer, axis, steps, forms in self._axes:
            lows, highs = zip(*map(intervals.bounds, forms), strict=True)
            room = -min(lows), intervals[buffer.shape[axis]][0] - 1 - max(highs)
            if room[0] > 0 or room[1] < 0:
                return None
            axes.append((buffer, axis, [(param, step, numbers[param]) for param, step in steps], room))
        return Origin(axes)


class Origin:
    """A launch that others are measured from."""

    def __init__(self, axes: list[tuple[Buffer, int, list[tuple[Any, int, int]], tuple[int, int]]]) -> None:
        self._axes = axes

    def offsets(self, numbers: Numbers) -> Offsets | None:
        """Of a launch of the same family. None if that may leave a buffer."""
        offsets: Offsets = {}
        for buffer, axis, steps, (least, most) in self._axes:
            offset = 0
            for param, step, start in steps:
                offset += step * (numbers[param] - start)
            if not least <= offset <= most:
                return None
            offsets.setdefault(buffer, [0] * len(buffer.shape))[axis] = offset
        return offsets


def shifted(box: Box, offsets: list[int] | None) -> Box:
    if offsets is None:
        return box
    return tuple([(start + by, end + by) for (start, end), by in zip(box, offsets, strict=True)])

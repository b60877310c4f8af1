"""Elements at regular intervals, such as `x[i * 100 + t]` for every `i`.

A box around them holds the elements of every other `t` too. Their remainders by 100 tell them apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Space
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.affine import Affine, Form
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals


class Comb(NamedTuple):
    """The indices along `axis` that are a multiple of `period` away from one in `start:end`."""

    axis: int
    period: int
    start: int
    end: int

    def shifted(self, offsets: Sequence[int] | None) -> "Comb":
        by = offsets[self.axis] if offsets else 0
        return Comb(self.axis, self.period, self.start + by, self.end + by)

    def remainders(self) -> list[Box]:
        """As boxes with one axis."""
        start = self.start % self.period
        end = start + min(self.end - self.start, self.period)
        return [((start, end),)] if end <= self.period else [((start, self.period),), ((0, end - self.period),)]


class Combs:
    """The dense fields of a kernel that some accesses reach only in combs of one period."""

    def __init__(self, groups: Iterable[Access], affine: Affine) -> None:
        by_buffer: dict[Buffer, list[Access]] = defaultdict(list)
        for access in groups:
            by_buffer[access.buffer.original or access.buffer].append(access)
        self._combed: dict[Buffer, tuple[int, int, list[Access]]] = {}
        for buffer, alike in by_buffer.items():
            if buffer.space is not Space.FIELD or buffer.container or any(a.buffer.original for a in alike):
                continue  # its memory may be reached in another way too, as that of a view or of a freed cell is
            for axis in range(len(buffer.shape)):
                periods = {_longest_step(access, axis, affine) for access in alike}
                if len(periods) == 1 and (period := periods.pop()) > 1:
                    self._combed[buffer] = axis, period, alike

    def at(self, intervals: Intervals) -> Mapping[Buffer, Comb]:
        found = {}
        for buffer, (axis, period, alike) in self._combed.items():
            spans = [_within_a_period(access, axis, period, intervals) for access in alike]
            found[buffer] = Comb(axis, period, min(start for start, _ in spans), max(end for _, end in spans))
        return found


def _longest_step(access: Access, axis: int, affine: Affine) -> int:
    return max((abs(step) for atom, step in access.terms[axis].items() if affine.changes_with(atom)), default=0)


def _within_a_period(access: Access, axis: int, period: int, intervals: Intervals) -> tuple[int, int]:
    terms, (first, last) = access.terms[axis], access.constants[axis]
    low, high = intervals.bounds(Form(terms, 0))
    if low + first < -(2**31) or high + last >= 2**31:
        return 0, period  # an index that wraps around changes its remainder
    low, high = intervals.bounds(Form({atom: step for atom, step in terms.items() if step % period}, 0))
    return low + first, high + last + 1

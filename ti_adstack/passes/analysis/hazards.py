"""Values that the adjoint reads from memory, and that the kernel itself also writes.

The adjoint finds each buffer either as the launch left it or, under a Tape, as the launch found it. A read that is
right in neither state has to be recorded.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Op, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Cell, CellAction, If, Load, Loop, Parallel
from ti_adstack.passes.analysis import accesses, boxes, dependence, flow
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.intervals import Intervals


class Overlap(NamedTuple):
    """Reads of one group that may see elements which one group of writes touches."""

    read: Access
    write: Access
    after: frozenset[Op]  # the reads that may come after such a write
    before: frozenset[Op]  # and those that may come before one


class Resolution(NamedTuple):
    recorded: frozenset[Op]
    on_entry: frozenset[Buffer]  # needed as the launch found them
    overlaps: tuple[Overlap, ...]


def is_contest(op: Op) -> bool:
    """An atomic minimum or maximum, whose adjoint reads the final value to find the winner."""
    return isinstance(op, Atomic) and op.operation in (Operator.MIN, Operator.MAX) and op.buffer.grad is not None


class Hazards:
    def __init__(self, activity: Activity, needed: set[Value], intervals: Intervals) -> None:
        self.intervals, self.around = intervals, activity.around
        self.positions = {op: position for position, op in enumerate(self.around)}
        self.reads = [op for op in self.around if _reads_memory(op) and _is_needed(op, activity, needed)]
        self.contests = [op for op in self.around if is_contest(op)]
        self._resolutions: dict[tuple[bool, ...], Resolution] = {}
        writes: dict[Buffer, list[Access]] = defaultdict(list)
        for write in accesses.writes(intervals):
            writes[write.buffer].append(write)
        groups = accesses.grouped((op for op in self.reads if op.buffer in writes), intervals.affine, intervals)
        found = (self._overlap(read, write) for read in groups for write in writes[read.buffer])
        self._overlaps = [overlap for overlap in found if overlap.after or overlap.before]
        self._overlapping = {access for overlap in self._overlaps for access in (overlap.read, overlap.write)}

    def resolve(self, intervals: Intervals) -> Resolution:
        """For one launch. Equal outcomes are one object."""
        box = {access: access.box(intervals) for access in self._overlapping}
        pairs = ((box[overlap.read], box[overlap.write]) for overlap in self._overlaps)
        real = tuple(a is not None and b is not None and boxes.overlap(a, b) is not None for a, b in pairs)
        if real not in self._resolutions:
            self._resolutions[real] = self._resolve(tuple(itertools.compress(self._overlaps, real)))
        return self._resolutions[real]

    def is_sure(self, overlap: Overlap, intervals: Intervals) -> bool:
        """Whether a later write destroys a value in every run of this launch."""
        read, write = overlap.read, overlap.write
        reads = [op for op in overlap.before if self.always_runs(op, intervals)]
        writes = [op for op in write.ops if self.always_runs(op, intervals) and op.buffer is write.buffer]
        if read.buffer.space is Space.STRUCTURE:
            return False
        is_exact = fills_its_box(read, intervals) and fills_its_box(write, intervals)
        apart = read.counters[:1] != write.counters[:1]
        return any(
            self.positions[r] < self.positions[w] and (r.indices == w.indices or (is_exact and apart))
            for r in reads
            for w in writes
        )

    def always_runs(self, op: Op, intervals: Intervals) -> bool:
        return all(
            not isinstance(outer, If)
            and not outer.buffer
            and all(intervals[flow.extent_of(i)][0] > 0 for i in flow.indices_of(outer))
            for outer in self.around[op]
        ) and all(outer.args[1].op is None for outer in self.around[op] if isinstance(outer, Loop) and outer.guarded)

    def _resolve(self, overlaps: tuple[Overlap, ...]) -> Resolution:
        after = frozenset[Op]().union(*(overlap.after for overlap in overlaps))
        before = frozenset[Op]().union(*(overlap.before for overlap in overlaps))
        final = {op.buffer for op in self.contests}
        # Cells can be put back before the adjoint runs unless the launch makes some, in which gradients would be lost.
        final |= {o.write.buffer for o in overlaps if o.write.buffer.space is Space.STRUCTURE and _activates(o.write)}
        on_entry = frozenset(op.buffer for op in before - after if op.buffer not in final)
        recorded = {op for op in after if op.buffer in on_entry} | {op for op in before if op.buffer not in on_entry}
        # Gradients change on the way down, and are never put back.
        recorded.update(op for op in self.reads if op.buffer.is_gradient)
        return Resolution(frozenset(recorded), on_entry, overlaps)

    def _overlap(self, read: Access, write: Access) -> Overlap:
        after, before = set(), set()
        if dependence.distance(read, write, None, (), self.intervals):
            singles = [self._single(op, write) for op in write.ops]
            orders: dict[tuple, tuple[bool, bool, bool]] = {}
            for r in (self._single(op, read) for op in read.ops):
                for w in singles:
                    offsets = tuple(a[0] - b[0] for a, b in zip(r.constants, w.constants, strict=True))
                    if offsets not in orders:
                        orders[offsets] = self._order(r, w)
                    earlier, later, same_iteration = orders[offsets]
                    comes_first = self.positions[w.ops[0]] < self.positions[r.ops[0]]
                    if earlier or (same_iteration and comes_first):
                        after.update(r.ops)
                    if later or (same_iteration and not comes_first):
                        before.update(r.ops)
        return Overlap(read, write, frozenset(after), frozenset(before))

    def _single(self, op: Op, group: Access) -> Access:
        return group if len(group.ops) == 1 else accesses.access_of(op, self.intervals.affine)

    def _order(self, read: Access, write: Access) -> tuple[bool, bool, bool]:
        """Whether the write can hit the element on an earlier trip, on a later one, and in the same iteration."""
        earlier = later = False
        common = [index for index in read.counters if index in write.counters]
        for position, index in enumerate(common):
            # Parallel iterations that meet are a race, which no order would make right.
            if isinstance(index.op, Loop):
                apart = dependence.distance(read, write, index, common[:position], self.intervals) or (0, 0)
                earlier, later = earlier or apart[0] < 0, later or apart[1] > 0
        return earlier, later, dependence.distance(read, write, None, common, self.intervals) is not None


def _activates(write: Access) -> bool:
    return not all(isinstance(op, Cell) and op.action is CellAction.DEACTIVATE for op in write.ops)


def _reads_memory(op: Op) -> bool:
    is_shared = bool(op.buffer) and op.buffer.space is not Space.SCALAR
    return is_shared and (isinstance(op, (Load, Parallel)) or (isinstance(op, Cell) and not op.writes))


def _is_needed(op: Op, activity: Activity, needed: set[Value]) -> bool:
    return not needed.isdisjoint(op.results) or (isinstance(op, Parallel) and op in activity.ops)


def fills_its_box(access: Access, intervals: Intervals) -> bool:
    moving = [[(atom, step) for atom, step in terms.items() if len(set(intervals[atom])) > 1] for terms in access.terms]
    atoms = [atom for axis in moving for atom, _ in axis]
    is_plain = all(len(axis) <= 1 and all(abs(step) == 1 for _, step in axis) for axis in moving)
    return is_plain and len(set(atoms)) == len(atoms) and all(atom in access.counters for atom in atoms)

"""Data races that can be seen in the indices alone, and that leave the gradient undefined."""

from collections import defaultdict
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Const, Op, Value
from ti_adstack.ir.ops import Accumulate, If, Load, Parallel, Store
from ti_adstack.passes.analysis import accesses, dependence, flow
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.intervals import Intervals

# Unrolled code repeats itself, so its first few accesses show any race that the rest would.
_SAMPLE = 32


class Race(NamedTuple):
    write: Op
    other: Op  # a load, or the same store in another iteration
    is_sure: bool


class Races:
    def __init__(self, activity: Activity, needed: set[Value], intervals: Intervals) -> None:
        self.activity, self.affine = activity, intervals.affine
        self._suspects: list[tuple[Op, Access, Access]] = []
        for task in (op for op in activity.around if isinstance(op, Parallel) and op in activity.ops):
            loads: dict[Buffer, list[Access]] = defaultdict(list)
            writes: dict[Buffer, list[Access]] = defaultdict(list)
            for op in task.nested():
                if isinstance(op, (Store, Accumulate)):
                    writes[op.buffer].append(accesses.access_of(op, self.affine))
                elif isinstance(op, Load) and (op in activity.ops or op.results[0] in needed):
                    loads[op.buffer].append(accesses.access_of(op, self.affine))
            for buffer, group in writes.items():
                for write in filter(self._is_transparent, group[:_SAMPLE]):
                    others = [load for load in loads[buffer][:_SAMPLE] if load.terms == write.terms]
                    others += [write] * self._stores_rival_values(write, task)
                    meeting = (o for o in others if dependence.meet_across(write, o, task.body.params, intervals))
                    self._suspects += [(task, write, other) for other in meeting]

    def find(self, intervals: Intervals) -> list[Race]:
        return [
            Race(write.ops[0], other.ops[0], all(self._is_certain(access, intervals) for access in (write, other)))
            for task, write, other in self._suspects
            if dependence.meet_across(write, other, task.body.params, intervals)
            and write.box(intervals) is not None
            and other.box(intervals) is not None
        ]

    def _is_transparent(self, access: Access) -> bool:
        """Each index is at most one loop counter, plus what is fixed for the whole loop."""
        moving = [[atom for atom in terms if self.affine.changes_with(atom)] for terms in access.terms]
        return all(len(atoms) <= 1 and all(atom in access.counters for atom in atoms) for atoms in moving)

    def _stores_rival_values(self, write: Access, task: Op) -> bool:
        """A store under a condition, such as `if i == k`, is taken to have one winner."""
        [op] = write.ops
        ignored = [index for index in task.body.params if all(index not in terms for terms in write.terms)]
        differs = not self.affine.changes_with(op.args[-1]).isdisjoint(ignored)
        return isinstance(op, Store) and differs and op.args[-1] in self.activity.values and self._is_unconditional(op)

    def _is_unconditional(self, op: Op) -> bool:
        return all(not isinstance(outer, If) for outer in self.activity.around[op])

    def _is_certain(self, access: Access, intervals: Intervals) -> bool:
        def runs_in_full(index: Value) -> bool:
            assert index.op
            extent = flow.extent_of(index)
            is_fixed = isinstance(extent, Const) or len(set(intervals[extent])) == 1
            return is_fixed and intervals.is_counted(index) and not index.op.buffer

        return self._is_unconditional(access.ops[0]) and all(map(runs_in_full, access.counters))

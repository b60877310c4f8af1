"""The parts of the user's memory that one launch reads, writes and needs for its adjoint."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ti_adstack.ir.nodes import Buffer, Op, Space
from ti_adstack.ir.ops import Cell, CellAction, Load, Store
from ti_adstack.passes.analysis import accesses, boxes
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.combs import Combs
from ti_adstack.passes.analysis.hazards import Hazards, Resolution, fills_its_box
from ti_adstack.passes.analysis.intervals import Intervals

# The structure of a sparse tree counts as two elements, so that gaining cells differs from losing them.
ACTIVE_CELLS: Box = ((0, 1),)
NO_CELL_LOST: Box = ((1, 2),)
WHOLE_STRUCTURE: Box = ((0, 2),)

# Boundary conditions write a few separate slabs. Anything more scattered is taken as one box.
_MOST_BOXES = 8
_GAP = 4


class BufferPart(NamedTuple):
    buffer: Buffer
    box: Box
    op: Op  # the first that touches it


class Footprint(NamedTuple):
    reads: list[BufferPart]
    writes: list[BufferPart]
    needs_on_entry: list[BufferPart]
    needs_on_exit: list[BufferPart]


class Footprints:
    def __init__(self, activity: Activity, hazards: Hazards, intervals: Intervals) -> None:
        self.hazards, self.intervals = hazards, intervals
        self._writes = accesses.writes(intervals, _GAP)
        self._reads = self._grouped(
            op for op in activity.around if op.buffer and op.buffer.is_users and not isinstance(op, Store)
        )
        needs = self._grouped(hazards.reads + hazards.contests)
        self.combs = Combs(self._writes, intervals.affine), Combs(needs, intervals.affine)
        self._needs: dict[frozenset[Op], list[Access]] = {frozenset(): needs}
        # The gradient of a sparse field lives in its cells.
        sparse = {op.buffer.structure: op for op in activity.ops if op.buffer and op.buffer.container}
        self._cells = [BufferPart(structure, NO_CELL_LOST, op) for structure, op in sparse.items()]

    def at(self, intervals: Intervals, resolution: Resolution) -> Footprint:
        recorded = resolution.recorded
        if recorded not in self._needs:
            self._needs[recorded] = self._grouped(
                op for op in self.hazards.reads + self.hazards.contests if op not in recorded
            )
        needs = _parts(self._needs[recorded], intervals, writing=False)
        # Putting a value back may bring back its cell, which the end of the Tape must then know to take away again.
        revived = [BufferPart(part.buffer.structure, NO_CELL_LOST, part.op) for part in needs if part.buffer.structure]
        return Footprint(
            _parts(self._reads, intervals, writing=False),
            _parts(self._writes, intervals, writing=True),
            [part for part in needs if part.buffer in resolution.on_entry],
            [part for part in needs if part.buffer not in resolution.on_entry] + self._cells + revived,
        )

    def sure_reads(self, intervals: Intervals) -> list[BufferPart]:
        """Of which every element is read in every run of the launch."""
        ops = (op for group in self._reads for op in group.ops if self.hazards.always_runs(op, intervals))
        singles = (accesses.access_of(op, self.intervals.affine) for op in ops if isinstance(op, Load))
        found = ((access, access.box(intervals)) for access in singles if fills_its_box(access, intervals))
        return [BufferPart(access.buffer, box, access.ops[0]) for access, box in found if box is not None]

    def _grouped(self, ops: Iterable[Op]) -> list[Access]:
        return accesses.grouped(ops, self.intervals.affine, self.intervals, _GAP)


def _parts(groups: list[Access], intervals: Intervals, writing: bool) -> list[BufferPart]:
    found: dict[Buffer, list[Box]] = defaultdict(list)
    first: dict[Buffer, Op] = {}
    for access in groups:
        box, op = access.box(intervals), access.ops[0]
        if box is None:
            continue
        if access.buffer.space is Space.STRUCTURE:
            box = (
                WHOLE_STRUCTURE
                if writing and isinstance(op, Cell) and op.action is CellAction.DEACTIVATE
                else ACTIVE_CELLS
            )
        first.setdefault(access.buffer, op)
        known = found[access.buffer]
        boxes.add(known, box)
        if len(known) > _MOST_BOXES:
            known[:] = [boxes.hull(known)]
    return [BufferPart(buffer, box, first[buffer]) for buffer, known in found.items() for box in known]

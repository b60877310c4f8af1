"""Accesses to memory, in groups that differ only by constant offsets, as those of an unrolled loop do."""

import dataclasses
from collections.abc import Iterable

from ti_adstack.ir.nodes import Buffer, Container, Op, Value
from ti_adstack.ir.ops import Cell, Parallel
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Interval, Intervals


@dataclasses.dataclass(eq=False)
class Access:
    ops: list[Op]
    buffer: Buffer
    counters: list[Value]  # of the loops around it, outermost first
    terms: list[dict[Value, int]]  # for each axis, the index but for its constant
    constants: list[Interval]

    @property
    def kind(self) -> type[Op]:
        return type(self.ops[0])

    def box(self, intervals: Intervals) -> Box | None:
        """The elements that it may touch, if any."""
        if not all(map(intervals.most_trips, self.counters)):
            return None
        box = []
        for terms, (low, high), extent in zip(self.terms, self.constants, self.buffer.shape, strict=True):
            for atom, coefficient in terms.items():
                least, most = intervals[atom]
                if coefficient < 0:
                    least, most = most, least
                low, high = low + coefficient * least, high + coefficient * most
            size = intervals[extent][1]
            # An index that may wrap around could land anywhere.
            if low < -(2**31) or high >= 2**31:
                low, high = 0, size
            start, end = low if low > 0 else 0, high + 1 if high < size else size
            if start >= end:
                return None
            box.append((start, end))
        return tuple(box)


def access_of(op: Op, affine: Affine) -> Access:
    forms = [affine[index] for index in op.indices]
    constants = [(form.constant, form.constant) for form in forms]
    return Access([op], op.buffer, affine.counters_around(op), [form.terms for form in forms], constants)


def grouped(ops: Iterable[Op], affine: Affine, intervals: Intervals, gap: int = 2**31) -> list[Access]:
    """Offsets along an axis that the launch selects, such as time, stay apart. So do those more than `gap` apart."""
    groups: dict[tuple, list[Access]] = {}
    for op in ops:
        access = access_of(op, affine)
        pattern = tuple(
            (frozenset(terms.items()), _is_selected_by_launch(terms, affine, intervals) and constant)
            for terms, constant in zip(access.terms, access.constants, strict=True)
        )
        alike = groups.setdefault((op.buffer, type(op), *access.counters, pattern), [])
        pairs = list(zip(alike[-1].constants, access.constants, strict=True)) if alike else []
        if alike and all(low - gap <= new <= high + gap for (low, high), (new, _) in pairs):
            alike[-1].ops.append(op)
            alike[-1].constants = [(min(low, new), max(high, new)) for (low, high), (new, _) in pairs]
        else:
            alike.append(access)
    return [access for alike in groups.values() for access in alike]


def whole(op: Op, buffer: Buffer, affine: Affine) -> Access:
    """An access that may touch any element."""
    rank = len(buffer.shape)
    return Access([op], buffer, affine.counters_around(op), [{}] * rank, [(0, 2**31 - 1)] * rank)


def writes(intervals: Intervals, gap: int = 2**31) -> list[Access]:
    """Every write to the user's memory, with what it does to the cells of a sparse tree."""
    affine = intervals.affine
    ops = [op for op in affine.around if op.writes and op.buffer.is_users]
    found = grouped((op for op in ops if not isinstance(op, Cell)), affine, intervals, gap)
    for op in ops:
        if isinstance(op, Cell):
            found += [whole(op, buffer, affine) for buffer in (op.buffer, *op.cleared)]
        elif op.buffer.container and not is_in_own_cell(op, (*affine.around[op], op)[0], op.buffer.container):
            found.append(whole(op, op.buffer.structure, affine))
    return found


def is_in_own_cell(op: Op, task: Op, container: Container) -> bool:
    """Whether its index is that of a loop over active cells, so that it is active in `container`."""
    cells = isinstance(task, Parallel) and task.cells
    return bool(
        cells and cells.gate is container.gate and cells.shape == container.shape and op.indices == task.body.params
    )


def changes_its_cells(task: Parallel) -> bool:
    """Whether a loop over active cells may activate or deactivate any in the same tree."""
    return task.cells is not None and any(
        op.buffer is task.buffer
        or (op.buffer.structure is task.buffer and not is_in_own_cell(op, task, op.buffer.container))
        for op in task.nested()
        if op.writes
    )


def _is_selected_by_launch(terms: dict[Value, int], affine: Affine, intervals: Intervals) -> bool:
    return bool(terms) and all(intervals.follows_launch(atom) and not affine.changes_with(atom) for atom in terms)

"""Marks the parallel loops whose iterations can see each other's work, or whose lines the user sees.

    for i in x:
        x[i] = (x[i - 1] + x[i + 1]) / 2

Taichi calls that a race. But on the CPU each of its threads takes a long run of iterations one by one, and programs
have come to rely on that. The lanes of a vector would all read before any of them wrote.
"""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir.nodes import Buffer, Op, Program
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Load, MemoryOp, Parallel, Print, defined_by
from ti_adstack.passes.analysis import accesses, dependence
from ti_adstack.passes.analysis.accesses import Access
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

_MOST_PAIRS = 1024  # of one buffer; more are taken to meet


def keep_order(program: Program) -> Program:
    """In place."""
    intervals = None
    for task in program.body.ops:
        if not isinstance(task, Parallel):
            continue
        ops = list(task.nested())
        task.in_order = any(isinstance(op, Print) for op in ops) or _sees_cells_change(ops)
        reread = {op.buffer for op in ops if op.writes} & {op.buffer for op in ops if isinstance(op, Load)}
        if reread and not task.in_order:
            intervals = intervals or Intervals(Affine(program))
            touching = [op for op in ops if isinstance(op, MemoryOp) and op.buffer in reread and op.buffer.is_users]
            task.in_order = _iterations_meet(task, touching, intervals)
    return program


def _sees_cells_change(ops: Sequence[Op]) -> bool:
    """Whether they append, or ask about the cells of a sparse tree that they also write."""
    cells = [op for op in ops if isinstance(op, Cell)]
    changed = {op.buffer.structure or op.buffer for op in ops if op.writes}
    return any(op.action is CellAction.APPEND or (not op.writes and op.buffer in changed) for op in cells)


def _iterations_meet(task: Parallel, ops: Sequence[Op], intervals: Intervals) -> bool:
    groups: dict[tuple[Buffer, bool], list[Access]] = defaultdict(list)
    for access in accesses.grouped(ops, intervals.affine, intervals):
        groups[access.buffer, access.kind is Load].append(access)
    for buffer in dict.fromkeys(op.buffer for op in ops):
        loads, writes = groups[buffer, True], groups[buffer, False]
        if len(loads) * len(writes) > _MOST_PAIRS or any(
            not _look_apart(load, write, intervals.affine)
            and dependence.meet_across(load, write, task.body.params, intervals)
            for load in loads
            for write in writes
        ):
            return True
    return False


def _look_apart(a: Access, b: Access, affine: Affine) -> bool:
    """Two idioms that only the launch's numbers could prove safe: `x[new, i] = x[old, j]`, and `x[i * n + j] *= 2`."""
    axes = list(zip(a.terms, b.terms, strict=True))
    picks_slices = any(one != other and not any(map(affine.changes_with, [*one, *other])) for one, other in axes)
    is_flattened = any(defined_by(atom, Operator.MUL) for terms in a.terms for atom in terms)
    return picks_slices or (is_flattened and (a.terms, a.constants) == (b.terms, b.constants))

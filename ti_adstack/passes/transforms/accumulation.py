"""Carries out a schedule: plain adds where they are safe, and private copies that are merged after the loop."""

import dataclasses
from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Buffer, Loop, Op, Parallel, Program, Value, const, i32
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import BOOL, F32, F64, I32
from ti_adstack.passes.transforms.schedule import Choice, Mode, Scheduler, Target

_MOST_WARP_SUMS = 32  # in one loop, since each is dozens of statements for Taichi to compile


def sums_to_memory(program: Program) -> Program:
    """What parallel iterations add to a local, they add to a scratch element, which is scheduled like any other."""
    has_sums = any(op.kind == "parallel" and op.results for op in program.body.ops)
    return _SumsToMemory().run(program) if has_sums else program


class _SumsToMemory(Rewriter):
    def visit_parallel(self, op: Op) -> Sequence[Value]:
        b = self.b
        totals = [Buffer(f"{result.name or 'local'}.sum", result.type, (), "scratch") for result in op.results]
        for total in totals:
            b.store(total, (), const(total.type, 0))

        def body(*index: Value) -> Sequence[Value]:
            for total, term in zip(totals, self.inline(op.body, index), strict=True):
                b.accumulate(total, (), term)
            return ()

        b.parallel(self.map(op.args), body, op.attr)
        return [b.load(total, ()) for total in totals]


def apply_schedule(scheduler: Scheduler, choices: Sequence[Choice], alone: frozenset[Op]) -> Program:
    """`alone` holds the loops over active cells that have one worker, which Taichi's own would not keep to."""
    return _Scheduling(scheduler, choices, alone).run(scheduler.program)


def _growing_lists(task: Op, targets: Sequence[Target]) -> set[Buffer]:
    """The gradients in dynamic lists that a parallel loop's additions may lengthen.

    Taichi raises a list's length before it allocates the chunk, so a plain load from another thread can follow a null
    pointer. An atomic allocates the chunk first.
    """
    added_to = (target.buffer.container for target in targets if target.additions and task.kind == "parallel")
    lists = {node.structure for node in added_to if node and node.gate.kind == "dynamic"}
    return {op.buffer for op in task.nested() if op.buffer and op.buffer.is_gradient and op.buffer.structure in lists}


class _Scheduling(Rewriter):
    def __init__(self, scheduler: Scheduler, choices: Sequence[Choice], alone: frozenset[Op]) -> None:
        super().__init__()
        self.scheduler, self.alone, self.remaining = scheduler, alone, iter(choices)
        self.choices: dict[Buffer, Choice] = {}
        self.copies: dict[Buffer, tuple[Buffer, Target]] = {}
        self.by_warp: set[Op] = set()
        self.growing: set[Buffer] = set()

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.scheduler.workers:
            return super().visit(op)
        targets = self.scheduler.targets[op]
        self.choices = {target.buffer: next(self.remaining) for target in targets}
        self.by_warp = self.shared_by_warps(op, targets)
        self.growing = _growing_lists(op, targets)
        copied = [target for target in targets if self.choices[target.buffer].mode in (Mode.PRIVATE, Mode.SPREAD)]
        self.copies = {target.buffer: (self.cleared_copies(target), target) for target in copied}
        results = self.parallel(op) if op.kind == "parallel" else self.copy(op)
        for copies, target in self.copies.values():
            self.merge(copies, target)
        self.choices, self.copies, self.growing = {}, {}, set()
        return results

    def parallel(self, op: Op) -> Sequence[Value]:
        extents = self.map(op.args)
        if op in self.alone:
            return recipes.loop_nest(
                self.b, extents, [], lambda index, _: self.inline(op.body, index), Loop(), op.attr.cells
            )
        reach = max((choice.reach for choice in self.choices.values() if choice.mode is Mode.BANDED), default=None)
        attr = dataclasses.replace(op.attr, workers=self.scheduler.workers[op], reach=reach)
        return self.b.parallel(extents, lambda *index: self.inline(op.body, index), attr)

    def visit_accumulate(self, op: Op) -> Sequence[Value]:
        b, (*index, value), choice = self.b, self.map(op.args), self.choices.get(op.buffer)
        if op.buffer not in self.copies:
            is_atomic = (choice and choice.mode is Mode.ATOMIC) or op.buffer in self.growing
            b.accumulate(op.buffer, index, value, exclusive=not is_atomic)
            return ()
        assert choice
        copies, target = self.copies[op.buffer]
        which, (starts, extents) = self.which_copy(choice, target), self.box(target)
        offset = recipes.flat_index(b, [b("sub", i, start) for i, start in zip(index, starts, strict=True)], extents)
        leads: Value = TRUE
        if op in self.by_warp:
            term = b.cast(value, F64 if value.type is F64 else F32)
            value, leads = b.op("warp_sum", [offset, term], [term.type, BOOL])
        is_private = choice.mode is Mode.PRIVATE
        b.when(leads, lambda: b.accumulate(copies, [which, offset], b.cast(value, copies.type), exclusive=is_private))
        return ()

    def which_copy(self, choice: Choice, target: Target) -> Value:
        b, task = self.b, target.task
        if task.kind != "parallel" or task in self.alone:
            return i32(0)
        if choice.mode is Mode.PRIVATE:
            return b.op("worker", [], [I32])[0]
        iteration = recipes.flat_index(b, self.map(task.body.params), self.map(task.args))
        return b("mod", iteration, target.copies.number)

    def shared_by_warps(self, task: Op, targets: Sequence[Target]) -> set[Op]:
        """The additions that neighbouring threads are likely to make together, and to one element."""
        if not self.scheduler.machine.has_warps or task.kind != "parallel" or task.attr.cells or not task.body.params:
            return set()
        affine, lane = self.scheduler.intervals.affine, task.body.params[-1]
        spread = (target for target in targets if self.choices[target.buffer].mode is Mode.SPREAD)
        found = {
            op
            for op in (op for target in spread for access in target.additions for op in access.ops)
            if all(outer.kind == "loop" and not outer.attr.guarded for outer in affine.around[op][1:])
            and not any(lane in affine.changes_with(i) for i in op.indices)
        }
        return found if len(found) <= _MOST_WARP_SUMS else set()

    def visit_atomic(self, op: Op) -> Sequence[Value]:
        choice = self.choices.get(op.buffer)
        if op.attr != "exchange" or (choice and not choice.exchanges_alone) or op.buffer in self.growing:
            return self.copy(op)
        *index, value = self.map(op.args)
        old = self.b.load(op.buffer, index)
        self.b.store(op.buffer, index, value)
        return [old]

    def visit_load(self, op: Op) -> Sequence[Value]:
        if op.buffer not in self.growing:
            return self.copy(op)
        b, index, zero = self.b, self.map(op.args), const(op.buffer.type, 0)
        is_active = recipes.is_active(b, op.buffer.container, index)
        return b.branch(is_active, lambda: [b.atomic("add", op.buffer, index, zero)], lambda: [zero])

    def box(self, target: Target) -> tuple[Sequence[Value], Sequence[Value]]:
        """The first index and the extent on each axis, as constants where no launch could differ."""
        intervals = self.scheduler.intervals
        atoms = [atom for access in target.additions for terms in access.terms for atom in terms]
        counters = [counter for access in target.additions for counter in access.counters]
        box = target.box(intervals)
        if box is None or any(map(intervals.follows_launch, [*atoms, *counters, *target.buffer.shape])):
            return target.copies.starts, target.copies.extents
        return [i32(start) for start, _ in box], [i32(end - start) for start, end in box]

    def cleared_copies(self, target: Target) -> Buffer:
        b, type = self.b, F64 if self.scheduler.machine.has_f64 else target.buffer.type
        copies = Buffer(f"{target.buffer.name}.copies", type, (target.copies.number, target.copies.stride), "scratch")

        def clear(*index: Value) -> Sequence[Value]:
            b.store(copies, index, const(type, 0))
            return ()

        b.parallel(copies.shape, clear, Parallel(workers=target.copies.workers))
        return copies

    def merge(self, copies: Buffer, target: Target) -> None:
        b, (starts, extents) = self.b, self.box(target)

        def element(*offsets: Value) -> Sequence[Value]:
            flat = recipes.flat_index(b, offsets, extents)
            [total] = b.loop(
                target.copies.number, [const(copies.type, 0)], lambda k, s: [b("add", s, b.load(copies, [k, flat]))]
            )
            index = [b("add", offset, start) for offset, start in zip(offsets, starts, strict=True)]
            b.accumulate(target.buffer, index, b.cast(total, target.buffer.type), exclusive=True)
            return ()

        b.parallel(extents, element, Parallel(workers=target.copies.workers))

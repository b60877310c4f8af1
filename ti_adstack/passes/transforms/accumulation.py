"""Carries out a schedule: plain adds where they are safe, and private copies that are merged after the loop."""

import dataclasses
from collections.abc import Sequence

from ti_adstack.ir import recipes, types
from ti_adstack.ir.nodes import Buffer, Op, Program, Region, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, If, Load, Loop, Parallel, WarpSum, Worker
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import BOOL, F32, I32
from ti_adstack.passes.analysis.accesses import changes_its_cells
from ti_adstack.passes.transforms.copies import BinnedRecipient, CopiedRecipient
from ti_adstack.passes.transforms.schedule import AdditionMode, AdditionPlan, Recipient, Scheduler
from ti_adstack.passes.transforms.sums import ExactSum, Sum


def sums_to_memory(program: Program, has_f64: bool = True) -> Program:
    """What parallel iterations add to a local, they add to scratch memory, which is scheduled like any other.

    Exact sums take 64-bit arithmetic. On a device without it they are ordinary ones.
    """
    has_sums = any(isinstance(op, Parallel) and op.results for op in program.body.ops)
    return _SumsToMemory(has_f64).run(program) if has_sums else program


class _SumsToMemory(Rewriter):
    def __init__(self, has_f64: bool) -> None:
        super().__init__()
        self.has_f64 = has_f64

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        float_sum = ExactSum if op.exact and self.has_f64 else Sum
        sums = [(float_sum if r.type.is_float else Sum)(self.b, r.name or "local", r.type) for r in op.results]

        def body(*index: Value) -> Sequence[Value]:
            for memory, term in zip(sums, self.inline(op.body, index), strict=True):
                memory.add(term)
            return ()

        self.b.parallel(self.map(op.args), body, op)
        return [memory.total() for memory in sums]


def apply_schedule(scheduler: Scheduler, choices: Sequence[AdditionPlan], alone: frozenset[Op]) -> Program:
    """`alone` holds the loops over active cells that have one worker, which Taichi's own would not keep to."""
    return _Scheduling(scheduler, choices, alone).run(scheduler.program)


def _growing_lists(task: Op, recipients: Sequence[Recipient]) -> set[Buffer]:
    """The gradients in dynamic lists that a parallel loop's additions may lengthen.

    Taichi raises a list's length before it allocates the chunk, so a plain load from another thread can follow a null
    pointer. An atomic allocates the chunk first.
    """
    added_to = (
        recipient.buffer.container for recipient in recipients if recipient.additions and isinstance(task, Parallel)
    )
    lists = {node.structure for node in added_to if node and node.gate.kind == "dynamic"}
    return {op.buffer for op in task.nested() if op.buffer and op.buffer.is_gradient and op.buffer.structure in lists}


class _Scheduling(Rewriter):
    def __init__(self, scheduler: Scheduler, choices: Sequence[AdditionPlan], alone: frozenset[Op]) -> None:
        super().__init__()
        self.scheduler, self.alone, self.remaining = scheduler, alone, iter(choices)
        self.choices: dict[Buffer, AdditionPlan] = {}
        self.copies: dict[Buffer, CopiedRecipient] = {}
        self.pooled: dict[Op, list[Op]] = {}
        self.lifted: dict[Op, Value] = {}  # the terms that are on their way out of a branch
        self.growing: set[Buffer] = set()
        self.worker: Value = i32(0)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.scheduler.workers:
            return super().visit(op)
        recipients = self.scheduler.recipients[op]
        chosen = {recipient: next(self.remaining) for recipient in recipients}
        self.choices = {buffer: choice for recipient, choice in chosen.items() for buffer in recipient.buffers}
        contested = {
            buffer
            for buffer, choice in self.choices.items()
            if choice.mode in (AdditionMode.ATOMIC, AdditionMode.SPREAD)
        }
        self.pooled = {a: ifs for a, ifs in self.scheduler.pooled.get(op, {}).items() if a.buffer in contested}
        self.growing = _growing_lists(op, recipients)
        copied = [
            (BinnedRecipient if choice.mode is AdditionMode.BINNED else CopiedRecipient)(
                self.b, recipient, choice, self.scheduler
            )
            for recipient, choice in chosen.items()
            if choice.mode in (AdditionMode.PRIVATE, AdditionMode.SPREAD, AdditionMode.BINNED)
        ]
        self.copies = {buffer: copies for copies in copied for buffer in copies.recipient.buffers}
        for copies in copied:
            copies.clear()
        results = self.parallel(op) if isinstance(op, Parallel) else self.copy(op)
        for copies in copied:
            copies.merge()
        self.choices, self.copies, self.pooled, self.growing = {}, {}, {}, set()
        return results

    def parallel(self, op: Parallel) -> Sequence[Value]:
        extents = self.map(op.args)
        if op in self.alone:
            visits = recipes.cells_to_visit(self.b, op.cells, changes_its_cells(op), may_be_differentiated=False)
            return recipes.loop_nest(self.b, extents, [], lambda index, _: self.inline(op.body, index), Loop(), visits)
        reach = max(
            (choice.reach for choice in self.choices.values() if choice.mode is AdditionMode.BANDED), default=None
        )
        like = dataclasses.replace(op, workers=self.scheduler.workers[op], reach=reach)

        def body(*index: Value) -> Sequence[Value]:
            if any(copies.choice.mode is AdditionMode.PRIVATE for copies in self.copies.values()):
                [self.worker] = self.b.op(Worker(), [], [I32])
            return self.inline(op.body, index)

        return self.b.parallel(extents, body, like)

    def visit_accumulate(self, op: Accumulate) -> Sequence[Value]:
        term = self[op.args[-1]]
        if op not in self.pooled:
            self.add(op, term)
        elif self.pooled[op]:
            self.lifted[op] = term
        else:
            self.add_by_warp(op, term)
        return ()

    def visit_if(self, op: If) -> Sequence[Value]:
        leaving = [addition for addition, branches in self.pooled.items() if op in branches]
        if not leaving:
            return self.copy(op)

        def arm(region: Region) -> list[Value]:
            return self.inline(region) + [self.lifted.pop(a, const(a.args[-1].type, 0)) for a in leaving]

        results = self.b.branch(self[op.args[0]], lambda: arm(op.regions[0]), lambda: arm(op.regions[1]))
        for addition, term in zip(leaving, results[len(op.results) :], strict=True):
            if self.pooled[addition][0] is op:
                self.add_by_warp(addition, term)
            else:
                self.lifted[addition] = term
        return results[: len(op.results)]

    def add_by_warp(self, op: Op, term: Value) -> None:
        b, term = self.b, self.b.cast(term, types.promote(term.type, F32))
        element = recipes.flat_index(b, self.map(op.indices), op.buffer.shape)
        total, leads = b.op(WarpSum(), [element, term], [term.type, BOOL])
        # If no thread took the branch, the index may be out of bounds.
        b.when(b.and_(leads, b.ne(total, 0)), lambda: self.add(op, total))

    def add(self, op: Op, term: Value) -> None:
        b, index, choice = self.b, self.map(op.indices), self.choices.get(op.buffer)
        if copies := self.copies.get(op.buffer):
            copies.add(self.which_copy(copies), copies.offset(op.buffer, index), term)
        else:
            is_atomic = (choice and choice.mode is AdditionMode.ATOMIC) or op.buffer in self.growing
            b.accumulate(op.buffer, index, b.cast(term, op.args[-1].type), exclusive=not is_atomic)

    def which_copy(self, copies: CopiedRecipient) -> Value:
        b, task = self.b, copies.recipient.task
        if not isinstance(task, Parallel) or task in self.alone:
            return i32(0)
        if copies.choice.mode is AdditionMode.PRIVATE:
            return self.worker
        iteration = recipes.flat_index(b, self.map(task.body.params), self.map(task.args))
        return b.mod(iteration, copies.copies.number)

    def visit_atomic(self, op: Atomic) -> Sequence[Value]:
        choice = self.choices.get(op.buffer)
        if (
            op.operation is not Operator.EXCHANGE
            or (choice and not choice.exchanges_alone)
            or op.buffer in self.growing
        ):
            return self.copy(op)
        *index, value = self.map(op.args)
        old = self.b.load(op.buffer, index)
        self.b.store(op.buffer, index, value)
        return [old]

    def visit_load(self, op: Load) -> Sequence[Value]:
        if op.buffer not in self.growing:
            return self.copy(op)
        assert op.buffer.container
        b, index, zero = self.b, self.map(op.args), const(op.buffer.type, 0)
        is_active = recipes.is_active(b, op.buffer.container, index)
        return b.branch(is_active, lambda: [b.atomic(Operator.ADD, op.buffer, index, zero)], lambda: [zero])

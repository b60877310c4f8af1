"""Carries out a schedule: plain adds where they are safe, and private copies that are merged after the loop."""

import dataclasses
from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import TRUE, Buffer, Op, Program, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Load, Loop, Parallel, WarpSum, Worker
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import BOOL, F32, F64, I32
from ti_adstack.passes.transforms.copies import CopiedRecipient
from ti_adstack.passes.transforms.schedule import Choice, Mode, Recipient, Scheduler
from ti_adstack.passes.transforms.sums import ExactSum, Sum

_MOST_WARP_SUMS = 32  # in one loop, since each is dozens of statements for Taichi to compile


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


def apply_schedule(scheduler: Scheduler, choices: Sequence[Choice], alone: frozenset[Op]) -> Program:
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
    def __init__(self, scheduler: Scheduler, choices: Sequence[Choice], alone: frozenset[Op]) -> None:
        super().__init__()
        self.scheduler, self.alone, self.remaining = scheduler, alone, iter(choices)
        self.choices: dict[Buffer, Choice] = {}
        self.copies: dict[Buffer, CopiedRecipient] = {}
        self.by_warp: set[Op] = set()
        self.growing: set[Buffer] = set()
        self.worker: Value = i32(0)

    def visit(self, op: Op) -> Sequence[Value]:
        if op not in self.scheduler.workers:
            return super().visit(op)
        recipients = self.scheduler.recipients[op]
        chosen = {recipient: next(self.remaining) for recipient in recipients}
        self.choices = {buffer: choice for recipient, choice in chosen.items() for buffer in recipient.buffers}
        self.by_warp = self.shared_by_warps(op, recipients)
        self.growing = _growing_lists(op, recipients)
        copied = [
            CopiedRecipient(self.b, recipient, choice, self.scheduler)
            for recipient, choice in chosen.items()
            if choice.mode in (Mode.PRIVATE, Mode.SPREAD)
        ]
        self.copies = {buffer: copies for copies in copied for buffer in copies.recipient.buffers}
        for copies in copied:
            copies.clear()
        results = self.parallel(op) if isinstance(op, Parallel) else self.copy(op)
        for copies in copied:
            copies.merge()
        self.choices, self.copies, self.growing = {}, {}, set()
        return results

    def parallel(self, op: Parallel) -> Sequence[Value]:
        extents = self.map(op.args)
        if op in self.alone:
            return recipes.loop_nest(
                self.b, extents, [], lambda index, _: self.inline(op.body, index), Loop(), op.cells
            )
        reach = max((choice.reach for choice in self.choices.values() if choice.mode is Mode.BANDED), default=None)
        like = dataclasses.replace(op, workers=self.scheduler.workers[op], reach=reach)

        def body(*index: Value) -> Sequence[Value]:
            if any(copies.choice.mode is Mode.PRIVATE for copies in self.copies.values()):
                [self.worker] = self.b.op(Worker(), [], [I32])
            return self.inline(op.body, index)

        return self.b.parallel(extents, body, like)

    def visit_accumulate(self, op: Accumulate) -> Sequence[Value]:
        b, (*index, value), choice = self.b, self.map(op.args), self.choices.get(op.buffer)
        if op.buffer not in self.copies:
            is_atomic = (choice and choice.mode is Mode.ATOMIC) or op.buffer in self.growing
            b.accumulate(op.buffer, index, value, exclusive=not is_atomic)
            return ()
        copies = self.copies[op.buffer]
        which, offset, memory = self.which_copy(copies), copies.offset(op.buffer, index), copies.memory
        leads: Value = TRUE
        if op in self.by_warp:
            term = b.cast(value, F64 if value.type is F64 else F32)
            value, leads = b.op(WarpSum(), [offset, term], [term.type, BOOL])
        is_private = copies.choice.mode is Mode.PRIVATE
        b.when(leads, lambda: b.accumulate(memory, [which, offset], b.cast(value, memory.type), exclusive=is_private))
        return ()

    def which_copy(self, copies: CopiedRecipient) -> Value:
        b, task = self.b, copies.recipient.task
        if not isinstance(task, Parallel) or task in self.alone:
            return i32(0)
        if copies.choice.mode is Mode.PRIVATE:
            return self.worker
        iteration = recipes.flat_index(b, self.map(task.body.params), self.map(task.args))
        return b.mod(iteration, copies.copies.number)

    def shared_by_warps(self, task: Op, recipients: Sequence[Recipient]) -> set[Op]:
        """The additions that neighbouring threads are likely to make together, and to one element."""
        if not self.scheduler.machine.has_warps or not isinstance(task, Parallel) or task.cells or not task.body.params:
            return set()
        affine, lane = self.scheduler.intervals.affine, task.body.params[-1]
        spread = {b for recipient in recipients for b in recipient.buffers if self.choices[b].mode is Mode.SPREAD}
        found: set[Op] = {
            op
            for op in task.nested()
            if isinstance(op, Accumulate)
            and op.buffer in spread
            and all(isinstance(outer, Loop) and not outer.guarded for outer in affine.around[op][1:])
            and not any(lane in affine.changes_with(i) for i in op.indices)
        }
        return found if len(found) <= _MOST_WARP_SUMS else set()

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

"""Turns atomic operations into ones that can be differentiated and replayed.

    old = atomic_mul(x[i], v)   ->   old = x[i]; x[i] = old * v

That is valid where one iteration owns the element. Where several share it, their loop runs in serial order. A `keep`
marks an old value that the forward pass records. Minima and maxima that nothing else disturbs stay atomic: `records`
finds the iteration that won.
"""

from collections import defaultdict
from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Program, Value, const
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Atomic, Cell, CellAction, Keep, Loop, Parallel
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.passes.analysis import accesses, dependence
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals


def resolve_atomics(program: Program, repeatable: bool) -> tuple[Program, bool]:
    """The new program, and whether it fixes an order that Taichi's own forward pass would not keep.

    If `repeatable`, no result may depend on the order of the threads.
    """
    candidates = [
        op
        for op in program.body.walk()
        if isinstance(op, Atomic) or (isinstance(op, Cell) and op.action is CellAction.APPEND)
    ]
    if not candidates:
        return program, False
    resolver = _Resolver(program)
    for op in candidates:
        resolver.consider(op, repeatable)
    return resolver.run(program), bool(resolver.serial)


class _Resolver(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.activity, self.intervals = Activity(program), Intervals(Affine(program))
        self.used = {
            value for op in self.activity.around for value in (*op.args, *(y for r in op.regions for y in r.yields))
        }
        self.tasks = {op: position for position, op in enumerate(program.body.ops)}
        self.touching: dict[Buffer, list[Op]] = defaultdict(list)
        for op in self.activity.around:
            self.touching[op.buffer].append(op)
        self.serial: set[Op] = set()
        self.split: dict[Op, bool] = {}  # whether the old value is kept
        self._shared: dict[tuple[Op, Buffer], bool] = {}

    def consider(self, op: Op, repeatable: bool) -> None:
        task, is_used = self.task_of(op), op.results[0] in self.used
        operation = op.operation if isinstance(op, Atomic) else None
        differentiated = op.buffer.grad and (operation is not Operator.ADD or op.results[0] in self.activity.values)
        is_contest = differentiated and operation in (Operator.MIN, Operator.MAX)
        if is_contest and not is_used and self.is_settled(op, operation) and not repeatable:
            return
        depends_on_order = differentiated or (repeatable and (is_used or isinstance(op, Cell)))
        is_shared = depends_on_order and isinstance(task, Parallel) and self.is_shared(task, op.buffer)
        if is_shared:
            self.serial.add(task)
        if differentiated:
            # `x[i] *= v` on a thread's own element is an overwrite like any other.
            self.split[op] = bool(is_shared or is_used or operation is not Operator.MUL)

    def task_of(self, op: Op) -> Op:
        return (*self.activity.around[op], op)[0]

    def is_settled(self, op: Op, operation: Operator | None) -> bool:
        """Whether the winner's value is still there at the end of the kernel, and nothing saw a value in between."""
        position = self.tasks[self.task_of(op)]
        return all(
            (isinstance(other, Atomic) and other.operation is operation and other.results[0] not in self.used)
            if (at := self.tasks[self.task_of(other)]) == position
            else at < position or not other.writes
            for other in self.touching[op.buffer]
        )

    def is_shared(self, task: Op, buffer: Buffer) -> bool:
        if (task, buffer) not in self._shared:
            ops = [op for op in self.touching[buffer] if self.task_of(op) is task and op is not task]
            groups = accesses.grouped(ops, self.intervals.affine, self.intervals)
            self._shared[task, buffer] = any(
                dependence.meet_across(a, b, task.body.params, self.intervals)
                for a in groups
                if isinstance(a.ops[0], (Atomic, Cell))
                for b in groups
                if b.ops[0].writes
            )
        return self._shared[task, buffer]

    def visit_atomic(self, op: Atomic) -> Sequence[Value]:
        if op not in self.split:
            return self.copy(op)
        b, (*index, operand) = self.b, self.map(op.args)
        old = b.load(op.buffer, index)
        if self.split[op]:
            [old] = b.op(Keep(), [old], [old.type])
        b.store(op.buffer, index, b(op.operation, old, operand))
        return [old]

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        if op not in self.serial:
            return self.copy(op)

        def body(index: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
            return [self.b.add(total, term) for total, term in zip(sums, self.inline(op.body, index), strict=True)]

        zeros = [const(result.type, 0) for result in op.results]
        visits = recipes.cells_to_visit(self.b, op.cells, accesses.changes_its_cells(op))
        return recipes.loop_nest(self.b, self.map(op.args), zeros, body, Loop(), visits)

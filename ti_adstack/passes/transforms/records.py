"""Splits a kernel whose adjoint needs values that it cannot recompute.

The forward program stores each such value in a record, indexed by the loop counters around it. The model, which is
what gets differentiated, loads it from there.
"""

from collections.abc import Collection, Sequence

from ti_adstack.errors import UnsupportedError
from ti_adstack.ir.nodes import TRUE, Buffer, Op, Param, Program, Space, Value, const
from ti_adstack.ir.ops import Atomic, Custom, Keep, KnownRule, Loop, Parallel, Print, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import BOOL, I32
from ti_adstack.passes.analysis import flow
from ti_adstack.passes.analysis.hazards import is_contest
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.cleanup import remove_dead_code
from ti_adstack.passes.transforms.counting import Tally
from ti_adstack.passes.transforms.faults import ENDLESS
from ti_adstack.passes.transforms.replay import copy_counting

# Zero when a launch is run again, so that it prints only once.
FIRST_RUN = Param(I32, "first_run")


class Records:
    def __init__(self, program: Program, sites: Collection[Op], intervals: Intervals) -> None:
        self.program, affine = program, intervals.affine
        self.counters = {op: [*affine.counters_around(op), *flow.indices_of(op)] for op in affine.around if op in sites}
        self.capacities = {
            counter: Param(I32, "recorded_trips") for indices in self.counters.values() for counter in indices
        }
        # The forward program notes how often these really ran, since their capacities may have been too small.
        self.tally = Tally([counter for counter in self.capacities if not intervals.is_counted(counter)])
        self.buffers: dict[Op, Buffer] = {}
        for op, counters in self.counters.items():
            if any(isinstance(outer, Custom) for outer in affine.around[op]):
                reason = "a custom derivative reads a value that this kernel overwrites."
                raise UnsupportedError(reason, op.where, "Pass the value to the function as an argument.")
            name = op.buffer.name if op.buffer else op.results[0].name or _unnamed(op)
            type = I32 if isinstance(op, Parallel) else op.results[0].type
            self.buffers[op] = Buffer(
                f"{name}.record", type, tuple(self.capacities[c] for c in counters), Space.RECORD, handle=op
            )

    def forward(self) -> Program:
        return remove_dead_code(_RecordWriter(self).run(self.program))

    def model(self) -> Program:
        differs = self.buffers or any(isinstance(op, Keep) for op in self.program.body.walk())
        return remove_dead_code(_RecordReader(self).run(self.program)) if differs else self.program


def _unnamed(op: Op) -> str:
    return "comparison" if op.results[0].type is BOOL else "atomic"


class _RecordWriter(Rewriter):
    def __init__(self, records: Records) -> None:
        super().__init__()
        self.records = records

    def visit(self, op: Op) -> Sequence[Value]:
        results = super().visit(op)
        if op in self.records.buffers and not isinstance(op, Parallel):
            self.record(op, self[op.args[-1]] if is_contest(op) else results[0])
        return results

    def record(self, op: Op, value: Value) -> None:
        b, records, counters = self.b, self.records, self.records.counters[op]
        fits = b.all([b.lt(self[c], records.capacities[c]) for c in counters if c in records.tally.positions])
        b.when(fits, lambda: b.store(records.buffers[op], self.map(counters), value))

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        if op.body.params[0] in self.records.tally.positions:
            results, count = copy_counting(self, op, self[op.args[0]])
            self.records.tally.note(self.b, op.body.params[0], count)
        else:
            results = list(self.copy(op))
        if op.source and op.source.keyword == "while":
            self.b.where = op.where
            self.b.check(self.b.not_(results[0] if op.guarded else TRUE), ENDLESS)
        return results

    def visit_parallel(self, op: Parallel) -> Sequence[Value]:
        for counter, extent in zip(op.body.params, self.map(op.args), strict=True):
            if counter in self.records.tally.positions:
                self.records.tally.note(self.b, counter, extent)

        def body(*index: Value) -> list[Value]:
            self.bind(op.body.params, index)
            if op in self.records.buffers:
                self.record(op, const(I32, 1))
            return self.inline(op.body, index)

        return self.b.parallel(self.map(op.args), body, op)

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        return self.map(op.args[-len(op.results) :])

    visit_keep = visit_custom

    def visit_print(self, op: Print) -> Sequence[Value]:
        self.b.when(self.b.ne(FIRST_RUN, 0), lambda: self.copy(op))
        return ()


class _RecordReader(Rewriter):
    def __init__(self, records: Records) -> None:
        super().__init__()
        self.records = records

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if op not in self.records.buffers:
            return super().visit(op)
        if isinstance(op, Parallel):
            return self.visited_cells(op)
        recorded = self.recorded(op)
        if is_contest(op):
            *index, operand = self.map(op.args)
            b.when(b.eq(recorded, b.load(op.buffer, index, detached=True)), lambda: b.store(op.buffer, index, operand))
            return [recorded]
        [original] = super().visit(op)
        has_gradient = recorded.type.is_float and not isinstance(op, Atomic)
        return b.op(Custom(KnownRule.IDENTITY), [original, recorded], [recorded.type]) if has_gradient else [recorded]

    def recorded(self, op: Op) -> Value:
        return self.b.load(self.records.buffers[op], self.map(self.records.counters[op]))

    def visited_cells(self, op: Parallel) -> Sequence[Value]:
        b = self.b

        def body(*index: Value) -> list[Value]:
            self.bind(op.body.params, index)
            zeros = [const(result.type, 0) for result in op.results]
            return b.branch(b.ne(self.recorded(op), 0), lambda: self.inline(op.body, index), lambda: zeros)

        return b.parallel(self.map(op.args), body, Parallel(exact=op.exact))

    def visit_keep(self, op: Keep) -> Sequence[Value]:
        return self.map(op.args)

    def visit_store(self, op: Store) -> Sequence[Value]:
        """Passing a stored value on to a load would change what the adjoint needs."""
        return self.b.op(op, self.map(op.args))

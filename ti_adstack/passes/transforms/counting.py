"""Programs that measure how often loops run, where that depends on data."""

from collections.abc import Sequence

from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Op, Program, Space, Value, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Loop
from ti_adstack.ir.types import I32
from ti_adstack.passes.transforms.cleanup import remove_dead_code
from ti_adstack.passes.transforms.replay import Replay, copy_counting


class Tally:
    """The longest run of each of some loops, which are known by their counters."""

    def __init__(self, counters: Sequence[Value]) -> None:
        self.positions = {counter: position for position, counter in enumerate(counters)}
        self.buffer = Buffer("longest_runs", I32, (i32(len(counters)),), Space.RESULT)

    def note(self, b: Builder, counter: Value, trips: Value) -> None:
        index = [i32(self.positions[counter])]
        # Few iterations set a new record, so few pay for an atomic.
        b.when(b.lt(b.load(self.buffer, index), trips), lambda: b.atomic(Operator.MAX, self.buffer, index, trips))


def counting_program(program: Program, tally: Tally) -> Program:
    """It writes to nothing but the tally."""
    return remove_dead_code(_Counting(tally).run(program))


class _Counting(Replay):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally

    def visit_loop(self, op: Loop) -> Sequence[Value]:
        if op.body.params[0] not in self.tally.positions:
            return self.copy(op)
        results, count = copy_counting(self, op, self[op.args[0]])
        self.tally.note(self.b, op.body.params[0], count)
        return results

    def written_in(self, op: Op) -> frozenset:
        return frozenset({self.tally.buffer})

"""Turns checks into stores to a status word, which the runtime reads after the launch."""

from collections.abc import Sequence

from ti_adstack.errors import Location
from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Program, Space, Value, const, i32
from ti_adstack.ir.ops import Check, Fault
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import I32

# Zero, or one more than the position of the first fault in the program's list.
STATUS = Buffer("status", I32, (), Space.RESULT)

ENDLESS = Fault("limit", "this loop runs 2**31 trips or more, which is past the limit.")

Faults = list[tuple[Fault, Location | None]]


def lower_checks(program: Program, check_bounds: bool) -> tuple[Program, Faults]:
    lowering = _Lowering(check_bounds)
    if check_bounds or any(isinstance(op, Check) for op in program.body.walk()):
        program = lowering.run(program)
    return program, lowering.faults


class _Lowering(Rewriter):
    def __init__(self, check_bounds: bool) -> None:
        super().__init__()
        self.check_bounds = check_bounds
        self.faults: Faults = []

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if isinstance(op, Check):
            b.branch(self[op.args[0]], lambda: (), lambda: self.fail(op, op.fault))
            return ()
        if not (self.check_bounds and op.buffer and op.buffer.space in (Space.FIELD, Space.ARRAY)):
            return self.copy(op)
        fault = Fault("assertion", f"Accessing `{op.buffer.name}` out of bounds.")
        return b.branch(
            recipes.in_bounds(b, op.buffer, self.map(op.indices)), lambda: self.copy(op), lambda: self.fail(op, fault)
        )

    def fail(self, op: Op, fault: Fault) -> Sequence[Value]:
        b = self.b
        self.faults.append((fault, op.where))
        b.when(b.eq(b.load(STATUS, ()), 0), lambda: b.store(STATUS, (), i32(len(self.faults))))
        return [const(result.type, 0) for result in op.results]

    def written_in(self, op: Op) -> frozenset | None:
        return frozenset({STATUS, *(super().written_in(op) or ())})

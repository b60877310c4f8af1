"""Turns checks into stores to a status word, which the runtime reads after the launch."""

import re
from collections.abc import Sequence

import numpy as np

from ti_adstack.errors import Location
from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Op, Program, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Check, Fault
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import F32, I32
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

# Zero, or one more than the position of the first fault in the program's list. The bits above that are for warnings.
STATUS = Buffer("status", I32, (), Space.RESULT)
_POSITION_BITS, _WARNING_BITS = 20, 11

# The 32-bit numbers that its message quotes. The last word lets only one thread write them.
_MOST_DETAILS = 32
DETAILS = Buffer("details", I32, (i32(_MOST_DETAILS + 1),), Space.RESULT)

ENDLESS = Fault("limit", "this loop runs 2**31 trips or more, which is past the limit.")

Faults = list[tuple[Fault, Location | None]]


def lower_checks(program: Program, check_bounds: bool) -> tuple[Program, Faults]:
    checks = dict.fromkeys((op.fault, op.where) for op in program.body.walk() if isinstance(op, Check))
    warnings = [(fault, where) for fault, where in checks if fault.kind == "warning"]
    lowering = _Lowering(Intervals(Affine(program)) if check_bounds else None, warnings)
    if check_bounds or checks:
        program = lowering.run(program)
    return program, lowering.faults


def faults_in(status: int, faults: Faults) -> Faults:
    """The one that is an error, or else the warnings."""
    if position := status % 2**_POSITION_BITS:
        return [faults[position - 1]]
    return [found for k, found in enumerate(faults) if found[0].kind == "warning" and status & _warning_bit(k)]


def _warning_bit(position: int) -> int:
    return 2 ** (_POSITION_BITS + position % _WARNING_BITS)


def worded(fault: Fault, details: Sequence[int]) -> str:
    """The message of a fault, given what the launch left in `DETAILS`, if it has that buffer."""
    words = map(np.int32, details)

    def number(blank: re.Match[str]) -> str:
        return str(next(words)) if blank[0] == "%d" else str(next(words).view(np.float32)).removesuffix(".0")

    return re.sub("%[df]", number, fault.message, count=_MOST_DETAILS) if details and details[-1] else fault.message


class _Lowering(Rewriter):
    def __init__(self, intervals: Intervals | None, warnings: Faults) -> None:
        """With no `intervals`, indices are not checked."""
        super().__init__()
        self.intervals, self.warnings, self.faults = intervals, warnings, list(warnings)

    def visit(self, op: Op) -> Sequence[Value]:
        b = self.b
        if isinstance(op, Check):
            holds, *details = self.map(op.args)
            b.branch(holds, lambda: (), lambda: self.fail(op, op.fault, details))
            return ()
        if not self.may_stray(op):
            return self.copy(op)
        index = self.map(op.indices)
        return b.branch(
            recipes.in_bounds(b, op.buffer, index), lambda: self.copy(op), lambda: self.out_of_bounds(op, index)
        )

    def may_stray(self, op: Op) -> bool:
        if not (self.intervals and op.buffer and op.buffer.space in (Space.FIELD, Space.ARRAY)):
            return False
        axes = ((self.intervals[i], self.intervals[n]) for i, n in zip(op.indices, op.buffer.shape, strict=True))
        return any(low < 0 or high >= extent for (low, high), (extent, _) in axes)

    def out_of_bounds(self, op: Op, index: Sequence[Value]) -> Sequence[Value]:
        """In Taichi's own words."""
        buffer, blanks = op.buffer, ", ".join(["%d"] * len(index))
        if buffer.space is Space.ARRAY:
            message = f"Out of bound access to ndarray `{buffer.name}` with indices [{blanks}]."
            return self.fail(op, Fault("assertion", message), index)
        size, offsets = ", ".join(str(extent.value) for extent in buffer.shape), buffer.handle.offsets
        shift = f" offset ({', '.join(map(str, offsets))})" if any(offsets) else ""
        message = f"Accessing field `{buffer.name}` of size ({size}){shift} with indices ({blanks}), out of bounds."
        return self.fail(op, Fault("assertion", message), list(map(self.b.add, index, offsets)))

    def fail(self, op: Op, fault: Fault, details: Sequence[Value]) -> Sequence[Value]:
        b, details = self.b, details[:_MOST_DETAILS]
        if fault.kind == "warning":
            b.atomic(Operator.OR, STATUS, (), i32(_warning_bit(self.warnings.index((fault, op.where)))))
            return ()
        self.faults.append((fault, op.where))

        def note() -> None:
            b.store(STATUS, (), i32(len(self.faults)))
            for position, value in enumerate(details):
                word = b.bitcast(b.cast(value, F32), I32) if value.type.is_float else b.cast(value, I32)
                b.store(DETAILS, [i32(position)], word)

        def claim() -> None:
            b.when(b.eq(b.atomic(Operator.OR, DETAILS, [i32(_MOST_DETAILS)], i32(1)), 0), note)

        status = b.load(STATUS, ())
        b.when(b.eq(b.and_(status, 2**_POSITION_BITS - 1) if self.warnings else status, 0), claim if details else note)
        return [const(result.type, 0) for result in op.results]

    def written_in(self, op: Op) -> frozenset | None:
        return frozenset({STATUS, DETAILS, *(super().written_in(op) or ())})

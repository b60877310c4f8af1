"""Gives every access one flat offset, so that its arithmetic is shared and moved out of loops like any other."""

import dataclasses
from collections.abc import Sequence

from ti_adstack.ir import recipes
from ti_adstack.ir.nodes import Buffer, Const, Op, Program, Space, Value, const, i32
from ti_adstack.ir.ops import Load, Loop, MemoryOp, Store
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import I32, I64
from ti_adstack.passes.analysis import dependence
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

_STAYS_IN_CACHE = 2**17  # elements


def last_offset(field: Buffer) -> int:
    extents = [extent.value for extent in field.shape if isinstance(extent, Const)]
    return sum(((d.modulus or -(-extents[d.axis] // d.divisor)) - 1) * d.stride for d in field.layout or ())


def _stores_densely(loop: Loop) -> bool:
    ops = list(loop.nested())
    is_dense = all(isinstance(op, MemoryOp) and not op.buffer.container for op in ops if op.buffer)
    return is_dense and any(isinstance(op, Store) and op.buffer.is_users for op in ops)


def is_large(flat: Buffer) -> bool:
    """Whether it may be too large to stay in a core's own cache."""
    return flat.space is Space.ARRAY or (flat.space is Space.FIELD and last_offset(flat.handle) > _STAYS_IN_CACHE)


class Flattening(Rewriter):
    """Each new buffer has one axis, which spans the memory of the old. The old buffer is its handle."""

    def __init__(self) -> None:
        super().__init__()
        self.flat: dict[Buffer, Buffer] = {}

    def run(self, program: Program) -> Program:
        """Flat offsets hide that accesses differ on some axis, so that is noted first."""
        loops = [op for op in program.body.walk() if isinstance(op, Loop) and _stores_densely(op)]
        if loops:
            intervals = Intervals(Affine(program))
            for loop in loops:
                loop.independent = dependence.trips_are_independent(loop, intervals)
        return super().run(program)

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, MemoryOp):
            return self.copy(op)
        flat, rank = self.flattened(op.buffer), len(op.buffer.shape)
        args = [self.offset(op.buffer, self.map(op.indices)), *self.map(op.args[rank:])]
        if isinstance(op, Load):
            return [self.b.load(flat, args)]
        return self.b.op(dataclasses.replace(op, buffer=flat), args, [result.type for result in op.results])

    def flattened(self, buffer: Buffer) -> Buffer:
        if buffer not in self.flat:
            self.flat[buffer] = Buffer(buffer.name, buffer.type, (i32(0),), buffer.space, handle=buffer)
        return self.flat[buffer]

    def offset(self, buffer: Buffer, index: Sequence[Value]) -> Value:
        b = self.b
        if buffer.layout is None:
            return recipes.flat_index(b, index, buffer.shape)
        type = I32 if last_offset(buffer) < 2**31 else I64
        offset: Value = const(type, 0)
        for axis, divisor, modulus, stride in sorted(buffer.layout, key=lambda digit: index[digit.axis].depth):
            digit = b.floordiv(index[axis], divisor)
            offset = b.add(offset, b.mul(b.cast(b.mod(digit, modulus) if modulus else digit, type), stride))
        return offset

    def written_in(self, op: Op) -> frozenset:
        return frozenset(map(self.flattened, super().written_in(op) or ()))

"""Makes `ti.random` repeatable: each draw is a hash of the launch's seed, the line and the loop counters."""

import itertools
from collections.abc import Sequence

from ti_adstack.ir import types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Param, Program, Value, i32
from ti_adstack.ir.ops import Random
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import F16, F32, F64, U32, Type
from ti_adstack.passes.analysis import flow

SEEDS = (Param(U32, "seed_low"), Param(U32, "seed_high"))


def seed_draws(program: Program) -> Program:
    return _Seeding(program).run(program) if any(isinstance(op, Random) for op in program.body.walk()) else program


class _Seeding(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.around, self.sites = flow.nesting(program), itertools.count()

    def visit_random(self, op: Random) -> Sequence[Value]:
        b = self.b
        low: Value = SEEDS[0]
        high: Value = SEEDS[1]
        counters = [self[index] for outer in self.around[op] for index in flow.indices_of(outer)]
        for word in [i32(next(self.sites)), *counters]:
            low = _mix(b, b.add(low, b.cast(word, U32)))
            high = _mix(b, b.xor(high, low))
            low = b.add(low, high)
        return [_draw(b, op.results[0].type, low, high)]


def _mix(b: Builder, x: Value) -> Value:
    """A bijection with the shifts and multipliers of Wellons's lowbias32."""
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = b.mul(b.xor(x, b.shr(x, shift)), multiplier)
    return b.xor(x, b.shr(x, 16))


def _draw(b: Builder, type: Type, low: Value, high: Value) -> Value:
    """A float is uniform in [0, 1), and an integer over its whole range."""

    def top_bits(word: Value, count: int, exponent: int) -> Value:
        fraction = b.cast(b.cast(b.shr(word, 32 - count), types.I32), F64 if type is F64 else F32)
        return b.mul(fraction, 2.0**exponent)

    if type is F64:
        return b.add(top_bits(high, 27, -27), top_bits(low, 26, -53))
    if type.is_float:
        bits = 11 if type is F16 else 24
        return b.cast(top_bits(high, bits, -bits), type)
    if type.bits <= 32:
        return b.cast(high, type)
    return b.or_(b.shl(b.cast(high, type), 32), b.cast(low, type))

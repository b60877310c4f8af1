"""Fixes the order of a kernel's sums of floats, so that every copy of one has the same bits.

A loop adds in the order of its trips, unless it is marked `interleaved`. Then each of its plain sums has `PARTS` parts,
trip t adds to part t % PARTS, and the parts are added by halves. That is how the lanes of a vector would do it.

No order suits all the ways in which threads can share out a parallel loop. So where the adjoint recomputes such a
loop's sum, the loop is marked `exact`, and its terms are added as integers.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ti_adstack.ir import recipes, types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Program, Space, Value, const, free_values, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Loop, MemoryOp, Parallel, defined_by
from ti_adstack.ir.types import F32, F64, I32, I64, Type
from ti_adstack.passes.analysis import needs
from ti_adstack.passes.analysis.activity import Activity
from ti_adstack.passes.analysis.affine import Affine
from ti_adstack.passes.analysis.intervals import Intervals

PARTS = 16
_BIN_BITS = 8  # exponents this close share a bin
_PIECE_BITS = 32  # of one addition to a bin, which leaves room for 2**31 of them


def order_sums(program: Program) -> Program:
    """In place, and last before differentiating."""
    loops = [op for op in program.body.walk() if isinstance(op, Loop) and _only_sums(op)]
    if loops and program.fast_math:
        intervals = Intervals(Affine(program))
        for loop in loops:
            is_long = intervals.most_trips(loop.body.params[0]) >= 2 * PARTS
            loop.interleaved = is_long and not _runs_across_iterations(loop, intervals.affine)
    summing = [op for op in program.body.ops if isinstance(op, Parallel) and any(r.type.is_float for r in op.results)]
    needed = needs.needed_values(Activity(program)) if summing else set()
    for op in summing:
        op.exact = any(result.type.is_float and result in needed for result in op.results)
    return program


def plain_sums(loop: Loop) -> list[Value]:
    """The carried values to which each trip only adds, and of which nothing else reads a partial sum."""
    uses = Counter(value for op in loop.body.ops for value in (*op.args, *free_values(op)))
    uses.update(loop.body.yields)
    pairs = zip(loop.body.params[1:], loop.body.yields, strict=True)
    return [param for param, last in pairs if _only_adds(param, last, uses)]


def _only_sums(loop: Loop) -> bool:
    is_innermost = not any(isinstance(op, Loop) for op in loop.nested())
    return is_innermost and not loop.guarded and len(plain_sums(loop)) == len(loop.results)


def _only_adds(param: Value, last: Value, uses: Counter[Value]) -> bool:
    pending = [last]
    while pending:
        value = pending.pop()
        if uses[value] == 1:
            if value is param:
                return True
            if op := defined_by(value, Operator.ADD) or defined_by(value, Operator.SUB):
                pending += op.args if op.operator is Operator.ADD else op.args[:1]
    return False


def _runs_across_iterations(loop: Loop, affine: Affine) -> bool:
    """Whether the loop walks down a column, so that neighbouring iterations make better lanes than its trips."""
    task, trip = (*affine.around[loop], loop)[0], loop.body.params[0]
    return isinstance(task, Parallel) and any(
        affine.stride(op.indices[-1], iteration) == 1
        and affine.stride(op.indices[-1], trip) != 1
        and any(trip in affine.changes_with(index) for index in op.indices)
        for op in loop.nested()
        if isinstance(op, MemoryOp) and op.indices
        for iteration in task.body.params[-1:]
    )


class Sum:
    """Scratch memory to which the iterations of a parallel loop add."""

    def __init__(self, b: Builder, name: str, type: Type) -> None:
        self.b, self.element = b, Buffer(f"{name}.sum", type, (), Space.SCRATCH)
        b.store(self.element, (), const(type, 0))

    def add(self, term: Value) -> None:
        self.b.accumulate(self.element, (), term)

    def total(self) -> Value:
        return self.b.load(self.element, ())


class Bins:
    """A sum of floats that no order changes. Mantissas go to a bin of integers for each range of exponents."""

    def __init__(self, type: Type) -> None:
        self.type = types.promote(type, F32)
        self.info = np.finfo(self.type.numpy)
        self.count = (2**self.info.nexp + _PIECE_BITS) // _BIN_BITS

    def pieces(self, b: Builder, term: Value) -> list[tuple[Value, Value]]:
        """What a finite term adds, each after the position of its bin."""
        info = self.info
        bits = b.bitcast(b.cast(term, self.type), types.integer(self.type.bits))
        exponent = b.and_(b.cast(b.shr(bits, info.nmant), I32), 2**info.nexp - 1)
        fraction = b.and_(bits, 2**info.nmant - 1)
        mantissa = b.select(b.eq(exponent, 0), b.shl(fraction, 1), b.or_(fraction, 2**info.nmant))
        shifted = b.shl(b.cast(mantissa, I64), b.cast(b.mod(exponent, _BIN_BITS), I64))
        pieces = [shifted] if self.type is F32 else [b.and_(shifted, 2**_PIECE_BITS - 1), b.shr(shifted, _PIECE_BITS)]
        first, is_negative = b.floordiv(exponent, _BIN_BITS), b.lt(bits, 0)
        return [
            (b.add(first, k * _PIECE_BITS // _BIN_BITS), b.select(is_negative, b.neg(piece), piece))
            for k, piece in enumerate(pieces)
        ]

    def total(self, b: Builder, content: Callable[[Value], Value], special: Value) -> Value:
        """`content` gives what a bin holds, and `special` is the sum of the terms that are not finite."""
        lowest = self.info.minexp - 1 - self.info.nmant

        def add_bin(position: Value, total: Value) -> Sequence[Value]:
            count, exponent = content(position), b.add(b.mul(position, _BIN_BITS), lowest)
            return b.branch(
                b.eq(count, 0), lambda: [total], lambda: [b.add(total, recipes.ldexp(b, b.cast(count, F64), exponent))]
            )

        [finite] = b.loop(i32(self.count), [const(F64, 0)], add_bin)
        return b.select(b.eq(special, 0), b.cast(finite, special.type), special)


class ExactSum(Sum):
    """Only infinities and NaNs are added as floats."""

    def __init__(self, b: Builder, name: str, type: Type) -> None:
        super().__init__(b, name, type)
        self.bins = Bins(type)
        self.memory = Buffer(f"{name}.bins", I64, (i32(self.bins.count),), Space.SCRATCH)

        def clear(position: Value) -> Sequence[Value]:
            b.store(self.memory, [position], const(I64, 0))
            return ()

        b.loop(i32(self.bins.count), [], clear)

    def add(self, term: Value) -> None:
        b, is_finite = self.b, recipes.is_finite(self.b, term)
        b.when(b.not_(is_finite), lambda: Sum.add(self, term))
        for position, piece in self.bins.pieces(b, b.select(is_finite, term, 0)):
            b.accumulate(self.memory, [position], piece)

    def total(self) -> Value:
        return self.bins.total(self.b, lambda position: self.b.load(self.memory, [position]), super().total())

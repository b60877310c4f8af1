"""Operations that are spelt with other operations, so that no back end or derivative rule has to know them."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ti_adstack.ir import types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Container, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Loop, Scalar
from ti_adstack.ir.types import I32, Type

# Larger constant exponents lose less precision through `pow` than through repeated squaring.
_LARGEST_UNROLLED_POWER = 32


def power(b: Builder, base: Value, exponent: Value) -> Value:
    if isinstance(exponent, Const):
        number = exponent.value
        if abs(number) <= _LARGEST_UNROLLED_POWER and number == int(number) and (number >= 0 or base.type.is_float):
            result = _repeated_squares(b, base, abs(int(number)))
            return b.div(1, result) if number < 0 else result
        if number == 0.5:
            return b.sqrt(base)
    if base.type.is_float:
        return b.pow(base, b.cast(exponent, base.type))

    def step(_: Value, result: Value, square: Value, bits: Value) -> list[Value]:
        odd = b.ne(b.and_(bits, 1), 0)
        return [b.select(odd, b.mul(result, square), result), b.mul(square, square), b.shr(bits, 1)]

    return b.loop(i32(exponent.type.bits), [const(base.type, 1), base, b.abs(exponent)], step)[0]


def _repeated_squares(b: Builder, base: Value, exponent: int) -> Value:
    if exponent == 0:
        return const(base.type, 1)
    half = _repeated_squares(b, base, exponent // 2)
    square = b.mul(half, half)
    return b.mul(square, base) if exponent % 2 else square


def ceil_div(b: Builder, count: Value, step: Value) -> Value:
    """For a positive step; 0 if the count is not positive. It cannot overflow."""
    return b.add(b.floordiv(b.sub(b.max(count, 0), 1), step), 1)


def is_finite(b: Builder, x: Value) -> Value:
    return b.le(b.abs(x), float(np.finfo(x.type.numpy).max))


def _power_of_two(b: Builder, exponent: Value, type: Type) -> Value:
    info = np.finfo(type.numpy)
    biased = b.add(b.min(b.max(exponent, info.minexp), info.maxexp - 1), info.maxexp - 1)
    return b.bitcast(b.shl(b.cast(biased, types.integer(type.bits)), info.nmant), type)


def ldexp(b: Builder, x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, in two steps since the power alone may be out of range."""
    half = b.shr(exponent, 1)
    return b.mul(b.mul(x, _power_of_two(b, half, x.type)), _power_of_two(b, b.sub(exponent, half), x.type))


def frexp(b: Builder, x: Value) -> tuple[Value, Value]:
    """A mantissa of magnitude in [0.5, 1), or zero, and its exponent."""
    info = np.finfo(x.type.numpy)
    bits = b.bitcast(x, types.integer(x.type.bits))
    biased = b.and_(b.cast(b.shr(bits, info.nmant), I32), 2**info.nexp - 1)
    exponent = b.select(b.eq(x, 0), i32(0), b.sub(biased, info.maxexp - 2))
    return ldexp(b, x, b.neg(exponent)), exponent


def choose(b: Builder, position: Value, options: Sequence[Value]) -> Value:
    """`options[position]`."""
    chosen = options[0]
    for k, option in enumerate(options[1:], 1):
        chosen = b.select(b.eq(position, k), option, chosen)
    return chosen


def within(b: Builder, index: Value, extent: Value) -> Value:
    return b.and_(b.le(0, index), b.lt(index, extent))


def as_index(b: Builder, value: Value, depth: int = 6) -> Value:
    """A cast to i32 that is moved down to the terms of a wider sum, so that the analyses see them. Both wrap alike."""
    op, type = value.op, value.type
    if isinstance(op, Scalar) and depth and type is not I32 and not type.is_float and type.bits >= 32:
        if op.operator in (Operator.ADD, Operator.SUB, Operator.MUL, Operator.NEG):
            return b(op.operator, *(as_index(b, arg, depth - 1) for arg in op.args))
        if op.operator is Operator.CAST and not op.args[0].type.is_float:
            return as_index(b, op.args[0], depth - 1)
    return b.cast(value, I32)


def in_bounds(b: Builder, buffer: Buffer, index: Sequence[Value]) -> Value:
    return b.all([within(b, i, extent) for i, extent in zip(index, buffer.shape, strict=True)])


def flat_index(b: Builder, index: Sequence[Value], extents: Sequence[Value]) -> Value:
    pairs = zip(index, extents, strict=True)
    start: Value = i32(0)
    return functools.reduce(lambda flat, pair: b.add(b.mul(flat, pair[1]), pair[0]), pairs, start)


def is_active(b: Builder, container: Container, index: Sequence[Value], shape: Sequence[int] = ()) -> Value:
    """`index` counts the cells of `container`, or finer ones of the given `shape`."""
    gate, shape = container.gate, shape or container.shape
    coarse = [b.floordiv(i, fine // extent) for i, fine, extent in zip(index, shape, gate.shape, strict=False)]
    action, asked = (CellAction.LENGTH, coarse[:-1]) if gate.kind == "dynamic" else (CellAction.IS_ACTIVE, coarse)
    [answer] = b.op(Cell(action, gate, len(asked)), asked, [I32])
    return b.lt(coarse[-1], answer) if gate.kind == "dynamic" else b.ne(answer, 0)


def no_activate(b: Builder, container: Container) -> None:
    b.op(Cell(CellAction.NO_ACTIVATE, container, 0), [], [I32])


def loop_nest(
    b: Builder,
    extents: Sequence[Value],
    inits: Sequence[Value],
    body: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
    like: Loop | None = None,
    cells: Container | None = None,
) -> Sequence[Value]:
    """Serial loops, outermost first, around `body(indices, carried)`; over active cells only, if any are given."""

    def level(index: list[Value], carried: Sequence[Value]) -> Sequence[Value]:
        if len(index) < len(extents):
            return b.loop(extents[len(index)], carried, lambda trip, *inner: level([*index, trip], inner), like)
        if cells:
            return b.branch(is_active(b, cells, index), lambda: body(index, carried), lambda: carried)
        return body(index, carried)

    return level([], inits)

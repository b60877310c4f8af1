"""Operations that are spelt with other operations, so that no back end or derivative rule has to know them."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ti_adstack.ir import types
from ti_adstack.ir.builder import Builder
from ti_adstack.ir.nodes import Buffer, Const, Container, Space, Value, const, i32
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Cell, CellAction, Custom, Keep, KnownRule, Loop, Parallel, Scalar
from ti_adstack.ir.types import BOOL, I32, Type

# Taichi multiplies out a float exponent that is a whole number up to this.
_LARGEST_UNROLLED_POWER = 32


def power(b: Builder, base: Value, exponent: Value) -> Value:
    """A whole exponent is a matter of squaring, from its lowest bit up. An integer base ignores its sign."""
    if isinstance(exponent, Const):
        number = exponent.value
        if not exponent.type.is_float or (abs(number) <= _LARGEST_UNROLLED_POWER and number == int(number)):
            result = _unrolled_squares(b, base, abs(int(number)))
            return b.div(1, result) if number < 0 and base.type.is_float else result
        if number == 0.5:
            return b.sqrt(base)
    if exponent.type.is_float:
        return b.pow(base, exponent)
    if not base.type.is_float:
        return _looped_squares(b, base, exponent)
    result = _looped_squares(b, b.detach(base), exponent)
    result = b.select(b.lt(exponent, 0), b.div(1, result), result)
    # The gradient goes through `pow`, which needs no stack.
    return b.op(Custom(KnownRule.IDENTITY), [b.pow(base, b.cast(exponent, base.type)), result], [base.type])[0]


def _unrolled_squares(b: Builder, square: Value, exponent: int) -> Value:
    result: Value = const(square.type, 1)
    for bit in range(exponent.bit_length()):
        square = b.mul(square, square) if bit else square
        result = b.mul(result, square) if exponent >> bit & 1 else result
    return result


def _looped_squares(b: Builder, base: Value, exponent: Value) -> Value:
    def step(_: Value, goes_on: Value, result: Value, square: Value, bits: Value) -> list[Value]:
        product, rest = b.select(b.ne(b.and_(bits, 1), 0), b.mul(result, square), result), b.shr(bits, 1)
        return [b.lt(0, rest), product, b.mul(square, square), rest]

    bits = b.abs(b.cast(exponent, I32) if exponent.type.bits < 32 else exponent)
    inits = [b.lt(0, bits), const(base.type, 1), base, bits]
    return b.loop(i32(exponent.type.bits), inits, step, Loop(guarded=True))[1]


def trips_between(b: Builder, start: Value, end: Value) -> Value:
    """Not positive for an empty range.

    A search for the least and greatest of nothing leaves bounds so far apart that their difference wraps. Only bounds
    that come from data are guarded against that, since the analyses read the others as sums.
    """
    trips = b.sub(end, start)
    return b.sub(b.max(end, start), start) if not isinstance(trips, Const) and _comes_from_data(start) else trips


def _comes_from_data(value: Value, depth: int = 8) -> bool:
    op = value.op
    if isinstance(op, Scalar):
        return depth == 0 or any(_comes_from_data(arg, depth - 1) for arg in op.args)
    is_counter = value.is_param and (isinstance(op, Parallel) or value.index == 0)
    return op is not None and not is_counter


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


def is_active(b: Builder, container: Container, index: Sequence[Value], finer: Container | None = None) -> Value:
    """`index` counts the cells of `container`, or those of a `finer` one below it."""
    gate = container.gate
    coarse = _cell_above(b, gate, finer or container, index)
    if gate.kind == "dynamic":
        return b.lt(coarse[gate.growing], _length(b, gate, coarse))
    return b.ne(b.op(Cell(CellAction.IS_ACTIVE, gate, len(coarse)), coarse, [I32])[0], 0)


def cells_to_visit(
    b: Builder, cells: Container | None, changes_them: bool, may_be_differentiated: bool = True
) -> Callable[[Sequence[Value]], Value] | None:
    """The test for a serial loop that stands for one over these active cells, and starts now.

    Taichi lists the blocks first, so those that the body activates are not visited. Only in the last node does it look
    at a cell when it gets there.
    """
    if cells is None:
        return None
    is_tested_late = cells.kind in ("bitmasked", "pointer")
    above = cells.parent if is_tested_late else cells
    if not (changes_them and above and above.gate.kind != "dense"):
        return lambda index: is_active(b, cells, index)
    gate = above.gate
    listed = Buffer("listed", BOOL, tuple(map(i32, gate.shape)), Space.SCRATCH)

    def note(index: Sequence[Value], _: Sequence[Value]) -> list[Value]:
        b.store(listed, index, is_active(b, gate, index))
        return []

    loop_nest(b, listed.shape, [], note)

    def visits(index: Sequence[Value]) -> Value:
        is_listed = b.load(listed, _cell_above(b, gate, cells, index))
        [is_listed] = b.op(Keep(), [is_listed], [BOOL]) if may_be_differentiated else [is_listed]
        return b.and_(is_listed, is_active(b, cells, index)) if is_tested_late else is_listed

    return visits


def _cell_above(b: Builder, gate: Container, finer: Container, index: Sequence[Value]) -> list[Value]:
    places = [finer.axes.index(axis) for axis in gate.axes]
    return [b.floordiv(index[k], finer.shape[k] // extent) for k, extent in zip(places, gate.shape, strict=True)]


def _length(b: Builder, lists: Container, entry: Sequence[Value]) -> Value:
    asked = [i for k, i in enumerate(entry) if k != lists.growing]
    return b.op(Cell(CellAction.LENGTH, lists, len(asked)), asked, [I32])[0]


def no_activate(b: Builder, container: Container) -> None:
    b.op(Cell(CellAction.NO_ACTIVATE, container, 0), [], [I32])


def loop_nest(
    b: Builder,
    extents: Sequence[Value],
    inits: Sequence[Value],
    body: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
    like: Loop | None = None,
    visits: Callable[[Sequence[Value]], Value] | None = None,
) -> Sequence[Value]:
    """Serial loops, outermost first, around `body(indices, carried)`. They skip any index that fails `visits`."""

    def level(index: list[Value], carried: Sequence[Value]) -> Sequence[Value]:
        if len(index) < len(extents):
            return b.loop(extents[len(index)], carried, lambda trip, *inner: level([*index, trip], inner), like)
        if visits:
            return b.branch(visits(index), lambda: body(index, carried), lambda: carried)
        return body(index, carried)

    return level([], inits)


def each_below(
    b: Builder,
    cell: Cell,
    index: Sequence[Value],
    field: Buffer,
    twin: Buffer,
    visit: Callable[[Sequence[Value]], object],
) -> None:
    """Visits the index of each element of `field` below one cell, but for blocks in which `twin` has no memory.

    `twin` has the shape of `field`, as its gradient does.
    """
    node, cells, held = cell.container, field.container, twin.container
    assert cells
    axes = [axis for k, axis in enumerate(node.axes) if node.kind != "dynamic" or k != node.growing]
    given = dict(zip(axes, index, strict=False))
    spans = [n // n_above for n, n_above in zip(cells.shape, _extents_of(node, cells, axes), strict=True)]

    def descend(levels: Sequence[Container], corner: Sequence[Value], spans: Sequence[int]) -> None:
        if not levels:
            return each(corner, [1] * len(spans), list(map(i32, spans)), visit)
        assert held
        level, *rest = levels
        sizes = [n // n_above for n, n_above in zip(held.shape, _extents_of(level, held, level.axes), strict=True)]
        parts = [min(size, span) for size, span in zip(sizes, spans, strict=True)]
        counts: list[Value] = [i32(span // part) for span, part in zip(spans, parts, strict=True)]
        if any(size % span and span % size for size, span in zip(sizes, spans, strict=True)) or parts == spans:
            return descend(rest, corner, spans)
        if level is held and level.kind == "dynamic" and math.prod(spans) == spans[level.growing]:
            counts[level.growing] = b.min(
                b.sub(_length(b, level, corner), corner[level.growing]), counts[level.growing]
            )

        def enter(start: Sequence[Value]) -> None:
            b.when(is_active(b, level, start, held), lambda: descend(rest, start, parts))

        return each(corner, parts, counts, enter)

    def each(corner: Sequence[Value], steps: Sequence[int], counts: Sequence[Value], act: Callable) -> None:
        def body(trips: Sequence[Value], _: object) -> list[Value]:
            act([b.add(start, b.mul(trip, step)) for start, trip, step in zip(corner, trips, steps, strict=True)])
            return []

        loop_nest(b, counts, [], body)

    allocating = [level for level in reversed(held.path if held else ()) if level.kind in ("pointer", "dynamic")]
    descend(allocating, [b.mul(given.get(axis, i32(0)), n) for axis, n in zip(cells.axes, spans, strict=True)], spans)


def _extents_of(above: Container, below: Container, axes: Sequence[int]) -> list[int]:
    """Along each axis of `below`. They are 1 but on the given axes."""
    return [above.shape[above.axes.index(axis)] if axis in axes else 1 for axis in below.axes]

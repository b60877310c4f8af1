"""Where each lane walks along a row of its own, rows are moved a block of trips at a time and transposed.

That turns a gather or a scatter on every trip into a few contiguous loads and shuffles.
"""

import functools

from ti_adstack.backends.llvm.text import Function, Module, Operand, constant, sequence, tag
from ti_adstack.backends.llvm.transposes import blocks_of_rows

_FARTHEST_PREFETCH = 2**15  # elements; what is further ahead would leave the cache before its use


class Tile:
    """`side` trips of one access, laid out as one vector for each trip."""

    def __init__(
        self, f: Function, base: Operand, size: Operand, rows: Operand, mask: Operand, side: int, adds: bool
    ) -> None:
        """`rows` holds each lane's offset on trip 0. Nothing outside the buffer's `size` elements is touched."""
        self.f, self.side, self.lanes, self.adds = f, side, mask.lanes, adds
        self.element = base.element[:-1]
        self.memory = f.allocate(self.element, side * self.lanes)
        row_starts = f.allocate("i32", self.lanes)
        f.store(row_starts, rows)
        self.arguments = (self.memory, base, size, row_starts, f.bits(mask))
        if adds:
            for trip in range(side):
                f.store(f.offset(self.memory, trip * self.lanes), constant(self.element, 0, self.lanes))

    def slot(self, trip: Operand) -> Operand:
        return self.f.offset(self.memory, self.f.binary("mul", self.f.binary("and", trip, self.side - 1), self.lanes))

    def move(self, first_trip: Operand) -> None:
        """Fill the tile from its rows, or add it to them and clear it."""
        self.f.call_shared(_moving(self.element, self.side, self.lanes, self.adds), *self.arguments, first_trip)


@functools.cache
def _moving(element: str, side: int, lanes: int, adds: bool) -> Function:
    name = f"{'drain' if adds else 'fill'}_tile_{tag(element)}_{side}x{lanes}"
    f = Function(Module(), name, [f"{element}*", f"{element}*", "i32", "i32*", "i64", "i32"])
    tile, base, size, rows, mask, first_trip = f.params
    zeros = constant(element, 0, side)
    # The hardware cannot follow so many rows at once. Short ones are fetched a whole vector of iterations ahead.
    next_rows = f.binary("mul", f.binary("sub", f.load(f.offset(rows, 1)), f.load(rows)), lanes)
    ahead = f.select(f.binary("icmp ult", next_rows, _FARTHEST_PREFETCH), next_rows, constant("i32", 2 * side))

    def block(first_lane: Operand) -> None:
        columns = [f.offset(f.offset(tile, first_lane), trip * lanes) for trip in range(side)]
        starts = [
            f.binary("add", f.load(f.offset(f.offset(rows, first_lane), lane)), first_trip) for lane in range(side)
        ]
        if adds:
            transposed = blocks_of_rows(f, [f.load(column, side) for column in columns], side)
            for start, row in zip(starts, transposed, strict=True):
                # An element that got no term may belong to another thread, or lie outside the buffer.
                touched, pointer = f.binary("fcmp une", row, 0), f.offset(base, start)
                add_row(pointer, row, touched)
                f.prefetch(f.offset(pointer, ahead))
            vectors = [zeros] * side
        else:
            active = f.binary("lshr", mask, first_lane)
            vectors = blocks_of_rows(
                f, [fetch(start, f.binary("and", active, 1 << lane)) for lane, start in enumerate(starts)], side
            )
        for column, vector in zip(columns, vectors, strict=True):
            f.store(column, vector)

    def add_row(pointer: Operand, row: Operand, touched: Operand) -> None:
        f.when(
            f.all(touched),
            lambda: f.store(pointer, f.binary("fadd", f.load(pointer, side), row)),
            lambda: f.masked_store(pointer, f.binary("fadd", f.masked_load(pointer, touched), row), touched),
        )

    def fetch(start: Operand, is_active: Operand) -> Operand:
        limit = f.select(f.binary("icmp ne", is_active, 0), size, constant("i32", 0))
        positions = f.binary("add", f.splat(start, side), sequence("i32", range(side)))
        pointer, inside = f.offset(base, start), f.binary("icmp ult", positions, f.splat(limit, side))
        f.prefetch(f.offset(pointer, ahead))
        return f.branch(f.all(inside), lambda: [f.load(pointer, side)], lambda: [f.masked_load(pointer, inside)])[0]

    f.count(constant("i64", 0), constant("i64", lanes), block, side)
    return f

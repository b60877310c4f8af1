"""Moves a short row of elements for each lane, by one load or store, and transposes the rows to vectors or back.

That replaces a gather or a scatter for each column. The functions are compiled once, and all kernels call them.
"""

import functools
from collections.abc import Callable, Collection, Mapping

from ti_adstack.backends.llvm.text import Function, Module, Operand, constant, sequence, tag
from ti_adstack.backends.llvm.transposes import block_size, blocks_of_rows, columns_of

Columns = Mapping[int, Operand]  # a vector for each position in the row that is used


def gather(f: Function, base: Operand, offsets: Operand, mask: Operand, span: int) -> list[Operand]:
    element, lanes = base.element[:-1], mask.lanes
    if not mask.is_all_true:
        offsets = f.select(mask, offsets, f.splat(f.extract(offsets, f.first_lane(mask)), lanes))
    columns = f.scratch(element, padded(span) * lanes, 1)
    function = _gathering(element, offsets.element, lanes, span, f.module.vector_bits)
    f.call_shared(function, columns, base, f.in_memory(offsets, 0))
    return [f.load(f.offset(columns, position * lanes), lanes) for position in range(span)]


def scatter(f: Function, base: Operand, offsets: Operand, mask: Operand, columns: Columns, cell: int | None) -> None:
    """Lane after lane. With a `cell`, of which all offsets are multiples, the rows are added and not stored."""
    element, lanes, positions = base.element[:-1], mask.lanes, tuple(sorted(columns))
    memory = f.scratch(element, padded(positions[-1] + 1) * lanes, 1)
    for position, column in columns.items():
        f.store(f.offset(memory, position * lanes), column)
    function = _scattering(element, offsets.element, lanes, positions, cell, f.module.vector_bits)
    f.call_shared(function, memory, base, f.in_memory(offsets, 0), f.bits(mask))


def sum_of_rows(f: Function, columns: Columns) -> Operand:
    """One row. Each shuffle serves two columns, until all are in one vector."""
    element, lanes, _ = next(iter(columns.values()))
    count = padded(max(columns) + 1)
    vectors = [columns.get(position, constant(element, 0, lanes)) for position in range(count)]
    while lanes > max(count, f.module.vector_bits // 32) or (lanes > count == 1):
        lanes //= 2
        vectors = [f.add(*(f.part(v, start, lanes) for start in (0, lanes))) for v in vectors]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [f.add(*(f.shuffle(a, b, range(k, 2 * lanes, 2)) for k in (0, 1))) for a, b in pairs]
    [row] = vectors
    while row.lanes > count:
        row = f.add(*(f.shuffle(row, row, range(k, row.lanes, 2)) for k in (0, 1)))
    return row


def write_row(f: Function, pointer: Operand, row: Operand, positions: Collection[int], adds: bool, cell: int) -> None:
    """In pieces, none of which reaches from one cell into the next. Other positions may be another thread's."""
    for start, count in _pieces(positions, cell):
        place, piece = f.offset(pointer, start), f.part(row, start, count)
        f.store(place, f.add(f.load(place, count), piece) if adds else piece)


def padded(span: int) -> int:
    return 1 << (span - 1).bit_length()


def _pieces(positions: Collection[int], cell: int) -> list[tuple[int, int]]:
    """The first position and the length of each stretch that one instruction can move."""
    pieces, left = [], set(positions)
    while left:
        start, count = min(left), 1
        while left.issuperset(range(start, start + 2 * count)) and start % cell + 2 * count <= cell:
            count *= 2
        pieces.append((start, count))
        left.difference_update(range(start, start + count))
    return pieces


@functools.cache
def _gathering(element: str, offset_type: str, lanes: int, span: int, vector_bits: int) -> Function:
    name = f"gather_{tag(element, lanes)}_{offset_type}_{span}"
    f = Function(Module(), name, [f"{element}*", f"{element}*", f"{offset_type}*"])
    columns, base, offsets = f.params
    pointers = [f.offset(base, f.load(f.offset(offsets, lane))) for lane in range(lanes)]
    block = block_size(element, lanes, vector_bits)
    for start in range(0, span, block):
        used = min(block, span - start)
        inside = sequence("i1", (position < used for position in range(padded(used))))
        strip = columns_of(f, [f.masked_load(f.offset(pointer, start), inside) for pointer in pointers], block)
        for position, column in enumerate(strip[:used], start):
            f.store(f.offset(columns, position * lanes), column)
    return f


@functools.cache
def _scattering(
    element: str, offset_type: str, lanes: int, positions: tuple[int, ...], cell: int | None, vector_bits: int
) -> Function:
    name = f"{f'add{cell}' if cell else 'store'}_{tag(element, lanes)}_{offset_type}_{'_'.join(map(str, positions))}"
    f = Function(Module(), name, [f"{element}*", f"{element}*", f"{offset_type}*", "i64"])
    (memory, base, offsets, mask), span = f.params, positions[-1] + 1
    count, block, has_masks = padded(span), block_size(element, lanes, vector_bits), vector_bits >= 512
    # Each strip of columns is transposed in its own memory.
    strips = {start: padded(min(block, span - start)) for start in range(0, span, block)}
    for start, width in strips.items():
        columns = [
            f.load(f.offset(memory, k * lanes), lanes) if k in positions else Operand(element, lanes, "undef")
            for k in range(start, start + width)
        ]
        for number, rows in enumerate(blocks_of_rows(f, columns, block)):
            f.store(f.offset(memory, start * lanes + number * block), rows)

    def write_lane(write: Callable[[Operand, Operand], None], lane: Operand) -> None:
        row = constant(element, 0, count)
        for start, width in strips.items():
            strip = f.load(f.offset(f.offset(memory, start * lanes), f.binary("mul", lane, width)), width)
            picks = (count + k - start if start <= k < start + width else k for k in range(count))
            row = f.shuffle(row, f.shuffle(strip, strip, (k % width for k in range(count))), picks)
        write(f.offset(base, f.load(f.offset(offsets, lane))), row)

    def write_each(write: Callable[[Operand, Operand], None]) -> None:
        f.each_lane(mask, functools.partial(write_lane, write))

    def write_unrolled() -> None:
        f.when(f.binary("icmp eq", mask, 2**lanes - 1), write_all, lambda: write_each(whole))

    def write_all() -> None:
        for lane in range(lanes):
            write_lane(whole, constant("i64", lane))

    def whole(pointer: Operand, row: Operand) -> None:
        # A masked access to a whole cache line's worth nearly always straddles two.
        if has_masks and len(_pieces(positions, count)) > (1 if count < 16 else 2):
            used = sequence("i1", (position in positions for position in range(count)))
            f.masked_store(pointer, f.add(f.masked_load(pointer, used), row) if cell else row, used)
        else:
            write_row(f, pointer, row, positions, bool(cell), count)

    def by_cell(pointer: Operand, row: Operand) -> None:
        write_row(f, pointer, row, positions, True, cell or count)

    if cell and len(_pieces(positions, 2 * count)) + len(_pieces(positions, cell)) > 2:
        # A load that takes part of a recent store, or a masked one, has to wait until that has reached the cache.
        f.when(_are_crowded(f, f.load(offsets, lanes), count), lambda: write_each(by_cell), write_unrolled)
    else:
        write_unrolled()
    return f


def _are_crowded(f: Function, offsets: Operand, reach: int) -> Operand:
    """Whether many lanes' rows overlap the next lane's, as those of sorted particles do."""
    following = f.shuffle(offsets, offsets, ((lane + 1) % offsets.lanes for lane in range(offsets.lanes)))
    are_close = f.binary("icmp ult", f.binary("add", f.binary("sub", following, offsets), reach), 2 * reach)
    return f.binary("icmp ugt", f.intrinsic("ctpop", f.bits(are_close)), offsets.lanes // 4)

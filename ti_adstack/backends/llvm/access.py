"""Loads, stores and additions for all the lanes at once. A lane that is masked off touches no memory.

Each moves a bundle: for every lane, the elements at a few positions from its offset.
"""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ti_adstack.backends.llvm import rows
from ti_adstack.backends.llvm.lanes import CACHE_LINE, WIDEST_STRIDE
from ti_adstack.backends.llvm.rows import Columns
from ti_adstack.backends.llvm.text import Function, Operand, constant, sequence

_PREFETCH_DISTANCE = 1024  # bytes


class Address(NamedTuple):
    base: Operand
    offset: Operand  # a vector, or that of lane 0
    stride: int | None  # between lanes; None if `offset` is a vector
    mask: Operand | None  # None outside vector code; never empty
    cell: int = 1  # the offsets of any two lanes differ by a multiple of this

    @property
    def is_contiguous(self) -> bool:
        return self.stride is not None and 0 < self.stride <= WIDEST_STRIDE

    def interleaves(self, positions: Collection[int]) -> bool:
        """Whether the lanes' elements make one stretch of memory, in which none comes twice."""
        return self.is_contiguous and max(positions) < (self.stride or 0)

    def pointer(self, f: Function, position: int = 0) -> Operand:
        return f.offset(f.offset(self.base, position), self.offset)


def offsets(f: Function, address: Address) -> Operand:
    assert address.mask
    if address.stride is None:
        return address.offset
    steps = sequence(address.offset.element, (lane * address.stride for lane in range(address.mask.lanes)))
    return f.add(f.splat(address.offset, address.mask.lanes), steps)


def prefetch(f: Function, address: Address, element_size: int) -> None:
    """The hardware's own prefetching starts anew at each page, which leaves it behind on several streams at once."""
    assert address.mask and address.stride
    pointer, size = address.pointer(f), address.mask.lanes * address.stride * element_size
    for line in range(0, size, CACHE_LINE):
        f.prefetch(f.offset(pointer, (max(_PREFETCH_DISTANCE, 2 * size) + line) // element_size))


def load(f: Function, address: Address, positions: Collection[int]) -> Columns:
    base, _, stride, mask, _ = address
    if mask is None or stride == 0:
        return {position: f.load(address.pointer(f, position)) for position in positions}
    if stride and address.interleaves(positions):
        wide = f.masked_load(address.pointer(f), _wide_mask(f, mask, stride, positions, reads_gaps=True))
        return {k: f.shuffle(wide, wide, range(k, wide.lanes, stride)) if stride > 1 else wide for k in positions}
    if max(positions) == 0:
        return {0: f.masked_load(f.offset(base, offsets(f, address)), mask)}
    return dict(enumerate(rows.gather(f, base, offsets(f, address), mask, max(positions) + 1)))


def store(f: Function, address: Address, columns: Columns) -> None:
    base, _, stride, mask, _ = address
    if mask is None or stride == 0:
        for position, value in columns.items():
            f.store(
                address.pointer(f, position), f.extract(value, f.last_lane(mask)) if mask and value.lanes else value
            )
        return
    columns = {position: f.splat(value, mask.lanes) for position, value in columns.items()}
    if stride and address.interleaves(columns):
        _store_stretch(f, address.pointer(f), _wide(f, columns, stride), _wide_mask(f, mask, stride, columns))
    elif max(columns) == 0:
        f.masked_store(f.offset(base, offsets(f, address)), columns[0], mask)
    else:
        rows.scatter(f, base, offsets(f, address), mask, columns, cell=None)


def add(f: Function, address: Address, columns: Columns) -> None:
    """No other thread interferes, but lanes may share an element. Floats may be narrower than the elements."""
    base, _, stride, mask, _ = address
    element = base.element[:-1]
    if mask is None:
        for position, value in columns.items():
            pointer = address.pointer(f, position)
            f.store(pointer, f.add(f.load(pointer), f.convert("fpext", value, element)))
        return
    if stride == 0:
        # The lanes are added as a tree, which loses too little in f32 to pay for widening each one.
        row = rows.sum_of_rows(f, {position: f.or_zero(value, mask) for position, value in columns.items()})
        rows.write_row(f, address.pointer(f), f.convert("fpext", row, element), columns, True, row.lanes)
        return
    columns = {k: f.splat(f.convert("fpext", value, element), mask.lanes) for k, value in columns.items()}
    if stride and address.interleaves(columns):
        _add_stretch(f, address.pointer(f), _wide(f, columns, stride), _wide_mask(f, mask, stride, columns))
    elif stride == 1:
        # One at a time, each addition would wait for the store of the one before, which it overlaps.
        terms = {position: f.or_zero(value, mask) for position, value in columns.items()}
        for start, count in ((0, mask.lanes), (mask.lanes, rows.padded(max(columns)))):
            total = functools.reduce(f.add, _shifted(f, terms, start, count))
            masks = _shifted(f, dict.fromkeys(columns, mask), start, count)
            _add_stretch(
                f, address.pointer(f, start), total, functools.reduce(functools.partial(f.binary, "or"), masks)
            )
    else:
        rows.scatter(f, base, offsets(f, address), mask, columns, address.cell)


def _add_stretch(f: Function, pointer: Operand, terms: Operand, mask: Operand) -> None:
    _store_stretch(f, pointer, f.add(f.masked_load(pointer, mask), terms), mask)


def _store_stretch(f: Function, pointer: Operand, values: Operand, mask: Operand) -> None:
    """Before AVX-512 a masked store may take ten times as long as a plain one, and most masks are full."""
    if f.module.vector_bits >= 512 or mask.is_constant or mask.lanes > 64:
        f.masked_store(pointer, values, mask)
    else:
        f.when(f.all(mask), lambda: f.store(pointer, values), lambda: f.masked_store(pointer, values, mask))


def _shifted(f: Function, columns: Columns, start: int, count: int) -> Iterator[Operand]:
    """What each column puts on `count` elements from `start`, when lane k has the element at its position plus k."""
    for position, column in columns.items():
        lanes = (element - position for element in range(start, start + count))
        picks = (lane if 0 <= lane < column.lanes else column.lanes for lane in lanes)
        yield f.shuffle(column, constant(column.element, 0, column.lanes), picks)


def _wide(f: Function, columns: Columns, stride: int) -> Operand:
    """The columns as they lie in memory."""
    element, lanes, _ = next(iter(columns.values()))
    if stride == 1:
        return columns[0]
    zeros = constant(element, 0, lanes)
    joined = f.concatenate([columns.get(position, zeros) for position in range(rows.padded(stride))])
    return f.shuffle(joined, joined, (k % stride * lanes + k // stride for k in range(lanes * stride)))


def _wide_mask(
    f: Function, mask: Operand, stride: int, positions: Collection[int], reads_gaps: bool = False
) -> Operand:
    """A load may read what lies between the elements, which needs no mask. What lies after the last may not exist."""
    count = mask.lanes * stride
    if mask.is_all_true:
        return sequence("i1", (k % stride in positions or (reads_gaps and k < count - stride) for k in range(count)))
    picks = (k // stride if k % stride in positions else mask.lanes for k in range(count))
    return f.shuffle(mask, constant("i1", 0, mask.lanes), picks) if stride > 1 else mask

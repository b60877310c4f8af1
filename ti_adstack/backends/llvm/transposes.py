"""Turns rows, one for each lane, into columns, one for each position in the row, and back.

Before AVX-512, a shuffle is cheap only within each 128-bit block of a register. So the lanes of each block are
transposed apart from the others, and whole blocks are put in their places by the loads and stores.
"""

import itertools
from collections.abc import Sequence

from ti_adstack.backends.llvm.text import Function, Operand

_BITS = {"float": 32, "double": 64, "i8": 8, "i16": 16, "i32": 32, "i64": 64}


def block_size(element: str, lanes: int, vector_bits: int) -> int:
    """How many lanes a cheap shuffle mixes."""
    return lanes if vector_bits >= 512 else min(lanes, 128 // _BITS[element])


def columns_of(f: Function, rows: Sequence[Operand], block: int) -> list[Operand]:
    """There is a row for each lane. Its length is a power of two, and at most `block`."""
    lanes, count = len(rows), rows[0].lanes
    share = block // count  # the rows in one block of a vector
    vectors = [
        f.concatenate([rows[start + k] for start in range(first, lanes, block) for k in range(share)])
        for first in range(0, block, share)
    ]
    halves = [
        [side + start + k for start in range(0, lanes, block) for side in (0, lanes) for k in range(odd, block, 2)]
        for odd in (0, 1)
    ]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [f.shuffle(a, b, picks) for picks in halves for a, b in pairs]
    return vectors


def blocks_of_rows(f: Function, columns: Sequence[Operand], block: int) -> list[Operand]:
    """Lane 0 of every column, then lane 1 of every column, and so on, in vectors of `block` elements.

    The number of columns is a power of two, and at most `block`.
    """
    lanes, half = columns[0].lanes, len(columns) // 2
    starts = range(0, lanes, block)
    zips = [
        [start + k // 2 + lanes * (k % 2) + low for start in starts for k in range(block)] for low in (0, block // 2)
    ]
    for _ in range(len(columns).bit_length() - 1):
        columns = [f.shuffle(columns[k], columns[k + half], picks) for k in range(half) for picks in zips]
    return [f.part(vector, start, block) for start, vector in itertools.product(starts, columns)]

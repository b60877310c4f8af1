"""Cuts long stretches of code into blocks, since Taichi's passes take time quadratic in the length of a block."""

from typing import NamedTuple

from ti_adstack.ir.nodes import Op, Region, Value, free_values
from ti_adstack.ir.ops import Parallel

_LONGEST_UNCUT, _BLOCK_LENGTH = 300, 100  # operations


class Block(NamedTuple):
    ops: list[Op]
    outputs: list[Value] | None  # what later code uses; None if the operations stay in the block around them


def split(region: Region) -> list[Block]:
    if len(region.ops) <= _LONGEST_UNCUT:
        return [Block(region.ops, None)]
    blocks, used_later = [], set(region.yields)
    for start in reversed(range(0, len(region.ops), _BLOCK_LENGTH)):
        ops = region.ops[start : start + _BLOCK_LENGTH]
        outputs = [value for op in ops for value in op.results if value in used_later]
        # Taichi runs a loop in parallel only at the top level.
        blocks.append(Block(ops, None if any(isinstance(op, Parallel) for op in ops) else outputs))
        used_later.update(value for op in ops for value in (*op.args, *free_values(op)))
    return blocks[::-1]

"""Clears gradients on the CPU with no kernel, which would have to be compiled for each group of fields."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ti_adstack.executor.commands import Command, chained
from ti_adstack.host import direct_copies, fields, state
from ti_adstack.memory.dense import DenseMemory, Direction, row_major


def clearing_command(places: Sequence[Any]) -> Command | None:
    """The command that clears fields which share a node. None if only a kernel can clear them."""
    device, snodes = state.device(), [place.snode() for place in places]
    buffers = [fields.catalogue().buffer(snode) for snode in snodes]
    if leaves := [leaf for buffer in buffers if buffer.container and (leaf := direct_copies.layout_of(buffer))]:
        return chained(functools.partial(direct_copies.clear, leaf) for leaf in leaves)
    if not device.is_cpu or any(buffer.layout is None for buffer in buffers):
        return None
    size, shape = sum(buffer.type.size for buffer in buffers), fields.shape_of(snodes[0])
    node = snodes[0].parent
    while node.type.name == "dense" and node.parent.type.name == "dense" and node.parent.get_num_ch() == 1:
        node = node.parent
    if snodes[0].parent.cell_size_bytes != size or node.type.name != "dense" or node.parent.type.name != "root":
        return None  # other fields lie between them
    count = [math.prod(shape) * size]
    memory = DenseMemory(min(buffer.handle.address for buffer in buffers), 1, count, row_major(count), device.threads)
    return memory.copy(Direction.CLEAR, ((0, count[0]),), None)

"""Stretches of memory, and how buffers of our own are laid out in them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ti_adstack import limits
from ti_adstack.errors import BudgetError, LimitError, Location, calling_line
from ti_adstack.ir.nodes import Buffer, Const, Space
from ti_adstack.ir.types import BOOL, BY_NAME, Type
from ti_adstack.options import format_size

ALIGNMENT = 64  # bytes


class Span(NamedTuple):
    """An array, or a stretch of one."""

    owner: Any  # a numpy array, a Taichi ndarray or a tensor
    address: int = 0  # of the first element, if the host can reach it
    offset: int = 0  # in elements, within `owner`

    def skipping(self, count: int, type: Type) -> "Span":
        return Span(self.owner, self.address + count * type.size, self.offset + count)


# Gives a new array of so many elements, with any contents.
Allocate = Callable[[Type, int], Span]

Group = tuple[Space, Type]


def group_of(buffer: Buffer) -> Group:
    """The flat array of which a buffer of our own is a stretch. Sharing those keeps a kernel's arguments few."""
    space = Space.SCRATCH if buffer.space is Space.STACK else buffer.space
    return space, BY_NAME["i8"] if buffer.type is BOOL else buffer.type


def elements(buffer: Buffer, numbers: Mapping[Any, Any]) -> int:
    return math.prod(extent.value if isinstance(extent, Const) else numbers[extent] for extent in buffer.shape)


def aligned(count: int, type: Type) -> int:
    step = ALIGNMENT // type.size
    return -(-max(count, 1) // step) * step


def allocate_on_host(type: Type, count: int, make: Callable[..., np.ndarray] = np.empty) -> Span:
    try:
        padded = make(count + ALIGNMENT // type.size, type.numpy)
    except (MemoryError, ValueError):  # the second, for a size that no address space has
        raise out_of_memory(count * type.size) from None
    address = padded.ctypes.data
    skipped = -address % ALIGNMENT // type.size
    return Span(padded[skipped : skipped + count], address + skipped * type.size)


def zeros_on_host(type: Type, count: int) -> Span:
    return allocate_on_host(type, count, np.zeros)


def out_of_memory(size: int) -> BudgetError:
    reason = f"the gradient needs a block of {format_size(size)}, which could not be allocated."
    return BudgetError(reason, calling_line(), "Give a memory_budget that this machine has room for.")


class Layout:
    """The offsets of some buffers of our own, laid end to end in one array for each group."""

    def __init__(self, counts: Mapping[Buffer, int], where: Location) -> None:
        self.sizes: dict[Group, int] = defaultdict(int)
        self._offsets: list[tuple[Buffer, Group, int]] = []
        for buffer, count in counts.items():
            group = group_of(buffer)
            self._offsets.append((buffer, group, self.sizes[group]))
            self.sizes[group] += aligned(count, buffer.type)
            if self.sizes[group] > limits.MAX_SCRATCH_ELEMENTS:
                reason = f"`{buffer.name}` would hold {count:,} values, and the limit for one launch is 2**31."
                raise LimitError(
                    reason, getattr(buffer.handle, "where", where), "Split the work into several launches."
                )

    def place(self, groups: Mapping[Group, Span]) -> dict[Buffer, Span]:
        return {buffer: groups[group].skipping(offset, group[1]) for buffer, group, offset in self._offsets}

    def allocate(self, allocate: Allocate) -> dict[Buffer, Span]:
        return self.place({group: allocate(group[1], count) for group, count in self.sizes.items()})

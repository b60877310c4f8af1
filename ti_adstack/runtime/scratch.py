"""Memory for buffers of our own. Those of one pool lie end to end in one flat array."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ti_adstack import limits
from ti_adstack.backends.interface import Memory, pool_of
from ti_adstack.errors import LimitError, Location
from ti_adstack.host import arrays
from ti_adstack.ir.nodes import Buffer, Const, Space
from ti_adstack.ir.types import Type

Pool = tuple[Space, Type]

_ALIGNMENT = 64  # bytes
_LARGEST_KEPT = 64 * 2**20  # bytes of one pool that stay allocated between launches


def elements(buffer: Buffer, numbers: Mapping[Any, Any]) -> int:
    return math.prod(extent.value if isinstance(extent, Const) else numbers[extent] for extent in buffer.shape)


class Layout:
    def __init__(self, counts: Mapping[Buffer, int], where: Location) -> None:
        self.sizes: dict[Pool, int] = defaultdict(int)
        self.offsets: dict[Buffer, int] = {}
        for buffer, count in counts.items():
            pool = pool_of(buffer)
            step = _ALIGNMENT // buffer.type.size
            self.offsets[buffer] = self.sizes[pool]
            self.sizes[pool] += -(-max(count, 1) // step) * step
            if self.sizes[pool] > limits.MAX_SCRATCH_ELEMENTS:
                reason = f"`{buffer.name}` would hold {count:,} values, and the limit for one launch is 2**31."
                raise LimitError(
                    reason, getattr(buffer.handle, "where", where), "Split the work into several launches."
                )

    def place(self, pools: Mapping[Pool, Memory]) -> dict[Buffer, Memory]:
        placed = {}
        for buffer, offset in self.offsets.items():
            owner, address, _ = pools[pool_of(buffer)]
            placed[buffer] = Memory(owner, address + offset * buffer.type.size, offset)
        return placed

    def allocate(self, on_host: bool) -> dict[Buffer, Memory]:
        """Filled with zeros."""
        return self.place({pool: _allocate(pool[1], count, on_host) for pool, count in self.sizes.items()})


class Arena:
    """Stacks and scratch. Launches run one after another, so they all use the same memory."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._pools: dict[Pool, Memory] = {}
        self._placed: dict[Layout, dict[Buffer, Memory]] = {}

    def provide(self, layout: Layout) -> dict[Buffer, Memory]:
        if layout in self._placed:
            return self._placed[layout]
        if any(count * type.size > _LARGEST_KEPT for (_, type), count in layout.sizes.items()):
            self._pools, self._placed = {}, {}
            return layout.allocate(self._on_host)
        for pool, count in layout.sizes.items():
            if pool not in self._pools or self._pools[pool].owner.shape[0] < count:
                self._placed.clear()
                self._pools[pool] = _allocate(pool[1], count, self._on_host)
        if len(self._placed) > 1024:
            self._placed.clear()
        self._placed[layout] = layout.place(self._pools)
        return self._placed[layout]


def _allocate(type: Type, count: int, on_host: bool) -> Memory:
    if not on_host:
        return Memory(arrays.OwnNdarray(type, count))
    padded = np.zeros(count + _ALIGNMENT // type.size, type.numpy)
    skipped = -padded.ctypes.data % _ALIGNMENT // type.size
    aligned = padded[skipped : skipped + count]
    return Memory(aligned, aligned.ctypes.data)

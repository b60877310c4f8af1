"""Memory for the values that a Tape saves.

It is handed out while commands are being made, and not while they run. Commands run in the order in which they were
made, so a stretch whose lease has been dropped can go to a later command at once, and a list of commands can be run
again and again with no allocation.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.ir.types import Type
from ti_adstack.memory.spans import Allocate, Span, aligned

_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**12, 2**20  # bytes
_CHUNKS_IN_BUDGET = 128
_LEAST_FILLED = 16  # bytes of a chunk for each that its last page wastes


def chunk_bytes(budget: int) -> int:
    """The least that a heap holds, once it holds anything."""
    return min(max(budget // _CHUNKS_IN_BUDGET, _SMALLEST_CHUNK), _LARGEST_CHUNK)


class _Chunk:
    """One allocation. It is filled from the front, and is free again when its last lease is dropped."""

    __slots__ = ("capacity", "leases", "span", "used")

    def __init__(self, span: Span, capacity: int) -> None:
        self.span, self.capacity, self.used, self.leases = span, capacity, 0, 0


class Lease:
    """The right to a span, for as long as this object lives."""

    __slots__ = ("_chunk", "_free", "span")

    def __init__(self, span: Span, chunk: _Chunk | None = None, free: list[_Chunk] | None = None) -> None:
        self.span, self._chunk, self._free = span, chunk, free

    def __del__(self) -> None:
        if chunk := self._chunk:
            chunk.leases -= 1
            if not chunk.leases and self._free is not None:
                chunk.used = 0
                self._free.append(chunk)


class Grant(NamedTuple):
    """A request, and the span that answered it."""

    type: Type
    length: int
    span: Span


class Heap:
    """Leases spans from a few large allocations."""

    def __init__(self, allocate: Allocate, budget: int = 0, page: int = 1) -> None:
        """An allocation takes whole pages, of so many bytes."""
        self._allocate, self._page = allocate, page
        self._chunk_bytes = chunk_bytes(budget) // page * page
        self._filling: dict[tuple[Type, int], _Chunk] = {}  # by capacity
        self._free: dict[tuple[Type, int], list[_Chunk]] = defaultdict(list)
        self._inherited: deque[Grant] = deque()
        self.given: list[Grant] | None = None  # every one so far, while this is a list

    def inherit(self, grants: Iterable[Grant]) -> None:
        """Answer the next requests as another heap answered the same ones."""
        self._inherited = deque(grants)

    def lease(self, type: Type, count: int) -> Lease:
        if self._inherited and self._inherited[0][:2] != (type, count):
            reason = "internal error: this Tape would look for its saved values in another place than the last one did."
            raise AdstackError(reason, calling_line(), "Please report this program.")
        lease = Lease(self._inherited.popleft().span) if self._inherited else self._from_chunk(type, count)
        if self.given is not None:
            self.given.append(Grant(type, count, lease.span))
        return lease

    def _from_chunk(self, type: Type, count: int) -> Lease:
        count, shared = aligned(count, type), self._chunk_bytes // type.size
        capacity = shared if count <= shared // 4 else count * self._sharers(count * type.size)
        chunk = self._filling.get((type, capacity))
        if capacity == count:
            chunk = self._empty_chunk(type, count)
        elif chunk is None or not chunk.leases or chunk.used + count > capacity:
            chunk = self._filling[type, capacity] = self._empty_chunk(type, capacity)
        span = chunk.span.skipping(chunk.used, type)
        chunk.used, chunk.leases = chunk.used + count, chunk.leases + 1
        return Lease(span, chunk, self._free[type, chunk.capacity])

    def _sharers(self, size: int) -> int:
        """How many leases of this size it takes to fill whole pages, or nearly."""
        return next(k for k in itertools.count(1) if -k * size % self._page <= k * size // _LEAST_FILLED)

    def _empty_chunk(self, type: Type, capacity: int) -> _Chunk:
        if free := self._free[type, capacity]:
            chunk = free.pop()
            if self._filling.get((type, capacity)) is chunk:
                del self._filling[type, capacity]
            return chunk
        # Free chunks of other sizes make room for it.
        wanted = capacity * type.size
        for (other_type, other_capacity), others in self._free.items():
            while others and wanted > 0:
                others.pop()
                wanted -= other_capacity * other_type.size
        return _Chunk(self._allocate(type, capacity), capacity)

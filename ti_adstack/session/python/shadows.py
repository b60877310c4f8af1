"""Finds what Python wrote to numpy arrays and tensors, which tell nobody, by comparing them with copies."""

import bisect
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ti_adstack.host.stores import HostStore, SavedBox, slices
from ti_adstack.memory import spans
from ti_adstack.memory.covers import Cover
from ti_adstack.passes.analysis.boxes import Box

HostPart = tuple[Any, Box, Any]  # whose store is a `HostStore`

_SMALL = 32 * 2**10  # bytes


class Shadow:
    """A copy of the watched parts of a store. The pages of the rest are never touched."""

    def __init__(self, store: HostStore) -> None:
        shape, type = [end for _, end in store.whole], store.buffer.type
        self.store, self.watched, self._bits = store, Cover(store.whole), np.dtype(f"u{type.size}")
        self._values = spans.allocate_on_host(type, math.prod(shape)).owner.reshape(shape)
        self.version = store.array.version if store.array else None

    def update(self, box: Box) -> None:
        self._values[slices(box)] = self._current(box)
        self.watched.add(box)

    def watch(self, box: Box) -> None:
        for piece in self.watched.missing(box):
            self.update(piece)

    def change(self, box: Box) -> tuple[SavedBox, np.ndarray] | None:
        """The old values of a box around what differs, and which of its elements do."""
        self.watch(box)
        old, new = self._values[slices(box)], self._current(box)
        is_small = old.nbytes <= _SMALL
        if is_small and old.tobytes() == new.tobytes():
            return None
        differs = np.asarray(old.view(self._bits) != new.view(self._bits))
        if is_small:  # the same box in every round
            return SavedBox(self.store, box, old.copy()), differs
        if not differs.any():
            return None
        inner = _bounds(differs)
        outer = tuple((start + low, start + high) for (start, _), (low, high) in zip(box, inner, strict=True))
        return SavedBox(self.store, outer, old[slices(inner)].copy()), differs[slices(inner)]

    def _current(self, box: Box) -> np.ndarray:
        view = self.store.view
        return self.store.read(box) if view is None else view[slices(box)]


class Shadows(dict[HostStore, Shadow]):
    """Views of one array are parts of one store. Even so, two stores may share memory, as an array and a tensor do."""

    def __init__(self) -> None:
        self._ranges: dict[HostStore, tuple[int, int]] = {}
        self._sorted: list[tuple[int, int, int, HostStore]] = []
        self._longest = 0

    def meet(self, store: HostStore) -> None:
        if store not in self._ranges:
            assert store.array
            start, end = self._ranges[store] = store.array.address_range(store.buffer.type)
            bisect.insort(self._sorted, (start, end, len(self._sorted), store))
            self._longest = max(self._longest, end - start)

    def widened(self, writes: Iterable[HostPart]) -> list[HostPart]:
        """These writes, with the whole of every other store in the same memory."""
        writes = list(writes)
        return writes + [(other, other.whole, op) for store, _, op in writes for other in self._neighbours(store)]

    def watch(self, parts: Iterable[HostPart]) -> None:
        for store, box, _ in parts:
            if store in self._ranges:
                if store not in self:
                    self[store] = Shadow(store)
                self[store].watch(store.whole if store.buffer.grad else box)

    def refresh(self, parts: Iterable[HostPart]) -> None:
        """These parts were written in a way that the Tape knows of."""
        for store, box, _ in parts:
            if store in self:
                self[store].update(box)
                self.note_version(store)

    def note_version(self, store: HostStore) -> bool:
        """Whether torch has written to it since the last look."""
        if store not in self or not store.array:
            return False
        before, self[store].version = self[store].version, store.array.version
        return before != self[store].version

    def changes(self, parts: Iterable[HostPart]) -> Iterator[tuple[SavedBox, np.ndarray]]:
        return filter(None, (self[store].change(box) for store, box, _ in parts if store in self))

    def watched(self) -> list[HostPart]:
        return [(store, box, None) for store, shadow in self.items() for box in shadow.watched]

    def _neighbours(self, store: HostStore) -> list[HostStore]:
        if store not in self._ranges:
            return []
        start, end = self._ranges[store]
        first, last = (bisect.bisect(self._sorted, (address,)) for address in (start - self._longest, end))
        found = [
            other for _, other_end, _, other in self._sorted[first:last] if other_end > start and other is not store
        ]
        for other in found:
            store.has_other_views = other.has_other_views = True
        return found


def _bounds(mask: np.ndarray) -> Box:
    axes = range(mask.ndim)
    hits = [np.flatnonzero(mask.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
    return tuple((int(hit[0]), int(hit[-1]) + 1) for hit in hits)

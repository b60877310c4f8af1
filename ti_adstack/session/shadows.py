"""Finds what Python wrote to numpy arrays and tensors, which tell nobody, by comparing them with copies."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ti_adstack.host.stores import HostStore, Values, slices
from ti_adstack.passes.analysis.boxes import Box

Part = tuple[Any, Box, Any]  # whose store is a `HostStore`


class Shadows:
    def __init__(self) -> None:
        self.copies: dict[HostStore, np.ndarray] = {}
        self.neighbours: dict[HostStore, list[HostStore]] = {}  # other views of the same memory
        self._spans: list[tuple[int, int, int, HostStore]] = []
        self._longest = 0
        self._versions: dict[HostStore, int | None] = {}

    def meet(self, store: HostStore) -> None:
        assert store.array
        if store not in self.neighbours:
            start, end = store.array.address_range(store.buffer.type)
            first, last = (bisect.bisect(self._spans, (address,)) for address in (start - self._longest, end))
            self.neighbours[store] = [other for _, other_end, _, other in self._spans[first:last] if other_end > start]
            for other in self.neighbours[store]:
                self.neighbours[other].append(store)
                store.has_other_views = other.has_other_views = True
            bisect.insort(self._spans, (start, end, len(self._spans), store))
            self._longest = max(self._longest, end - start)

    def widened(self, parts: Iterable[Part]) -> list[Part]:
        """With the whole of every other view of the same memory."""
        parts = list(parts)
        return parts + [(other, other.whole, op) for store, _, op in parts for other in self.neighbours.get(store, ())]

    def watch(self, parts: Iterable[Part]) -> None:
        for store, _, _ in parts:
            if store in self.neighbours and store not in self.copies:
                self.copies[store] = store.read(store.whole)
                self.note_version(store)

    def update(self, parts: Iterable[Part]) -> None:
        for store, box, _ in parts:
            if store in self.copies:
                self.copies[store][slices(box)] = store.read(box)
                self.note_version(store)

    def note_version(self, store: HostStore) -> None:
        self._versions[store] = store.array.version if store.array else None

    def was_rewritten(self, store: HostStore) -> bool:
        """Whether torch has written to it since the last look, and yet no bit differs."""
        before = self._versions.get(store)
        self.note_version(store)
        return (
            store in self.copies
            and before != self._versions[store]
            and not any(self.changes([(store, store.whole, None)]))
        )

    def changes(self, parts: Iterable[Part]) -> Iterator[tuple[Values, np.ndarray]]:
        """The old values of each box that differs, and which of its elements do."""
        for store, box, _ in parts:
            if store in self.copies:
                old, bits = self.copies[store][slices(box)], f"u{store.buffer.type.size}"
                new = store.view[slices(box)] if store.view is not None else store.read(box)
                differs = np.asarray(old.view(bits) != new.view(bits))
                if differs.any():
                    inner = _bounds(differs)
                    outer = tuple(
                        (start + low, start + high) for (start, _), (low, high) in zip(box, inner, strict=True)
                    )
                    yield Values(store, outer, old[slices(inner)].copy()), differs[slices(inner)]


def _bounds(mask: np.ndarray) -> Box:
    axes = range(mask.ndim)
    hits = [np.flatnonzero(mask.any(axis=tuple(other for other in axes if other != axis))) for axis in axes]
    return tuple((int(hit[0]), int(hit[-1]) + 1) for hit in hits)

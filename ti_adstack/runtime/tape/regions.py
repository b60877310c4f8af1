"""Sets of parts of the user's memory, and copies of them."""

from collections.abc import Iterable
from typing import Any

from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.runtime.stores import Saved, Store, Stores, restore_all
from ti_adstack.runtime.tape.covers import Cover

Part = tuple[Store, Box, Any]  # with the operation that touches it, if any

# Writes from Python can fray a region. Past this many boxes it is taken as one, which only saves more.
_MOST_BOXES = 32


class Region(dict[Store, list[Box]]):
    """It may hold more than was put in."""

    def add(self, parts: Iterable[Part]) -> None:
        for store, box, _ in parts:
            known = self.get(store)
            if known is None:
                self[store] = [box]
            elif box not in known:
                boxes.add(known, box)
                if len(known) > _MOST_BOXES:
                    known[:] = [boxes.hull(known)]

    def inside(self, store: Store, box: Box) -> list[Box]:
        """The parts of `box` that are in the region, none twice."""
        found: list[Box] = []
        for known in self.get(store, ()):
            if known == box:
                return [box]
            if (common := boxes.overlap(known, box)) is not None:
                found += boxes.without([common], found)
        return found

    def take(self, store: Store, box: Box) -> list[Box]:
        """As `inside`, and they leave the region."""
        found = self.inside(store, box)
        if found:
            left = [] if self[store] == [box] else boxes.without(self[store], [box])
            self[store] = left if len(left) <= _MOST_BOXES else [boxes.hull(left)]
        return found


class Covers(dict[Store, Cover]):
    """Exactly what was put in."""

    def add(self, parts: Iterable[Part]) -> None:
        for store, box, _ in parts:
            if store not in self:
                self[store] = Cover(store.whole)
            self[store].add(box)

    def missing(self, store: Store, box: Box) -> list[Box]:
        return self[store].missing(box) if store in self else [box]

    def meets(self, store: Store, box: Box) -> bool:
        return sum(map(boxes.volume, self.missing(store, box))) < boxes.volume(box)

    def holds(self, store: Store, box: Box) -> bool:
        return store in self and self[store].holds(box)


class Snapshot:
    """The first value that each part had. A part is saved once, however often it is asked for."""

    def __init__(self, stores: Stores) -> None:
        self.stores, self.nbytes = stores, 0
        self.covered = Covers()
        self.pieces: list[tuple[Store, Box, Saved]] = []

    def save(self, store: Store, box: Box) -> int:
        """The bytes that this adds."""
        before = self.nbytes
        for piece in self.covered.missing(store, store.whole if store.is_structure else box):
            self._keep(store, piece, store.save(piece))
            # Putting the cells back as they were can drop values, so those belong to the same snapshot.
            for field in self.stores.below(store) if store.is_structure else ():
                if not field.is_gradient:
                    self.save(field, field.whole)
        return self.nbytes - before

    def absorb(self, later: "Snapshot") -> None:
        for store, box, saved in later.pieces:
            if self.covered.missing(store, box):
                self._keep(store, box, saved)

    def refresh(self, store: Store, box: Box) -> None:
        """Take what `box` holds now as the value to put back."""
        for position, (known, piece, _) in enumerate(list(self.pieces)):
            if known is store and (common := boxes.overlap(piece, box)) is not None:
                if common == piece:
                    self.pieces[position] = store, piece, store.save(piece)
                    continue
                current = store.save(piece)
                kept = store.save(common)
                self.pieces[position][2].restore()
                kept.restore()
                self.pieces[position] = store, piece, store.save(piece)
                current.restore()

    def restore(self) -> None:
        restore_all([(store, saved) for store, _, saved in reversed(self.pieces)])

    def _keep(self, store: Store, box: Box, saved: Saved) -> None:
        self.pieces.append((store, box, saved))
        self.nbytes += saved.nbytes
        self.covered.add([(store, box, None)])

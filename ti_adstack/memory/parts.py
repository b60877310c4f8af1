"""Parts of the user's memory, and sets of them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ti_adstack.memory.covers import Cover
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box

Part = tuple[Store, Box, Any]  # with the operation that touches it, if any

# Writes from Python can fray a set. Past this many boxes it is taken as one, which only saves more.
_MOST_BOXES = 32


class Touches(NamedTuple):
    """What a launch, or a write from Python, may do to the user's memory."""

    reads: Sequence[Part] = ()
    writes: Sequence[Part] = ()  # to gradients too, which are never rolled back
    needs_on_entry: Sequence[Part] = ()  # what its adjoint reads, as it was before
    needs_on_exit: Sequence[Part] = ()  # and as it is afterwards


class BoxSet(dict[Any, list[Box]]):
    """A set of parts that stays small by holding more than was put in, if it must. Its keys are stores."""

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
        """The parts of `box` that are in the set, none twice."""
        found: list[Box] = []
        for known in self.get(store, ()):
            if known == box:
                return [box]
            if (common := boxes.overlap(known, box)) is not None:
                found += boxes.without([common], found)
        return found

    def parts(self) -> list[Part]:
        return [(store, box, None) for store, known in self.items() for box in known]

    def take(self, store: Store, box: Box) -> list[Box]:
        """As `inside`, and they leave the set."""
        found = self.inside(store, box)
        if found:
            left = [] if self[store] == [box] else boxes.without(self[store], [box])
            self[store] = left if len(left) <= _MOST_BOXES else [boxes.hull(left)]
        return found


class Covers(dict[Store, Cover]):
    """A set of exactly the parts that were put in."""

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

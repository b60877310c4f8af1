"""Copies of a set of parts."""

from ti_adstack.executor.commands import Command
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Covers
from ti_adstack.memory.stores import Copy, Store, restoring
from ti_adstack.passes.analysis.boxes import Box


class Snapshot:
    """The first value that each part had. A part is saved once, however often it is asked for."""

    def __init__(self, heap: Heap | None = None) -> None:
        self.covered = Covers()
        self.copies: list[Copy] = []
        self._heap = heap
        self._counted, self._nbytes = 0, 0

    @property
    def nbytes(self) -> int:
        """Its size, which is known once its copies have been saved."""
        self._nbytes += sum(copy.room.nbytes for copy in self.copies[self._counted :])
        self._counted = len(self.copies)
        return self._nbytes

    def extend(self, store: Store, box: Box) -> list[Copy]:
        """Makes copies for whatever of the box it lacks, and returns them. Their `save` is still to be run."""
        first = len(self.copies)
        for piece in self.covered.missing(store, store.whole if store.is_structure else box):
            self._keep(store.copy(piece, self._heap))
            # Putting the cells back as they were can drop values, so those belong to the same snapshot.
            for field in store.inside:
                if not field.is_gradient:
                    self.extend(field, field.whole)
        return self.copies[first:]

    def save(self, store: Store, box: Box) -> None:
        for copy in self.extend(store, box):
            copy.save()

    def absorb(self, later: "Snapshot") -> None:
        """Takes over the copies of a later snapshot, where it has none of its own."""
        for copy in later.copies:
            if self.covered.missing(copy.store, copy.box):
                self._keep(copy)

    def restoring(self) -> list[Command]:
        return restoring(reversed(self.copies))

    def _keep(self, copy: Copy) -> None:
        self.copies.append(copy)
        self.covered.add([(copy.store, copy.box, None)])

"""What a Tape remembers of each launch, and of each write from Python."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.stores import Saved, Store, Stores, restore_all
from ti_adstack.runtime.tape.regions import Covers, Part, Region


class Touches(NamedTuple):
    reads: Sequence[Part] = ()
    writes: Sequence[Part] = ()  # to gradients too, which are never rolled back
    needs_on_entry: Sequence[Part] = ()
    needs_on_exit: Sequence[Part] = ()


class Entry:
    __slots__ = ("adjoint", "call", "lasting", "launch", "outputs", "owns_call", "touches", "undo")

    def __init__(self, touches: Touches, call: int, launch: Launch | None = None, owns_call: bool = False) -> None:
        self.touches, self.launch = touches, launch
        self.call = call  # Taichi's own calls from this position on come after the entry, or enclose it
        self.owns_call = owns_call  # the call at that position is this launch, and we differentiate it
        self.adjoint: Callable[[], None] | None = None
        self.undo: Sequence[tuple[Store, Box, Saved]] = ()
        self.outputs: list[tuple[Store, Saved]] | None = None  # kept if it cannot be run again
        self.lasting: Sequence[Part] = ()  # writes that a replay must not repeat

    @property
    def nbytes(self) -> int:
        """What a replay would make anew."""
        records = self.launch.records.nbytes if self.launch and self.outputs is None else 0
        return records + sum(saved.nbytes for _, _, saved in self.undo)

    @property
    def can_replay(self) -> bool:
        """Gradients are not the same on the way down, and an array argument may turn out to be one."""
        launch = self.launch
        if launch is None or not launch.case.model.can_replay:
            return False
        return not (launch.arrays and any(store.is_gradient for store, _, _ in self.touches.reads))

    def uses(self, stores: Container[Store]) -> bool:
        return any(store in stores for store, _, _ in (*self.touches.reads, *self.touches.writes))

    def set_aside_lasting(self, rolled_back: Covers) -> None:
        """What is never rolled back is read only after its last write, as a time axis is, or not at all.

        So it can stay as the forward pass left it, and no snapshot has to hold it.
        """
        writes = self.touches.writes
        self.lasting = [part for part in writes if part[0].is_plain and not rolled_back.meets(*part[:2])]
        if self.lasting:
            self.touches = self.touches._replace(writes=[part for part in writes if part not in self.lasting])

    @property
    def needs_replay(self) -> bool:
        return bool(self.touches.writes or (self.launch and self.launch.records.nbytes))

    def replay(self) -> None:
        if not self.needs_replay:
            return
        untouched = [(store, store.save(box)) for store, box, _ in self.lasting]
        if self.outputs is not None:
            restore_all(self.outputs)
        elif self.launch:
            self.launch.forward(None)
        restore_all(untouched)

    def to_save(self, needed: Region) -> list[Part]:
        """What it overwrites of the values that adjoints need. `needed` moves on to after the entry."""
        _, writes, on_entry, on_exit = self.touches
        if on_entry:
            needed.add(on_entry)
        parts: list[Part] = []
        for store, box, op in writes:
            if store in needed and (pieces := needed.take(store, box)):
                parts += [(store, piece, op) for piece in pieces]
        needed.add(on_exit)
        return parts


def touches_of(launch: Launch, stores: Stores, with_needs: bool) -> Touches:
    if launch.arrays:
        return _locate(launch, stores, with_needs)
    return launch.case.remember(with_needs, _locate, launch, stores, with_needs)


def _locate(launch: Launch, stores: Stores, with_needs: bool) -> Touches:
    of, array_of, footprint = stores.of, launch.array_of, launch.case.footprint
    kinds = footprint if with_needs else footprint[:2]
    return Touches(*[[(of(buffer, array_of(buffer)), box, op) for buffer, box, op in parts] for parts in kinds])

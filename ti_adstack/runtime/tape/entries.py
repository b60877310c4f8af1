"""What a Tape remembers of each launch, and of each write from Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.stores import Saved, Store, Stores, restore_all
from ti_adstack.runtime.tape.regions import Part, Region


class Touches(NamedTuple):
    reads: Sequence[Part] = ()
    writes: Sequence[Part] = ()  # to gradients too, which are never rolled back
    needs_on_entry: Sequence[Part] = ()
    needs_on_exit: Sequence[Part] = ()


class Entry:
    __slots__ = ("adjoint", "call", "launch", "outputs", "owns_call", "touches", "undo")

    def __init__(self, touches: Touches, call: int, launch: Launch | None = None) -> None:
        self.touches, self.launch = touches, launch
        self.call = call  # Taichi's own calls from this position on come after the entry, or enclose it
        self.owns_call = False  # the call at that position is this launch, and we differentiate it
        self.adjoint: Callable[[], None] | None = None
        self.undo: Sequence[tuple[Store, Box, Saved]] = ()
        self.outputs: list[tuple[Store, Saved]] | None = None  # kept if it cannot be run again

    @property
    def nbytes(self) -> int:
        """What a replay would make anew."""
        records = self.launch.records.nbytes if self.launch and self.outputs is None else 0
        return records + sum(saved.nbytes for _, _, saved in self.undo)

    def replay(self) -> None:
        if self.outputs is not None:
            restore_all(self.outputs)
        elif self.launch and (self.touches.writes or self.launch.records.nbytes):
            self.launch.forward(None)

    def to_save(self, needed: Region) -> list[Part]:
        """What it overwrites of the values that adjoints need. `needed` moves on to after the entry."""
        _, writes, on_entry, on_exit = self.touches
        needed.add(on_entry)
        parts = [
            (store, piece, op) for store, box, op in writes if store in needed for piece in needed.take(store, box)
        ]
        needed.add(on_exit)
        return parts


def touches_of(launch: Launch, stores: Stores, with_needs: bool) -> Touches:
    def located(parts: Sequence[Any]) -> list[Part]:
        return [(stores.of(buffer, launch.array_of(buffer)), box, op) for buffer, box, op in parts]

    def work_out() -> Touches:
        reads, writes, *needs = launch.case.footprint
        return Touches(located(reads), located(writes), *map(located, needs if with_needs else ()))

    return work_out() if launch.arrays else launch.case.remember((Touches, with_needs), work_out)

"""A step with what one Tape has saved for it."""

from collections.abc import Sequence

from ti_adstack.executor.commands import Command
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Covers, Part
from ti_adstack.memory.stores import Copy, restoring
from ti_adstack.passes.analysis import boxes
from ti_adstack.tape.needs import Needs
from ti_adstack.tape.steps import Step


def _meets(copy: Copy, parts: Sequence[Part]) -> bool:
    return any(store is copy.store and boxes.overlap(box, copy.box) is not None for store, box, _ in parts)


class Entry:
    """A step's place in one history, with the copies that were saved for it."""

    __slots__ = ("is_in_group", "lasting", "log", "outputs", "step", "touches")

    def __init__(self, step: Step, previous: "Entry | None") -> None:
        self.step, self.touches = step, step.touches
        self.is_in_group: bool = previous is not None and (
            previous.step.opens_group or (previous.is_in_group and not previous.step.closes_group)
        )
        self.log: Sequence[Copy] = ()  # what it overwrote of the values that adjoints need
        self.outputs: list[Copy] | None = None  # what it wrote, if it cannot be run again
        self.lasting: Sequence[Part] = ()  # writes that a replay must not repeat

    @property
    def record_bytes(self) -> int:
        """The size of the records that a replay would make anew."""
        return self.step.record_bytes if self.outputs is None else 0

    @property
    def nbytes(self) -> int:
        return self.record_bytes + sum([copy.room.nbytes for copy in self.log])

    def to_save(self, needed: Needs) -> tuple[list[Part], int]:
        """What it overwrites of the values that adjoints need, and the bytes. `needed` moves on to after the entry."""
        _, writes, on_entry, on_exit = self.touches
        written_combs, needed_combs = self.step.combs
        if on_entry:
            needed.add(on_entry, needed_combs)
        parts: list[Part] = []
        for store, box, op in writes:
            parts += [(store, piece, op) for piece in needed.take(store, box, written_combs.get(store))]
        size = 0
        if parts:
            size, in_part = self.step.log_size(parts)
            needed.boxes.add(part for part in parts if part[0] in in_part)
        needed.add(on_exit, needed_combs)
        return parts, size

    def split_log(self) -> tuple[list[Copy], list[Copy]]:
        """Splits the log into the copies that go back before the adjoint, and those that go back after it.

        One store may be in both, since it may be several arguments, as two rows of an array are.
        """
        _, _, on_entry, on_exit = self.touches
        stores, early, late = {store for store, _, _ in on_entry}, list[Copy](), list[Copy]()
        for copy in self.log:
            is_early = copy.store in stores and not (
                copy.store.has_other_views and not _meets(copy, on_entry) and _meets(copy, on_exit)
            )
            (early if is_early else late).append(copy)
        return early, late

    def set_aside_lasting(self, rolled_back: Covers) -> None:
        """Moves the writes that are never rolled back from `touches` to `lasting`.

        Those parts are read only after their last write, as a time axis is, or not at all. So they can stay as the way
        up left them, and no snapshot has to hold them.
        """
        writes = self.touches.writes
        changing = {
            store
            for store, box, _ in writes
            if store.is_sparse or store.is_gradient or store.has_other_views or rolled_back.meets(store, box)
        }
        self.lasting = [part for part in writes if part[0] not in changing]
        if self.lasting:
            self.touches = self.touches._replace(writes=[part for part in writes if part[0] in changing])

    @property
    def needs_replay(self) -> bool:
        return bool(self.touches.writes or self.record_bytes)

    def replay(self, parts: Sequence[Part], heap: Heap) -> list[Command]:
        """The commands that run the step again, and log `parts` anew."""
        if not self.needs_replay:
            return []
        untouched = [store.copy(box, heap) for store, box, _ in self.lasting if not store.is_destroyed]
        if self.outputs is None:
            commands, self.log = self.step.forward(parts, heap, is_replay=True)
        else:
            self.log = [store.copy(box, heap) for store, box, _ in parts]
            commands = [*(copy.save for copy in self.log), *restoring(self.outputs)]
        return [*(copy.save for copy in untouched), *commands, *restoring(untouched)]

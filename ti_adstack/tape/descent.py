"""The way down: turns a history into the commands that run it backwards, within the budget."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ti_adstack.executor.commands import Command
from ti_adstack.memory.parts import Covers, Part
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import Copy, Store, restoring, sparing
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.tape import checkpoints
from ti_adstack.tape.checkpoints import Stretch
from ti_adstack.tape.entries import Entry
from ti_adstack.tape.history import Forecast, History, Segment
from ti_adstack.tape.needs import Needs

_FEW_BOXES = 32


class Descent:
    """The plan of one backward pass. Making it touches none of the user's memory."""

    def __init__(self, history: History, reserved: int, most_passes: int) -> None:
        """`reserved` bytes of the budget are for stacks."""
        self._history, self._free, self._most_passes = history, history.budget - reserved, most_passes
        self._changed = Covers()  # on the way down
        self._changed_parts: list[tuple[Store, Box]] = []
        self._final_bytes = self._lasting_bytes = 0
        self._stretches: list[tuple[Segment, Stretch | None]] = []  # None for one that is logged already
        self._at_risk: list[Part] = []
        self._gradients: list[Copy] | None = None
        # A log of no bytes counts too: that of a sparse field puts back zeros.
        self._will_change((copy.store, copy.box, None) for entry in history.entries for copy in entry.log)
        self.nbytes = history.nbytes + self._final_bytes  # the most that is held at once, stacks apart
        if history.segments and history.segments[0].entries:
            if history.is_logging and self.nbytes > self._free:
                history.stop_logging()
            if history.forecast or not history.is_logging:
                self._plan_replays()

    def finals(self) -> Snapshot:
        """Room for all that the way down changes, which is to be saved before it and restored after."""
        finals = Snapshot(self._history.heap)
        for store, box in self._changed_parts:
            if not store.is_destroyed:
                finals.extend(store, box)
        finals.copies = [sparing(copy) for copy in finals.copies]
        return finals

    def forecast(self) -> Forecast | None:
        """Where a Tape of the same steps should take its snapshots. None if it has no need of any."""
        history = self._history
        if not self._stretches:
            return None
        room = self._free - self._final_bytes - self._lasting_bytes
        free = room - history.output_bytes - checkpoints.snapshot_bytes(history.entries)
        stretch = checkpoints.plan(history.entries, free, self._most_passes)
        # With no forecast, a way up may give up a log that fits, though not one that leaves half the budget free.
        needs_one = bool(stretch.pieces) or free - stretch.nbytes < history.budget // 2
        return Forecast(checkpoints.starts(stretch), room) if needs_one and stretch.nbytes <= free else None

    def commands(self) -> Iterator[Command]:
        """Yields the commands of the backward pass. This uses up the history, and frees its memory on the way."""
        history = self._history
        logged = history.entries[: history.pinned] if self._stretches else history.entries
        history.statistics.checkpoints = len(self._stretches)
        history.statistics.peak_bytes = max(history.statistics.peak_bytes, self.nbytes)
        history.entries, history.segments = [], []
        while self._stretches:
            yield from self._segment(*self._stretches.pop())
        yield from self._unwind(logged)

    # Planning

    def _will_change(self, parts: Iterable[Part]) -> None:
        distinct: dict[Store, dict[Box, None]] = defaultdict(dict)
        for store, box, _ in parts:
            distinct[store][store.whole if store.is_sparse else box] = None  # whose cost ignores the box
        for store, box in ((store, box) for store, known in distinct.items() for box in _merged(list(known))):
            if pieces := self._changed.missing(store, box):
                self._final_bytes += sum(map(store.cost, pieces))
                self._changed.add([(store, box, None)])
                self._changed_parts += [(store, piece) for piece in pieces]

    def _plan_replays(self) -> None:
        history = self._history
        for segment in history.segments:
            self._will_change((copy.store, copy.box, None) for copy in segment.snapshot.copies)
        for entry in history.entries:
            entry.set_aside_lasting(self._changed)
        replayed = history.entries[history.pinned :]
        self._will_change(part for entry in replayed for part in entry.touches.writes if not part[0].is_gradient)
        sizes = (sum(store.cost(box) for store, box, _ in entry.lasting) for entry in replayed if entry.needs_replay)
        self._lasting_bytes = max(sizes, default=0)
        held = sum(entry.nbytes for entry in history.entries[: history.pinned])
        held += history.output_bytes + self._final_bytes
        self.nbytes = history.nbytes + self._final_bytes
        for segment in history.segments:
            held += segment.snapshot.nbytes
            if history.is_logging and segment is history.segments[-1]:
                self._stretches.append((segment, None))
                continue
            beside = held + self._lasting_bytes + sum(store.cost(box) for store, box, _ in _gradients_at_risk(segment))
            stretch = checkpoints.plan(segment.entries, self._free - beside, self._most_passes)
            self._stretches.append((segment, stretch))
            self.nbytes = max(self.nbytes, beside + stretch.nbytes)

    # Commands

    def _unwind(self, entries: Sequence[Entry]) -> Iterator[Command]:
        for entry in reversed(entries):
            if entry.step.before_adjoint:
                yield entry.step.before_adjoint
            if not entry.log:
                yield from entry.step.backward()
                continue
            early, late = entry.split_log()
            yield from entry.step.unwind([sparing(c) for c in early], [sparing(c, with_own=True) for c in late])
            entry.log = ()

    def _segment(self, segment: Segment, stretch: Stretch | None) -> Iterator[Command]:
        self._at_risk = _gradients_at_risk(segment)
        if stretch:
            yield from self._roll_back(segment.snapshot)
            yield from self._stretch(stretch, segment.snapshot)
        else:
            yield from self._unwind(segment.entries)
        yield from self._roll_back(segment.snapshot)
        yield from self._release_gradients()
        for entry in segment.entries:
            entry.outputs = None

    def _stretch(self, stretch: Stretch, start: Snapshot) -> Iterator[Command]:
        """The commands that run a stretch backwards. Memory starts as `start` holds it, before the first entry."""
        if not stretch.pieces:
            needed = Needs()
            for entry in stretch.entries:
                yield from self._replay(entry, entry.to_save(needed)[0])
            yield from self._release_gradients()
            yield from self._unwind(stretch.entries)
            return
        snapshots = [start]
        for earlier, piece in zip(stretch.pieces, stretch.pieces[1:], strict=False):
            for entry in earlier.entries:
                yield from self._replay(entry, ())
                if entry.record_bytes:
                    yield entry.step.drop_records
            snapshots.append(Snapshot(self._history.heap))
            for store, box, _ in checkpoints.written_by(piece.entries).parts():
                if not store.is_gradient and not store.is_destroyed:
                    yield from (copy.save for copy in snapshots[-1].extend(store, box))
        self._history.statistics.checkpoints += len(snapshots) - 1
        for piece in reversed(stretch.pieces):
            if piece is not stretch.pieces[-1]:
                yield from self._roll_back(snapshots[-1])
            yield from self._stretch(piece, snapshots[-1])
            if snapshots[-1] is not start:
                yield from self._roll_back(snapshots.pop())

    def _replay(self, entry: Entry, parts: Sequence[Part]) -> list[Command]:
        self._history.statistics.replays += entry.step.can_replay and entry.needs_replay
        return entry.replay(parts, self._history.heap)

    def _roll_back(self, snapshot: Snapshot) -> Iterator[Command]:
        """Restores a snapshot. The gradients that a replay would disturb are kept aside until the next adjoint."""
        if self._at_risk and self._gradients is None:
            self._gradients = [store.aside(box, self._history.heap) for store, box, _ in self._at_risk]
            yield from (copy.save for copy in self._gradients)
        yield from snapshot.restoring()

    def _release_gradients(self) -> Iterator[Command]:
        if self._gradients:
            yield from restoring(self._gradients)
            self._gradients = None


def _merged(known: list[Box]) -> list[Box]:
    """Many boxes that would fill the one around them, as a wavefront's do, are taken as that."""
    hull = boxes.hull(known)
    return [hull] if len(known) > _FEW_BOXES and sum(map(boxes.volume, known)) >= boxes.volume(hull) else known


def _gradients_at_risk(segment: Segment) -> list[Part]:
    """The gradients that a segment's steps write, and those in cells that they may free."""
    written = checkpoints.written_by(segment.entries)
    written.add([(field, field.whole, None) for store in list(written) for field in store.inside])
    gradients = (store for store in written if store.is_gradient and not store.is_destroyed)
    return [(store, box, None) for store in gradients for box in written.inside(store, store.whole)]

"""Runs a Tape backwards, and leaves the user's memory as the forward pass left it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from ti_adstack.runtime import bare, recording
from ti_adstack.runtime.launch import Launch
from ti_adstack.runtime.stores import restore_all
from ti_adstack.runtime.tape import replays
from ti_adstack.runtime.tape.entries import Entry
from ti_adstack.runtime.tape.history import History, Segment
from ti_adstack.runtime.tape.regions import Covers, Part, Region, Snapshot


class Descent:
    def __init__(self, history: History, calls: Sequence[tuple[Any, tuple]], reserved: int) -> None:
        """`reserved` bytes of the budget are for stacks. Making the plan touches nothing."""
        self.history, self.stores, self.calls = history, history.stores, list(calls)
        self.finals = [Snapshot(self.stores)]  # what to put back at the end of the Tape, and of the current segment
        self.written_by_calls: list[Part] | None = None  # while a call of Taichi's runs, if that matters
        self._gradients: Snapshot | None = None
        self._at_risk: list[Part] = []
        self._in_blocks: dict[int, list[Launch]] = {}  # by call: launches that left draws or records
        for entry in history.entries:
            if not entry.owns_call and entry.launch and entry.launch.runs_forward:
                self._in_blocks.setdefault(entry.call, []).append(entry.launch)
        self.nbytes = self._plan(reserved)

    def _plan(self, reserved: int) -> int:
        """The most bytes that are held at once, stacks apart."""
        history, rolled_back = self.history, Covers()
        finals = 0
        for entry in history.entries if history.nbytes else ():
            finals += _newly_covered(rolled_back, entry.undo)
        if history.is_logging:
            peak = history.nbytes + finals
            if not history.segments or not history.segments[0].entries or peak + reserved <= history.budget:
                self._stretches: list[tuple[Segment, replays.Stretch]] = []
                return peak
            history.stop_logging()
        finals += sum(_newly_covered(rolled_back, segment.snapshot.pieces) for segment in history.segments)
        for entry in history.entries[history.pinned :]:
            entry.set_aside_lasting(rolled_back)
        peak = held = history.log_bytes + history.output_bytes + finals
        self._stretches = []
        for segment in history.segments:
            held += segment.snapshot.nbytes
            beside = held + sum(store.cost(box) for store, box, _ in self._unsaved_writes(segment))
            replayed = (entry for entry in segment.entries if entry.needs_replay)
            beside += max((sum(store.cost(box) for store, box, _ in entry.lasting) for entry in replayed), default=0)
            stretch = replays.plan(segment.entries, history.budget - reserved - beside)
            self._stretches.append((segment, stretch))
            peak = max(peak, beside + stretch.nbytes)
        return peak

    def run(self) -> None:
        history = self.history
        logged = history.entries if history.is_logging else history.entries[: history.pinned]
        history.statistics.checkpoints = len(self._stretches)
        history.statistics.peak_bytes = max(history.statistics.peak_bytes, self.nbytes)
        history.entries, history.segments = [], []
        try:
            while self._stretches:
                self._segment(*self._stretches.pop())
            self._unwind(logged, protect=True)
            self._run_calls(0)
        finally:
            while self.finals:
                self.finals.pop().restore()
            self._release_gradients()

    def _unwind(self, entries: Sequence[Entry], protect: bool) -> None:
        for entry in reversed(entries):
            if len(self.calls) > entry.call + entry.owns_call:
                self._run_calls(entry.call + entry.owns_call)
            if entry.owns_call:
                self.calls.pop()
            if entry.undo:
                self._undo_around_adjoint(entry, protect)
            elif entry.adjoint:
                entry.adjoint()
            if entry.launch:
                entry.launch.records = recording.NOTHING

    def _undo_around_adjoint(self, entry: Entry, protect: bool) -> None:
        undo, entry.undo = entry.undo, ()
        for store, box, _ in undo if protect else ():
            self.finals[0].save(store, box)
        early = {store for store, _, _ in entry.touches.needs_on_entry}
        restore_all([(store, saved) for store, _, saved in undo if store in early])
        if entry.adjoint:
            entry.adjoint()
        restore_all([(store, saved) for store, _, saved in undo if store not in early])

    def _run_calls(self, first: int) -> None:
        """Taichi's own adjoints and the user's `grad_for` functions. What those write stays."""
        while len(self.calls) > first:
            function, args = self.calls.pop()
            if hasattr(function, "grad"):
                bare.make_latest(self._in_blocks.pop(len(self.calls), ()))
                with self._noting_writes():
                    function.grad(*args)

    @contextlib.contextmanager
    def _noting_writes(self) -> Iterator[None]:
        self.written_by_calls = [] if any(snapshot.pieces for snapshot in self.finals) else None
        yield
        written = Region()
        written.add(self.written_by_calls or ())
        self.written_by_calls = None
        for store, known in written.items():
            for snapshot in self.finals:
                for box in known:
                    snapshot.refresh(store, box)

    # Replays

    def _segment(self, segment: Segment, stretch: replays.Stretch) -> None:
        for store, box, _ in segment.snapshot.pieces:
            self.finals[0].save(store, box)
        self.finals.append(Snapshot(self.stores))
        unsaved = self._unsaved_writes(segment)
        self._at_risk = [part for part in unsaved if part[0].is_gradient]
        for store, box, _ in unsaved:
            if not store.is_gradient:
                self.finals[-1].save(store, box)
        self._roll_back(segment.snapshot)
        self._stretch(stretch)
        self._roll_back(self.finals.pop())
        self._roll_back(segment.snapshot)
        self._release_gradients()

    def _stretch(self, stretch: replays.Stretch) -> None:
        """Memory starts as it was before the first entry."""
        if not stretch.parts:
            needed = Region()
            for entry in stretch.entries:
                entry.undo = [(store, box, store.save(box)) for store, box, _ in entry.to_save(needed)]
                self._replay(entry)
            self._release_gradients()
            self._unwind(stretch.entries, protect=False)
            return
        snapshots = []
        for part in stretch.parts:
            snapshots.append(Snapshot(self.stores))
            for store, known in replays.written_by(part.entries).items():
                for box in () if store.is_gradient else known:
                    snapshots[-1].save(store, box)
            for entry in part.entries if part is not stretch.parts[-1] else ():
                self._replay(entry)
                if entry.launch and entry.outputs is None:
                    entry.launch.records = entry.launch.records._replace(memory={})
        self.history.statistics.checkpoints += len(snapshots)
        for part in reversed(stretch.parts):
            snapshot = snapshots.pop()
            if part is not stretch.parts[-1]:
                self._roll_back(snapshot)
            self._stretch(part)
            self._roll_back(snapshot)

    def _replay(self, entry: Entry) -> None:
        self.history.statistics.replays += entry.launch is not None
        entry.replay()

    def _roll_back(self, snapshot: Snapshot) -> None:
        """Until the next adjoint, the gradients that a replay would disturb are kept aside."""
        if self._at_risk and self._gradients is None:
            self._gradients = Snapshot(self.stores)
            for store, box, _ in self._at_risk:
                self._gradients.save(store, box)
        snapshot.restore()

    def _release_gradients(self) -> None:
        if self._gradients:
            self._gradients.restore()
            self._gradients = None

    def _unsaved_writes(self, segment: Segment) -> list[Part]:
        """What a replay writes that the snapshot does not hold, with the gradients in cells that it may free."""
        written = replays.written_by(segment.entries)
        for structure in [store for store in written if store.is_structure]:
            written.add([(field, field.whole, None) for field in self.stores.below(structure) if field.is_gradient])
        missing = segment.snapshot.covered.missing
        return [
            (store, piece, None) for store, known in written.items() for box in known for piece in missing(store, box)
        ]


def _newly_covered(covered: Covers, parts: Sequence[Part]) -> int:
    """Adds the parts, and gives the bytes of those that were not in yet."""
    size = 0
    for store, part, _ in parts:
        box = store.whole if store.is_structure or store.buffer.container else part  # their cost ignores the box
        if pieces := covered.missing(store, box):
            size += sum(map(store.cost, pieces))
            covered.add([(store, box, None)])
    return size

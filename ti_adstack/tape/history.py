"""The way up: keeps enough of the past to run a Tape backwards.

A Tape of unknown length goes through three stages as the saved values grow:

1. Each entry logs what it overwrites of the values that adjoints need. A program with a time axis stays here.
2. Past an eighth of the budget, a snapshot is kept as well, so that the entries from here on could be replayed.
3. Past three quarters, the logs of those entries are dropped. Only snapshots are kept, further and further apart.

Where an earlier Tape has shown the length, snapshots are taken at planned places, and only the last stretch is logged.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ti_adstack.errors import Location
from ti_adstack.executor.commands import Command, chained
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import BoxSet, Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import Copy
from ti_adstack.tape.entries import Entry
from ti_adstack.tape.needs import Needs
from ti_adstack.tape.steps import Step


@dataclasses.dataclass
class Statistics:
    """What one round saved and replayed, for the report."""

    budget: int
    saved: Counter[tuple[str, Location | None]] = dataclasses.field(default_factory=Counter)
    peak_bytes: int = 0
    checkpoints: int = 0
    replays: int = 0  # of steps that can be replayed


@dataclasses.dataclass
class Segment:
    """A snapshot, and the entries from it up to the next."""

    snapshot: Snapshot
    entries: list[Entry] = dataclasses.field(default_factory=list)


class Forecast(NamedTuple):
    """Where a Tape like the last one should take its snapshots."""

    starts: list[int]  # the position of the first step of each segment
    room: int  # for snapshots and logs


class History:
    """The entries of one round, with their logs and snapshots."""

    def __init__(self, budget: int, heap: Heap, forecast: Forecast | None) -> None:
        self.statistics, self.heap, self.forecast = Statistics(budget), heap, forecast
        self.entries: list[Entry] = []
        self.pinned = 0  # how many entries come before the first snapshot
        self.segments: list[Segment] = []
        self.is_logging = forecast is None  # if there are segments, the last one
        self.is_repeatable = True  # its commands would serve the same steps again
        self.log_bytes = self.snapshot_bytes = self.output_bytes = 0
        self.needed = Needs()  # by the adjoints of the logged entries
        self._wanted = BoxSet()  # what a replay reads, or an adjoint needs
        self._stride = 0  # entries between snapshots
        if forecast:
            self._open_segment()

    @property
    def budget(self) -> int:
        return self.statistics.budget

    @property
    def nbytes(self) -> int:
        return self.log_bytes + self.output_bytes + self.snapshot_bytes

    def record(self, step: Step, run: Callable[[Command], Any]) -> Command:
        """Makes the command that carries out a step and saves what it must, and gives it to `run`."""
        entry = Entry(step, self.entries[-1] if self.entries else None)
        in_snapshot = self._extend_snapshot(entry) if self.segments else []
        parts = entry.to_save(self.needed)[0] if self.is_logging else []
        commands, entry.log = step.forward(parts, self.heap, is_replay=False)
        if self.segments and not step.can_replay:
            written = (part for part in entry.touches.writes if not part[0].is_gradient)
            entry.outputs = [store.copy(box, self.heap) for store, box, _ in written]
            commands += [copy.save for copy in entry.outputs]
        command = chained([*(copy.save for copy in in_snapshot), *commands])
        self.entries.append(entry)
        self.is_repeatable &= step.key is not None
        run(command)
        if self.segments or entry.log or step.record_bytes:
            self._account(entry, in_snapshot)
        return command

    def replace_by_outputs(self, first: int) -> None:
        """Keeps what the entries from `first` on have written, since they can no longer be replayed."""
        written = BoxSet()
        for entry in self.entries[first:]:
            written.add(part for part in entry.touches.writes if not part[0].is_destroyed)
            entry.outputs = entry.outputs or []
        self.record(Step(Touches(writes=written.parts())), lambda command: command())

    def stop_logging(self) -> None:
        """Drops the logs of the last segment, and keeps only snapshots from here on."""
        last = self.segments[-1].entries
        self.is_logging, self.is_repeatable, self.forecast = False, False, None
        self._stride = max(len(last) // 2, 1)
        for entry in last:
            self._drop_log(entry)

    def _extend_snapshot(self, entry: Entry) -> list[Copy]:
        starts = self.forecast.starts if self.forecast else []
        if len(self.segments) < len(starts):
            is_due = len(self.entries) >= starts[len(self.segments)]
        else:
            is_due = 0 < self._stride <= len(self.segments[-1].entries)
        if is_due and not entry.is_in_group and (self.forecast or self._make_room()):
            self._open_segment()
        reads, writes, on_entry, on_exit = entry.touches
        self._wanted.add(reads)
        self._wanted.add(on_entry)
        segment, copies = self.segments[-1], []
        segment.entries.append(entry)
        for store, box, _ in writes:
            if not store.is_gradient and segment.snapshot.covered.missing(store, box):
                for piece in self._wanted.inside(store, box):
                    copies += segment.snapshot.extend(store, piece)
        self._wanted.add(on_exit)
        return copies

    def _open_segment(self) -> None:
        self.segments.append(Segment(Snapshot(self.heap)))
        if self.forecast:
            self.is_logging = len(self.segments) == len(self.forecast.starts)

    def _make_room(self) -> bool:
        """Merges the two shortest neighbours until one more snapshot keeps them all within a third of the budget."""
        segments = self.segments
        while self.snapshot_bytes + segments[-1].snapshot.nbytes > self.budget // 3:
            if len(segments) == 1:
                self._stride *= 2
                return False
            k = min(range(len(segments) - 1), key=lambda k: len(segments[k].entries) + len(segments[k + 1].entries))
            later = segments.pop(k + 1)
            segments[k].snapshot.absorb(later.snapshot)
            segments[k].entries += later.entries
            self._stride = max(self._stride, len(segments[k].entries) // 2)
            self.snapshot_bytes = sum(segment.snapshot.nbytes for segment in segments)
        return True

    def _account(self, entry: Entry, in_snapshot: list[Copy]) -> None:
        step, statistics = entry.step, self.statistics
        for copy in (*in_snapshot, *entry.log):
            op = next((op for store, _, op in entry.touches.writes if store is copy.store), None)
            statistics.saved[copy.store.buffer.name, step.line_of(op)] += copy.room.nbytes
        for name, op, size in step.records():
            statistics.saved[name, step.line_of(op)] += size
        self.is_repeatable &= not any(copy.follows_data for copy in (*in_snapshot, *entry.log))
        self.snapshot_bytes += sum([copy.room.nbytes for copy in in_snapshot])
        if entry.outputs is not None:
            self.output_bytes += step.record_bytes + sum(copy.room.nbytes for copy in entry.outputs)
        self.log_bytes += entry.nbytes
        statistics.peak_bytes = max(statistics.peak_bytes, self.nbytes)
        if not self.is_logging:
            self._drop_log(entry)
        elif not self.segments:
            if self.log_bytes > self.budget // 8:
                self.pinned = len(self.entries)
                self._wanted.update({store: list(known) for store, known in self.needed.boxes.items()})
                self._open_segment()
        elif self.forecast:
            if self.nbytes > self.forecast.room:
                self.stop_logging()
        elif self.nbytes + self.snapshot_bytes + entry.nbytes > self.budget * 3 // 4:
            self.stop_logging()

    def _drop_log(self, entry: Entry) -> None:
        self.log_bytes -= entry.nbytes
        entry.log = ()
        if entry.record_bytes:
            self.is_repeatable = False
            entry.step.drop_records()

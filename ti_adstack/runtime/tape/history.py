"""Keeps enough of the past to run a Tape backwards, without knowing how long the Tape will be.

It goes through three stages as the saved values grow:

1. Each entry logs what it overwrites of the values that adjoints need. A program with a time axis stays here.
2. Past an eighth of the budget, a snapshot is kept as well, so that the entries from here on could be replayed.
3. Past three quarters, the logs of those entries are dropped. Only snapshots are kept, further and further apart.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from ti_adstack.errors import Location
from ti_adstack.host import kernels
from ti_adstack.runtime import recording
from ti_adstack.runtime.stores import Stores
from ti_adstack.runtime.tape.entries import Entry, Touches
from ti_adstack.runtime.tape.regions import Region, Snapshot


@dataclasses.dataclass
class Statistics:
    budget: int
    where: Location | None
    launches: int = 0
    saved: Counter[tuple[str, Location | None]] = dataclasses.field(default_factory=Counter)
    peak_bytes: int = 0
    checkpoints: int = 0
    replays: int = 0  # launches


@dataclasses.dataclass
class Segment:
    snapshot: Snapshot
    entries: list[Entry] = dataclasses.field(default_factory=list)


class History:
    def __init__(self, stores: Stores, statistics: Statistics) -> None:
        self.stores, self.statistics, self.budget = stores, statistics, statistics.budget
        self.entries: list[Entry] = []
        self.pinned = 0  # how many entries come before the first snapshot
        self.segments: list[Segment] = []
        self.is_logging = True
        self.log_bytes = 0
        self.pinned_bytes = 0  # part of `log_bytes`
        self.output_bytes = 0
        self.needed = Region()  # by the adjoints so far, while there is a log
        self._wanted = Region()  # what a replay reads, or an adjoint needs
        self._stride = 0  # entries between snapshots

    @property
    def snapshot_bytes(self) -> int:
        return sum(segment.snapshot.nbytes for segment in self.segments)

    @property
    def nbytes(self) -> int:
        return self.log_bytes + self.output_bytes + self.snapshot_bytes

    def record(self, entry: Entry, run: Callable[..., Any], *args: Any) -> Any:
        """`run(*args)` does what the entry stands for."""
        if self.segments:
            self._extend_snapshot(entry)
        if self.is_logging and (parts := entry.to_save(self.needed)):
            entry.undo = [(store, box, store.save(box)) for store, box, _ in parts]
            for (store, _, op), (_, _, saved) in zip(parts, entry.undo, strict=True):
                self._note(store.buffer.name, entry, op, saved.nbytes)
        self.entries.append(entry)
        returned = run(*args)
        if self.segments or entry.undo or (entry.launch and entry.launch.records.nbytes):
            self._account(entry)
        return returned

    def replace_by_outputs(self, first: int) -> None:
        """The entries from `first` on can no longer be replayed. What they have left is kept instead."""
        written = Region()
        for entry in self.entries[first:]:
            written.add(part for part in entry.touches.writes if not part[0].is_destroyed)
            entry.outputs = entry.outputs or []
        writes = [(store, box, None) for store, known in written.items() for box in known]
        self.record(Entry(Touches(writes=writes), self.entries[-1].call), lambda: None)

    def _extend_snapshot(self, entry: Entry) -> None:
        if self._stride and len(self.segments[-1].entries) >= self._stride:
            self._open_segment()
        reads, writes, *needs = entry.touches
        for parts in (reads, needs[0]):
            self._wanted.add(parts)
        segment = self.segments[-1]
        segment.entries.append(entry)
        for store, box, op in writes:
            if not store.is_gradient and segment.snapshot.covered.missing(store, box):
                for piece in self._wanted.inside(store, box):
                    self._note(store.buffer.name, entry, op, segment.snapshot.save(store, piece))
        self._wanted.add(needs[1])

    def _account(self, entry: Entry) -> None:
        launch = entry.launch
        for buffer, size in launch.records.sizes.items() if launch else ():
            self._note(buffer.name.removesuffix(".record"), entry, buffer.handle, size)
        if self.segments and not entry.can_replay:
            written = [(store, box) for store, box, _ in entry.touches.writes if not store.is_gradient]
            entry.outputs = [(store, store.save(box)) for store, box in written]
            self.output_bytes += sum(saved.nbytes for _, saved in entry.outputs) + (
                launch.records.nbytes if launch else 0
            )
        self.log_bytes += entry.nbytes
        self.statistics.peak_bytes = max(self.statistics.peak_bytes, self.nbytes)
        if not self.is_logging:
            self._drop_log(entry)
        elif not self.segments:
            if self.log_bytes > self.budget // 8:
                self.pinned, self.pinned_bytes = len(self.entries), self.log_bytes
                self._wanted.update({store: list(known) for store, known in self.needed.items()})
                self._open_segment()
        elif self.nbytes + self.snapshot_bytes + entry.nbytes > self.budget * 3 // 4:
            self.stop_logging()

    def stop_logging(self) -> None:
        self.is_logging, self._stride = False, max(len(self.segments[0].entries) // 2, 1)
        for entry in self.segments[0].entries:
            self._drop_log(entry)

    def _drop_log(self, entry: Entry) -> None:
        self.log_bytes -= entry.nbytes
        entry.undo = ()
        if entry.launch and entry.outputs is None:
            entry.launch.records = recording.Recorded({}, {}, {}, entry.launch.records.nbytes)

    def _open_segment(self) -> None:
        """Merging the two shortest neighbours makes room, so that snapshots stay within a third of the budget."""
        segments = self.segments
        while segments and self.snapshot_bytes + segments[-1].snapshot.nbytes > self.budget // 3:
            if len(segments) == 1:
                self._stride *= 2
                return
            k = min(range(len(segments) - 1), key=lambda k: len(segments[k].entries) + len(segments[k + 1].entries))
            later = segments.pop(k + 1)
            segments[k].snapshot.absorb(later.snapshot)
            segments[k].entries += later.entries
            self._stride = max(self._stride, len(segments[k].entries) // 2)
        segments.append(Segment(Snapshot(self.stores)))

    def _note(self, name: str, entry: Entry, op: object, size: int) -> None:
        is_users = entry.launch and not kernels.is_taichis_own(entry.launch.instance.kernel)
        where = getattr(op, "where", None) if is_users else kernels.calling_line()
        self.statistics.saved[name, where] += size

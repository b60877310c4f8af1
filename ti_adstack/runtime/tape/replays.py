"""Plans how to run a stretch of a Tape backwards from the snapshot at its start, in the memory that is free.

A stretch whose log fits is replayed once. A longer one is cut into parts, each with a snapshot. Later parts are
shorter, since the snapshots of the earlier ones are held while they run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.passes.analysis import boxes
from ti_adstack.runtime.tape.entries import Entry
from ti_adstack.runtime.tape.regions import Region


class Stretch(NamedTuple):
    entries: Sequence[Entry]
    parts: Sequence["Stretch"]  # none if it is replayed with a log
    nbytes: int  # the most that it holds at once


def written_by(entries: Sequence[Entry]) -> Region:
    written = Region()
    for touches in {id(entry.touches): entry.touches for entry in entries}.values():
        written.add(touches.writes)
    return written


def size_of(region: Region) -> int:
    return sum(
        store.cost(piece)
        for store, known in region.items()
        for position, box in enumerate(known)
        for piece in boxes.without([box], known[:position])
    )


def plan(entries: Sequence[Entry], free: int) -> Stretch:
    """If nothing fits, the plan that takes least: halves within halves."""
    count, size = _longest_log(entries, free)
    if count == len(entries):
        return Stretch(entries, (), size)
    snapshot = size_of(written_by(entries))
    parts = _parts_that_fit(entries, free)
    if parts is None:
        # A third of the memory for this level's snapshots leaves room for the levels below.
        step = -(-len(entries) // max(min(free // 3 // max(snapshot, 1), len(entries)), 2))
        parts, held = [], 0
        for start in range(0, len(entries), step):
            held += size_of(written_by(entries[start : start + step]))
            parts.append(plan(entries[start : start + step], free - held))
    peak = held = 0
    for part in parts:
        held += size_of(written_by(part.entries))
        peak = max(peak, held + part.nbytes)
    whole = _longest_log(entries, peak)
    return Stretch(entries, (), whole[1]) if whole[0] == len(entries) else Stretch(entries, parts, peak)


def _parts_that_fit(entries: Sequence[Entry], free: int) -> list[Stretch] | None:
    parts, start = [], 0
    while start < len(entries):
        rest = entries[start:]
        snapshot = size_of(written_by(rest[: _longest_log(rest, free)[0]]))
        count, size = _longest_log(rest, free - snapshot)
        if size > free - snapshot:
            return None
        parts.append(Stretch(rest[:count], (), size))
        start, free = start + count, free - snapshot
    return parts


def _longest_log(entries: Sequence[Entry], free: int) -> tuple[int, int]:
    """How many entries can be logged, one at least, and their bytes."""
    needed, total = Region(), 0
    for count, entry in enumerate(entries):
        records = entry.launch.records.nbytes if entry.launch and entry.outputs is None else 0
        size = records + sum(store.cost(box) for store, box, _ in entry.to_save(needed))
        if count and total + size > free:
            return count, total
        total += size
    return len(entries), total

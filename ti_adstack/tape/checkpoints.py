"""Plans how to run a stretch of a Tape backwards from the snapshot at its start, in the memory that is free.

A stretch whose log fits is replayed once. A longer one is cut into pieces, each but the first with a snapshot of its
own. Later pieces are shorter, since the snapshots of the earlier ones are held while they run. The lengths follow the
binomial rule of Griewank and Walther's Revolve, with a logged stretch where that has a single step.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ti_adstack.memory.parts import BoxSet
from ti_adstack.passes.analysis import boxes
from ti_adstack.tape.entries import Entry
from ti_adstack.tape.needs import Needs


class Stretch(NamedTuple):
    """Some entries, and how they are run backwards: in one logged replay, or piece by piece."""

    entries: Sequence[Entry]
    pieces: Sequence["Stretch"]  # none if it is replayed with a log
    nbytes: int  # the most that it holds at once


def written_by(entries: Sequence[Entry]) -> BoxSet:
    written = BoxSet()
    for touches in {id(entry.touches): entry.touches for entry in entries}.values():
        written.add(touches.writes)
    return written


def snapshot_bytes(entries: Sequence[Entry]) -> int:
    return sum(
        store.cost(piece)
        for store, known in written_by(entries).items()
        for position, box in enumerate(known)
        for piece in boxes.without([box], known[:position])
        if not store.is_gradient
    )


def plan(entries: Sequence[Entry], free: int, most_passes: int) -> Stretch:
    """Cuts entries into stretches that fit in `free` bytes.

    It takes more where some entries would otherwise be replayed over `most_passes` times.
    """
    logs = _log_sizes(entries)
    cuts = [position for position, entry in enumerate(entries) if position and not entry.is_in_group]
    if sum(logs) <= free or not cuts:
        return Stretch(entries, (), sum(logs))
    lengths, room = _lengths(entries, logs, free, most_passes)
    pieces, held, peak = list[Stretch](), 0, 0
    ends = {cuts[max(bisect.bisect(cuts, end) - 1, 0)] for end in itertools.accumulate(lengths[:-1])}
    for start, end in itertools.pairwise([0, *sorted(ends), len(entries)]):
        held += snapshot_bytes(entries[start:end]) if start else 0
        pieces.append(plan(entries[start:end], room - held, most_passes))
        peak = max(peak, held + pieces[-1].nbytes)
    return Stretch(entries, pieces, peak) if peak < sum(logs) else Stretch(entries, (), sum(logs))


def starts(stretch: Stretch) -> list[int]:
    """Where a way up should take snapshots, so that the way down follows this plan and finds its last piece logged."""
    if not stretch.pieces:
        return [0]
    *earlier, last = itertools.accumulate((len(piece.entries) for piece in stretch.pieces[:-1]), initial=0)
    return [*earlier, *(last + start for start in starts(stretch.pieces[-1]))]


def _log_sizes(entries: Sequence[Entry]) -> list[int]:
    needed = Needs()
    return [entry.record_bytes + entry.to_save(needed)[1] for entry in entries]


def _lengths(entries: Sequence[Entry], logs: list[int], free: int, most_passes: int) -> tuple[list[int], int]:
    """The lengths of two pieces or more, and the memory that they assume. Logs are taken to be of average size."""
    count, average = len(logs), sum(logs) / len(logs) or 1
    excess = itertools.accumulate(logs, lambda so_far, size: max(so_far + size - average, 0), initial=0.0)
    snapshot = max(snapshot_bytes(entries[: max(int(free / average), count // 8, 1)]), 1)
    unevenness = min(max(excess), max(snapshot, *logs))
    room = max(free, snapshot + int(unevenness + average) + 1)
    while True:
        # With k snapshots held: how many entries can be run backwards, if none is replayed over so many times.
        slots = min(int((room - unevenness - average) // snapshot) + 1, count)
        reach = [max(int((room - unevenness - k * snapshot) / average), 1) for k in range(slots)]
        fewer = [0] * slots
        for _ in range(1, most_passes):
            if sum(reach) >= count:
                return _shared_out(count, fewer, reach), room
            fewer, reach = reach, list(itertools.accumulate(reversed(reach)))[::-1]
        room += snapshot


def _shared_out(count: int, least: list[int], most: list[int]) -> list[int]:
    """Shares `count` entries among the pieces. Each entry past a piece's `least` is replayed once more."""
    if not least[0]:
        # The last piece is replayed least, so the first is the one to fall short.
        pieces = next(k for k, total in enumerate(itertools.accumulate(most), 1) if total >= count)
        rest = most[1:pieces] or [count // 2]
        return [count - sum(rest), *rest]
    lengths, excess = [], count - sum(least)
    for low, high in zip(least, most, strict=True):
        lengths.append(low + min(excess, high - low))
        excess -= lengths[-1] - low
    return lengths

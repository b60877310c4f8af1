"""Decides how one launch saves what it overwrites: in its own slabs and trails, or by a copy beforehand."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ti_adstack.executor.commands import nothing
from ti_adstack.ir.nodes import Buffer, Param
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.heap import Heap
from ti_adstack.memory.parts import Part
from ti_adstack.memory.spans import Layout, Span, group_of
from ti_adstack.memory.stores import Copy, Room, Store
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.intervals import Intervals
from ti_adstack.passes.transforms.saving import Saving, Slab, Trail

# A byte of a trail takes about this many times as long to save and restore as a byte of a box.
_TRAIL_COST = 4


class SlabRoom(NamedTuple):
    """The room of a copy that a forward kernel fills, and that its adjoint may put back."""

    nbytes: int
    leases: Any
    slab: Slab
    spans: dict[Any, Span]  # of all the logs of its launch


class _SlabUse(NamedTuple):
    slab: Slab
    store: Store
    window: Box


class _TrailUse(NamedTuple):
    trail: Trail
    store: Store
    box: Box  # around all that it may hold
    length: int

    @property
    def nbytes(self) -> int:
        return self.length * (self.store.buffer.type.size + 4 * len(self.box))


class LogPlan:
    """For each part that a launch must save: a slab, a trail, or a copy beforehand."""

    def __init__(self, launch: Launch, parts: Sequence[Part], saving: Saving | None, with_slabs: bool) -> None:
        """With no `saving`, the forward pass is Taichi's, and every part is copied."""
        self._launch, self._saving = launch, saving
        self.numbers: dict[Param, int] = {}
        self.slabs: list[_SlabUse] = []
        self.trails: list[_TrailUse] = []
        self._copied: list[tuple[Store, Box]] = []
        pieces: dict[tuple[Store, Buffer | None], list[Box]] = defaultdict(list)
        for store, box, op in parts:
            is_own = saving and op and store.restores_elements and not store.has_other_views
            pieces[store, op.buffer if is_own else None].append(box)
        intervals = saving.intervals.at(launch.case.numbers) if saving else launch.case.intervals
        for (store, buffer), wanted in pieces.items():
            slabs = saving.slabs.get(buffer, ()) if saving and buffer and with_slabs else ()
            self._plan(store, wanted, slabs, saving.trails.get(buffer) if saving and buffer else None, intervals)
        self.trailed = frozenset(use.trail.buffer for use in self.trails)
        self.saved_in_part = {use.store for use in self.trails}

    @property
    def nbytes(self) -> int:
        in_boxes = [*self._copied, *((use.store, use.window) for use in self.slabs)]
        return sum([store.cost(box) for store, box in in_boxes]) + sum([use.nbytes for use in self.trails])

    def allocate(self, heap: Heap, has_slabs: bool) -> tuple[dict[Any, Any], list[Copy]]:
        """The bindings of the logs of a program that does or does not have slabs, and the copies.

        What it asks of the heap is the same for both, since a later round may find the other program compiled.
        """
        copies = [store.copy(box, heap) for store, box in self._copied]
        idle = self._saving.all_slabs if self._saving and has_slabs else ()
        if not idle and not self.trails:
            return {}, copies
        numbers = {param: number for slab in idle for param, number in slab.numbers(None).items()} | self.numbers
        counts = {use.slab.log: boxes.volume(use.window) for use in self.slabs}
        for use in self.trails:
            counts |= {use.trail.values: use.length, use.trail.indices: use.length * len(use.box)}
        layout = Layout(counts, self._launch.instance.where)
        leases = {group: heap.lease(group[1], count) for group, count in layout.sizes.items()}
        spans: dict[Buffer, Span] = layout.place({group: lease.span for group, lease in leases.items()})
        # Slabs that are not used are never touched, so any memory will do, if it is the same for a whole group.
        unused = {slab.log: group_of(slab.log) for slab in idle if slab.log not in spans}
        spare = self._launch.instance.scratch.idle
        rooms = {group: leases.get(group) or spare.lease(group[1], 1) for group in set(unused.values())}
        spans |= {log: rooms[group].span for log, group in unused.items()}
        for slab, store, window in self.slabs:
            restore = store.restore_box(window, spans[slab.log])
            copies.append(Copy(store, window, SlabRoom(store.cost(window), leases, slab, spans), nothing, restore))
        for use in self.trails:
            restore = use.store.restore_elements(spans[use.trail.values], spans[use.trail.indices], use.length)
            copies.append(Copy(use.store, use.box, Room(use.nbytes, leases), nothing, restore))
        return {**numbers, **spans}, copies

    def _plan(
        self, store: Store, wanted: list[Box], slabs: Sequence[Slab], trail: Trail | None, intervals: Intervals
    ) -> None:
        uses, left = [], wanted
        for slab in slabs:
            box = slab.box(intervals)
            inside = [] if box is None else [part for piece in left if (part := boxes.overlap(piece, box)) is not None]
            if len(inside) == 1:
                uses.append(_SlabUse(slab, store, inside[0]))
                left = boxes.without(left, inside)
        if left and trail:
            numbers = trail.numbers(intervals)
            written = (box for buffer, box, _ in self._launch.case.footprint.writes if buffer is trail.buffer)
            use = _TrailUse(trail, store, boxes.hull(written), numbers[trail.length])
            if use.nbytes * _TRAIL_COST < sum(map(store.effort, left)):
                self.trails.append(use)
                self.numbers |= numbers
                return
        self.slabs += uses
        self._copied += [(store, box) for box in left]
        for slab, _, window in uses:
            self.numbers |= slab.numbers(window)

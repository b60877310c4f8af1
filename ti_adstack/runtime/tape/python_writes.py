"""Puts on a Tape what Python writes between its launches."""

import functools
from collections.abc import Callable, Hashable

import numpy as np

from ti_adstack.errors import AdstackError
from ti_adstack.host import arrays, kernels
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import ACTIVE_CELLS
from ti_adstack.runtime.notices import Warner
from ti_adstack.runtime.stores import Store, Values, restore_all, slices
from ti_adstack.runtime.tape.cuts import Cuts, warn_of_cut_seed
from ti_adstack.runtime.tape.entries import Entry, Touches
from ti_adstack.runtime.tape.history import History
from ti_adstack.runtime.tape.regions import Covers, Part
from ti_adstack.runtime.tape.shadows import Shadows

# This many parts of tensors are compared at each edge of a block. All of them would take quadratic time.
_MOST_RECENT = 32


class PythonWrites:
    """`call` is always as in `Entry`. A write in a block cuts no gradient, since its `grad_for` may need that."""

    def __init__(self, history: History) -> None:
        self.history, self.stores = history, history.stores
        self.shadows, self.cuts = Shadows(), Cuts(history.stores)
        self._touched, self._folded = Covers(), 0
        self._recent: dict[tuple[Store, Box], None] = {}
        self._has_blocks = False

    def touched(self) -> Covers:
        for entry in self.history.entries[self._folded :]:
            self._touched.add(entry.touches.reads)
            self._touched.add(entry.touches.writes)
        self._folded = len(self.history.entries)
        return self._touched

    # Fields and ndarrays, which tell us

    def element(self, key: Hashable, index: tuple[int, ...], call: int, in_block: bool, write: Callable) -> None:
        store = self.stores.get(key)
        if store is None:
            return write()
        box, touched, structure = store.element(index), self.touched(), store.buffer.structure
        is_touched = touched.holds(store, box)
        writes: list[Part] = [(store, box, None)]
        if structure and self.stores.of(structure) in touched:
            writes.insert(0, (self.stores.of(structure), ACTIVE_CELLS, None))
        elif not is_touched:
            return write()
        entry = Entry(Touches(writes=writes), call)
        if is_touched and not in_block:
            entry.adjoint = self.cuts.adjoint(len(self.history.entries), store, box, index)
        return self.history.record(entry, write)

    # Numpy arrays and tensors, which do not

    def before_launch(self, touches: Touches, call: int, in_block: bool, warn: Warner) -> Touches:
        shadows, parts = self.shadows, [*touches.reads, *touches.writes]
        external = [part for part in parts if part[0].array and part[0].array.is_external]
        for store, _, _ in external:
            shadows.meet(store)
            if self._is_cut(store, in_block) and shadows.was_rewritten(store):
                reason = (
                    f"Python has written to the tensor `{store.buffer.name}` the values that it held already. "
                    "Which elements it wrote cannot be seen, so their gradient is not cut."
                )
                warn(reason, kernels.calling_line(), "Make the write in a kernel.")
        self.notice(shadows.widened(external), call, in_block)
        shadows.watch(touches.needs_on_entry)
        shadows.watch(part for part in external if self.history.segments or part[0].buffer.grad)
        for store, box, _ in external:
            if store.buffer.grad:
                self._recent.pop((store, box), None)
                self._recent[store, box] = None
        while len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]
        return touches._replace(writes=shadows.widened(touches.writes))

    def after_launch(self, touches: Touches) -> None:
        self.shadows.update(touches.writes)
        self.shadows.watch(touches.needs_on_exit)

    def at_edge_of_block(self, call: int, in_block: bool) -> None:
        self._has_blocks = True
        self.notice([(store, box, None) for store, box in self._recent], call, in_block)
        for store, _ in self._recent if in_block else ():
            self.shadows.note_version(store)

    def at_end(self, call: int, warn: Warner) -> None:
        for store in self.shadows.copies:
            if store.array and store.array.has_moved:
                reason = f"the tensor `{store.buffer.name}` was given other memory after a launch on this Tape used it."
                raise AdstackError(reason, kernels.calling_line(), "Write into it with `copy_`, or pass a new tensor.")
        # No launch has used what was written since, so any gradient there is the loss's own.
        if_cut = functools.partial(warn_of_cut_seed, warn, where=kernels.calling_line())
        self.notice([(store, store.whole, None) for store in self.shadows.copies], call, False, if_cut)

    def notice(
        self, parts: list[Part], call: int, in_block: bool, if_cut: Callable[[Store], None] | None = None
    ) -> None:
        """Writes are found after the fact, so the old values go back in for as long as it takes to save them."""
        changes = list(self.shadows.changes(parts))
        if not changes:
            return
        writes = self.shadows.widened((old.store, old.box, None) for old, _ in changes)
        masks = [
            (old, differs & self._touched_in(old)) for old, differs in changes if self._is_cut(old.store, in_block)
        ]
        entry, new = Entry(Touches(writes=writes), call), [(old.store, old.store.save(old.box)) for old, _ in changes]
        entry.adjoint = functools.partial(_clear_gradients, masks, self.stores.is_cpu, if_cut)
        restore_all([(old.store, old) for old, _ in changes])
        self.history.record(entry, restore_all, new)
        self.shadows.update(writes)

    def _is_cut(self, store: Store, in_block: bool) -> bool:
        """A tensor that was not compared when the last block ended may have been written in it."""
        if in_block or store.buffer.grad is None:
            return False
        return not self._has_blocks or any(recent is store for recent, _ in self._recent)

    def _touched_in(self, part: Values) -> np.ndarray:
        mask = np.ones(part.values.shape, bool)
        for inner in self.touched().missing(part.store, part.box):
            mask[slices(tuple((a - s, b - s) for (a, b), (s, _) in zip(inner, part.box, strict=True)))] = False
        return mask


def _clear_gradients(
    masks: list[tuple[Values, np.ndarray]], is_cpu: bool, warn: Callable[[Store], None] | None
) -> None:
    for (store, box, _), mask in masks:
        for buffer, leaf in store.leaves.values():
            target = Store(buffer, arrays.describe(arrays.gradient_of(leaf), is_cpu), is_cpu)
            gradient = target.read(box)
            if warn and gradient[mask].any():
                warn(store)
            target.write(box, np.where(mask, 0, gradient))

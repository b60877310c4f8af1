"""Puts on a Tape what Python writes between its launches."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ti_adstack.compile.notices import Warner
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor.commands import nothing
from ti_adstack.host import arrays
from ti_adstack.host.stores import HostStore, Stores, Values, slices
from ti_adstack.memory.covers import Cover
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.stores import Store, restore
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.passes.analysis.footprint import ACTIVE_CELLS
from ti_adstack.session.cuts import Cuts, warn_of_cut_seed
from ti_adstack.session.shadows import Shadows
from ti_adstack.tape.steps import Step
from ti_adstack.tape.tape import Tape

# This many parts of tensors are compared at each edge of a block. All of them would take quadratic time.
_MOST_RECENT = 32


class PythonWrites:
    """A write in a block cuts no gradient, since its `grad_for` may need that."""

    def __init__(self, tape: Tape, stores: Stores) -> None:
        self._tape, self.cuts = tape, Cuts()
        self.begin(stores)

    def begin(self, stores: Stores) -> None:
        self._stores, self.shadows = stores, Shadows()
        self.cuts.begin(stores)
        self._touched: dict[Store, tuple[Cover | None, int]] = {}  # with how many steps it takes in
        self._recent: dict[tuple[HostStore, Box], None] = {}
        self._has_blocks = False
        self._write: Callable[[], None] = nothing

    def touched(self, store: Store) -> Cover | None:
        """What the steps so far may have read or written of it, if anything."""
        (cover, known), steps = self._touched.get(store, (None, 0)), self._tape.steps
        for step in steps[known:]:
            for box in step.boxes.get(store, ()):
                cover = cover or Cover(store.whole)
                cover.add(box)
        self._touched[store] = cover, len(steps)
        return cover

    def touched_stores(self) -> list[Store]:
        return list(dict.fromkeys(store for step in self._tape.steps for store in step.boxes))

    # Fields and ndarrays, which tell us

    def element(self, key: Hashable, index: tuple[int, ...], in_block: bool, write: Callable[[], None]) -> None:
        store = self._stores.get(key)
        if store is None:
            return write()
        box, cover, structure = store.element(index), self.touched(store), store.buffer.structure
        is_touched = cover is not None and cover.holds(box)
        writes: list[Part] = [(store, box, None)]
        if structure and self.touched(self._stores.of(structure)):
            writes.insert(0, (self._stores.of(structure), ACTIVE_CELLS, None))
        elif not is_touched:
            return write()
        self._write, step_key = write, (store, box, in_block)
        if not self._tape.follow(step_key):
            cut = self.cuts.adjoint(len(self._tape.steps), store, box, index) if is_touched and not in_block else None
            self._tape.record(Step(Touches(writes=writes), lambda: self._write(), cut, step_key))

    def has_touched(self, key: Hashable) -> bool:
        store = self._stores.get(key)
        return bool(store and self.touched(store))

    # Numpy arrays and tensors, which do not

    def before_launch(self, touches: Touches, in_block: bool, warn: Warner) -> None:
        shadows, external = self.shadows, _external(touches)
        for store, _, _ in external:
            shadows.meet(store)
            if self._is_cut(store, in_block) and shadows.was_rewritten(store):
                reason = (
                    f"Python has written to the tensor `{store.buffer.name}` the values that it held already. "
                    "Which elements it wrote cannot be seen, so their gradient is not cut."
                )
                warn(reason, calling_line(), "Make the write in a kernel.")
        self.notice(shadows.widened(external), in_block)

    def watch(self, touches: Touches) -> Touches:
        """Gives them back with the other views of what is written."""
        shadows, external = self.shadows, _external(touches)
        shadows.watch(touches.needs_on_entry)
        shadows.watch(part for part in external if self._tape.history.segments or part[0].buffer.grad)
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

    def at_edge_of_block(self, in_block: bool) -> None:
        self._has_blocks = True
        self.notice([(store, box, None) for store, box in self._recent], in_block)
        for store, _ in self._recent if in_block else ():
            self.shadows.note_version(store)

    def at_end(self, warn: Warner) -> None:
        if not self.shadows.copies:
            return
        for store in self.shadows.copies:
            if store.array and store.array.has_moved:
                reason = f"the tensor `{store.buffer.name}` was given other memory after a launch on this Tape used it."
                raise AdstackError(reason, calling_line(), "Write into it with `copy_`, or pass a new tensor.")
        # No launch has used what was written since, so any gradient there is the loss's own.
        if_cut = functools.partial(warn_of_cut_seed, warn, where=calling_line())
        self.notice([(store, store.whole, None) for store in self.shadows.copies], False, if_cut)

    def notice(self, parts: Sequence[Part], in_block: bool, if_cut: Callable[[Store], None] | None = None) -> None:
        """Writes are found after the fact, so the old values go back in for as long as it takes to save them."""
        changes = list(self.shadows.changes(parts))
        if not changes:
            return
        writes = self.shadows.widened((old.store, old.box, None) for old, _ in changes)
        masks = [
            (old, differs & self._touched_in(old)) for old, differs in changes if self._is_cut(old.store, in_block)
        ]
        new = [old.store.save(old.box) for old, _ in changes]
        for old, _ in changes:
            old.restore()
        cut = functools.partial(_clear_gradients, masks, self._stores, if_cut) if masks else None
        self._tape.record(Step(Touches(writes=writes), functools.partial(restore, new), cut))
        self.shadows.update(writes)

    def _is_cut(self, store: Store, in_block: bool) -> bool:
        """A tensor that was not compared when the last block ended may have been written in it."""
        if in_block or store.buffer.grad is None:
            return False
        return not self._has_blocks or any(recent is store for recent, _ in self._recent)

    def _touched_in(self, part: Values) -> np.ndarray:
        mask, cover = np.ones(part.values.shape, bool), self.touched(part.store)
        for inner in cover.missing(part.box) if cover else [part.box]:
            mask[slices(tuple((a - s, b - s) for (a, b), (s, _) in zip(inner, part.box, strict=True)))] = False
        return mask


def _external(touches: Touches) -> list[Any]:
    parts: list[Any] = [*touches.reads, *touches.writes]
    return [part for part in parts if part[0].array and part[0].array.is_external]


def _clear_gradients(masks: list[tuple[Values, np.ndarray]], stores: Stores, warn: Callable | None) -> None:
    for (store, box, _), mask in masks:
        for buffer, leaf in store.leaves.values():
            target = HostStore(buffer, arrays.describe(arrays.gradient_of(leaf), stores.device.is_cpu), stores)
            gradient = target.read(box)
            if warn and gradient[mask].any():
                warn(store)
            target.write(box, np.where(mask, 0, gradient))

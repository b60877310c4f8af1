"""Puts on a Tape what Python has written to numpy arrays and tensors, once that is found."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ti_adstack.compile.notices import Warner
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor.commands import Command
from ti_adstack.host import arrays
from ti_adstack.host.stores import HostStore, SavedBox, Stores, slices
from ti_adstack.memory.parts import Part, Touches
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.session.python.cuts import warn_of_cut_seed
from ti_adstack.session.python.shadows import Shadows
from ti_adstack.session.python.usage import Usage
from ti_adstack.session.steps import LaunchStep

# This many parts of tensors are compared at each edge of a block. All of them would take quadratic time.
_MOST_RECENT = 32

# Puts a write on the Tape, given its parts, the command that makes it, its adjoint and its key.
PutStep = Callable[[Sequence[Part], Command, Command | None, Hashable], None]


class ExternalWrites:
    """Compares the numpy arrays and tensors of one round with their shadows, and makes a step of each change."""

    def __init__(self, stores: Stores, usage: Usage, record: PutStep) -> None:
        self._stores, self._usage, self._record = stores, usage, record
        self.shadows = Shadows()
        self._recent: dict[tuple[HostStore, Box], None] = {}
        self._has_blocks = False

    def before_launch(self, touches: Touches, in_block: bool, warn: Warner) -> None:
        shadows, external = self.shadows, external_parts([*touches.reads, *touches.writes])
        for store, _, _ in external:
            shadows.meet(store)
            is_in_doubt = (
                self._is_cut(store, in_block) and shadows.note_version(store) and self._usage.is_computed(store)
            )
            if is_in_doubt and not any(shadows.changes([(store, store.whole, None)])):
                reason = (
                    f"Python has written to the tensor `{store.buffer.name}` the values that it held already. "
                    "Which elements it wrote cannot be seen, so their gradient is not cut."
                )
                warn(reason, calling_line(), "Make the write in a kernel.")
        self.notice([*external_parts(touches.reads), *shadows.widened(external_parts(touches.writes))], in_block)

    def after_launch(self, step: LaunchStep) -> None:
        """What an adjoint or a replay needs is watched from here on, and so is all that has a gradient."""
        shadows, (reads, writes, on_entry, on_exit) = self.shadows, step.touches
        external = external_parts([*reads, *writes])
        with_gradient = [part for part in external if part[0].buffer.grad]
        shadows.refresh(writes)
        shadows.watch([*on_entry, *on_exit, *(external if step.launch.is_replayed else with_gradient)])
        for store, box, _ in with_gradient:
            self._recent.pop((store, box), None)
            self._recent[store, box] = None
        while len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]

    def at_edge_of_block(self, in_block: bool) -> None:
        self._has_blocks = True
        self.notice([(store, box, None) for store, box in self._recent], in_block)
        for store, _ in self._recent if in_block else ():
            self.shadows.note_version(store)

    def at_end(self, warn: Warner) -> None:
        if not self.shadows:
            return
        for store in self.shadows:
            if store.array and store.array.has_moved:
                reason = f"the tensor `{store.buffer.name}` was given other memory after a launch on this Tape used it."
                raise AdstackError(reason, calling_line(), "Write into it with `copy_`, or pass a new tensor.")
        # No launch has used what was written since, so any gradient there is the loss's own.
        self.notice(self.shadows.watched(), False, functools.partial(warn_of_cut_seed, warn, where=calling_line()))

    def notice(self, parts: Sequence[Part], in_block: bool, if_cut: Callable[[Store], None] | None = None) -> None:
        """Writes are found after the fact, so the old values go back in for as long as it takes to save them."""
        changes = list(self.shadows.changes(parts))
        if not changes:
            return
        writes = self.shadows.widened((old.store, old.box, None) for old, _ in changes)
        masks = [
            (old, differs & self._touched_in(old)) for old, differs in changes if self._is_cut(old.store, in_block)
        ]
        new = [old._replace(values=old.store.read(old.box)) for old, _ in changes]
        for old, _ in changes:
            old.restore()
        cut = functools.partial(_clear_gradients, masks, self._stores, if_cut) if masks else None
        is_lasting = all(store.array and store.array.is_borrowed for store, _, _ in writes)
        self._record(writes, lambda: [values.restore() for values in new], cut, tuple(writes) if is_lasting else None)
        self.shadows.refresh(writes)

    def _is_cut(self, store: Store, in_block: bool) -> bool:
        """A tensor that was not compared when the last block ended may have been written in it."""
        if in_block or store.buffer.grad is None:
            return False
        return not self._has_blocks or any(recent is store for recent, _ in self._recent)

    def _touched_in(self, part: SavedBox) -> np.ndarray:
        mask, cover = np.ones(part.values.shape, bool), self._usage.touched(part.store)
        for inner in cover.missing(part.box) if cover else [part.box]:
            mask[slices(tuple((a - s, b - s) for (a, b), (s, _) in zip(inner, part.box, strict=True)))] = False
        return mask


def external_parts(parts: Sequence[Any]) -> list[Any]:
    return [part for part in parts if part[0].is_external]


def _clear_gradients(masks: list[tuple[SavedBox, np.ndarray]], stores: Stores, warn: Callable | None) -> None:
    for (store, box, _), mask in masks:
        for buffer, leaf in store.leaves.values():
            target = HostStore(buffer, arrays.describe(arrays.gradient_of(leaf), stores.device.is_cpu), stores)
            gradient = target.read(box)
            if warn and gradient[mask].any():
                warn(store)
            target.write(box, np.where(mask, 0, gradient))

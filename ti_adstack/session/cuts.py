"""A write from Python cuts the gradient of an element that an earlier launch touched.

The analysis knows only what a launch may have touched: `controls[clock[None]]` may read any control. So each cut
remembers the gradient that it took. If no launch surely touched the element and none gave its old value a gradient,
the written value was an input after all, and gets its gradient back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ti_adstack.compile.notices import Warner
from ti_adstack.errors import Location, calling_line
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Covers, Part
from ti_adstack.memory.stores import Store
from ti_adstack.passes.analysis.boxes import Box
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step


class _Cut(NamedTuple):
    store: HostStore
    box: Box
    element: tuple[int, ...]  # the gradient's index, as Taichi's accessors take it
    where: Location | None


class Cuts:
    def begin(self, stores: Stores) -> None:
        self.stores = stores
        self._taken: dict[int, tuple[_Cut, float]] = {}  # by the position of the step

    def adjoint(self, position: int, store: HostStore, box: Box, index: tuple[int, ...]) -> Callable[[], None] | None:
        if _gradient(store) is None:
            return None
        if not store.array and store.buffer.grad:
            # `lazy_grad` places a gradient without its field's offset.
            offsets = store.buffer.grad.handle.offsets
            index = (*(start + offset for (start, _), offset in zip(box, offsets, strict=True)), *index[len(box) :])
        return functools.partial(self._take, position, _Cut(store, box, index, calling_line()))

    def _take(self, position: int, cut: _Cut) -> None:
        gradient = _gradient(cut.store)
        if value := gradient.read_float(cut.element):
            gradient.write_float(cut.element, 0.0)
            self._taken[position] = cut, value

    def give_back(self, steps: Sequence[Step], warn: Warner) -> None:
        """After the backward pass."""
        if not self._taken:
            return
        self._warn_of_cut_seeds(steps, warn)
        taken = {k: found for k, found in self._taken.items() if _is_zero(found[0])}
        concerned, settled = {cut.store for cut, _ in taken.values()}, Covers()
        for position, step in enumerate(steps[: max(taken, default=-1) + 1]):
            if isinstance(step, LaunchStep):
                settled.add(part for part in step.touches.writes if part[0] in concerned)
                if any(store in concerned and not settled.holds(store, box) for store, box, _ in step.touches.reads):
                    settled.add(self._sure_reads(step.launch))
            elif position in taken:
                cut, value = taken[position]
                if not settled.holds(cut.store, cut.box) and _is_zero(cut):
                    _gradient(cut.store).write_float(cut.element, value)
                    reason = (
                        f"an earlier launch on the Tape may have touched this element of `{cut.store.buffer.name}`, "
                        "but gave it no gradient, so its `.grad` is that of the value written here."
                    )
                    warn(reason, cut.where, "Write inputs before the Tape's first launch.")

    def _warn_of_cut_seeds(self, steps: Sequence[Step], warn: Warner) -> None:
        """A gradient that no later launch gave is the loss's own."""
        last_cuts = {cut.store: (position, cut) for position, (cut, _) in sorted(self._taken.items())}
        for store, (position, cut) in last_cuts.items():
            if not any(isinstance(step, LaunchStep) and step.uses([store]) for step in steps[position:]):
                warn_of_cut_seed(warn, store, cut.where)

    def _sure_reads(self, launch: Launch) -> list[Part]:
        case = launch.case
        parts = case.remember("sure reads", case.model.footprints.sure_reads, case.intervals)
        return [(self.stores.of(buffer, launch.array_of(buffer)), box, op) for buffer, box, op in parts]


def warn_of_cut_seed(warn: Warner, store: Store, where: Location | None) -> None:
    reason = f"a write from Python cuts the gradient of `{store.buffer.name}` off from every launch."
    warn(reason, where, "Make it in a kernel, or after the Tape.")


def _gradient(store: HostStore) -> Any:
    """Taichi's SNode or ndarray, which have the same accessors."""
    if store.array:
        return None if store.array.owner.grad is None else store.array.owner.grad.arr
    return store.buffer.grad and store.buffer.grad.handle.snode


def _is_zero(cut: _Cut) -> bool:
    return not _gradient(cut.store).read_float(cut.element)

"""A write from Python is a store: it takes the gradient of its element, and hands that to a tracked float.

An element that no launch has used yet is an input, and keeps the gradient of the written value. But the analysis knows
only what a launch may have used: `controls[clock[None]]` may read any control. So each cut remembers what it took. If
no launch surely used the element and its old value got no gradient, it gets the gradient back.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from ti_adstack.compile.notices import Warner
from ti_adstack.errors import Location
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Covers, Part
from ti_adstack.memory.stores import Store
from ti_adstack.session.python.floats import Tracked
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step


class Cut(NamedTuple):
    element: Element
    store: HostStore | None  # None if no kernel has met the memory
    value: Tracked | None
    where: Location | None


class Cuts:
    """The cuts of one round, by their position on the Tape."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self.by_position: dict[int, Cut] = {}
        self._taken: dict[int, float] = {}

    def take(self, position: int) -> None:
        element, _, value, _ = self.by_position[position]
        if gradient := element.take_gradient():
            self._taken[position] = gradient
            if value is not None:
                value.ledger.add_gradient(value.node, gradient)

    def give_back(self, steps: Sequence[Step], warn: Warner) -> None:
        """After the backward pass, returns what cuts took from elements that no launch surely used."""
        taken = {k: self.by_position[k] for k in self._taken if not self.by_position[k].element.gradient()}
        concerned, settled, doubted = {cut.store for cut in taken.values()}, Covers(), Covers()
        for position, step in enumerate(steps[: max(taken, default=-1) + 1]):
            if not isinstance(step, LaunchStep):
                settled.add(step.touches.reads)
            if isinstance(step, LaunchStep) and not step.is_idle:
                settled.add(part for part in step.touches.writes if part[0] in concerned)
                reads = [part for part in step.touches.reads if part[0] in concerned and not settled.holds(*part[:2])]
                if reads:
                    doubted.add(reads)
                    settled.add(self._sure_reads(step.launch))
            elif position in taken:
                element, store, _, where = taken[position]
                if element.gradient() or (store and settled.holds(store, store.element(element.indices))):
                    continue
                element.set_gradient(self._taken[position])
                if store and doubted.holds(store, store.element(element.indices)):
                    reason = (
                        f"an earlier launch on the Tape may have touched this element of `{store.buffer.name}`, "
                        "but gave it no gradient, so its `.grad` is that of the value written here."
                    )
                    warn(reason, where, "Write inputs before the Tape's first launch.")

    def warn_of_cut_loss(self, loss: Hashable, steps: Sequence[Step], warn: Warner) -> None:
        """Warns if the last write to the loss is a plain number, so that nothing has a gradient."""
        position, cut = next(
            ((k, cut) for k, cut in reversed(self.by_position.items()) if cut.element.key == loss), (0, None)
        )
        store = self._stores.get(loss)
        if cut and cut.value is None and not any(store in step.boxes for step in steps[position + 1 :]):
            warn_of_cut_seed(warn, store, cut.where)

    def _sure_reads(self, launch: Launch) -> list[Part]:
        case = launch.case
        parts = case.remember("sure reads", case.model.footprints.sure_reads, case.intervals)
        return [self._stores.part(buffer, launch.array_of(buffer), box, op) for buffer, box, op in parts]


def warn_of_cut_seed(warn: Warner, store: Store | None, where: Any) -> None:
    name = f"`{store.buffer.name}`" if store else "the loss"
    reason = f"a write from Python cuts the gradient of {name} off from every launch."
    warn(reason, where, "Compute it in a kernel, or in Python with operators and numpy's functions of one number.")

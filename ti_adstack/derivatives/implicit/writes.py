"""Saves what an unrecorded block overwrites, each part once, however many iterations it makes."""

import weakref
from collections.abc import Iterable
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.derivatives import operands
from ti_adstack.errors import AdstackError
from ti_adstack.host import arrays, state
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Part
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import Copy, restore


class Writes:
    """The watcher of an `implicit` block."""

    def __init__(self, stores: Stores) -> None:
        self._stores, self._values, self._gradients = stores, Snapshot(), Snapshot()
        self._seen: weakref.WeakSet[Launch] = weakref.WeakSet()

    @property
    def old_values(self) -> list[Copy]:
        return [copy for copy in self._values.copies if _is_alive(copy.store)]

    def restore_gradients(self) -> None:
        """Puts back the gradients that the block took for its own use."""
        restore(copy for copy in self._gradients.copies if _is_alive(copy.store))

    def _save(self, parts: Iterable[Part]) -> None:
        for store, box, _ in parts:
            if not store.is_external:
                (self._gradients if store.is_gradient else self._values).save(store, box)
        # An iteration may make ndarrays of its own.
        for snapshot in (self._values, self._gradients):
            if not all(_is_alive(store) for store in snapshot.covered):
                snapshot.copies[:] = [copy for copy in snapshot.copies if _is_alive(copy.store)]
                for store in [store for store in snapshot.covered if not _is_alive(store)]:
                    del snapshot.covered[store]

    # As a watcher

    def before_launch(self, launch: Launch, args: tuple) -> Launch:
        if launch not in self._seen:
            self._seen.add(launch)
            self._save(launch.touches(self._stores, with_needs=False).writes)
        if state.runtime().target_tape is not None:  # one of the block's own, whose adjoints come unannounced
            self.before_adjoint(launch)
        return launch

    def before_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> None:
        """Saves all the memory that a kernel names, since it may write any of it."""
        trace, is_cpu = instance.trace, self._stores.device.is_cpu
        found = [self._stores.of(buffer) for buffer in trace.fields]
        found += [self._stores.of(buffer, arrays.describe(get(args), is_cpu)) for buffer, get in trace.arrays.items()]
        self._save((store, store.whole, None) for store in found)

    def before_adjoint(self, launch: Launch) -> None:
        reads, writes, *_ = launch.touches(self._stores, with_needs=False)
        for store, box, _ in (*reads, *writes):
            if not store.is_external and (gradient := operands.gradient_of(store, self._stores)):  # type: ignore[arg-type]
                self._gradients.save(gradient, box)

    def before_write(self, element: Element) -> None:
        self._save(operands.element_parts(element, self._stores))

    def after_read(self, element: Element, value: float) -> float:
        return value


def _is_alive(store: Any) -> bool:
    return not store.is_destroyed and not (store.array and store.array.owner is None)

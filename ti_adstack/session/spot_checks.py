"""Finds the overwrites before a bare `grad` call that only the data can show.

Python writes to numpy arrays and tensors unseen, and an index that depends on data may lead anywhere. So a few launches
leave a copy of what their adjoint needs. If that differs at the `grad` call, the adjoint is tried on both.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ti_adstack import limits
from ti_adstack.compile.instance import Instance
from ti_adstack.executor.commands import Command
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.passes.analysis import boxes
from ti_adstack.passes.analysis.footprint import BufferPart


class _Kept(NamedTuple):
    instance: Instance
    values: list[np.ndarray]  # one for each part that is needed

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.values)


class SpotChecks:
    """A kernel's first launches are checked, and as many again whenever the count of its `grad` calls has doubled."""

    def __init__(self, stores: Stores) -> None:
        self.idle: set[Instance] = set()  # whose launches need not be shown
        self._lasting = stores
        self._launches, self._gradients, self._waiting = Counter[Instance](), Counter[Instance](), Counter[Instance]()
        self._kept: dict[Hashable, _Kept] = {}
        self._nbytes = 0

    def note(self, launch: Launch, call: Hashable, may_be_bare: bool) -> None:
        """After it has run. Launches with the same arguments have the same `call`."""
        instance = launch.instance
        self._drop(call)
        self._launches[instance] += 1
        if self._launches[instance] > limits.SPOT_CHECKS:
            self.idle |= set() if self._waiting[instance] else {instance}
        elif may_be_bare and (values := self._needed_values(launch)):
            self._kept[call] = kept = _Kept(instance, values)
            self._waiting[instance] += 1
            self._nbytes += kept.nbytes
            self._launches[instance] += (
                kept.nbytes * limits.SPOT_CHECKS // limits.SPOT_CHECK_BYTES
            )  # large ones count more
            while self._nbytes > limits.SPOT_CHECK_BYTES:
                self._drop(next(iter(self._kept)))

    def forget(self) -> None:
        """Launches have run that were not shown."""
        for call in list(self._kept):
            self._drop(call)

    def spoiled(self, launch: Launch, call: Hashable, adjoint: Command) -> BufferPart | None:
        """At a `grad` call: a part that has changed since the launch, if the changes alter the gradient."""
        instance = launch.instance
        self._gradients[instance] += 1
        if self._gradients[instance].bit_count() == 1:
            self._launches[instance] = 0
            self.idle.discard(instance)
        if not self._waiting[instance] or not (kept := self._drop(call)):
            return None
        stores, changed = self._stores(), []
        for part, old in zip(launch.case.footprint.needs_on_exit, kept.values, strict=True):
            store = stores.of(part.buffer, launch.array_of(part.buffer))
            if (new := store.read(part.box)).tobytes() != old.tobytes():
                changed.append((part, store, old, new))
        if not changed:
            return None
        try:
            for part, store, old, _ in changed:
                store.write(part.box, old)
            right = _try_out(launch, adjoint, stores)
        finally:
            for part, store, _, new in changed:
                store.write(part.box, new)
        return None if all(map(_agree, right, _try_out(launch, adjoint, stores))) else changed[0][0]

    def _needed_values(self, launch: Launch) -> list[np.ndarray]:
        instance, model = launch.instance, launch.case.model
        if instance.is_taichis_own or not instance.is_ours or model.is_native or model.leaves_factors:
            return []
        needs, stores = launch.case.footprint.needs_on_exit if model.activity.ops else [], self._stores()
        nbytes = sum(boxes.volume(box) * buffer.type.size for buffer, box, _ in needs)
        if not needs or nbytes > limits.SPOT_CHECK_BYTES or any(x.buffer.is_gradient for x in needs):
            return []
        found = [stores.of(buffer, launch.array_of(buffer)) for buffer, _, _ in needs]
        if not all(_is_readable(store) for store in (*found, *(store for store, _ in _gradients(launch, stores)))):
            return []
        return [store.read(part.box) for store, part in zip(found, needs, strict=True)]

    def _stores(self) -> Stores:
        """They keep no numpy array or tensor alive for longer than one question."""
        return Stores(self._lasting.device, self._lasting)

    def _drop(self, call: Hashable) -> _Kept | None:
        if kept := self._kept.pop(call, None):
            self._waiting[kept.instance] -= 1
            self._nbytes -= kept.nbytes
        return kept


def _is_readable(store: HostStore) -> bool:
    return not store.is_sparse and (store.is_external or store.view is not None)


def _gradients(launch: Launch, stores: Stores) -> list[tuple[HostStore, BufferPart]]:
    """All that its adjoint may change."""
    reads, writes, *_ = launch.case.footprint
    parts = ((part.buffer.grad, part) for part in (*reads, *writes))
    return [(stores.of(gradient, launch.array_of(gradient)), part) for gradient, part in parts if gradient]


def _try_out(launch: Launch, adjoint: Command, stores: Stores) -> list[np.ndarray]:
    """The gradients that it would leave."""
    gradients = _gradients(launch, stores)
    before = [store.read(part.box) for store, part in gradients]
    try:
        adjoint()
        return [store.read(part.box) for store, part in gradients]
    finally:
        for (store, part), values in zip(gradients, before, strict=True):
            store.write(part.box, values)


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    """To within what another order of a sum would change."""
    largest = float(np.abs(a[np.isfinite(a)]).max(initial=0))
    return np.allclose(a, b, rtol=0, atol=np.finfo(a.dtype).eps ** 0.5 * largest, equal_nan=True)

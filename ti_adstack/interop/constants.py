"""The fields that a bridged kernel reads, as they were at a call. The user may change them before its adjoint runs."""

import weakref
from collections.abc import Callable, Sequence

from ti_adstack.executor.commands import run_each
from ti_adstack.host import kernels
from ti_adstack.host.stores import slices
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.passes.analysis.footprint import BufferPart
from ti_adstack.session.dispatch import dispatcher

# Smaller ones are copied at every call, which takes less time than asking who has written to them.
_LARGE = 2**16  # bytes


class Constants:
    """Some parts of fields. Calls share one copy of large ones for as long as nothing has written to them."""

    def __init__(self, parts: Sequence[BufferPart]) -> None:
        self._registry = dispatcher.registry
        self.parts = [(self._registry.stores.of(buffer), box) for buffer, box, _ in parts]
        self._is_large = any(s.is_sparse for s, _ in self.parts) or sum(s.cost(box) for s, box in self.parts) > _LARGE
        # Numpy copies small ones in less time than it takes to make a command.
        is_viewed = not self._is_large and all(store.view is not None for store, _ in self.parts)
        self.views = [store.view[slices(box)] for store, box in self.parts if is_viewed and store.view is not None]
        self._latest: Callable[[], SavedConstants | None] = lambda: None
        self._mark: object = None  # among the events: memory then held the latest values

    @staticmethod
    def of(parts: Sequence[BufferPart]) -> "Constants | None":
        return Constants(parts) if parts else None

    def now(self) -> "SavedConstants":
        values = self._latest()
        if values is None or not self.still_hold(values):
            values = SavedConstants(self)
            self._latest = weakref.ref(values)
            self._leave_mark()
        return values

    def still_hold(self, values: "SavedConstants") -> bool:
        registry = self._registry
        if not self._is_large or values is not self._latest() or dispatcher.registry is not registry:
            return False
        if any(registry.events.may_have_written(store, since=self._mark) for store in self._all_stores()):
            return False
        self._leave_mark()
        return True

    def _all_stores(self) -> list:
        return [inner for store, _ in self.parts for inner in (store, *store.inside)]

    def _leave_mark(self) -> None:
        events = self._registry.events
        if self._is_large and dispatcher.is_attached and not (events and events[-1][0] is self._mark):
            self._mark = object()
            events.append((self._mark, ()))


class SavedConstants:
    """A copy of the values that some `Constants` held at one call."""

    def __init__(self, constants: Constants) -> None:
        self._constants, self._snapshot = constants, Snapshot()
        self._copies = [view.copy() for view in constants.views]
        for store, box in () if self._copies else constants.parts:
            with kernels.unobserved():
                self._snapshot.save(store, box)
        self.nbytes = self._snapshot.nbytes + sum([copy.nbytes for copy in self._copies])

    def around(self, run: Callable[[], None]) -> None:
        """Calls `run` with these values in the fields, and then puts the present ones back."""
        if self._constants.still_hold(self):
            return run()
        present = SavedConstants(self._constants)
        try:
            self._restore()
            run()
        finally:
            present._restore()

    def _restore(self) -> None:
        for view, copy in zip(self._constants.views, self._copies, strict=True):
            view[...] = copy
        if self._snapshot.copies:
            with kernels.unobserved():
                run_each(self._snapshot.restoring())

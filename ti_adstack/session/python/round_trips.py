"""Warns where values with a gradient leave a Tape as an array, and come back without it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ti_adstack.compile.notices import Warner
from ti_adstack.errors import Location, calling_line
from ti_adstack.host.stores import HostStore
from ti_adstack.session.python.external import external_parts
from ti_adstack.session.steps import LaunchStep
from ti_adstack.tape.steps import Step

_MOST_COMPARED = 4 * 2**20  # bytes of one array
_FIX = "Do that step in a kernel, or in a ti.ad.grad_replaced function. If no gradient is meant, use ti.ad.no_grad."


class _Refill(NamedTuple):
    """Python filled memory that has a gradient, after values had left."""

    position: int
    where: Location | None
    left_at: Location | None


class RoundTrips:
    """Of one round. It is shown differentiated launches only."""

    def __init__(self, warn: Warner) -> None:
        self._warn = warn
        self._left_at: Location | None = None  # where values last left
        self._copies: dict[HostStore, Location | None] = {}  # that `to_numpy` or `to_torch` made
        self._written: dict[Any, Location | None] = {}  # tensors, by their address and by their node in torch's graph
        self._older: dict[HostStore, bytes] = {}  # arrays that filled memory before anything had left
        self._entries: dict[Any, _Refill] = {}  # the first for each store
        self._searched: set[Any] = set()

    def note_launch(self, step: LaunchStep) -> None:
        """One that takes numpy arrays or tensors."""
        launch, model = step.launch, step.launch.case.model
        for store, _, op in external_parts(step.touches.reads):
            if store in self._copies and model.activity.ops:
                self._report(f"`{op.buffer.name}` is a copy that was taken", self._copies[store], calling_line())
            if self._written and model.activity.ops and (array := launch.arrays.get(op.buffer)):
                self._search_graph(array.owner, op.buffer.name)
        for store, _, op in external_parts(step.touches.writes):
            if op.buffer.type.is_float and any(source.grad for source in model.influence.get(op.buffer, ())):
                where, owner = calling_line(), launch.array_of(op.buffer).owner  # type: ignore[union-attr]
                if not op.buffer.grad or not launch.instance.is_taichis_own:
                    self._left_at = where
                if launch.instance.is_taichis_own:
                    self._copies[store] = where
                if hasattr(owner, "grad_fn"):
                    self._written[owner.grad_fn or owner.data_ptr()] = where

    def note_fill(self, step: LaunchStep, args: tuple, position: int) -> None:
        """One that changes memory with a gradient."""
        sources = [part[0] for part in external_parts(step.touches.reads)]
        if self._left_at is None:
            self._older.update((store, _bytes(store)) for store in sources if store not in self._older)
            return
        is_new = any(not (old := self._older.get(store)) or old != _bytes(store) for store in sources)
        if is_new or any(isinstance(arg, np.floating) for arg in args):
            for store, _, _ in step.touches.writes:
                self._entries.setdefault(store, _Refill(position, calling_line(), self._left_at))

    def at_end(self, steps: Sequence[Step], loss: Any) -> None:
        for store, (position, where, left_at) in self._entries.items():
            if store is loss or any(_takes_gradient(step, store) for step in steps[position:]):
                name = store.buffer.name.partition("[")[0]
                self._report(
                    f"if what this puts in `{name}` was made from the values that left the Tape", left_at, where
                )

    def _search_graph(self, tensor: Any, name: str) -> None:
        """Torch's own graph tells what a tensor was made from."""
        for source in self._sources(getattr(tensor, "grad_fn", None)):
            if source in self._written:
                self._report(
                    f"torch made `{name}` from a tensor that a kernel wrote", self._written[source], calling_line()
                )

    def _sources(self, node: Any) -> Iterator[Any]:
        pending = [node] if node is not None and node not in self._searched else []
        while pending:
            for source, _ in pending.pop().next_functions:
                if source is not None:
                    yield source.variable.data_ptr() if hasattr(source, "variable") else source
                    pending += [] if source in self._searched else [source]
                    self._searched.add(source)

    def _report(self, what: str, left_at: Location | None, where: Location | None) -> None:
        ending = ", their gradient is lost." if what.startswith("if") else ", and no gradient passes back through it."
        self._warn(f"{what} at {left_at}{ending}", where, _FIX)


def _bytes(store: HostStore) -> bytes:
    """Empty if it cannot be had cheaply."""
    return store.view.tobytes() if store.view is not None and store.view.nbytes <= _MOST_COMPARED else b""


def _takes_gradient(step: Step, store: Any) -> bool:
    if not (isinstance(step, LaunchStep) and step.is_differentiated and not step.is_idle and store in step.boxes):
        return False
    loaded = step.launch.case.model.active_reads
    return any(read is store and op.buffer in loaded for read, _, op in step.touches.reads)

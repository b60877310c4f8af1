"""Notes what a function does to memory, so that each of its launches can be visited in the state that it found."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.derivatives import operands
from ti_adstack.errors import AdstackError, Location, UnsupportedError, calling_line
from ti_adstack.host import forward_mode, state
from ti_adstack.host.elements import Element
from ti_adstack.host.stores import HostStore, Stores
from ti_adstack.launch.launch import Launch
from ti_adstack.memory.parts import Touches
from ti_adstack.memory.snapshots import Snapshot
from ti_adstack.memory.stores import Copy, restore
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.overwrites import Overwrites


@dataclasses.dataclass
class Event:
    """A launch, a write from Python, or a read from Python."""

    touches: Touches
    where: Location | None
    launch: Launch | None = None
    args: tuple = ()
    held: Any = None  # whatever else keeps its arrays alive
    zeroed: HostStore | None = None  # if all that it does is to set this to zero
    in_block: bool = False  # under `grad_replaced` or `no_grad`
    is_ignored: bool = False  # under `no_grad`
    given: Sequence[Copy] = ()  # what its numpy arrays and tensors held, which Python may change unseen
    before: Sequence[Copy] = ()
    after: Sequence[Copy] = ()


class Transcript:
    """The events of one run of a function. Except while a method runs, memory is as the function found it."""

    def __init__(self, function: Callable[[], Any], stores: Stores, zeroed: Sequence[HostStore] = ()) -> None:
        self.stores = stores
        self.events: list[Event] = []
        # What is undone must not count as an overwrite, nor as the launch that a later `grad` call belongs to.
        registry = dispatcher.registry
        users, registry.overwrites = registry.overwrites, Overwrites()
        try:
            for store in zeroed:
                self._note(Event(Touches(writes=[(store, store.whole, None)]), calling_line(), zeroed=store))
                operands.write(store, store.whole, 0.0)
            with dispatcher.watched_by(self):
                function()
        finally:
            registry.overwrites = users
            self._rewind(keeps_results=True)

    def visit(self) -> Iterator[Event]:
        """Each event, with memory as it found it. The caller may change what the event writes."""
        try:
            for event in self.events:
                with _as_given(event):
                    yield event
                restore(event.after)
        finally:
            self._rewind(keeps_results=False)

    def forget_memory(self) -> None:
        """Frees the saved values, apart from those that Python wrote, until `run_again` is called."""
        for event in self.events:
            event.before, event.after = (), () if event.launch or event.zeroed else event.after

    def run_again(self) -> None:
        """Repeats the launches and writes, with no Python, on what memory holds now."""
        try:
            for event in self.events:
                event.before = _saved(event)
                with _as_given(event):
                    if event.launch:
                        dispatcher.untaped_command(event.launch)()
                if event.zeroed:
                    operands.write(event.zeroed, event.zeroed.whole, 0.0)
                restore(event.after)
        finally:
            self._rewind(keeps_results=True)

    def _rewind(self, keeps_results: bool) -> None:
        for event in reversed(self.events):
            if keeps_results and event.before:
                event.after = _saved(event)
            restore(event.before)

    def _note(self, event: Event) -> None:
        event.in_block = state.runtime().grad_replaced
        event.is_ignored = event.in_block and forward_mode.is_in_no_grad()
        event.before = _saved(event)
        self.events.append(event)

    # As a watcher

    def before_launch(self, launch: Launch, args: tuple) -> Launch:
        if state.runtime().target_tape is not None or dispatcher.mode:
            raise _inner_derivative()
        if launch.replayed().case.model is not launch.case.model:
            launch = launch.replayed()  # whose iterations keep one order
        touches = launch.touches(self.stores, with_needs=False)
        external = [(store, box) for store, box, _ in touches.reads if store.is_external]
        given = [store.save(box) for store, box in external if store.array.is_writable]  # type: ignore[attr-defined]
        held = [array.owner for array in launch.arrays.values()]
        self._note(Event(touches, calling_line(), launch, args, held, given=given))
        return launch

    def before_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> None:
        raise error

    def before_adjoint(self, launch: Launch) -> None:
        raise _inner_derivative()

    def before_write(self, element: Element) -> None:
        writes = operands.element_parts(element, self.stores)
        self._note(Event(Touches(writes=writes), calling_line(), held=element.memory))

    def after_read(self, element: Element, value: float) -> float:
        self._note(Event(Touches(operands.element_parts(element, self.stores)), calling_line(), held=element.memory))
        return value


@contextlib.contextmanager
def _as_given(event: Event) -> Iterator[None]:
    outside = [copy.store.save(copy.box) for copy in event.given]
    try:
        restore(event.given)
        yield
    finally:
        restore(outside)


def _saved(event: Event) -> list[Copy]:
    """Copies of what an event writes. The array that `to_numpy` fills is left out, being the user's to keep."""
    snapshot, is_export = Snapshot(), event.launch and event.launch.instance.is_taichis_own
    for store, box, _ in event.touches.writes:
        if not (store.is_destroyed or (is_export and store.is_external)):
            snapshot.save(store, box)
    return snapshot.copies


def _inner_derivative() -> AdstackError:
    reason = "the function takes a derivative of its own here, which a sparse Jacobian or Hessian cannot follow."
    return UnsupportedError(reason, calling_line(), "Give the energy as `loss`, or use ti_adstack.func in the kernel.")

"""Decides who is told when Python reads, writes, fills or clears memory between launches."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ti_adstack.errors import calling_line
from ti_adstack.host import clearing, state
from ti_adstack.host.carriers import Carriers
from ti_adstack.host.elements import Element
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.options import Options
from ti_adstack.session.dispatch.tapes import Opener, TapeHooks
from ti_adstack.session.overwrites import Put, fingerprint
from ti_adstack.session.python.floats import plain
from ti_adstack.session.python.follower import floats_of, has_tracked


class ElementHooks(TapeHooks):
    """The part of the dispatcher that passes those on to the watcher, the mode, the script and the journal."""

    def read_element(self) -> Callable[[Element, float], float] | None:
        """What a float that Python is about to read must pass through, if anything."""
        if self.mode:
            self.mode.before_read()
        if self.script:
            self.script.refuse_read("reads a field or an ndarray")
        runtime = state.runtime()
        tape = runtime.target_tape
        if self.watcher and tape is None:
            return self.watcher.after_read
        if tape is None and self.mode:
            return self.mode.track
        # Taichi's check of a gradient runs the calls again with the same numbers.
        if tape is None or runtime.grad_replaced or tape.grad_checker:
            return None
        journal = getattr(tape, "adstack_journal", None)
        if journal is None and self.installed is None:
            return None
        position = journal.position if journal else len(tape.calls)

        def track(element: Element, value: float) -> float:
            with ONE_AT_A_TIME:  # another thread may have closed the Tape
                return floats_of(tape).track_element(element, value, position) if runtime.target_tape is tape else value

        return track

    def write_element(self, element: Element, value: Any, write: Callable[[], None]) -> None:
        if self.watcher:
            self.watcher.before_write(element)
        if self.mode:
            self.mode.before_write(element, value, write)
        registry, tape = self.registry, state.runtime().target_tape
        journal, events, key, index = self._journal, registry.events, element.key, element.indices
        if self.script and has_tracked(tape, [value]):
            self.script.refuse("stores a float that has a gradient")
        if not element.has_gradient and has_tracked(tape, [value]) and not state.runtime().grad_replaced:
            floats_of(tape).seeded[key] = calling_line()
        if element.has_gradient and hasattr(tape, "adstack_floats") and not hasattr(tape, "adstack_journal"):
            journal = self.journal_of(tape, Opener(Options(**(self.installed or {}))))
        if not events or events[-1][0] is not key:
            events.append((key, ()))
        registry.overwrites.backlog.append(Put.of_element(element, plain(value)))
        registry.leftovers.note_element(key, index)
        if tape and journal:
            with ONE_AT_A_TIME:
                if journal.host_tape is state.runtime().target_tape is tape:  # another thread may have closed it
                    return journal.write_element(element, value, state.runtime().grad_replaced, write)
        if journal:
            journal.before_write_by_call(key, index)
        write()

    def current_carriers(self) -> Carriers | None:
        floats = getattr(state.runtime().target_tape, "adstack_floats", None)
        return floats and floats.carriers

    def fill_needs_launch(self, key: Hashable, value: Any) -> bool:
        """Notes an ndarray's `fill`. Returns whether it must be a kernel launch, so that others see it."""
        registry, journal = self.registry, self._journal
        registry.events.append((key, ()))
        registry.overwrites.backlog.append(Put((key,), (), fingerprint([value]), (), calling_line()))
        registry.leftovers.forget([key])
        if journal:
            journal.before_write_by_call(key)
        is_taped = journal and journal.host_tape is state.runtime().target_tape and journal.python.has_touched(key)
        return bool(is_taped or self.script or self.mode or self.watcher)

    def cross_edge_of_block(self, is_entering: bool) -> None:
        journal, runtime = self._journal, state.runtime()
        if self.script:
            self.script.note_edge_of_block(is_entering, runtime.target_tape)
        with ONE_AT_A_TIME:
            if journal and runtime.target_tape and journal.host_tape is runtime.target_tape:
                journal.cross_edge_of_block(runtime.grad_replaced)

    def clear_gradients(self, places: Sequence[Any], launch_kernel: Callable[[], None]) -> None:
        registry = self.registry
        if self._journal or self.script or self.watcher or self.is_on_trial or registry.runtime.target_tape:
            return launch_kernel()  # which they see
        if self.mode:
            self.mode.before_clearing(places)
        key = tuple([place.get_underlying_ptr_address() for place in places])
        if key not in registry.clearings:
            registry.clearings[key] = clearing.clearing_command(places)
        (registry.clearings[key] or launch_kernel)()

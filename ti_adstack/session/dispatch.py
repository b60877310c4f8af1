"""Decides, at each of Taichi's hooks, whether and how we take part."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ti_adstack.compile.instance import Instance
from ti_adstack.errors import AdstackError, calling_line
from ti_adstack.executor import commands
from ti_adstack.executor.commands import Command
from ti_adstack.host import annexes, arrays, clearing, forward_mode, graphs, hooks, kernels, sparse_copies, state
from ti_adstack.host.carriers import Carriers
from ti_adstack.host.elements import Element
from ti_adstack.host.launching import stock_launch
from ti_adstack.host.turns import ONE_AT_A_TIME
from ti_adstack.launch.choice import Choice, choose_unanalysed
from ti_adstack.launch.launch import Launch
from ti_adstack.options import Options
from ti_adstack.session import bare
from ti_adstack.session.journal import Journal, fields_are_gone
from ti_adstack.session.modes.switch import ModeSwitch, makes_seeds
from ti_adstack.session.overwrites import Effects, Put, fingerprint
from ti_adstack.session.python.floats import plain
from ti_adstack.session.python.follower import close_floats, floats_of, has_tracked
from ti_adstack.session.python.staging import Staging
from ti_adstack.session.watching import Watching

_MOST_JOURNALS = 8


class _Opener(NamedTuple):
    """Stands for the first kernel of a Tape on which Python stores a float before any launch."""

    options: Options


class Dispatcher(ModeSwitch, Watching):
    # Launches

    def launch(self, kernel: Any, compiled: Any, args: tuple) -> Any:
        """At the end of Taichi's general path."""
        registry, runtime = self._registry, kernel.runtime
        instance = registry.instances.get(compiled) if registry and registry.runtime is runtime else None
        if instance is None and (instance := self.instance(kernel, compiled)) is None:
            return stock_launch(kernel, compiled, *args)
        instance.has_run = True
        if (
            runtime.target_tape is None
            and self._journal is None
            and not (self.mode or self.watcher)
            and self._is_left_to_taichi(instance)
        ):
            self._note_call(instance, args)
            return instance.launch_stock(args)
        try:
            if instance.takes_arrays and runtime.target_tape and not runtime.grad_replaced:
                args = self._staged(instance, args)
            launch = self.launch_of(instance, args)
        except AdstackError as error:
            if instance.takes_derivatives:
                raise
            if self.watcher:
                self.watcher.before_unknown(instance, args, error)
            if self.mode and (command := self.mode.route_unknown(instance, args, error)):
                return command()
            self._note_call(instance, args)
            return self._launch_unknown(instance, args, error)
        for array in launch.arrays.values():
            if array.is_external:
                arrays.gradient_of(array.owner)  # Taichi's launch gives a tensor one, and programs go on to fill it
        return self.run(launch, args)

    def run(self, launch: Launch, args: tuple) -> Any:
        """If a Tape is open, the call is the last on it, or inside that."""
        registry, (entries, written) = self._registry, launch.effects or Effects.of(launch, args)
        assert registry
        registry.overwrites.backlog.extend(entries)
        if written and registry.leftovers:
            registry.leftovers.forget(written)
        if self.watcher:
            launch = self.watcher.before_launch(launch, args)
        if self.mode or (launch.case.model.changes_gradients and self._starts_nesting(launch)):
            routed = self.mode.route(launch, args)
            if not isinstance(routed, Launch):
                return routed()
            launch = routed
        instance, journal = launch.instance, self._journal
        runtime = instance.kernel.runtime
        registry.events.append((instance, instance.takes_arrays and tuple(map(id, args))))
        if (tape := runtime.target_tape) is not None:
            if journal is None or journal.host_tape is not tape:
                journal = self.journal_for(tape, launch)
        elif journal and journal.written_by_call is not None:
            journal.written_by_call += launch.touches(journal.stores, with_needs=False).writes
        if journal and tape is not None:
            if not runtime.grad_replaced:
                return journal.launch(launch, False, True, args)
            result = journal.launch(launch, True, True, args)
        else:
            result = (launch.untaped or self.untaped_command(launch))()
        if instance not in registry.spot_checks.idle:
            is_plain = not (self.mode or self.watcher or self.is_on_trial or forward_mode.is_in_no_grad())
            registry.spot_checks.note(launch, entries[0], is_plain)
        return result

    def untaped_command(self, launch: Launch) -> Command:
        command = launch.untaped or bare.forward_command(launch, self.registry, self.log)
        if launch.is_lasting:
            launch.untaped = command
        return command

    def launch_adjoint(self, kernel: Any, args: tuple) -> None:
        launch = self.known_launch(kernel, args) or self.launch_of(self.instance_for(kernel, args), args)
        if self.watcher:
            self.watcher.before_adjoint(launch)
        if self.mode or self.is_inner_adjoint(launch):
            (self.mode or self.nested_mode()).run_adjoint(launch, args)
            return
        bare.run_adjoint(launch, args, self.registry, self.log, bool(self._journal and self._journal.is_descending))

    def run_graph(self, calls: graphs.GraphCalls, run: Callable[[], None]) -> None:
        """Where anything must see its launches, they are made one by one."""
        runtime, registry = state.runtime(), self.registry
        if calls is not None and (registry.has_gradients or self.script or self.mode):
            for kernel, args in calls:
                kernel(*args)
            return None
        if self.script:
            self.script.refuse("runs a graph that was built before ti_adstack was switched on")
        if self.mode:
            reason = "this graph was built before ti_adstack was switched on, so no derivative passes through it."
            raise AdstackError(reason, calling_line(), "Call ti_adstack.install() first.")
        if not (self._journal and self._journal.host_tape is runtime.target_tape):
            return run()
        if not runtime.grad_replaced:
            reason = "this graph was built before ti_adstack was switched on, so no gradient passes through it."
            registry.warn(reason, calling_line(), "Call ti_adstack.install() first.")
            self._journal.catch_up(len(runtime.target_tape.calls))
        return self._journal.launch_unknown(run, runtime.grad_replaced, None)

    def _staged(self, instance: Instance, args: tuple) -> tuple:
        """What a Tape saves of a staged array counts against the budget, so a hard one rules staging out."""
        registry = self.registry
        is_plain = registry.borrows_arrays and not (self.script or self.mode or self.is_on_trial)
        if not (is_plain and instance.is_ours and instance.options.memory_budget is None):
            return args
        if instance not in registry.stagings:
            instance.capture(args)
            registry.stagings[instance] = Staging(instance)
        args, is_first = registry.stagings[instance].staged(args)
        if is_first:  # or an array that happens to lie where an earlier one did would find that launch
            registry.launches.pop(instance.kernel, None)
        return args

    def _note_call(self, instance: Instance, args: tuple) -> None:
        """One that was not analysed."""
        registry = self._registry
        assert registry
        registry.events.append((instance, instance.takes_arrays and tuple(map(id, args))))
        if registry.has_gradients and (put := Put.of_kernel(instance, args)).keys:
            registry.overwrites.backlog.append(put)
            registry.leftovers.forget(put.keys)

    def _starts_nesting(self, launch: Launch) -> bool:
        runtime = state.runtime()
        is_taped = runtime.target_tape is not None and not runtime.grad_replaced and launch.instance.is_ours
        return is_taped and makes_seeds(launch) and bool(self.nested_mode())

    def _is_left_to_taichi(self, instance: Instance) -> bool:
        registry = self.registry
        if instance not in registry.unanalysed:
            choice = choose_unanalysed(instance, registry.has_gradients)
            registry.unanalysed[instance] = choice is not None
            if choice:
                self.log.note_forward(instance, choice)
        return registry.unanalysed[instance]

    def _launch_unknown(self, instance: Instance, args: tuple, error: AdstackError) -> Any:
        """Taichi runs it. The error waits until a gradient is asked for."""
        runtime = instance.kernel.runtime
        self.log.note_forward(instance, Choice(False, error.reason))
        tape, is_differentiated = runtime.target_tape, instance.is_ours and not runtime.grad_replaced
        journal = tape and self.journal_of(tape, instance if is_differentiated else None)
        if not journal:
            return instance.launch_stock(args)
        run = functools.partial(instance.launch_stock, args)
        return journal.launch_unknown(run, runtime.grad_replaced, error if is_differentiated else None)

    # Python between launches

    def read_element(self) -> Callable[[Element, float], float] | None:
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
            journal = self.journal_of(tape, _Opener(Options(**(self.installed or {}))))
        if not events or events[-1][0] is not key:
            events.append((key, ()))
        registry.overwrites.backlog.append(Put.of_element(element, plain(value)))
        registry.leftovers.note_element(key, index)
        if tape and journal:
            with ONE_AT_A_TIME:
                if journal.host_tape is state.runtime().target_tape is tape:  # another thread may have closed it
                    return journal.write_element(element, value, state.runtime().grad_replaced, write)
        write()
        if journal:
            journal.note_write_by_call(key, index)

    def current_carriers(self) -> Carriers | None:
        floats = getattr(state.runtime().target_tape, "adstack_floats", None)
        return floats and floats.carriers

    def fill_needs_launch(self, key: Hashable, value: Any) -> bool:
        registry, journal = self.registry, self._journal
        registry.events.append((key, ()))
        registry.overwrites.backlog.append(Put((key,), (), fingerprint([value]), (), calling_line()))
        registry.leftovers.forget([key])
        if journal:
            journal.note_write_by_call(key)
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

    # Tapes

    def open_tape(self, tape: Any, enter: Callable[[], Any]) -> Any:
        tape.adstack_in_block, tape.adstack_thread = state.runtime().grad_replaced, threading.get_ident()
        other = state.runtime().target_tape or (self._journal and self._journal.host_tape)
        if getattr(other, "adstack_thread", tape.adstack_thread) != tape.adstack_thread:
            reason = "a Tape of another thread is under way, and Taichi has one for the whole process."
            raise AdstackError(reason, calling_line(), "Hold a lock around each step, or use processes.")
        tape.adstack_start = time.perf_counter(), commands.busy_seconds()
        self.note_gradients()
        self.registry.spot_checks.forget()
        annexes.empty()
        sparse_copies.clear_inactive_gradients()
        if self.mode:
            self.mode.before_tape()
        if state.runtime().target_tape is not None and (self.installed is not None or self.mode):
            enter = functools.partial(self.nested_mode().open_inner, tape, enter)
        elif state.runtime().target_tape is not None:
            reason = "this Tape is inside another, and Taichi stops recording the outer one when this one closes."
            self.registry.warn(reason, calling_line(), "Call ti_adstack.install(), with which Tapes nest.")
        with self.unscripted():
            entered = enter()
        if self.script:
            self.script.open_tape(tape)
        return entered

    def journal_for(self, tape: Any, launch: Launch) -> Journal | None:
        """A Tape is followed from its first launch that we differentiate, or that leaves records for a `grad_for`."""
        instance = launch.instance
        is_wanted = instance.is_ours and (not state.runtime().grad_replaced or launch.case.model.leaves_records)
        return self.journal_of(tape, instance if is_wanted else None)

    def journal_for_solve(self, kernel: Any = None) -> Journal | None:
        """That of the open Tape. None if there is none, or in a block. `kernel` may have options of its own."""
        runtime = state.runtime()
        if runtime.grad_replaced:
            return None
        self.require_plain_tape()
        if (tape := runtime.target_tape) is None:
            return None
        if not (self.differentiates(kernel) or hasattr(tape, "adstack_journal")):
            return None
        return self.journal_of(tape, _Opener(self.options_for(kernel)))

    def journal_of(self, tape: Any, first: Instance | _Opener | None) -> Journal | None:
        if first and not hasattr(tape, "adstack_journal") and not hasattr(tape, "adstack_is_inner"):
            journals, where = self.registry.journals, calling_line()
            journal = journals.pop((first, where), None) or Journal(first.options, self.registry, self.log, where)
            # The budget is for all that Tapes hold, so only the latest keeps its memory.
            for key in [
                key for k, key in enumerate(journals) if journals[key].tape.holds_memory or k >= _MOST_JOURNALS
            ]:
                del journals[key]
            journal.begin(tape)
            tape.adstack_journal, tape.adstack_return = journal, functools.partial(journals.__setitem__, (first, where))
        self._journal = getattr(tape, "adstack_journal", None)
        return self._journal

    def evaluate_tape(self, tape: Any, evaluate: Callable[[], None]) -> None:
        journal: Journal | None = vars(tape).pop("adstack_journal", None)
        if journal is None:
            return evaluate()
        if tape.runtime is not state.runtime():
            raise fields_are_gone()
        if journal.closed_at:
            journal.check_since_closed()
        outer, self._journal = self._journal, journal
        try:
            with kernels.unobserved():
                backward, summary = journal.prepare()
            self.log.tapes.append(summary)
            with hooks.backward_replaced(tape, backward):
                evaluate()
            start, busy = getattr(tape, "adstack_start", (time.perf_counter(), commands.busy_seconds()))
            summary.seconds, summary.command_seconds = time.perf_counter() - start, commands.busy_seconds() - busy
            vars(tape).pop("adstack_return")(journal)
        finally:
            journal.begin(None)
            self._journal = None if outer is journal else outer

    def close_tape(self, tape: Any, failed: bool, close: Callable[[], None]) -> None:
        with ONE_AT_A_TIME:  # what another thread is putting on the Tape comes first
            close_floats(tape)
            if self.script:
                self.script.close_tape(tape)
            if self.mode and self.close_nesting(tape, failed):
                return
            tape.runtime.target_tape = None
        if failed and (self.installed is not None or hasattr(tape, "adstack_journal")):
            tape.eval_on_exit = False  # a gradient of half a computation would only hide the exception
        try:
            with self.unscripted():
                close()
        finally:
            if failed or tape.runtime is not state.runtime():
                vars(tape).pop("adstack_journal", None)
                vars(tape.runtime)["grad_replaced"] = getattr(tape, "adstack_in_block", False)
            elif journal := getattr(tape, "adstack_journal", None):  # `tape.grad()` is still to come
                journal.closed_at = object()
                self.registry.events.append((journal.closed_at, ()))
            self._journal = None
            if self._detach_after_tape:
                self.detach()

    def abandon_tape(self, tape: Any) -> None:
        close_floats(tape)
        vars(tape).pop("adstack_journal", None)
        if tape.runtime.target_tape is tape:
            tape.runtime.target_tape = None
            vars(tape.runtime)["grad_replaced"] = getattr(tape, "adstack_in_block", False)
        if self._journal and self._journal.host_tape in (tape, None):
            self._journal = None
        if getattr(self.mode, "tape", None) is tape:
            self.mode = None

    @contextlib.contextmanager
    def unscripted(self) -> Iterator[None]:
        script, self.script = self.script, None
        try:
            yield
        finally:
            self.script = script

    # Frozen functions

    def call_in_script(self, kernel: Any, args: tuple, call: Callable[[], None]) -> None:
        script = self.script
        assert script
        if state.runtime().fwd_mode_manager:
            script.refuse("uses ti.ad.FwdMode")
        if (
            hooks.is_watched(kernel)
            and kernels.is_taichis_own(kernel)
            and self.instance_for(kernel, args).writes_out(args)
        ):
            script.refuse_read("reads a field or an ndarray")

        def writes_arrays() -> bool:
            with contextlib.suppress(AdstackError):
                return not hooks.is_watched(kernel) or self.instance_for(kernel, args).writes_out(args)
            return True

        def run() -> Launch | None:
            call()
            launch, tape = self.known_launch(kernel, args), state.runtime().target_tape
            if launch and has_tracked(tape, (get(args) for get in launch.instance.trace.scalars.values())):
                script.refuse("passes a float that has a gradient")
            is_plain = (
                launch and launch.instance.is_ours and not launch.case.model.is_native and not makes_seeds(launch)
            )
            return launch if is_plain else None

        script.call(kernel, args, writes_arrays, run)

    def run_all(
        self, launches: list[Launch], events: Sequence[tuple], effects: Effects, untaped: Callable[[], Command]
    ) -> None:
        """Launches that are ours to differentiate, and that Taichi is not told of."""
        for launch in launches if self.watcher else ():
            self.run(launch, ())
        if self.watcher:
            return None
        if self.mode:
            launches, untaped = self.mode.route_all(launches, untaped)
        registry, journal = self.registry, self._journal
        runtime = registry.runtime
        registry.events.extend(events)
        registry.overwrites.backlog.extend(effects.entries)
        registry.leftovers.forget(effects.written)
        registry.spot_checks.forget()
        if (tape := runtime.target_tape) is not None and not hasattr(tape, "adstack_is_inner"):
            if journal is None or journal.host_tape is not tape:
                journal = self.journal_of(tape, launches[0].instance)
            assert journal
            return journal.launch_all(launches, runtime.grad_replaced)
        if journal and journal.written_by_call is not None:
            for launch in launches:
                journal.written_by_call += launch.touches(journal.stores, with_needs=False).writes
        untaped()()


dispatcher = Dispatcher()
